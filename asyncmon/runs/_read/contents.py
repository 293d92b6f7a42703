"""All that is known of one run, gathered a line at a time in bounded memory."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

from asyncmon._events.event import Event
from asyncmon._events.names import (
    BENCH_EVENTS,
    CHILD_CRASHED,
    LOSS_EVENTS,
    MISSING_RANKS,
    OWN_PREFIX,
    RUN_END,
    RUN_RECORDING,
    RUN_START,
    STACKS_EVENT,
    STAT_EVENT,
    TASK_FAILED,
    TRAINING_END,
    TRAINING_STALLED,
    WATCHDOG_EVENTS,
)
from asyncmon._log.foreign import NAMELESS
from asyncmon._log.format import EXEC_FAILED, typed
from asyncmon._log.lines import FileAndLine
from asyncmon._log.plain_events import PlainEvent
from asyncmon._log.windows import WindowLine, kind_of
from asyncmon._metrics.series.stat_names import is_evaluation
from asyncmon.runs._read.attempts import Cut, cuts_of
from asyncmon.runs._read.catalog import MOST_SERIES, Catalog
from asyncmon.runs._read.deaths import Deaths
from asyncmon.runs._read.field_series import FieldCatalog, LoggedField
from asyncmon.runs._read.fields import Moments, Rows, moments_in
from asyncmon.runs._read.incidents import MOST, Incidents, fit_together, has_room
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import RESOURCES, LoggedSeries, Process
from asyncmon.runs._read.stacks import Stacks
from asyncmon.runs._read.trail import Trail
from asyncmon.runs._read.training import trails_of

_LINGERING_NS = 100_000_000
# What is replaced or not selected has trails too, and so have events.
_MOST_TRAILS = 4 * MOST_SERIES
_MOST_NAMES = 4 * MOST
_NOT_THE_PROGRAMS = (*RESOURCES, OWN_PREFIX)  # every attempt has these
_OF_NO_STEP = frozenset({RUN_START, RUN_END, TRAINING_END, TRAINING_STALLED, *LOSS_EVENTS})


class Contents:
    """One run's processes, series and incidents, as far as they are selected and not replaced.

    `cuts` come from an earlier look at the same logs. `is_stale` tells if they were wrong.
    """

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
        """How many things of each kind found no room."""
        self.incidents = Incidents(self.left_out)
        self.stacks = Stacks()
        self.deaths = Deaths(self.left_out)
        self.missing_ranks: set[int] = set()
        self.events: dict[str, int] = {}
        """How many there are of each name."""
        self.event_count = 0
        self._places = 0  # how many events have come, wanted or not
        self.times = [math.inf, -math.inf]
        self.steps = [math.inf, -math.inf]
        """The least and the greatest among the events. Each series knows its own."""
        self._stats = Catalog("stats", LoggedSeries, selection, self.left_out)
        self._fields = FieldCatalog(selection, self.left_out)
        self._trail_names: set[str] = set()
        self._trail_count = 0

    def stats(self) -> list[LoggedSeries]:
        return self._stats.with_windows()

    def fields(self) -> list[LoggedSeries]:
        """The numbers in ordinary events, each as a series of windows of one sample."""
        return self._fields.with_windows()

    def abandoned(self) -> int:
        """How many windows were left out because a later attempt ran their steps again."""
        trails = (trail for process in self.processes for trail in process.trails.values())
        return sum(trail.replaced for trail in trails)

    # These two run for every line, so they are long: a call would cost more than most steps do.

    def add_window(self, process: Process, window: WindowLine, place: FileAndLine) -> None:
        labels = tuple(window.labels.items()) if window.labels else None
        key: Any = (window.stat, labels, window.rank, window.merged)
        trail = process.trails.get(key)
        if trail is None:
            trail = self._new_trail(process, key, window.stat, kind_of(window))
            if process.rank is None and process.start is not None:  # it joined a group later
                process.rank = window.rank
        step = window.step
        selection = self.selection
        is_covered = not selection.is_narrow or selection.covers(window.time_ns, step)

        if process.start is not None:  # only a tracked process has attempts and passes
            if window.clock_shift_ns is not None or process.timeline.is_watched:
                process.timeline.steady(window)
            if step is not None and trail.is_followed:
                step = _follow(process, trail, window, step)
            is_before_cut = step is not None and step < trail.kept_before
            if not is_before_cut and _replaces_window(process, trail, window, step):
                if is_covered and selection.names(window.stat):
                    trail.replaced += 1
                return
            if step is not None:
                trail.kept_until = step
            if trail.restarts:  # each pass is a series of its own
                trail.kept_restarts = trail.restarts
                key = (key, trail.pass_name())

        if not is_covered:
            return
        series = process.series.get(key)
        if series is None and selection.names(window.stat):
            series = self._stats.new_series(process, key, window, trail)
        if series is not None:
            series.add(window, place)

    def add_events(self, process: Process, events: Iterable[PlainEvent]) -> None:
        """Add the program's own. Each number in them is a sample of `<name>.<field>`."""
        alike: dict[tuple[str, bool, tuple[str, ...]], Rows] = defaultdict(Rows)
        is_tracked = process.start is not None
        cut = process.cut
        selection = self.selection
        for name, time_ns, step, data in events:
            if time_ns.bit_length() >= 64 or (step is not None and step.bit_length() >= 64):
                time_ns, step = _within_range(time_ns, step)
            process.last_event = (time_ns, step)
            if is_tracked:
                trail = process.trails.get(name) or self._new_trail(process, name, name, "event")
                if step is not None:
                    trail.follow_event(step)
            elif step is not None and name == NAMELESS:
                process.step_counts.add(step, data)
            if cut is not None and cut.replaces(name, step, process.restarts):
                continue
            if selection.is_narrow and not selection.covers(time_ns, step):
                continue
            is_trainers_row = not is_tracked and (step is not None or name == NAMELESS)
            rows = alike[name, is_trainers_row, tuple(data)]
            self._places += 1
            rows.moments += (math.nan if step is None else step, time_ns, self._places)
            rows.dicts.append(data)

        grown: set[LoggedField] = set()
        for (name, is_trainers_row, _), rows in alike.items():
            fields, wanted = self._fields.add_rows(process, name, rows, is_trainers_row)
            grown.update(fields)
            if selection.names(name):
                self._count(process, name, rows.moments)
            elif wanted:
                self._count(process, name, moments_in(wanted, rows))
        for series in grown:  # only now, as events with other keys may lie between
            series.settle_if_full()

    def add_own_event(self, process: Process, event: Event) -> None:
        """Add one that `is_own`."""
        name = event.name
        time_ns, step = _within_range(event.time_ns, event.step)

        # What it says of its process counts, whatever is selected or replaced.
        process.last_event = (time_ns, step)
        if process.start is not None:
            self._tell_process(process, event, time_ns, step)
            if name == RUN_RECORDING:
                return

        if process.cut is not None:
            if self._replaces_event(process.cut, event, step, process.restarts):
                return
            if name != STAT_EVENT and step is not None and step >= process.cut.step:
                step = None  # it stays, as an end event does, but that step is not the run's
        if not self.selection.covers(time_ns, step):
            return

        if name == STACKS_EVENT:  # it tells of the program, and is no event of its
            self.stacks.add(process.samples, event.data, time_ns, step)
            return

        self._places += 1
        moment = [math.nan if step is None else step, time_ns, self._places]
        if name == STAT_EVENT:
            # With globs its event's name does not count, or `t*` would match every window.
            is_wanted = (
                self._fields.add_aggregates(process, event.data, moment) or not self.selection.globs
            )
        else:
            is_wanted = self._add_incident(process, event)
        if is_wanted:
            self._count(process, name, moment)

    def settle(self, process: Process) -> None:
        """Add the process's windows that are still pending."""
        for series in process.series.values():
            series.settle()

    def can_take_in(self, later: Self) -> bool:
        """Whether a log that was read by itself would have come out the same here.

        It would not where a cap is reached, or where events are placed by how many came before.
        """
        return (
            not later.left_out
            and self._trail_count + later._trail_count < _MOST_TRAILS
            and fit_together(self._trail_names, later._trail_names, _MOST_NAMES - 1)
            and fit_together(self.events, later.events)
            and self._stats.can_take_in(later._stats)
            and self._fields.can_take_in(later._fields)
            and self.incidents.can_take_in(later.incidents)
            and self.stacks.can_take_in(later.stacks)
            and self.deaths.can_take_in(later.deaths)
        )

    def take_in(self, later: Self) -> None:
        """Add the contents of the next log, which are used up. Ask `can_take_in` first."""
        self.attempts |= later.attempts
        self.processes += later.processes
        self.incidents.take_in(later.incidents)
        self.stacks.take_in(later.stacks, [process.samples for process in later.processes])
        self.deaths.take_in(later.deaths)
        self.missing_ranks |= later.missing_ranks
        for name, count in later.events.items():
            self.events[name] = self.events.get(name, 0) + count
        self.event_count += later.event_count
        self._places += later._places
        _widen(self.times, list(filter(math.isfinite, later.times)))
        _widen(self.steps, list(filter(math.isfinite, later.steps)))
        self._stats.take_in(later._stats)
        self._fields.take_in(later._fields)
        self._trail_names |= later._trail_names
        self._trail_count += later._trail_count

    def true_cuts(self) -> dict[int, Cut]:
        """The attempts' cuts, by all that has been read."""
        if len(self.attempts) < 2:
            return {}
        return cuts_of(trails_of(self.processes))

    def is_stale(self) -> bool:
        return self.true_cuts() != self.cuts

    def _new_trail(self, process: Process, key: Any, name: str, kind: str) -> Trail:
        trail = Trail(name, kind, is_followed=not name.startswith(_NOT_THE_PROGRAMS))
        if process.cut is not None:
            trail.kept_before = process.cut.keeps_before(name)
            if trail.is_followed and not trail.is_event:
                trail.earlier_passes = process.cut.earlier_passes
        has_room_for_name = name in self._trail_names or len(self._trail_names) < _MOST_NAMES
        if has_room_for_name and self._trail_count < _MOST_TRAILS:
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

    def _add_incident(self, process: Process, event: Event) -> bool:
        """Add one of asyncmon's own events, and return whether it is wanted."""
        data = event.data
        if event.name == MISSING_RANKS:  # whatever is selected, merged stats lack their samples
            ranks = typed(data, "ranks", list) or []
            self.missing_ranks.update(rank for rank in ranks if type(rank) is int)
        is_selected = self.selection.names
        subjects = (str(data[key]) for key in ("name", "timer") if key in data)
        if not (is_selected(event.name) or any(map(is_selected, subjects))):
            return False
        self.incidents.add(event, process.rank)
        return True

    def _tell_process(self, process: Process, event: Event, time_ns: int, step: int | None) -> None:
        """Take note of one of asyncmon's own events in a tracked process."""
        name = event.name
        if name == RUN_END:
            process.end = event.data
            process.end_ns = time_ns
            process.end_step = step
        elif name == RUN_RECORDING and EXEC_FAILED in event.data:
            process.end = None
            process.end_ns = 0
            process.end_step = None
        elif name == RUN_RECORDING:
            process.only_stacks = False
        elif name == STACKS_EVENT and process.only_stacks:
            if time_ns - process.end_ns > _LINGERING_NS:  # it has outlived a kill
                process.end = None
        elif name in (TASK_FAILED, CHILD_CRASHED):
            self.deaths.add(event, process)
        elif name == TRAINING_END:
            process.unseen = typed(event.data, "unseen", str)
        elif name == STAT_EVENT:  # a window that went through structlog
            trail = process.trails.get(name) or self._new_trail(process, name, name, "event")
            if step is not None:
                trail.follow_event(step)

    def _count(self, process: Process, name: str, moments: Moments) -> None:
        """Count events that are wanted."""
        steps = moments[0::3]
        times = moments[1::3]
        self.event_count += len(steps)
        if not process.only_stacks:
            _widen(self.times, list(filter(None, times)))
        _widen(self.steps, list(filter(math.isfinite, steps)))
        if has_room(self.events, name, "event names", self.left_out, len(steps)):
            self.events[name] = self.events.get(name, 0) + len(steps)


def is_own(name: str) -> bool:
    """Whether asyncmon logs the events of that name, and not the program."""
    return name.startswith(OWN_PREFIX) or name in BENCH_EVENTS or name == STAT_EVENT


def _within_range(time_ns: int, step: int | None) -> tuple[int, int | None]:
    """A time or a step that is beyond belief counts as none."""
    if time_ns.bit_length() >= 64:
        time_ns = 0
    if step is not None and step.bit_length() >= 64:
        step = None
    return time_ns, step


def _replaces_window(process: Process, trail: Trail, window: WindowLine, step: int | None) -> bool:
    cut = process.cut
    if cut is None:
        return False
    if trail.name == cut.leader:
        process.restarts = max(process.restarts, trail.restarts)
    return cut.replaces(trail.name, step, max(process.restarts, trail.restarts))


def _follow(process: Process, trail: Trail, window: WindowLine, step: int) -> int:
    """`Trail.follow`, in the passes of the process's densest trail."""
    densest = process.densest
    if densest.restarts > trail.restarts:
        trail.keep_up_with(densest, window, step)
    step = trail.follow(window, step)
    if trail.points > densest.points and not is_evaluation(trail.name):
        process.densest = trail
    return step


def _widen(bounds: list[float], values: Sequence[float]) -> None:
    if values:
        bounds[0] = min(bounds[0], min(values))
        bounds[1] = max(bounds[1], max(values))
