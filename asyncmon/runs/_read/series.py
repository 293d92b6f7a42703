"""A logged process and its series, in memory that does not grow with the log."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import UNSET

from asyncmon._events.names import LOGGER_LABEL, LOGGERS
from asyncmon._log.format import typed
from asyncmon._log.lines import FileAndLine
from asyncmon._log.windows import WindowLine, kind_of
from asyncmon._metrics.series.labels import LabelKey
from asyncmon._metrics.series.samples import PathTotals
from asyncmon._metrics.series.stat_names import is_training_step
from asyncmon._numpy import Floats
from asyncmon._state.format import Death
from asyncmon._state.presence import Presence
from asyncmon._summary.summary import EMPTY, Summary, merge
from asyncmon._text.values import SECONDS
from asyncmon.runs._read import curve
from asyncmon.runs._read.attempts import Cut
from asyncmon.runs._read.curve import MOST_BINS, Axis, Curve, greatest, least
from asyncmon.runs._read.pile import Columns, Pile
from asyncmon.runs._read.stacks import Samples
from asyncmon.runs._read.step_counts import StepCounts
from asyncmon.runs._read.timeline import Timeline
from asyncmon.runs._read.trail import Trail

PASS = "pass"
"""What counts as a label of series whose steps start over."""
_LONGEST_LIFE = 1e12  # seconds; more is damage
RESOURCES = ("process/", "gpu/")
"""How the names of the resources' series begin."""

# numpy has a high fixed cost for each batch of a series' windows, so a process with few series
# gets larger batches.
_SMALLEST_BATCH = 320
_LARGEST_BATCH = 2000
_PENDING_IN_PROCESS = 25_000

_MOST_PATHS = 1000
_MOST_ERROR_KINDS = 1000


@dataclass(eq=False)
class Process:
    """One start event and the lines after it. A log without run events counts as one process."""

    log: str
    on_damage: Callable[[FileAndLine, ValueError], None]
    start: dict[str, Any] | None = None
    """The data of its start event."""
    start_ns: int = 0
    attempt: int = 1
    rank: int | None = None
    end: dict[str, Any] | None = None
    """The data of its end event."""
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
    """The trail of its training that has the most points so far."""
    samples: Samples = field(default_factory=Samples)
    """Of its stacks."""
    only_stacks: bool = False
    """Whether it is a child that has recorded nothing, and so has no stats to lose."""
    cut_off: int = 0
    """If it stands for many children in turn: how many of the earlier ones have no end event."""
    cut_stacks: int = 0
    """Likewise, of those that had only stacks."""
    unseen: str | None = None
    """Which steps of its torch loop were not seen: "all", or those of a "graph" or "threads"."""
    presence: Presence | None = None
    """Its state, and whether it is still there."""
    lost: Presence | None = None
    """If it stands for many children in turn: the state of an earlier one that has died."""
    has_lock: bool = False
    """Whether something holds the lock of its state's file, readable or not."""
    crash: Death | None = None
    step_counts: StepCounts = field(default_factory=StepCounts)
    """Of a log without run events."""

    @property
    def is_running(self) -> bool:
        if self.presence is None or self.presence.sign == "ended":  # it may be leaving
            return self.end is None and self.has_lock
        return self.end is None and self.presence.is_alive

    @property
    def lifetime(self) -> float | None:
        """In seconds, up to its end or its state, by a clock that nobody sets."""
        if self.end is not None:
            seconds = typed(self.end, "duration", float)
            return seconds if seconds is not None and 0 <= seconds < _LONGEST_LIFE else None
        return None if self.presence is None else self.presence.state.seconds

    @property
    def start_up(self) -> float | None:
        """A training's seconds before its first timed block, if its end or its state says."""
        if self.end is not None:
            seconds = typed(self.end, "start_up", float)
        else:
            seconds = None if self.presence is None else self.presence.state.start_up
        return seconds if seconds is not None and 0 <= seconds <= (self.lifetime or 0) else None

    @property
    def has_failed(self) -> bool:
        return (self.end or {}).get("status") == "failed"

    @property
    def is_child(self) -> bool:
        """Whether it descends from a tracked process, and is no rank."""
        return self.start is not None and "parent" in self.start and self.rank is None

    @property
    def is_helper(self) -> bool:
        """Whether it is a child that does not train, such as the worker of a pool or a loader."""
        return self.is_child and not any(map(_times_steps, self.trails.values()))


def _times_steps(trail: Trail) -> bool:
    return trail.kind == "timer" and is_training_step(trail.name)


class LoggedSeries:
    """One process's windows of one series, as a summary and a curve.

    Windows wait in a pile until `settle` adds them to all else. Read it only after that.
    """

    def __init__(self, process: Process, first: WindowLine, by_step: bool, trail: Trail) -> None:
        self.process = process
        self.trail = trail
        self._pass_name = trail.pass_name()
        self.name = first.stat
        self.unit = first.unit
        self.kind = kind_of(first)
        labels = first.labels or {}
        self.labels: LabelKey = tuple(sorted(labels.items()))
        self.merged = first.merged
        self.rank: int | None = None
        if not first.merged:
            self.rank = process.rank if first.rank is None else first.rank
        self.is_time = self.unit in SECONDS and self.kind in ("timer", "samples")
        self.has_rate = self.kind == "counter" or (first.rate is not UNSET and not self.is_time)
        self.is_resource = self.name.startswith(RESOURCES)
        self.has_own_steps = labels.get(LOGGER_LABEL, "").startswith(LOGGERS)
        """Whether it is one of a script's scalars, whose steps need not be the loop's."""
        self._by_step = by_step and not self.is_resource

        self._pile = Pile()
        self._batch = _SMALLEST_BATCH  # how many windows may wait
        self.steps: tuple[float, float] = math.inf, -math.inf
        """The least and the greatest."""
        self.went_back: tuple[int, int] | None = None
        """The first place where time went on and the step fell: from which step, and to which."""
        self.windows = 0
        self.summary = EMPTY
        self.first_ns = math.inf
        self.last_ns = -math.inf
        self.last = math.nan
        """The last sample of its latest window."""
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
        self._previous_step = math.nan  # of the last window that has settled
        self._previous_ns = math.nan

    @property
    def pass_name(self) -> str | None:
        """None unless its steps start over."""
        if self.trail.restarts or self.trail.earlier_passes:
            return self._pass_name
        return None

    @property
    def labels_and_pass(self) -> LabelKey:
        if self.pass_name is None or PASS in dict(self.labels):
            return self.labels
        return *self.labels, (PASS, self.pass_name)

    @property
    def recency(self) -> tuple[int, float]:
        """A sort key. A later attempt's host may have another time."""
        return self.process.attempt, self.last_ns

    def add(self, window: WindowLine, place: FileAndLine) -> None:
        nested = self._add_paths(window.paths) if window.paths else 0.0
        try:
            self._pile.add(window, nested, place)
        except ValueError as error:
            self.process.on_damage(place, error)
            return
        time_ns = window.time_ns
        if time_ns > self.last_ns:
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
        pile = self._pile
        self._pile = Pile()
        sound = list(range(len(pile.places)))
        try:
            summary = pile.merge()
            columns = pile.columns()
        except ValueError:
            sound = [index for index in sound if self._check_window(pile, index)]
            summary = pile.merge(sound)
            columns = pile.columns(sound)

        def summarise(some: list[int]) -> Summary:
            return pile.merge([sound[index] for index in some])

        if sound:
            self._add(columns, summary, summarise)

    def _check_window(self, pile: Pile, index: int) -> bool:
        """Whether it is sound. If not, the process's log is told."""
        try:
            pile.merge([index])
        except ValueError as error:
            self.process.on_damage(pile.places[index], error)
            return False
        return True

    def _note_details(self, window: WindowLine) -> None:
        if window.first_step is not None and window.first_step <= (window.step or 0):
            first, last = self.steps
            self.steps = (min(first, window.first_step), last)
        for kind, count in (window.errors or {}).items():
            has_room = kind in self.errors or len(self.errors) < _MOST_ERROR_KINDS
            self.errors[kind if has_room else "others"] += count
        rank = window.slowest_rank
        if rank is not None:
            summary = window.summary
            excess = 0.0 if summary is None else summary.max_over_mean()
            self.lost_by_rank[rank] = self.lost_by_rank.get(rank, 0) + excess

    def _add_paths(self, paths: list[PathTotals]) -> float:
        """Add a window's paths, and return the time of the timers inside this one."""
        nested = 0.0
        for logged in paths:
            nested += logged.total - logged.self_time
            known = self.paths.get(logged.path)
            if known is None:
                if len(self.paths) >= _MOST_PATHS or not logged.path:
                    continue  # it then counts as a timer inside none
                known = PathTotals(logged.path, 0, 0.0, 0.0)
                self.paths[logged.path] = known
            known.add(logged.count, logged.total, logged.self_time)
        return nested

    def _add(
        self,
        columns: Columns,
        summary: Summary,
        summarise: Callable[[list[int]], Summary],
    ) -> None:
        """Add a batch of windows. `summarise` takes the indexes of some of them."""
        self.windows += len(columns.step)
        self.summary = merge([self.summary, summary])
        self.steps = _widened(self.steps, columns.step)
        self._note_last(columns)
        if summary.nonfinite and self.first_nonfinite is None:
            self._note_first_nonfinite(columns)
        self._note_order(columns)
        self._add_along_axes(columns, summarise)
        room = _PENDING_IN_PROCESS // len(self.process.series)
        self._batch = min(max(room, _SMALLEST_BATCH), _LARGEST_BATCH)

    def _note_last(self, columns: Columns) -> None:
        times = columns.end_ns
        latest = -1 - int(times[::-1].argmax())  # of several with that time, the last
        if times[latest] >= float(self.last_ns):
            self.last = float(columns.last[latest])

    def _note_first_nonfinite(self, columns: Columns) -> None:
        first = np.argmax(columns.nonfinite > 0)
        time_ns = float(columns.end_ns[first])
        step = columns.step[first]
        self.first_nonfinite = (time_ns, None if np.isnan(step) else int(step))

    def _note_order(self, columns: Columns) -> None:
        steps = np.append(self._previous_step, columns.step)
        times = np.append(self._previous_ns, columns.end_ns)
        self._previous_step = steps[-1]
        self._previous_ns = times[-1]
        step_fell = steps[1:] < steps[:-1]
        time_went_on = times[1:] > times[:-1]
        falls = np.flatnonzero(step_fell & time_went_on)
        if len(falls) and self.went_back is None:
            first = falls[0]
            self.went_back = (int(steps[first]), int(steps[first + 1]))

    def _add_along_axes(self, columns: Columns, summarise: Callable[[list[int]], Summary]) -> None:
        """Put each window at its step, or else at its time, or else at its place in the log."""
        table = curve.table_of(columns, self.process.start_ns)
        has_step = ~np.isnan(columns.step) & self._by_step
        has_time = ~has_step & (columns.end_ns != 0)
        axes: list[tuple[Axis, Any, Floats]] = [
            ("step", has_step, columns.step),
            ("time", has_time, columns.end_ns),
            ("line", ~(has_step | has_time), table[curve.START]),
        ]
        for axis, chosen, places in axes:
            if chosen.any():
                table[curve.AT] = places
                self._add_to_curve(axis, table if chosen.all() else table[:, chosen])
                self._add_to_bins(axis, places, chosen, summarise)

    def _add_to_curve(self, axis: Axis, table: Floats) -> None:
        old = self.curves.get(axis)
        if old is None:
            self.curves[axis] = Curve(table, 1, MOST_BINS)
        else:
            self.curves[axis] = Curve(np.hstack([old.table, table]), old.width, MOST_BINS)

    def _add_to_bins(
        self, axis: Axis, places: Floats, chosen: Any, summarise: Callable[[list[int]], Summary]
    ) -> None:
        if self.bins is None:
            return
        width = self.curves[axis].width
        new: dict[float, list[int]] = {}
        for index in np.flatnonzero(chosen).tolist():
            edge = places[index] // width * width
            new.setdefault(edge, []).append(index)
        parts = {edge: [summarise(indexes)] for edge, indexes in new.items()}
        # The curve's bins may have grown wider, so the old ones are sorted in again.
        old_edges = [edge for bin_axis, edge in self.bins if bin_axis == axis]
        for old_edge in old_edges:
            edge = old_edge // width * width
            parts.setdefault(edge, []).append(self.bins.pop((axis, old_edge)))
        for edge, summaries in parts.items():
            self.bins[axis, edge] = merge(summaries)


def _widened(ends: tuple[float, float], steps: Floats) -> tuple[float, float]:
    if math.isnan(lowest := least(steps)):
        return ends
    first, last = ends
    return min(first, int(lowest)), max(last, int(greatest(steps)))
