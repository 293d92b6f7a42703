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


def hold_one(value: Any, weight: Any, has_room: HasRoom) -> list[Unread]:
    for each, what in ((value, "a sample"), (weight, "a weight")):
        if is_tensor(each):
            require_single(each, what)
        elif each is not None or what == "a sample":
            as_float(each, what)
    return hold_many(value, weight, None, has_room, is_single=True)


def hold_many(
    values: Any, weights: Any, quota: int | None, has_room: HasRoom, is_single: bool = False
) -> list[Unread]:
    from asyncmon._torch.samples import as_tensor, hold

    if weights is not None and not on_device(weights):
        as_arrays(weights, weights)  # what is on the host can be checked now
    values = as_tensor(values)
    if weights is not None:
        weights = as_tensor(weights).reshape(()) if is_single else as_tensor(weights)
        require_fit(values.shape, weights.shape)
        weights = weights.expand(values.shape)
    if not values.numel() or not has_room(values.numel()):
        return []
    if quota is None:
        return [Unread(hold(values, weights))]
    return [  # a quota counts one sample at a time
        Unread(hold(values.flatten()[index], None if weights is None else weights.flatten()[index]))
        for index in range(min(quota, values.numel()))
    ]
