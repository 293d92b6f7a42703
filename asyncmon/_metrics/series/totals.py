"""Everything that a bus's series recorded since some moment, whatever their windows.

Invariant: a sample that has left its cell's buffer is either in its total's `recent` list, or in
that total's settled parts for every tap that was open. All changes are made under the cells' lock.
"""

from dataclasses import dataclass, field

from asyncmon._events.names import OVERFLOW_STAT
from asyncmon._metrics.series.info import Key, SeriesInfo
from asyncmon._metrics.series.samples import Part, joined
from asyncmon._runtime import clock
from asyncmon._summary.aggregation import Aggregations, Kind
from asyncmon._summary.summary import Summary

MAX_SERIES = 100_000

CUMULATIVE = "cumulative"  # the tap behind `collect()`, which is always open


@dataclass(frozen=True)
class Series:
    """One name and set of labels, from `collect()`. `summary` covers all since `start_ns`.

    `kind` is "samples", "timer", "counter" or "gauge". `value` is a counter's total or a gauge's
    value now. `errors` has how many of a timer's blocks raised, by the exception's type.
    """

    __module__ = "asyncmon"

    name: str
    labels: dict[str, str]
    summary: Summary
    start_ns: int
    unit: str | None = None
    timed: bool = False
    in_flight: int = 0
    kind: Kind = "samples"
    value: float | None = None
    errors: dict[str, int] = field(default_factory=dict)
    aggregations: Aggregations = ()


def overflow_name(kind: Kind) -> str:
    return OVERFLOW_STAT if kind in ("samples", "timer") else f"{OVERFLOW_STAT}.{kind}"


class Total:
    """All that a series has recorded. It is no `Stat`'s, so deleting one does not lower it."""

    __slots__ = ("_settled", "_taps", "info", "recent", "start_ns")

    def __init__(self, info: SeriesInfo, taps: list[object]) -> None:
        self.info = info
        self.start_ns = clock.wall_ns()
        self.recent: list[Part] = []  # cells extend it
        self._taps = taps  # those that are open; all of a bus's totals share the list
        self._settled: dict[object, list[Part]] = {}  # by tap

    def settle(self) -> None:
        """Move the recent samples to each open tap."""
        has_closed_taps = len(self._settled) > len(self._taps)
        if self.recent or has_closed_taps:
            self._settled = {
                tap: joined(self._settled.get(tap, []), self.recent) for tap in self._taps
            }
            del self.recent[:]

    def parts(self, tap: object) -> list[Part]:
        return self._settled.get(tap, []) + self.recent

    def take(self, tap: object) -> list[Part]:
        self.settle()
        return self._settled.pop(tap, [])


class Totals:
    """One bus's totals, and the taps that are open on them."""

    def __init__(self) -> None:
        self.taps: list[object] = [CUMULATIVE]
        self.by_key: dict[Key, Total] = {}

    def close_tap(self, tap: object) -> None:
        self.taps[:] = [other for other in self.taps if other is not tap]

    def of(self, info: SeriesInfo) -> Total:
        if (total := self.by_key.get(info.key)) is not None:
            return total
        if len(self.by_key) >= MAX_SERIES and info.name != overflow_name(info.kind):
            kind: Kind = "samples" if info.kind == "timer" else info.kind
            return self.of(SeriesInfo(overflow_name(kind), kind=kind))
        return self.by_key.setdefault(info.key, Total(info, self.taps))
