"""All that is known of one run, gathered a line at a time in bounded memory."""

import math
from collections import Counter
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.matching import STAT_EVENT
from asyncmon._log.windows import Window
from asyncmon.runs._incidents import MISSING_EVENT, OWN_BENCH_EVENTS, Incidents, has_room, typed
from asyncmon.runs._selection import Selection
from asyncmon.runs._series import LoggedField, LoggedSeries, Process

START_EVENT, END_EVENT = "asyncmon.run.start", "asyncmon.run.end"

# For each stat and attempt, its first and last step.
StepRanges = dict[str, dict[int, tuple[float, float]]]
Moment = tuple[float, int, int]  # of an event, as `LoggedField` takes it

MOST_SERIES = 50_000
# Numbers that name something, and measure nothing.
_NOT_MEASURES = frozenset(
    {"step", "global_step", "_step", "id", "pid", "process", "thread", "lineno", "level_number"}
)
_NONFINITE = frozenset({"NaN", "Infinity", "-Infinity"})  # as `StructlogSink` spells them
_MAX_DEPTH = 4


class Contents:
    """`ranges` are those of an earlier reading of the same logs, if there was one."""

    def __init__(self, run_id: str | None, selection: Selection, ranges: StepRanges) -> None:
        self.run_id, self.selection, self.ranges = run_id, selection, ranges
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

    def stats(self) -> list[LoggedSeries]:
        return [each for each in self._series["stats"] if each.windows]

    def fields(self) -> list[LoggedSeries]:
        """The numbers in ordinary events, each as a series of windows of one sample."""
        return [each for each in self._series["fields"] if each.windows]

    def abandoned(self) -> int:
        """How many windows were left out because a later attempt ran their steps again."""
        return sum(each.left_out for each in self._series["stats"])

    def add_window(self, process: Process, window: Window, place: tuple[str, int]) -> None:
        selection = self.selection
        if selection.is_narrow and not selection.covers(window.time_ns, window.step):
            return
        labels = window.labels and tuple(window.labels.items())
        key = window.stat, labels, window.rank, window.merged
        series = process.series.get(key)
        if series is None and selection.names(window.stat):
            series = self._new_series(process, key, window, "stats")
        if series is not None:
            series.add(window, place)

    def add_event(self, process: Process, event: Event) -> None:
        name, data, time_ns, step = event.name, event.data, event.time_ns, event.step
        if time_ns.bit_length() >= 64:
            time_ns = 0
        if step is not None and step.bit_length() >= 64:
            step = None
        process.last_event = time_ns, step
        if name == END_EVENT and process.start is not None:  # whatever is selected
            process.end, process.end_ns, process.end_step = data, time_ns, step
        selection = self.selection
        if selection.is_narrow and not selection.covers(time_ns, step):
            return
        moment = math.nan if step is None else step, time_ns, self.event_count + 1
        if name.startswith("asyncmon.") or name in OWN_BENCH_EVENTS:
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
            if not series.is_resource and series.steps[0] <= series.steps[1]:
                attempts = self.ranges.setdefault(series.name, {})
                first, last = attempts.get(process.attempt, series.steps)
                attempts[process.attempt] = min(first, series.steps[0]), max(last, series.steps[1])

    def is_stale(self) -> bool:
        """Whether windows were counted whose steps a later attempt has since run again."""
        return any(
            _within(each.repeated, each.steps) != _within(self._repeated(each), each.steps)
            for kind in self._series.values()
            for each in kind
        )

    def _repeated(self, series: LoggedSeries) -> list[tuple[float, float]]:
        attempts = self.ranges.get(series.name, {}).items()
        return sorted(steps for attempt, steps in attempts if attempt > series.process.attempt)

    def _new_series(
        self, process: Process, key: Any, first: Window, kind: str
    ) -> LoggedSeries | None:
        names, known = self._names[kind], self._series[kind]
        if len(known) >= MOST_SERIES:
            self.left_out["series"] += 1
            return None
        if not has_room(names, first.stat, kind, self.left_out):
            return None
        make = LoggedSeries if kind == "stats" else LoggedField
        series = make(process, first, self.selection.by_step)
        series.repeated = self._repeated(series)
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
        if name == MISSING_EVENT:  # whatever is selected, it says that merged stats lack samples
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
        return self._new_series(process, (name, field), Window(1, name, 0, whole_name, 0), "fields")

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
            first = Window(1, STAT_EVENT, 0, field, 0, labels=labels, merged=merged)
            series = process.series.get(key) or self._new_series(process, key, first, "fields")
            if type(series) is LoggedField:
                wanted = True
                series.add_number(moment, value)
        return wanted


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


def _within(
    ranges: list[tuple[float, float]], steps: tuple[float, float]
) -> list[tuple[float, float]]:
    clipped = [(max(first, steps[0]), min(last, steps[1])) for first, last in ranges]
    return [(first, last) for first, last in clipped if first <= last]
