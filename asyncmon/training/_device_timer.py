"""Timing work on an accelerator, without waiting for it.

An ordinary timer runs alongside, and gives the block its path, its error and its place in flight.
That timer's sample is not recorded, but completed with the device's seconds once they are read.
"""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from asyncmon._bus import Bus, core_of
from asyncmon._metrics.series.labels import Labels
from asyncmon._metrics.series.samples import OnDevice, TimedBlock
from asyncmon._metrics.series.unread import Readout, Unread
from asyncmon._metrics.timers.blocks import Block
from asyncmon._metrics.timers.decorate import scope
from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime.untraced import untraced

if TYPE_CHECKING:
    import torch

    from asyncmon._torch.samples import HeldInterval

_running: dict[Block, "_DeviceBlock"] = {}  # while timers note their parents


@scope
def device_timer(
    name: str,
    device: "torch.device | str | int | None" = None,
    *,
    labels: Labels | None = None,
    bus: Bus | None = None,
) -> Iterator[Timer]:
    """Record the seconds that the device's current stream takes over the block's work.

    The time is read later, and lands in the window and step in which the block ended. Like a
    timer, it nests, counts errors and shows in flight. `device` defaults to the current
    accelerator. On the CPU this is `timer(name)`, and on MPS it waits for the device at both ends.
    As a decorator, it times a coroutine or a generator to its end.

    It yields a `Timer`, for its `labels` and `cancel()`. That timer's `elapsed` is the host's time.
    Raises `ValueError` for a device that is unknown or has no events. If the device has failed
    already, entering raises torch's own error.
    """
    try:
        import torch

        from asyncmon._torch.samples import resolve_device
    except ModuleNotFoundError as error:
        raise ImportError("device_timer needs torch; install asyncmon's 'torch' extra") from error

    series = core_of(bus).timer_series(name, labels)
    target = resolve_device(device)
    if target.type == "cpu":
        with Timer(series) as timer:
            yield timer
    elif target.type == "mps":  # its events can deadlock, and no other thread may use it
        torch.mps.synchronize()
        with Timer(series) as timer:
            yield timer
            torch.mps.synchronize()
    else:
        block = _DeviceBlock(series, target)
        block.timer.start()  # in this frame, from which it finds a generator that holds the `with`
        try:
            block.join_tree()
            yield block.timer
        except BaseException as error:
            block.end(error)
            raise
        block.end(None)


class _DeviceBlock:
    """One use of a device timer: an event on the stream at each end, and a timer on the host."""

    @untraced
    def __init__(self, series: TimedSeries, device: "torch.device") -> None:
        from asyncmon._torch.samples import Intervals
        from asyncmon._torch.streams import is_capturing, mark

        self._family = series.family
        self._start = None  # the event at its beginning; there is none while a graph is captured
        if not is_capturing():
            self._start = mark(device, timed=True)
            if self._start is None:
                raise ValueError(
                    f"device {str(device)!r} has no events to time with; use timer() instead"
                )
        # The device timers directly inside it: their intervals, and what they took on the host.
        self._inner = Intervals()
        self._inner_host_seconds = 0.0
        self.timer = Timer(series)
        self._block: Block | None = None

    def join_tree(self) -> None:
        """Let the device timers inside it find it."""
        self._block = self.timer._block
        if self._block is not None:
            _running[self._block] = self

    @untraced
    def end(self, error: BaseException | None) -> None:
        from asyncmon._torch.samples import HeldInterval
        from asyncmon._torch.streams import try_mark

        outer = self._leave()
        cell = self._family.cell(self.timer._current_labels())
        on_host = self.timer._end_unrecorded(error)
        if on_host is None or not cell.has_device_room(1):  # None: cancelled, or after a fork
            return
        start = self._start
        end = None if start is None else try_mark(start.device, timed=True)
        if start is None or end is None:
            cell.put(TimedBlock(math.nan, error=on_host.error))
            return
        interval = HeldInterval(start, end, self._inner)
        if outer is not None:
            outer.add_inner(interval, on_host.seconds)
        in_children = on_host.seconds - on_host.self_time
        in_host_timers = max(in_children - self._inner_host_seconds, 0.0)
        complete = functools.partial(_completed, on_host, in_host_timers, interval)
        cell.merge(OnDevice(Unread(interval), complete))

    def _leave(self) -> "_DeviceBlock | None":
        """Leave the tree, and return the nearest device timer that is running around it."""
        if (block := self._block) is None:
            return None
        _running.pop(block, None)
        while (block := block.parent) is not None:
            if (outer := _running.get(block)) is not None:
                return outer
        return None

    def add_inner(self, interval: "HeldInterval", host_seconds: float) -> None:
        self._inner.add(interval)
        self._inner_host_seconds += host_seconds


def _completed(
    on_host: TimedBlock, in_host_timers: float, interval: "HeldInterval", seconds: Readout
) -> TimedBlock:
    """The host's sample, with the device's seconds in place of its own."""
    if not (isinstance(seconds, float) and math.isfinite(seconds)):  # it could not be read
        return TimedBlock(math.nan, error=on_host.error)
    self_time = max(seconds - interval.inner_seconds - in_host_timers, 0.0)
    return TimedBlock(seconds, on_host.path, self_time, on_host.error)
