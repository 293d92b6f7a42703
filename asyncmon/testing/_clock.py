"""Time that moves only when a test says so."""

import contextlib
import math
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace

from asyncmon._events.draining import flush_couriers
from asyncmon._metrics.window import gate, ticker
from asyncmon._runtime import clock
from asyncmon._runtime.checks import as_seconds


class ManualClock:
    """What `manual_clock()` gives. Windows begin at the moment it was entered."""

    __module__ = "asyncmon.testing"

    def __init__(self) -> None:
        self._origin, self._wall_origin = clock.now_ns(), clock.wall_ns()
        self._passed = 0
        self._is_active = False

    def advance(self, seconds: float | timedelta) -> None:
        """Move timers, windows and the watchdog on. It returns once what became due is logged."""
        seconds = as_seconds(seconds, "seconds", "use a number or a timedelta")
        if not 0 <= seconds < math.inf:
            raise ValueError(f"time only moves forward; advance by 0 s or more, not {seconds}")
        if not self._is_active:
            raise RuntimeError("this clock is not in use; advance it inside `with manual_clock()`")
        self._passed += round(seconds * 1e9)
        ticker.run_due(by_caller=True)
        flush_couriers()

    def _now_ns(self) -> int:
        return self._origin + self._passed

    def _wall_ns(self) -> int:
        return self._wall_origin + self._passed


@contextlib.contextmanager
def manual_clock() -> Iterator[ManualClock]:
    """Stop asyncmon's time, on every bus and thread. Loops, sleeps and time-outs keep real time."""
    manual = ManualClock()
    previous = clock.now_ns, clock.wall, clock.origin_ns
    gate.run(clock.switch, manual._now_ns, SimpleNamespace(time_ns=manual._wall_ns), manual._origin)
    manual._is_active = True
    try:
        yield manual
    finally:
        manual._is_active = False
        gate.run(clock.switch, *previous)
