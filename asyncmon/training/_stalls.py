"""Noticing timed blocks that run too long."""

from asyncmon._events.matching import Patterns
from asyncmon._metrics.registry import Registry
from asyncmon._metrics.timer import Timer
from asyncmon.training._alerts import Alert
from asyncmon.training._in_flight import Sighting

STALL_EVENT = "asyncmon.stall"


class StallWatch:
    """Use it inside the alerts' gate. Times are the library's, in nanoseconds."""

    def __init__(self, registry: Registry, limit: int, patterns: Patterns) -> None:
        self._registry, self._limit, self._patterns = registry, limit, patterns
        self._stalled: dict[Timer, tuple[int, Alert]] = {}  # with the start of the stalled use
        self._next_scan: int | None = None

    def check(self, now: int, by_caller: bool) -> None:
        self._report_ends(now, by_caller)
        if self._next_scan is None or now >= self._next_scan:
            self._scan(now, by_caller)

    def shift(self, jump: int) -> None:
        """The clock jumped, and the timers' starts with it."""
        self._next_scan = None
        self._stalled = {
            timer: (start + jump, alert) for timer, (start, alert) in self._stalled.items()
        }

    def stop(self, now: int) -> None:
        self._report_ends(now, by_caller=True)
        while self._stalled:
            self._stalled.popitem()[1][1].abandon()

    def _scan(self, now: int, by_caller: bool) -> None:
        """Walking all stats is costly, so it waits until some block can have reached the limit."""
        self._next_scan = now + self._limit
        for timer in sorted(self._registry.in_flight(), key=lambda timer: timer._start):
            start = timer._start
            if Alert.is_open(timer) or not self._patterns.matches(timer._stat.name):
                continue
            if now - start < self._limit:
                self._next_scan = min(self._next_scan, start + self._limit)
                return
            sighting = Sighting(timer, now - start)
            if _is_running(timer, start):  # else the stack is of whatever came after the block
                alert = Alert(self._registry.router, STALL_EVENT, timer, sighting.context)
                self._stalled[timer] = start, alert
                alert.begin(sighting.fields, by_caller)

    def _report_ends(self, now: int, by_caller: bool) -> None:
        for timer, (start, alert) in list(self._stalled.items()):
            if not _is_running(timer, start):
                del self._stalled[timer]
                if timer._start == start:
                    alert.end(timer._elapsed, by_caller)
                else:  # the timer has been used again, and the block ended before that
                    alert.end((min(timer._start, now) - start) / 1e9, by_caller)
                    self._next_scan = None


def _is_running(timer: Timer, start: int) -> bool:
    return timer in timer._stat._flights and timer._start == start
