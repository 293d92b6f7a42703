"""What a tracked run does besides logging, and the accessories that do it."""

import contextlib
from datetime import timedelta

import msgspec

from asyncmon._bus import core_of
from asyncmon._events.matching import Patterns
from asyncmon._metrics.series.info import Length
from asyncmon._probes.resources.watch import ResourceWatch
from asyncmon._probes.sampling.pace import USUAL_INTERVAL_NS
from asyncmon._probes.watchdog import Watchdog
from asyncmon._runtime.checks import Duration, check_duration

Accessory = contextlib.AbstractContextManager[object]  # it lasts for the run

_SECOND = 10**9

_core = core_of(None)


class Options(msgspec.Struct, frozen=True):
    """The arguments of `track`, with times in nanoseconds. The defaults are `asyncmon run`'s."""

    window_size: Length | None = None
    stall_after: int | None = 60 * _SECOND
    blocked_after: int | None = _SECOND // 2
    resource_interval: int | None = _SECOND
    rank_timeout: int | None = 30 * _SECOND
    sample_interval: int | None = USUAL_INTERVAL_NS
    nest_timers: bool = True
    catch_signals: bool = True

    def settings(self) -> list[Accessory]:
        """Those that only change how the bus records."""
        accessories: list[Accessory] = []
        if self.window_size is not None:
            accessories.append(_DefaultWindow(self.window_size))
        if self.nest_timers:
            accessories.append(_Nesting())
        return accessories

    def probes(self, is_child: bool) -> list[Accessory]:
        """Those that look at the program. A child's CPU and memory are in its parent's figures."""
        accessories: list[Accessory] = []
        if self.stall_after is not None or self.blocked_after is not None:
            accessories.append(Watchdog(_core, self.stall_after, self.blocked_after, Patterns("*")))
        if self.resource_interval is not None:
            accessories.append(ResourceWatch(_core, self.resource_interval, only_gpus=is_child))
        return accessories


def check_sample_interval(interval: Duration | None, what: str) -> int | None:
    if interval is None or (interval in (0, timedelta(0)) and interval is not False):
        return None
    return check_duration(interval, what, ", or 0 for no sampling")


class _DefaultWindow:
    """Sets the length of windows, and puts the old one back."""

    def __init__(self, length: Length) -> None:
        self._length = length
        self._before: Length | None = None

    def __enter__(self) -> None:
        self._before = _core.window_of()
        _core.set_default_window(self._length)

    def __exit__(self, *exc_info: object) -> None:
        if self._before is not None:
            _core.close_windows()  # or their samples would move to the old length
            _core.set_default_window(self._before)


class _Nesting:
    """Has each timer note the one that it runs inside."""

    def __enter__(self) -> None:
        _core.watch_blocks(self, "nesting")

    def __exit__(self, *exc_info: object) -> None:
        _core.unwatch_blocks(self)
