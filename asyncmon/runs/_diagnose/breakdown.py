"""Where the time goes: the tree of timers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from asyncmon._metrics.series.samples import PathTotals
from asyncmon.runs._read.series import LoggedSeries, grouped, local_first, seconds_spanned

Path = tuple[str, ...]

_ROUNDING = 1e-9


@dataclass(frozen=True)
class Timing:
    """A timer's blocks inside the same timers, over all labels and processes. In seconds."""

    __module__ = "asyncmon.runs"

    path: tuple[str, ...]
    """The names of the timers that it ran inside, outermost first, and then its own."""
    count: int
    total: float
    self_time: float
    """The time in which none of the timers inside it ran."""
    share: float
    """`total` over the processes' wall time. It passes 1 if many blocks ran at once."""
    concurrency: float
    """How many of its blocks ran at once on average, at the least, within one parent block."""


def breakdown(stats: Sequence[LoggedSeries]) -> list[Timing]:
    timers = [each for each in local_first(stats) if each.kind == "timer"]
    totals: dict[Path, PathTotals] = {}
    for series in timers:
        for each in _paths(series):
            # A parent that never ended, as in a killed process, still gets its row.
            for depth in range(1, len(each.path) + 1):
                total = totals.setdefault(each.path[:depth], PathTotals(each.path[:depth], 0, 0, 0))
            total.count += each.count
            total.total += each.total
            total.self_time += each.self_time
    writers = grouped(timers, lambda each: (each.process, each.rank)).values()
    wall = sum(map(seconds_spanned, writers))

    def timing(path: Path) -> Timing:
        own, parent = totals[path], totals.get(path[:-1])
        # A child runs only while its parent waits for some child.
        available = parent.total - parent.self_time if parent and parent.count else wall
        at_once = max(own.total / available, 1.0) if available > _ROUNDING else 1.0
        share = own.total / wall if wall else 0.0
        return Timing(path, own.count, float(own.total), float(own.self_time), share, at_once)

    def largest_first(path: Path) -> list[tuple[float, str]]:
        return [(-totals[path[: depth + 1]].total, name) for depth, name in enumerate(path)]

    return [timing(path) for path in sorted(totals, key=largest_first)]


def _paths(series: LoggedSeries) -> Iterator[PathTotals]:
    """Samples without a path, as from a worker or an older log, count as inside no timer."""
    yield from series.paths.values()
    if (count := series.summary.count - sum(each.count for each in series.paths.values())) > 0:
        rest = max(series.summary.sum - sum(each.total for each in series.paths.values()), 0.0)
        yield PathTotals((series.name,), count, rest, rest)
