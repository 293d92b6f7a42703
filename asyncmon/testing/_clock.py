"""Time that moves only when a test says so."""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace

from asyncmon._events.draining import wait_for_dispatch
from asyncmon._metrics.polling import poll_now
from asyncmon._metrics.series.cell import lock
from asyncmon._metrics.timers.decorate import scope
from asyncmon._runtime import clock, scheduler
from asyncmon._runtime.checks import as_seconds


class ManualClock:
    """What `manual_clock()` gives. Windows begin at the moment it was entered."""

    __module__ = "asyncmon.testing"

    def __init__(self) -> None:
        self._origin = clock.now_ns()
        self._wall_origin = clock.wall_ns()
        self._passed = 0  # nanoseconds
        self._is_active = False

    def advance(self, seconds: float | timedelta) -> None:
        """Move timers, windows and the watchdog on. It returns once what became due is logged."""
        seconds = as_seconds(seconds, "seconds", "use a number or a timedelta")
        if not 0 <= seconds < math.inf:
            raise ValueError(f"time only moves forward; advance by 0 s or more, not {seconds}")
        if not self._is_active:
            raise RuntimeError("this clock is not in use; advance it inside `with manual_clock()`")
        poll_now()  # what a gauge's function says now is its value for the time that passes
        self._passed += round(seconds * 1e9)
        scheduler.run_due()
        wait_for_dispatch()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        previous = clock.now_ns, clock.wall, clock.origin_ns
        wall = SimpleNamespace(time_ns=self._wall_ns)
        lock.run(clock.switch, self._now_ns, wall, self._origin)
        self._is_active = True
        try:
            yield
        finally:
            self._is_active = False
            lock.run(clock.switch, *previous)

    def _now_ns(self) -> int:
        return self._origin + self._passed

    def _wall_ns(self) -> int:
        return self._wall_origin + self._passed


@scope
def manual_clock() -> Iterator[ManualClock]:
    """Stop asyncmon's time, on every bus and thread. Loops, sleeps and time-outs keep real time."""
    manual = ManualClock()
    with manual._in_use():  # noqa: SLF001 (of this file)
        yield manual
