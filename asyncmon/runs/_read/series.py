"""What one process logged of one series, in memory that does not grow with the log."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import UNSET

from asyncmon._log import windows as stored
from asyncmon._log.windows import WindowLine
from asyncmon._metrics.series.samples import PathTotals
from asyncmon._summary.numbers import Floats, pack
from asyncmon._summary.summary import EMPTY, Summary, merge, of_arrays
from asyncmon._text.values import SECONDS as TIME_UNITS
from asyncmon.runs._read import curve as rows
from asyncmon.runs._read.attempts import Cut, Trails, evaluations_among
from asyncmon.runs._read.curve import MOST_BINS, Axis, Curve, greatest, least
from asyncmon.runs._read.pile import Columns, Pile
from asyncmon.runs._read.timeline import Timeline
from asyncmon.runs._read.trail import Trail, joined

Labels = tuple[tuple[str, str], ...]
Place = tuple[str, int]  # a file, and a line in it

PASS = "pass"
"""What counts as a label of series whose steps start over."""

# numpy has a high fixed cost for each batch of a series' windows, so a process with few series
# gets larger batches.
_BATCH, _LARGEST_BATCH, _PENDING_IN_PROCESS = 320, 2000, 25_000
RESOURCES = ("process/", "gpu/")
_MOST_PATHS = _MOST_ERROR_KINDS = 1000


@dataclass(eq=False)
class Process:
    """One start event and the lines after it. A log without run events counts as one process."""

    log: str
    on_damage: Callable[[Place, ValueError], None]
    start: dict[str, Any] | None = None
    start_ns: int = 0
    attempt: int = 1
    rank: int | None = None
    end: dict[str, Any] | None = None
    end_ns: int = 0
    end_step: int | None = None
    last_event: tuple[int, int | None] = (0, None)
    """The time and step of its latest event that is no window."""
    series: dict[Any, "LoggedSeries"] = field(default_factory=dict)
    trails: dict[Any, Trail] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=Timeline)
    cut: Cut | None = None
    """What later attempts replace of it."""
    restarts: int = 0
    """Those of its cut's leader, so far."""
    densest: Trail = field(default_factory=lambda: Trail(""))
    """Of its training, so far."""


def trails_of(processes: Iterable[Process]) -> dict[int, Trails]:
    """Those of the program's own names, in each attempt."""
    found: dict[int, dict[str, list[Trail]]] = {}
    for process in processes:
        by_name = found.setdefault(process.attempt, {})
        for trail in process.trails.values():
            if trail.is_followed:
                by_name.setdefault(trail.name, []).append(trail)
    return {
        attempt: {name: joined(trails) for name, trails in by_name.items()}
        for attempt, by_name in found.items()
    }


def training(processes: Sequence[Process]) -> list[Process]:
    """Without the attempts that only evaluated, unless all did."""
    if len({process.attempt for process in processes}) < 2:
        return list(processes)
    evaluations = evaluations_among(trails_of(processes))
    others = [process for process in processes if process.attempt not in evaluations]
    return others or list(processes)


class LoggedSeries:
    """Windows wait in a pile until `settle` adds them to all else. Read it only after that."""

    def __init__(self, process: Process, first: WindowLine, by_step: bool, trail: Trail) -> None:
        self.process = process
        self.trail = trail
        self._pass_name = trail.pass_name()
        self.name, self.unit, self.kind = first.stat, first.unit, stored.kind_of(first)
        self.labels: Labels = tuple(sorted((first.labels or {}).items()))
        self.merged = first.merged
        self.rank = None if first.merged else process.rank if first.rank is None else first.rank
        self.is_time = self.unit in TIME_UNITS and self.kind in ("timer", "samples")
        self.has_rate = self.kind == "counter" or (first.rate is not UNSET and not self.is_time)
        self.is_resource = self.name.startswith(RESOURCES)
        self._by_step = by_step and not self.is_resource

        self._pile, self._batch = Pile(), _BATCH
        self.steps: tuple[float, float] = math.inf, -math.inf
        """The least and the greatest."""
        self.went_back: tuple[int, int] | None = None
        """The first place where time went on and the step fell: from which step, and to which."""
        self.windows = 0
        self.summary = EMPTY
        self.first_ns, self.last_ns, self.last = math.inf, -math.inf, math.nan
        self.curves: dict[Axis, Curve] = {}
        self.errors: Counter[str] = Counter()
        self.paths: dict[tuple[str, ...], PathTotals] = {}
        self.first_nonfinite: tuple[float, int | None] | None = None
        """Its time and step."""
        self.lost_by_rank: dict[int, float] = {}
        """For merged windows: by how much each one's slowest rank exceeded its mean, in all."""
        self.bins: dict[tuple[Axis, float], Summary] | None = None
        """If it is set to a dict: the samples of each bin, by its axis and where it begins."""
        self.kept: list[WindowLine] | None = None
        """If it is set to a list: every window."""
        self._latest = math.nan, math.nan  # the step and time of the last window

    @property
    def pass_name(self) -> str | None:
        """None unless its steps start over."""
        if self.trail.restarts or self.trail.earlier_passes:
            return self._pass_name
        return None

    @property
    def labels_and_pass(self) -> Labels:
        if self.pass_name is None or PASS in dict(self.labels):
            return self.labels
        return *self.labels, (PASS, self.pass_name)

    @property
    def recency(self) -> tuple[int, float]:
        """A sort key. A later attempt's host may have another time."""
        return self.process.attempt, self.last_ns

    def add(self, window: WindowLine, place: Place) -> None:
        nested = self._add_paths(window.paths) if window.paths else 0.0
        try:
            self._pile.add(window, nested, place)
        except ValueError as error:
            self.process.on_damage(place, error)
            return
        if (time_ns := window.time_ns) > self.last_ns:
            self.last_ns = time_ns
        if time_ns < self.first_ns and time_ns:
            self.first_ns = time_ns
        if window.errors or self.merged or window.first_step is not None:
            self._note_details(window)
        if self.kept is not None:
            self.kept.append(window)
        if len(self._pile.places) >= self._batch:
            self.settle()

    def settle(self) -> None:
        if not self._pile.places:
            return
        pile, self._pile = self._pile, Pile()
        whole = list(range(len(pile.places)))
        try:
            summary = pile.merge()
        except ValueError:
            whole = [index for index in whole if self._is_whole(pile, index)]
            summary = pile.merge(whole)
        if whole:
            columns = pile.columns(whole) if len(whole) < len(pile.places) else pile.columns()
            self._add(columns, summary, lambda some: pile.merge([whole[i] for i in some]))

    def _is_whole(self, pile: Pile, index: int) -> bool:
        try:
            pile.merge([index])
        except ValueError as error:
            self.process.on_damage(pile.places[index], error)
            return False
        return True

    def _note_details(self, window: WindowLine) -> None:
        if window.first_step is not None and window.first_step <= (window.step or 0):
            self.steps = min(self.steps[0], window.first_step), self.steps[1]
        for kind, count in (window.errors or {}).items():
            has_room = kind in self.errors or len(self.errors) < _MOST_ERROR_KINDS
            self.errors[kind if has_room else "others"] += count
        if (rank := window.slowest_rank) is not None:
            summary = window.summary
            excess = 0.0 if summary is None else summary.max_over_mean()
            self.lost_by_rank[rank] = self.lost_by_rank.get(rank, 0) + excess

    def _add_paths(self, paths: list[PathTotals]) -> float:
        """Return the time of the timers inside this one."""
        nested = 0.0
        for each in paths:
            nested += each.total - each.self_time
            if (total := self.paths.get(each.path)) is None:
                if len(self.paths) >= _MOST_PATHS or not each.path:
                    continue  # it then counts as a timer inside none
                total = self.paths[each.path] = PathTotals(each.path, 0, 0.0, 0.0)
            total.count += each.count
            total.total += each.total
            total.self_time += each.self_time
        return nested

    def _add(
        self,
        columns: Columns,
        summary: Summary,
        summarise: Callable[[list[int]], Summary],
    ) -> None:
        """`summarise` takes the indexes of some of the windows."""
        steps, times, began = columns.step, columns.end_ns, self.process.start_ns
        # A first window may have opened long before the run began, as at the import.
        starts = np.where(times > began, np.maximum(columns.start_ns, began), columns.start_ns)
        table = _table(columns._replace(start_ns=starts))
        self.windows += len(steps)
        room = _PENDING_IN_PROCESS // len(self.process.series)
        self._batch = min(max(room, _BATCH), _LARGEST_BATCH)
        self.summary = merge([self.summary, summary])
        self.steps = _widened(self.steps, steps)
        if times[latest := -1 - int(times[::-1].argmax())] >= float(self.last_ns):
            self.last = float(columns.last[latest])
        if self.first_nonfinite is None and summary.nonfinite:
            first = np.argmax(table[rows.NONFINITE] > 0)
            step = None if np.isnan(steps[first]) else int(steps[first])
            self.first_nonfinite = float(times[first]), step
        self._note_order(steps, times)
        has_step = ~np.isnan(steps) & self._by_step
        has_time = ~has_step & (times != 0)
        places: list[tuple[Axis, Any, Floats]] = [
            ("step", has_step, steps),
            ("time", has_time, times),
            ("line", ~(has_step | has_time), table[rows.START]),
        ]
        for axis, chosen, at in places:
            if chosen.any():
                table[rows.AT] = at
                self._add_to_curve(axis, table if chosen.all() else table[:, chosen])
                self._add_to_bins(axis, at, chosen, summarise)

    def _note_order(self, steps: Floats, times: Floats) -> None:
        steps, times = np.append(self._latest[0], steps), np.append(self._latest[1], times)
        self._latest = steps[-1], times[-1]
        [back] = np.nonzero((steps[1:] < steps[:-1]) & (times[1:] > times[:-1]))
        if len(back) and self.went_back is None:
            self.went_back = int(steps[back[0]]), int(steps[back[0] + 1])

    def _add_to_curve(self, axis: Axis, table: Floats) -> None:
        if (old := self.curves.get(axis)) is None:
            self.curves[axis] = Curve(table, 1, MOST_BINS)
        else:
            self.curves[axis] = Curve(np.hstack([old.table, table]), old.width, MOST_BINS)

    def _add_to_bins(
        self, axis: Axis, places: Floats, chosen: Any, summarise: Callable[[list[int]], Summary]
    ) -> None:
        if (bins := self.bins) is None:
            return
        width = self.curves[axis].width
        new: dict[float, list[int]] = {}
        for index in np.flatnonzero(chosen).tolist():
            new.setdefault(places[index] // width * width, []).append(index)
        parts = {at: [summarise(indexes)] for at, indexes in new.items()}
        for key in [key for key in bins if key[0] == axis]:
            parts.setdefault(key[1] // width * width, []).append(bins.pop(key))
        bins |= {(axis, at): merge(each) for at, each in parts.items()}


class LoggedField(LoggedSeries):
    """A number in ordinary events, as windows of one sample."""

    def __init__(self, process: Process, first: WindowLine, by_step: bool, trail: Trail) -> None:
        super().__init__(process, first, by_step, trail)
        self._numbers: list[float] = []

    def add_number(self, where: tuple[float, int, int], value: float) -> None:
        """`where` is the event's step or NaN, its time or 0, and its place among the events."""
        self._numbers += where
        self._numbers.append(value)
        if len(self._numbers) >= 4 * self._batch:
            self.settle()

    def settle(self) -> None:
        if not self._numbers:
            return
        numbers, self._numbers = pack(self._numbers).reshape(-1, 4), []
        steps, times, places, values = numbers.T
        self.last_ns = max(self.last_ns, float(times.max()))
        count, zeros = np.isfinite(values).astype(float), np.zeros(len(values))
        x, start = np.where(count, values, np.nan), np.where(times, times, places)
        moments = count, 1 - count, count, x, x, x, zeros, x
        columns = Columns(steps, start, times, *moments, zeros, zeros, zeros)
        whole = of_arrays(values)
        self._add(columns, whole, lambda some: of_arrays(values[some]))
        if self.process.start is not None:  # one process's lines are in order, whatever their times
            self.last = float(x[-1])


def _widened(ends: tuple[float, float], steps: Floats) -> tuple[float, float]:
    if math.isnan(first := least(steps)):
        return ends
    return min(ends[0], int(first)), max(ends[1], int(greatest(steps)))


def _table(columns: Columns) -> Floats:
    """A curve's table with a column for each window, whose places are yet to be set."""
    c = columns
    seconds, total = np.maximum(c.end_ns - c.start_ns, 1) / 1e9, np.where(c.samples > 0, c.sum, 0)
    squares = np.where(c.weight > 0, c.m2 + total * total / c.weight, 0)
    added = [c.samples, c.nonfinite, c.weight, total, squares, total - c.nested, seconds]
    return np.array([*added, c.end_ns, c.min, c.start_ns, c.max, c.end_ns, c.step])


def seconds_spanned(series: Sequence[LoggedSeries]) -> float:
    """From the start of their first window to the end of their last, in each attempt."""
    total = 0.0
    for together in grouped(series, lambda each: each.process.attempt).values():
        starts, ends = [], []
        for each in together:
            for table in (curve.table for curve in each.curves.values()):
                starts.append(least(table[rows.START]))
                ends.append(greatest(table[rows.END]))
                if each.kind == "timer":  # a long block began before the window that it ended in
                    starts.append(least(table[rows.END] - table[rows.MAX] * 1e9))
        total += max(greatest(ends) - least(starts), 0)
    return total / 1e9


def grouped(
    series: Sequence[LoggedSeries], key: Callable[[LoggedSeries], Any]
) -> dict[Any, list[LoggedSeries]]:
    groups: dict[Any, list[LoggedSeries]] = {}
    for each in series:
        groups.setdefault(key(each), []).append(each)
    return groups


def once_each(series: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    """Merged windows repeat the ranks' own. So take the kind with more samples, and never both."""
    chosen = []
    for group in grouped(series, lambda each: (each.name, each.labels)).values():
        local, merged = ([each for each in group if each.merged is kind] for kind in (False, True))
        chosen += max(local, merged, key=lambda kind: (size_of(kind), bool(kind)))
    return chosen


def local_first(series: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    """The processes' own series, and the merged ones of names that have no other."""
    local = {each.name for each in series if not each.merged}
    return [each for each in series if not each.merged or each.name not in local]


def size_of(series: Sequence[LoggedSeries]) -> int:
    return sum(each.summary.count + each.summary.nonfinite for each in series)
