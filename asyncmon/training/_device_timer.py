"""Timing work on an accelerator, without waiting for it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from asyncmon._bus import Bus
from asyncmon._metrics.labels import Labels
from asyncmon._metrics.registry import registry_of
from asyncmon._metrics.samples import OnDevice
from asyncmon._metrics.timer import Timer
from asyncmon._metrics.unread import Unread

if TYPE_CHECKING:
    import torch


@contextlib.contextmanager
def device_timer(
    name: str,
    device: "torch.device | str | int | None" = None,
    *,
    labels: Labels | None = None,
    bus: Bus | None = None,
) -> Iterator[None]:
    """Record the seconds that the device's current stream takes over the block's work.

    The time is read later, and lands in the window and step in which the block ended. `device`
    defaults to the current accelerator. On the CPU this is `timer(name)`.
    """
    try:
        from asyncmon._torch.samples import HeldInterval, mark, resolve_device
    except ModuleNotFoundError as error:
        raise ImportError("device_timer needs torch; install asyncmon's 'torch' extra") from error

    series, target = registry_of(bus).timer_series(name, labels), resolve_device(device)
    if target.type == "cpu":
        with Timer(series):
            yield
        return
    start = mark(target, timed=True)
    if start is None:
        raise ValueError(f"device {str(target)!r} has no events to time with; use timer() instead")
    try:
        yield
    finally:
        end = mark(target, timed=True)
        if end is not None and series.cell.has_device_room(1):
            series.cell.merge(OnDevice(Unread(HeldInterval(start, end))))
