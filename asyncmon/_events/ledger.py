"""What became of each event that a handler accepted."""

from collections.abc import Callable
from dataclasses import dataclass

from asyncmon._runtime import clock
from asyncmon._runtime.complaints import complain
from asyncmon._runtime.tally import Tally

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
    """One bus's drops and failures, by kind and handler. They outlast the handlers."""

    def __init__(self) -> None:
        self.counts: dict[tuple[str, str], Tally] = {}
        self.on_failure: list[Callable[[str, BaseException], None]] = []

    def add(self, kind: str, owner: str, count: int) -> None:
        if (kind, owner) not in self.counts:
            owner = owner if len(self.counts) < _MAX_OWNERS else "others"
            self.counts.setdefault((kind, owner), Tally())
        self.counts[kind, owner].add(count)


class Ledger:
    def __init__(self, owner: str, losses: Losses) -> None:
        self.owner = owner
        self._losses = losses
        self.reset()

    def reset(self) -> None:
        self.accepted, self.delivered = Tally(), Tally()
        self.dropped, self.failed = Tally(), Tally()
        self._quiet_until = {"drop": 0, "failure": 0}
        self._unreported = False

    def statistics(self) -> HandlerStatistics:
        # An event is accepted before it is settled, so with this order pending is never negative.
        settled = self.delivered.value, self.dropped.value, self.failed.value
        accepted = self.accepted.value
        return HandlerStatistics(accepted, *settled, pending=accepted - sum(settled))

    def drop(self, count: int, why: str | None) -> None:
        """Count dropped events. Without a `why`, the drop is expected and goes unreported."""
        self.dropped.add(count)
        if not (count and why):
            return
        self._losses.add("dropped", self.owner, count)
        if self._may_report("drop"):
            complain(f"{self.owner} is dropping events ({self.dropped.value} so far): {why}")

    def fail(self, count: int, error: BaseException) -> None:
        self.failed.add(count)
        self._losses.add("failed", self.owner, count)
        for listener in self._losses.on_failure.copy():
            listener(self.owner, error)
        if self._may_report("failure"):
            complain(f"{self.owner} raised ({self.failed.value} events failed so far)", error)

    def report_totals(self) -> None:
        """Tell what the rate limit held back."""
        if self._unreported:
            self._unreported = False
            totals = self.statistics()
            complain(
                f"{self.owner}: {totals.dropped} dropped and {totals.failed} failed "
                f"of {totals.accepted} events"
            )

    def _may_report(self, kind: str) -> bool:
        now = clock.real_ns()
        if now < self._quiet_until[kind]:
            self._unreported = True
            return False
        self._quiet_until[kind] = now + _REPORT_EVERY_NS
        return True
