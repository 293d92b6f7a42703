"""What one process logged of one series, in memory that does not grow with the log."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import UNSET

from asyncmon._log import windows as stored
from asyncmon._log.windows import Window
from asyncmon._metrics import summary_data
from asyncmon._metrics.aggregation import SECONDS as TIME_UNITS
from asyncmon._metrics.numbers import Floats, pack
from asyncmon._metrics.samples import PathTotals
from asyncmon._metrics.summary_data import SummaryData
from asyncmon.runs import _curve as rows
from asyncmon.runs._curve import MOST_BINS, Axis, Curve, greatest, least

Labels = tuple[tuple[str, str], ...]

_RESOURCES = ("process/", "gpu/")
_MOST_PATHS = _MOST_ERROR_KINDS = 1000


@dataclass(eq=False)
class Process:
    """One start event and the lines after it. A log without run events counts as one process."""

    log: str
    on_damage: Callable[[Window, ValueError], None]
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


class LoggedSeries:
    """Windows wait in `pending`, and `settle` adds them to all else. Read it only after that."""

    def __init__(self, process: Process, first: Window, by_step: bool) -> None:
        self.process = process
        self.name, self.unit, self.kind = first.stat, first.unit, stored.kind_of(first)
        self.labels: Labels = tuple(sorted((first.labels or {}).items()))
        self.merged = first.merged
        self.rank = None if first.merged else process.rank if first.rank is None else first.rank
        self.is_time = self.unit in TIME_UNITS and self.kind in ("timer", "samples")
        self.has_rate = self.kind == "counter" or (first.rate is not UNSET and not self.is_time)
        self.is_resource = self.name.startswith(_RESOURCES)
        self._by_step = by_step and not self.is_resource

        self.pending: list[Any] = []
        self.repeated: list[tuple[float, float]] = []
        """The ranges of steps that later attempts ran again, whose windows are left out."""
        self.steps: tuple[float, float] = math.inf, -math.inf
        """The first and last step of all its windows, also of those left out."""
        self.kept_steps = self.times = self.steps
        """The first and last step and time of those that count."""
        self.went_back: tuple[int, int] | None = None
        """The first place where time went on and the step fell: from which step, and to which."""
        self.windows = self.left_out = 0
        self.summary = summary_data.EMPTY
        self.last_ns, self.last = -math.inf, math.nan
        self.curves: dict[Axis, Curve] = {}
        self.errors: Counter[str] = Counter()
        self.paths: dict[tuple[str, ...], PathTotals] = {}
        self.first_nonfinite: tuple[float, int | None] | None = None
        """Its time and step."""
        self.lost_by_rank: dict[int, float] = {}
        """For merged windows: by how much each one's slowest rank exceeded its mean, in all."""
        self.bins: dict[tuple[Axis, float], SummaryData] | None = None
        """If it is set to a dict: the samples of each bin, by its axis and where it begins."""
        self.kept: list[Window] | None = None
        """If it is set to a list: every window."""
        self._latest = math.nan, math.nan  # the step and time of the last window

    def settle(self) -> None:
        windows: list[Window] = self.pending
        self.pending = []
        counts = self._counts(pack([math.nan if w.step is None else w.step for w in windows]))
        if not counts.all():
            windows = [windows[index] for index in np.flatnonzero(counts)]
        try:
            summary = stored.merge(windows)
        except ValueError:
            windows = list(filter(self._is_whole, windows))
            summary = stored.merge(windows)
        if not windows:
            return
        table, lasts = _table(windows)
        self._note_details(windows, table)
        self._add(table, lasts, summary, lambda some: stored.merge([windows[i] for i in some]))
        if times := list(filter(None, [each.time_ns for each in windows])):  # exact, unlike floats
            self.times = min(self.times[0], min(times)), max(self.times[1], max(times))
        if self.kept is not None:
            self.kept += windows

    def _counts(self, steps: Floats) -> Any:
        """For each step, whether no later attempt ran it again."""
        self.steps, counts = _widened(self.steps, steps), np.ones(len(steps), bool)
        for first, last in self.repeated:
            counts &= ~((first <= steps) & (steps <= last))
        self.left_out += len(steps) - int(counts.sum())
        return counts

    def _is_whole(self, window: Window) -> bool:
        try:
            stored.merge([window])
        except ValueError as error:
            self.process.on_damage(window, error)
            return False
        return True

    def _note_details(self, windows: list[Window], table: Floats) -> None:
        if self.kind == "timer":
            self._add_paths(windows, table)
        for errors in [each.errors for each in windows if each.errors]:
            for kind, count in errors.items():
                has_room = kind in self.errors or len(self.errors) < _MOST_ERROR_KINDS
                self.errors[kind if has_room else "others"] += count
        if self.merged:
            excess = np.nan_to_num(table[rows.MAX] - table[rows.SUM] / table[rows.WEIGHT])
            for window, seconds in zip(windows, excess.tolist(), strict=True):
                if (rank := window.slowest_rank) is not None:
                    self.lost_by_rank[rank] = self.lost_by_rank.get(rank, 0) + seconds

    def _add_paths(self, windows: list[Window], table: Floats) -> None:
        totals, nested = self.paths, [0.0] * len(windows)
        for index, window in enumerate(windows):
            for each in window.paths or ():
                nested[index] += each.total - each.self_time
                if (total := totals.get(each.path)) is None:
                    if len(totals) >= _MOST_PATHS or not each.path:
                        continue  # it then counts as a timer inside none
                    total = totals[each.path] = PathTotals(each.path, 0, 0.0, 0.0)
                total.count += each.count
                total.total += each.total
                total.self_time += each.self_time
        table[rows.SELF_TIME] -= nested

    def _add(
        self,
        table: Floats,
        lasts: Floats,
        summary: SummaryData,
        summarise: Callable[[list[int]], SummaryData],
    ) -> None:
        """`table` has a column for each window, and `summarise` takes the indexes of some."""
        steps, times = table[rows.STEP], table[rows.END]
        self.windows += len(steps)
        self.summary = summary_data.merge([self.summary, summary])
        self.kept_steps = _widened(self.kept_steps, steps)
        if times[latest := -1 - int(times[::-1].argmax())] >= self.last_ns:
            self.last_ns, self.last = float(times[latest]), float(lasts[latest])
        if self.first_nonfinite is None and summary.nonfinite:
            first = np.argmax(table[rows.NONFINITE] > 0)
            step = None if np.isnan(steps[first]) else int(steps[first])
            self.first_nonfinite = float(times[first]), step
        if self.process.start is None:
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
                self._add_to_curve(axis, table[:, chosen])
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
        self, axis: Axis, places: Floats, chosen: Any, summarise: Callable[[list[int]], SummaryData]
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
        bins |= {(axis, at): summary_data.merge(each) for at, each in parts.items()}


class LoggedField(LoggedSeries):
    """A number in ordinary events, as windows of one sample.

    `pending` has four numbers for each: its step or NaN, its time or 0, its place among the
    events, and its value.
    """

    def settle(self) -> None:
        samples, self.pending = pack(self.pending).reshape(-1, 4).T, []
        steps, times, places, values = samples[:, self._counts(samples[0])]
        if len(values):
            count = np.isfinite(values).astype(float)
            finite, start = np.where(count, values, np.nan), np.where(times, times, places)
            table = _columns(steps, start, times, count, 1 - count, count, *[finite] * 3, 0 * count)
            whole = summary_data.of_arrays(values)
            self._add(table, finite, whole, lambda some: summary_data.of_arrays(values[some]))


def _widened(ends: tuple[float, float], steps: Floats) -> tuple[float, float]:
    if math.isnan(first := least(steps)):
        return ends
    return min(ends[0], int(first)), max(ends[1], int(greatest(steps)))


def _table(windows: Sequence[Window]) -> tuple[Floats, Floats]:
    """A curve's table with a column for each window, and each one's last sample."""
    flat: list[Any] = []
    nan = math.nan
    for each in windows:
        step = nan if each.step is None else each.step
        if (s := each.summary) is None:
            one = each.sample
            flat += step, each.start_ns, each.time_ns, 1.0, 0.0, 1.0, one, one, one, 0.0, one
        else:
            weight = s.count if s.weight is None else s.weight
            flat += step, each.start_ns, each.time_ns, s.count, s.nonfinite
            flat += weight, s.sum, s.min, s.max, s.m2, s.last
    *fields, lasts = pack(flat).reshape(-1, 11).T
    table = _columns(*fields)
    if windows[0].kind == "gauge":  # a lone sample was held for the whole window
        held = np.array([each.summary is None for each in windows])
        table[[rows.WEIGHT, rows.SUM, rows.SQUARES]] *= np.where(held, table[rows.SECONDS], 1)
    return table, lasts


def _columns(*fields: Floats) -> Floats:
    """A curve's table, whose places are yet to be set."""
    steps, start, end, count, nonfinite, weight, total, low, high, m2 = fields
    seconds = np.maximum(end - start, 1) / 1e9
    total = np.where(count > 0, total, 0)
    squares = np.where(weight > 0, m2 + total * total / weight, 0)
    added = [count, nonfinite, weight, total, squares, total, seconds]
    return np.array([*added, end, low, start, high, end, steps])


def seconds_spanned(series: Sequence[LoggedSeries]) -> float:
    """From the start of their first window to the end of their last, in each attempt."""
    total = 0.0
    for together in grouped(series, lambda each: each.process.attempt).values():
        table = Curve.join(curve for each in together for curve in each.curves.values()).table
        total += max(greatest(table[rows.END]) - least(table[rows.START]), 0)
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
