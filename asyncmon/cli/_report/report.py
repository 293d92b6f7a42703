"""Everything that a report knows, built one event at a time in bounded memory."""

import math
import re
from collections import Counter
from collections.abc import Hashable
from typing import Any

from asyncmon import STAT_EVENT, Event
from asyncmon.cli._report.incidents import (
    BENCH_EVENTS,
    LOSS_EVENTS,
    MISSING_EVENT,
    STALL_EVENTS,
    TABLED_EVENTS,
    Run,
    Stall,
    typed,
)
from asyncmon.cli._report.selection import Selection
from asyncmon.cli._report.series import Row, Track, row_of
from asyncmon.cli._report.windows import Window

MOST = 2000
"""Of each kind of thing with a name. What comes after that is counted in `left_out`."""

# Numbers that name something, and measure nothing.
_NOT_MEASURES = frozenset({"step", "id", "pid", "process", "thread", "lineno", "level_number"})
_NONFINITE = frozenset({"NaN", "Infinity", "-Infinity"})  # as `StructlogSink` spells them
_MAX_DEPTH = 4
_DIGITS = re.compile(r"\d+")

Labels = tuple[tuple[str, str], ...]
Key = tuple[str, Labels, bool]  # a name, its labels, and whether merged


class Report:
    def __init__(self, selection: Selection, *, most_points: int, by_step: bool) -> None:
        self._selection = selection
        self._track_options = most_points, by_step
        self._stats: dict[Key, Track] = {}
        self._fields: dict[Key, Track] = {}
        self._field_tracks: dict[str, dict[str, Track]] = {}  # by event, then by field
        self._runs: dict[str, Run] = {}
        self._stalls: dict[Hashable, Stall] = {}
        self.count = 0
        self.first_ns: float = math.inf
        self.last_ns: float = -math.inf
        self.first_step: float = math.inf
        self.last_step: float = -math.inf
        self.events: dict[str, int] = {}
        self.losses: dict[str, Counter[str]] = {}  # by handler, "dropped" and "failed"
        self.missing_ranks: set[int] = set()
        self.left_out: Counter[str] = Counter()

    def stats(self) -> list[Row]:
        return _rows(self._stats)

    def fields(self) -> list[Row]:
        """A window's aggregations do not tell which kind is fuller, so merged ones go first."""
        tracks = {
            (name, labels, merged): track
            for (name, labels, merged), track in self._fields.items()
            if merged or (name, labels, True) not in self._fields
        }
        return _rows(tracks)

    def ranks(self) -> set[int]:
        """Those whose own windows were read."""
        local = (track for (_, _, merged), track in self._stats.items() if not merged)
        return {rank for track in local for rank in track.ranks}

    def runs(self) -> list[Run]:
        return sorted(self._runs.values(), key=lambda run: run.time_ns)

    def stalls(self) -> list[Stall]:
        return sorted(self._stalls.values(), key=lambda stall: (not stall.unended, -stall.longest))

    def add_window(self, window: Window) -> None:
        time_ns, step, selection = window.time_ns, window.step, self._selection
        if selection.is_narrow and not selection.covers(time_ns, step):
            return
        labels = tuple(sorted(window.labels.items())) if window.labels else ()
        key = window.stat, labels, window.merged
        if (track := self._stats.get(key)) is None:
            if not selection.names(window.stat):
                return
            if (track := self._new_track(self._stats, key, "stats")) is None:
                return
            track.unit = window.unit
        self._note(time_ns, step)
        track.add(window.summary or window.sample or 0.0, time_ns, step, self.count)
        if window.rank is not None:
            track.ranks.add(window.rank)
        if window.slowest_rank is not None:
            track.slowest[window.slowest_rank] += 1

    def add_event(self, event: Event) -> None:
        name, data, time_ns, step = event.name, event.data, event.time_ns, event.step
        selection = self._selection
        if selection.is_narrow and not selection.covers(time_ns, step):
            return
        if name in TABLED_EVENTS or name.startswith("asyncmon."):
            wanted = self._add_incident(event)
        elif name == STAT_EVENT:
            if not (wanted := self._add_aggregates(data, time_ns, step)) and selection.globs:
                return  # or `t*` would match every window, by its event's name
        else:
            wanted = self._add_fields(name, data, time_ns, step)
        if wanted or selection.names(name):
            self._note(time_ns, step)
            if name in self.events or self._has_room(self.events, "event names"):
                self.events[name] = self.events.get(name, 0) + 1

    def _note(self, time_ns: int, step: int | None) -> None:
        self.count += 1
        if time_ns:
            if time_ns > self.last_ns:
                self.last_ns = time_ns
            if time_ns < self.first_ns:
                self.first_ns = time_ns
        if step is not None:
            if step > self.last_step:
                self.last_step = step
            if step < self.first_step:
                self.first_step = step

    def _add_fields(
        self, name: str, data: dict[str, Any], time_ns: int, step: int | None, depth: int = 0
    ) -> bool:
        """Each number becomes a sample of `<name>.<field>`. Whether any was wanted."""
        wanted, known = False, self._field_tracks.get(name)
        for field, value in data.items():
            kind = type(value)
            if kind is float or kind is int:
                if track := (known and known.get(field)) or self._field_track(name, field):
                    track.add(value if kind is float else _float(value), time_ns, step, self.count)
                    wanted = True
            elif kind is str:
                if value in _NONFINITE and (track := self._field_track(name, field)):
                    track.add(float(value), time_ns, step, self.count)
                    wanted = True
            elif kind is dict and depth < _MAX_DEPTH:
                wanted |= self._add_fields(f"{name}.{field}", value, time_ns, step, depth + 1)
        return wanted

    def _field_track(self, name: str, field: str) -> Track | None:
        if field in _NOT_MEASURES or field.endswith("_id"):
            return None
        whole_name = f"{name}.{field}"
        if not (self._selection.names(whole_name) or self._selection.names(name)):
            return None
        key = whole_name, (), False
        if track := self._fields.get(key) or self._new_track(self._fields, key, "fields"):
            self._field_tracks.setdefault(name, {})[field] = track
        return track

    def _add_aggregates(self, data: dict[str, Any], time_ns: int, step: int | None) -> bool:
        """A window that went through structlog has lost its samples, but not its series."""
        labels = tuple(sorted((k, str(v)) for k, v in (typed(data, "labels", dict) or {}).items()))
        stat, names, wanted = typed(data, "stat", str) or "", self._selection.names, False
        for field in data:
            value = typed(data, field, float)
            if typed(data, field, str) in _NONFINITE:
                value = float(data[field])
            if (
                value is not None
                and field.startswith(stat)
                and "." in field
                and (names(field) or names(stat))
            ):
                key = field, labels, data.get("merged") is True
                if track := self._fields.get(key) or self._new_track(self._fields, key, "fields"):
                    track.add(value, time_ns, step, self.count)
                    wanted = True
        return wanted

    def _add_incident(self, event: Event) -> bool:
        name, data, names = event.name, event.data, self._selection.names
        if name == MISSING_EVENT:  # whatever is selected, it says that merged stats lack samples
            self.missing_ranks.update(r for r in typed(data, "ranks", list) or () if type(r) is int)
        if not (names(name) or any(names(str(data[k])) for k in ("name", "timer") if k in data)):
            return False
        if name in BENCH_EVENTS and (run_id := typed(data, "run_id", str)):
            is_known = run_id in self._runs
            if name == "bench.finish" if is_known else self._has_room(self._runs, "benchmarks"):
                self._runs[run_id] = Run.of(event)
        elif name in STALL_EVENTS:
            key = Stall.key(event)
            if key in self._stalls or self._has_room(self._stalls, "places of stalls"):
                self._stalls.setdefault(key, Stall(*key)).add(event)
        elif name in LOSS_EVENTS:
            handler = str(data.get("handler"))
            if handler in self.losses or self._has_room(self.losses, "handlers"):
                counts = self.losses.setdefault(handler, Counter())
                counts[name.removeprefix("asyncmon.")] += typed(data, "count", int) or 0
        return True

    def _new_track(self, tracks: dict[Key, Track], key: Key, kind: str) -> Track | None:
        if self._has_room(tracks, kind):
            tracks[key] = Track(*self._track_options)
        return tracks.get(key)

    def _has_room(self, held: dict[Any, Any], kind: str) -> bool:
        if len(held) >= MOST:
            self.left_out[kind] += 1
        return len(held) < MOST


def _float(value: int) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def _order(key: tuple[str, Labels]) -> tuple[bool, str]:
    """The user's stats first, and `layer2` before `layer10`."""
    return key[0].startswith("asyncmon."), _DIGITS.sub(lambda run: run[0].zfill(20), str(key))


def _rows(tracks: dict[Key, Track]) -> list[Row]:
    series: dict[tuple[str, Labels], dict[bool, Track]] = {}
    for (name, labels, merged), track in tracks.items():
        series.setdefault((name, labels), {})[merged] = track
    ordered = sorted(series, key=_order)
    return [row_of(name, dict(labels), series[name, labels]) for name, labels in ordered]
