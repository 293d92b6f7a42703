"""What became of each event that a handler accepted.

Invariant: an event is counted as accepted before it is counted as delivered, dropped or failed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from asyncmon._events.event import Event
from asyncmon._events.names import DROPPED_EVENT, FAILED_EVENT, LOSS_EVENTS
from asyncmon._runtime import clock, native
from asyncmon._runtime.atomic import AtomicCount
from asyncmon._runtime.warn import warn

_REPORT_EVERY_NS = 10 * 10**9
_MAX_OWNERS = 1000


@dataclass(frozen=True)
class HandlerStatistics:
    """Counts of events. `accepted == delivered + dropped + failed + pending`."""

    accepted: int
    delivered: int
    dropped: int
    failed: int
    pending: int


class Losses:
    """One bus's drops and failures, by event name and handler. They outlast the handlers."""

    def __init__(self, log: Callable[[str, dict[str, object]], None]) -> None:
        self._log = log
        self.on_failure: list[Callable[[str, BaseException], None]] = []
        self.reset()

    def reset(self) -> None:
        self.counts: dict[tuple[str, str], AtomicCount] = {}  # by event name and handler
        self.failed_writes = AtomicCount()
        self._announced: dict[tuple[str, str], int] = {}  # how much of each has been logged
        self._announcing = native.RLock()
        self._quiet_until = 0

    def add(self, name: str, owner: str, count: int) -> None:
        key = name, owner.removeprefix("handler ")
        if key not in self.counts and len(self.counts) >= _MAX_OWNERS:
            key = name, "others"
        total = self.counts.get(key) or self.counts.setdefault(key, AtomicCount())
        total.add(count)

    def announce(self, *, urgent: bool = True) -> None:
        """Log what was lost since the last time, so that a log file knows its own gaps."""
        if not self.counts:
            return
        if not urgent and clock.real_ns() < self._quiet_until:
            return
        announcing = self._announcing  # read once, as a forked child gets a new one
        if not announcing.acquire(blocking=False):
            return
        try:
            self._quiet_until = clock.real_ns() + _REPORT_EVERY_NS
            for key, count in self.counts.copy().items():
                name, handler = key
                total = count.value
                before = self._announced.get(key, 0)
                if total > before:
                    self._announced[key] = total
                    self._log(name, {"handler": handler, "count": total - before})
        finally:
            announcing.release()


class DeliveryCounts:
    """One handler's counts, and the warnings about them. `owner` names it in those."""

    def __init__(self, owner: str, losses: Losses) -> None:
        self.owner = owner
        self.losses = losses
        self.reset()

    def reset(self) -> None:
        self.accepted = AtomicCount()
        self.delivered = AtomicCount()
        self.dropped = AtomicCount()
        self.failed = AtomicCount()
        # Reports of losses that failed in turn. Counted, they would swell the loss that they tell.
        self._withdrawn = AtomicCount()
        self._quiet_until = {"drop": 0, "failure": 0}
        self._unreported = False  # the rate limit has held a warning back

    def statistics(self) -> HandlerStatistics:
        delivered = self.delivered.value
        dropped = self.dropped.value
        failed = self.failed.value
        withdrawn = self._withdrawn.value
        accepted = self.accepted.value - withdrawn  # read last, so that pending is never negative
        pending = accepted - delivered - dropped - failed
        return HandlerStatistics(accepted, delivered, dropped, failed, pending)

    def count_settled(self) -> int:
        """Those in `accepted` that are no longer pending."""
        tallies = self.delivered, self.dropped, self.failed, self._withdrawn
        return sum(tally.value for tally in tallies)

    def drop(self, count: int, why: str | None) -> None:
        """Count dropped events. Without a `why`, the drop is expected and goes unreported."""
        self.dropped.add(count)
        if count and why:
            self.report_drop(count, why)

    def report_drop(self, count: int, why: str) -> None:
        self.losses.add(DROPPED_EVENT, self.owner, count)
        if self._may_report("drop"):
            warn(f"{self.owner} is dropping events ({self.dropped.value} so far): {why}")

    def fail(self, count: int, items: Sequence[object], error: BaseException) -> None:
        """The call that got `items`, which are `count` events, raised."""
        reports = sum(isinstance(item, Event) and item.name in LOSS_EVENTS for item in items)
        self._withdrawn.add(reports)
        self.failed.add(count - reports)
        self.losses.add(FAILED_EVENT, self.owner, count - reports)
        self._report_failure(error, f"({self.failed.value} events failed so far)")

    def fail_in(self, hook: str, error: BaseException) -> None:
        self._report_failure(error, f"in {hook}()")

    def report_totals(self) -> None:
        """Tell what the rate limit held back."""
        if self._unreported:
            self._unreported = False
            totals = self.statistics()
            warn(
                f"{self.owner}: {totals.dropped} dropped and {totals.failed} failed "
                f"of {totals.accepted} events"
            )

    def hold_back_drops(self) -> None:
        """Leave the next drops to `report_unhandled`."""
        self._quiet_until["drop"] = clock.real_ns() + _REPORT_EVERY_NS

    def report_unhandled(self) -> None:
        """`report_totals`, for a handler that was given up, perhaps in the middle of a call."""
        self._unreported = False
        totals = self.statistics()
        warn(
            f"{self.owner} was unregistered before it had caught up, so "
            f"{totals.accepted - totals.delivered} of {totals.accepted} events are not handled: "
            f"{totals.dropped} dropped, {totals.failed} failed, and {totals.pending} in a call "
            "that has not returned"
        )

    def _report_failure(self, error: BaseException, detail: str) -> None:
        for listener in self.losses.on_failure.copy():
            listener(self.owner, error)
        if self._may_report("failure"):
            warn(f"{self.owner} raised {detail}", error)

    def _may_report(self, kind: str) -> bool:
        now = clock.real_ns()
        if now < self._quiet_until[kind]:
            self._unreported = True
            return False
        self._quiet_until[kind] = now + _REPORT_EVERY_NS
        return True
