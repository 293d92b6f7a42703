"""Recording tensors that are on an accelerator, without reading them."""

from typing import TYPE_CHECKING, Any

from asyncmon._events.matching import DROPPED_EVENT
from asyncmon._events.values import is_tensor
from asyncmon._metrics import unread
from asyncmon._metrics.numbers import as_arrays, as_float, require_fit, require_single
from asyncmon._metrics.window import Window, gate
from asyncmon._runtime.complaints import complain_once

if TYPE_CHECKING:
    from asyncmon._torch.samples import Held


def on_device(value: Any) -> bool:
    """Whether it is a tensor off the CPU, or a list of them."""
    if type(value) in (list, tuple) and value:
        value = value[0]
    return is_tensor(value) and value.device.type != "cpu"


def add(window: Window, value: Any, weight: Any) -> None:
    for each, what in ((value, "a sample"), (weight, "a weight")):
        if is_tensor(each):
            require_single(each, what)
        elif each is not None or what == "a sample":
            as_float(each, what)
    add_many(window, *(each.reshape(()) if is_tensor(each) else each for each in (value, weight)))


def add_many(window: Window, values: Any, weights: Any) -> None:
    from asyncmon._torch.samples import as_tensor, hold

    if weights is not None and not on_device(weights):
        as_arrays(weights, weights)  # what is on the host can be checked now
    values = as_tensor(values)
    if weights is not None:
        weights = as_tensor(weights)
        require_fit(values.shape, weights.shape)
        weights = weights.expand(values.shape)
    if not has_room(window, values.numel()):
        return
    quota = window._options.max_samples
    if quota is None:
        put(window, hold(values, weights))
        return
    for index in range(min(quota, values.numel())):  # a quota counts one sample at a time
        weight = None if weights is None else weights.flatten()[index]
        put(window, hold(values.flatten()[index], weight))


def has_room(window: Window, count: int) -> bool:
    """Whether more may be held on the device. If not, `count` samples are counted as dropped."""
    if unread.held_bytes() < unread.MAX_HELD:
        return count > 0
    window._registry.router.losses.add(DROPPED_EVENT, "device samples", count)
    complain_once(
        unread.Unread,
        f"samples of {window._key[0]!r} are being dropped: {unread.MAX_HELD >> 20} MiB are waiting "
        "to be read from the device; reduce tensors before recording them",
    )
    return False


def put(window: Window, held: "Held") -> None:
    gate.run(window._admit, unread.Unread(held), False)
    if unread.held_bytes() > unread.READ_ABOVE:
        window._registry.seal()
