"""Noticing timed blocks that run too long."""

import functools
from typing import Any

from asyncmon._core import Core
from asyncmon._events.matching import Patterns
from asyncmon._events.names import STALL_EVENT
from asyncmon._metrics.timers.flights import Flight
from asyncmon._probes.alerts import Alert
from asyncmon._probes.in_flight import Snapshot
from asyncmon._runtime.suspensions import ran_ns


class StallWatch:
    """Reports each matching block that reaches the limit, and then its end.

    Use it under the alerts' lock. Times are the library's, in nanoseconds.
    """

    def __init__(self, core: Core, limit: int, patterns: Patterns) -> None:
        self._core = core
        self._limit = limit
        self._patterns = patterns
        self._stalled: dict[Flight, Alert] = {}
        self._next_scan: int | None = None  # None is at the next check

    def check(self, now: int) -> None:
        self._report_ends()
        if self._next_scan is None or now >= self._next_scan:
            self._scan(now)

    def shift(self, jump: int) -> None:
        """Follow a jump of the clock, which has moved the timers' starts too."""
        self._next_scan = None
        stalled = self._stalled.items()
        self._stalled = {
            flight._replace(start=flight.start + jump): alert for flight, alert in stalled
        }

    def stop(self) -> None:
        self._report_ends()
        while self._stalled:
            _, alert = self._stalled.popitem()
            alert.abandon()

    def _scan(self, now: int) -> None:
        """Report new stalls. It is costly, so the next scan waits until there can be another."""
        self._next_scan = now + self._limit
        for flight in self._core.in_flight():
            if Alert.is_open(flight.timer) or not self._patterns.matches(flight.name):
                continue
            age = ran_ns(flight.start, now)
            if (left := self._limit - age) > 0:
                self._next_scan = min(self._next_scan, now + left)
                return  # the others are younger still
            snapshot = Snapshot(flight, age)
            if flight.is_running():  # else the stack is of whatever came after the block
                alert = Alert(self._core, STALL_EVENT, flight.timer, snapshot.context)
                self._stalled[flight] = alert
                is_tentative = flight.timer is self._core.steps.open_ended
                alert.begin(functools.partial(_fields_of, snapshot, is_tentative))

    def _report_ends(self) -> None:
        for flight, alert in list(self._stalled.items()):
            if not flight.is_running():
                del self._stalled[flight]
                end = flight.start + round(flight.seconds() * 1e9)
                alert.end(max(ran_ns(flight.start, end), self._limit) / 1e9)
                self._next_scan = None  # its timer may be in use again


def _fields_of(snapshot: Snapshot, is_tentative: bool) -> dict[str, Any]:
    fields = snapshot.fields()
    if is_tentative:
        fields["is_tentative"] = True
    return fields
