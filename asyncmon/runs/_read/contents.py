"""All that is known of one run, gathered a line at a time in bounded memory."""

import math
from collections import Counter
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.names import (
    BENCH_EVENTS,
    LOSS_EVENTS,
    MISSING_RANKS,
    RUN_END,
    RUN_START,
    STAT_EVENT,
    WATCHDOG_EVENTS,
)
from asyncmon._log.format import typed
from asyncmon._log.windows import WindowLine, kind_of
from asyncmon._metrics.series.stat_names import is_evaluation
from asyncmon.runs._read.attempts import Cut, cuts_of
from asyncmon.runs._read.incidents import MOST, Incidents, has_room
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import RESOURCES, LoggedField, LoggedSeries, Process, trails_of
from asyncmon.runs._read.trail import Trail

Moment = tuple[float, int, int]  # of an event, as `LoggedField` takes it

MOST_SERIES = 50_000
# What is replaced or not selected has trails too, and so have events.
_MOST_TRAILS = 4 * MOST_SERIES
_MOST_NAMES = 4 * MOST
# Numbers that name something, and measure nothing.
_NOT_MEASURES = frozenset(
    {"step", "global_step", "_step", "id", "pid", "process", "thread", "lineno", "level_number"}
)
_NONFINITE = frozenset({"NaN", "Infinity", "-Infinity"})  # as `StructlogSink` spells them
_MAX_DEPTH = 4
_NOT_THE_PROGRAMS = (*RESOURCES, "asyncmon.")  # every attempt has these
_OF_NO_STEP = frozenset({RUN_START, RUN_END, *LOSS_EVENTS})


class Contents:
    """`cuts` come from an earlier look at the same logs. `is_stale` tells if they were wrong."""

    def __init__(self, run_id: str | None, selection: Selection, cuts: dict[int, Cut]) -> None:
        self.run_id = run_id
        self.selection = selection
        self.cuts = cuts
        self.attempts: set[int] = set()
        """Also those that are not selected."""
        self.processes: list[Process] = []
        self.logs: list[str] = []
        self.notes: list[str] = []
        """Sentences on what its logs lack."""
        self.left_out: Counter[str] = Counter()
        self.incidents = Incidents(self.left_out)
        self.missing_ranks: set[int] = set()
        self.events: dict[str, int] = {}
        self.event_count = 0
        self.times, self.steps = [math.inf, -math.inf], [math.inf, -math.inf]
        """The least and the greatest among the events. Each series knows its own."""
        self._series: dict[str, list[LoggedSeries]] = {"stats": [], "fields": []}
        self._names: dict[str, set[str]] = {"stats": set(), "fields": set()}
        self._trail_names: set[str] = set()
        self._trail_count = 0

    def stats(self) -> list[LoggedSeries]:
        return [each for each in self._series["stats"] if each.windows]

    def fields(self) -> list[LoggedSeries]:
        """The numbers in ordinary events, each as a series of windows of one sample."""
        return [each for each in self._series["fields"] if each.windows]

    def abandoned(self) -> int:
        """How many windows were left out because a later attempt ran their steps again."""
        return sum(t.replaced for process in self.processes for t in process.trails.values())

    def add_window(self, process: Process, window: WindowLine, place: tuple[str, int]) -> None:
        labels = window.labels and tuple(window.labels.items())
        key: Any = window.stat, labels, window.rank, window.merged
        trail = process.trails.get(key) or self._new_trail(
            process, key, window.stat, kind_of(window)
        )
        step = window.step
        selection = self.selection
        is_covered = not selection.is_narrow or selection.covers(window.time_ns, step)
        if process.start is not None:
            if window.clock_shift_ns is not None or process.timeline.is_watched:
                process.timeline.steady(window)
            if step is not None and trail.is_followed:
                step = _follow(process, trail, window, step)
            is_early = step is not None and step < trail.kept_before
            if not is_early and _replaces_window(process, trail, window, step):
                trail.replaced += is_covered and selection.names(window.stat)
                return
            if step is not None:
                trail.kept_until = step
            if trail.restarts:
                trail.kept_restarts = trail.restarts
                key = key, trail.pass_name()
        if not is_covered:
            return
        series = process.series.get(key)
        if series is None and selection.names(window.stat):
            series = self._new_series(process, key, window, "stats", trail)
        if series is not None:
            series.add(window, place)

    def add_event(self, process: Process, event: Event) -> None:
        name, data, time_ns, step = event.name, event.data, event.time_ns, event.step
        if time_ns.bit_length() >= 64:
            time_ns = 0
        if step is not None and step.bit_length() >= 64:
            step = None
        process.last_event = time_ns, step
        if name == RUN_END and process.start is not None:  # whatever is selected
            process.end, process.end_ns, process.end_step = data, time_ns, step
        is_own = name.startswith("asyncmon.") or name in BENCH_EVENTS
        if process.start is not None and not is_own:
            trail = process.trails.get(name) or self._new_trail(process, name, name, "event")
            if step is not None:
                trail.follow_event(step)
        if process.cut is not None:
            if self._replaces_event(process.cut, event, step, process.restarts):
                return
            if is_own and step is not None and step >= process.cut.step:
                step = None  # it stays, as an end event does, but that step is not the run's
        selection = self.selection
        if selection.is_narrow and not selection.covers(time_ns, step):
            return
        moment = math.nan if step is None else step, time_ns, self.event_count + 1
        if is_own:
            wanted = self._add_incident(process, event)
        elif name != STAT_EVENT:
            wanted = self._add_fields(process, name, data, moment)
        elif not (wanted := self._add_aggregates(process, data, moment)) and selection.globs:
            return  # or `t*` would match every window, by its event's name
        if wanted or selection.names(name):
            self.event_count += 1
            if time_ns > self.times[1] or time_ns < self.times[0]:
                _widen(self.times, time_ns or None)
            if step is not None and not self.steps[0] <= step <= self.steps[1]:
                _widen(self.steps, step)
            if name in self.events or has_room(self.events, name, "event names", self.left_out):
                self.events[name] = self.events.get(name, 0) + 1

    def settle(self, process: Process) -> None:
        """Add the process's windows that are still pending."""
        for series in process.series.values():
            series.settle()

    def true_cuts(self) -> dict[int, Cut]:
        """By all that has been read."""
        return cuts_of(trails_of(self.processes)) if len(self.attempts) > 1 else {}

    def is_stale(self) -> bool:
        return self.true_cuts() != self.cuts

    def _new_trail(self, process: Process, key: Any, name: str, kind: str) -> Trail:
        trail = Trail(name, kind, is_followed=not name.startswith(_NOT_THE_PROGRAMS))
        if process.cut is not None:
            trail.kept_before = process.cut.keeps_before(name)
            if trail.is_followed and not trail.is_event:
                trail.earlier_passes = process.cut.earlier_passes
        is_known = name in self._trail_names
        if self._trail_count < _MOST_TRAILS and (is_known or len(self._trail_names) < _MOST_NAMES):
            self._trail_names.add(name)
            self._trail_count += 1
            process.trails[key] = trail
        return trail

    def _replaces_event(self, cut: Cut, event: Event, step: int | None, restarts: int) -> bool:
        if event.name in _OF_NO_STEP:
            step = None
        elif event.name in WATCHDOG_EVENTS:
            if event.name.endswith(".end"):  # it shares the fate of its beginning
                return not self.incidents.awaits(event)
            if step is not None:
                step += 1  # the one that it held up
        return cut.replaces(event.name, step, restarts)

    def _new_series(
        self, process: Process, key: Any, first: WindowLine, kind: str, trail: Trail | None = None
    ) -> LoggedSeries | None:
        names, known = self._names[kind], self._series[kind]
        if len(known) >= MOST_SERIES:
            self.left_out["series"] += 1
            return None
        if not has_room(names, first.stat, kind, self.left_out):
            return None
        make = LoggedSeries if kind == "stats" else LoggedField
        series = make(process, first, self.selection.by_step, trail or Trail(first.stat))
        if self.selection.bands and first.stat not in names:  # several series get a line each
            series.bins = {}
        if self.selection.keep_windows:
            series.kept = []
        names.add(first.stat)
        known.append(series)
        process.series[key] = series
        return series

    def _add_incident(self, process: Process, event: Event) -> bool:
        name, data, names = event.name, event.data, self.selection.names
        if name == MISSING_RANKS:  # whatever is selected, it says that merged stats lack samples
            self.missing_ranks.update(r for r in typed(data, "ranks", list) or () if type(r) is int)
        if not (names(name) or any(names(str(data[k])) for k in ("name", "timer") if k in data)):
            return False
        self.incidents.add(event, process.rank)
        return True

    def _add_fields(
        self, process: Process, name: str, data: dict[str, Any], moment: Moment, depth: int = 0
    ) -> bool:
        """Each number becomes a sample of `<name>.<field>`. Whether any was wanted."""
        wanted = False
        for field, value in data.items():
            if (kind := type(value)) is not float:
                if kind is str and value not in _NONFINITE:
                    continue
                if kind is dict and depth < _MAX_DEPTH:
                    wanted |= self._add_fields(process, f"{name}.{field}", value, moment, depth + 1)
                is_small_int = kind is int and value.bit_length() < 64
                if not is_small_int and (value := _number(value)) is None:
                    continue
            series = process.series.get((name, field)) or self._field(process, name, field)
            if type(series) is LoggedField:
                wanted = True
                series.add_number(moment, value)
        return wanted

    def _field(self, process: Process, name: str, field: str) -> LoggedSeries | None:
        if field in _NOT_MEASURES or field.endswith("_id"):
            return None
        whole_name, names = f"{name}.{field}", self.selection.names
        if not (names(whole_name) or names(name)):
            return None
        return self._new_series(
            process, (name, field), WindowLine(1, name, 0, whole_name, 0), "fields"
        )

    def _add_aggregates(self, process: Process, data: dict[str, Any], moment: Moment) -> bool:
        """A window that went through structlog has lost its samples, but not its series."""
        labels = {key: str(value) for key, value in (typed(data, "labels", dict) or {}).items()}
        stat, names, wanted = typed(data, "stat", str) or "", self.selection.names, False
        merged = data.get("merged") is True
        for field in data:
            is_aggregate = field.startswith(stat) and "." in field and (names(field) or names(stat))
            if not is_aggregate or (value := _number(data[field])) is None:
                continue
            key = field, tuple(labels.items()), merged
            first = WindowLine(1, STAT_EVENT, 0, field, 0, labels=labels, merged=merged)
            series = process.series.get(key) or self._new_series(process, key, first, "fields")
            if type(series) is LoggedField:
                wanted = True
                series.add_number(moment, value)
        return wanted


def _replaces_window(process: Process, trail: Trail, window: WindowLine, step: int | None) -> bool:
    cut = process.cut
    if cut is None:
        return False
    if trail.name == cut.leader:
        process.restarts = max(process.restarts, trail.restarts)
    return cut.replaces(trail.name, step, max(process.restarts, trail.restarts))


def _follow(process: Process, trail: Trail, window: WindowLine, step: int) -> int:
    densest = process.densest
    if densest.restarts > trail.restarts:
        trail.keep_up_with(densest, window, step)
    step = trail.follow(window, step)
    if trail.points > densest.points and not is_evaluation(trail.name):
        process.densest = trail
    return step


def _number(value: Any) -> float | None:
    if type(value) is str:
        return float(value) if value in _NONFINITE else None
    try:
        return float(value) if type(value) in (int, float) else None
    except OverflowError:
        return math.inf


def _widen(bounds: list[float], value: int | None) -> None:
    if value is not None:
        if value < bounds[0]:
            bounds[0] = value
        if value > bounds[1]:
            bounds[1] = value
