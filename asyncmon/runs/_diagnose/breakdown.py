"""Where the time goes: the tree of timers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from asyncmon._events.names import REQUEST_TIMER
from asyncmon._metrics.series.info import DEFAULT_LENGTH
from asyncmon._metrics.series.samples import Path, PathTotals
from asyncmon._metrics.series.stat_names import is_training_step
from asyncmon.runs._diagnose.steps import by_writer
from asyncmon.runs._read.groups import first_start_ns, local_first, seconds_spanned
from asyncmon.runs._read.series import LoggedSeries, Process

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


def breakdown(stats: Sequence[LoggedSeries], is_whole: bool) -> list[Timing]:
    """`is_whole` is false if only some of the run's steps or time were read."""
    timers = [series for series in local_first(stats) if series.kind == "timer"]
    totals = _totals_by_path(timers)
    # Helpers work beside their parent, so they add to the shares and not to the wall time.
    main = [series for series in timers if not series.process.is_helper]
    wall = sum(_wall_time(own, is_whole) for own in by_writer(main)) or seconds_spanned(timers)

    def timing(path: Path) -> Timing:
        own = totals[path]
        parent = totals.get(path[:-1])
        available = wall
        if parent and parent.count:  # a child runs only while its parent waits for some child
            available = parent.total - parent.self_time
        at_once = max(own.total / available, 1.0) if available > _ROUNDING else 1.0
        share = own.total / wall if wall else 0.0
        return Timing(path, own.count, float(own.total), float(own.self_time), share, at_once)

    def largest_first(path: Path) -> list[tuple[float, str]]:
        return [(-totals[path[: depth + 1]].total, name) for depth, name in enumerate(path)]

    return [timing(path) for path in sorted(totals, key=largest_first)]


def _wall_time(timers: Sequence[LoggedSeries], is_whole: bool) -> float:
    """That of their process, untimed stretches too. A training's begins with its first timer."""
    process = timers[0].process
    spanned = seconds_spanned(timers)
    if process.lifetime is None or process.cut is not None or not is_whole:
        return spanned
    before_windows = (first_start_ns(timers) - process.start_ns) / 1e9
    start_up = 0.0
    if any(is_training_step(series.name) for series in timers):
        start_up = max(before_windows, 0)
    if process.start_up is not None:  # the first block may have begun before its window
        start_up = min(start_up, process.start_up)
    until = process.lifetime
    logged_until = before_windows + spanned
    if until - logged_until <= _open_window_of(process):
        until = logged_until  # the blocks since then are in windows that have not closed
    return max(spanned, until - start_up)


def _open_window_of(process: Process) -> float:
    """For how many seconds a block of its may have waited to be logged."""
    if process.end is not None or process.presence is None:
        return 0.0
    return max(process.presence.state.window or 0, DEFAULT_LENGTH / 1e9)


def _totals_by_path(timers: Sequence[LoggedSeries]) -> dict[Path, PathTotals]:
    totals: dict[Path, PathTotals] = {}
    for series in timers:
        for blocks in _paths(series):
            # A parent that never ended, as in a killed process, still gets its row.
            for depth in range(1, len(blocks.path) + 1):
                above = blocks.path[:depth]
                totals.setdefault(above, PathTotals(above, 0, 0, 0))
            totals[blocks.path].add(blocks.count, blocks.total, blocks.self_time)
            ends_in_route = series.name == REQUEST_TIMER and blocks.path[-1] != REQUEST_TIMER
            if ends_in_route and blocks.path[:-1] in totals:
                totals[blocks.path[:-1]].add(blocks.count, blocks.total, 0.0)
    return totals


def _paths(series: LoggedSeries) -> Iterator[PathTotals]:
    """Samples without a path, as from a worker or an older log, count as inside no timer."""
    placed = series.paths.values()
    yield from placed
    count = series.summary.count - sum(blocks.count for blocks in placed)
    if count > 0:
        rest = max(series.summary.sum - sum(blocks.total for blocks in placed), 0.0)
        yield PathTotals((series.name,), count, rest, rest)
