"""Holding tensors that are on an accelerator, without reading them."""

import sys
from collections.abc import Callable
from typing import Any

from asyncmon._events.values import is_tensor
from asyncmon._metrics.series.unread import Unread
from asyncmon._summary.numbers import as_arrays, as_float, require_fit, require_single

HasRoom = Callable[[int], bool]  # whether this many more samples may be held


def on_device(value: Any) -> bool:
    """Whether it is a tensor to hold and read later, or a list of them.

    MPS crashes if two threads use it, so its tensors are read at once, like the CPU's. A DTensor is
    held wherever it is, since reading it would give this rank's part as if it were the whole.
    """
    if type(value) in (list, tuple) and value:
        value = value[0]
    if not is_tensor(value):
        return False
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return value.device.type not in ("cpu", "mps") or isinstance(value, dtensor)


def hold_one(value: Any, weight: Any, has_room: HasRoom) -> Unread | None:
    """Keep one sample on its device. None if there is no room for it."""
    if is_tensor(value):
        require_single(value, "a sample")
    else:
        as_float(value, "a sample")
    if is_tensor(weight):
        require_single(weight, "a weight")
    elif weight is not None:
        as_float(weight, "a weight")
    held = hold_many(value, weight, None, has_room, is_single=True)
    return held[0] if held else None


def hold_many(
    values: Any, weights: Any, quota: int | None, has_room: HasRoom, is_single: bool = False
) -> list[Unread]:
    """Keep samples on their device: all as one or, as a quota counts them singly, each apart."""
    from asyncmon._torch.samples import as_tensor, hold

    if weights is not None and not on_device(weights):
        as_arrays(weights, weights)  # what is on the host can be checked now
    values = as_tensor(values)
    if weights is not None:
        weights = as_tensor(weights)
        if is_single:
            weights = weights.reshape(())
        require_fit(values.shape, weights.shape)
        weights = weights.expand(values.shape)
    if not values.numel() or not has_room(values.numel()):
        return []
    if quota is None:
        return [Unread(hold(values, weights))]
    held = []
    for index in range(min(quota, values.numel())):
        value = values.flatten()[index]
        weight = None if weights is None else weights.flatten()[index]
        held.append(Unread(hold(value, weight)))
    return held
