"""Handing each line of a log to the run and the process that wrote it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START
from asyncmon._log.format import typed
from asyncmon._log.lines import FileAndLine, FileProgress
from asyncmon._log.parts import PARTS_BEFORE
from asyncmon._log.plain_events import PlainEvent, plain_events
from asyncmon._log.reader import ParsedLine, parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon.runs._read.attempts import Cut
from asyncmon.runs._read.contents import Contents, is_own
from asyncmon.runs._read.logs import Log
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.timeline import Timeline

_PATIENCE = 1000  # bad lines before the first good one

_OF_SIBLINGS = ("run_id", "attempt", "parent", "rank")

NOTHING = Selection(steps=(0, -1))

Cuts = dict[str | None, dict[int, Cut]]  # by run id and attempt


@dataclass(slots=True)
class _Writer:
    """Who wrote a line."""

    run: Contents
    process: Process

    def add_events(self, events: list[PlainEvent]) -> None:
        """It empties the list."""
        self.run.add_events(self.process, events)
        events.clear()

    def settle(self) -> None:
        self.run.settle(self.process)


class Router:
    """Reads logs into the `Contents` of their runs, without what `cuts` replace."""

    def __init__(self, selection: Selection, cuts: Cuts) -> None:
        self.selection = selection
        self.cuts = cuts
        self.runs: dict[str | None, Contents] = {}
        self.writers: dict[Log, _Writer] = {}
        """Of each log's latest line."""
        self.tracked: set[str] = set()
        """The names of the logs that have a start event."""
        self.unselected: set[str] = set()
        """And of those with other attempts than the one asked for."""
        self.notes: list[str] = []
        self._started: dict[tuple[object, ...], str] = {}  # the log that has each start event

    def read(self, log: Log, growing: bool, is_first_time: bool) -> Iterator[None]:
        """Read what is new in it. It yields after each batch of lines."""
        for file, lines in log.lines.read(growing=growing):
            with np.errstate(all="ignore"):  # a sum may overflow, and a weight may be zero
                self._add_lines(log, file, lines)
            if not log.good and log.bad >= _PATIENCE:
                break
            yield
        if log in self.writers:
            with np.errstate(all="ignore"):
                self.writers[log].settle()
        # A log that was empty at first may get a banner before its first event.
        patience = 1 if is_first_time else _PATIENCE
        log.is_foreign = not log.good and log.bad >= patience
        if log.is_foreign or not growing:
            log.lines.close()
        if log.is_foreign and not log.source.is_folder:
            raise log.foreign_error()

    def true_cuts(self) -> Cuts:
        return {run_id: run.true_cuts() for run_id, run in self.runs.items()}

    def can_take_in(self, later: Self) -> bool:
        """Whether that gives the same as reading its log here would."""
        repeats_a_process = not self._started.keys().isdisjoint(later._started)
        pairs = [(self.contents(run_id), run) for run_id, run in later.runs.items()]
        return not repeats_a_process and all(own.can_take_in(run) for own, run in pairs)

    def take_in(self, later: Self) -> None:
        """Add what another has made of the next log. Ask `can_take_in` first."""
        for run_id, run in later.runs.items():
            self.runs[run_id].take_in(run)
            for writer in later.writers.values():
                if writer.run is run:
                    writer.run = self.runs[run_id]
        self.writers |= later.writers
        self.tracked |= later.tracked
        self.unselected |= later.unselected
        self._started |= later._started

    def add_records(self, log: Log, records: Sequence[ParsedLine], first: FileAndLine) -> None:
        """Add lines of a log, from the one at `first` on. It passes over bad ones."""
        file, first_number = first
        writer = self.writers.get(log)
        events: list[PlainEvent] = []  # the program's own, which are added many at a time
        for number, record in enumerate(records, first_number):
            if type(record) is WindowLine:
                writer = writer or self._begin(log, None)
                if events and writer.process.cut is not None:  # a window may begin another pass
                    writer.add_events(events)
                writer.run.add_window(writer.process, record, (file, number))
            elif not isinstance(record, Event) or _repeats_start(record, writer):
                continue
            elif is_own(record.name):
                if writer is not None:
                    writer.add_events(events)
                if record.name == RUN_START and type(record.data.get("run_id")) is str:
                    writer = self._begin(log, record)
                writer = writer or self._begin(log, None)
                writer.run.add_own_event(writer.process, record)
            else:
                writer = writer or self._begin(log, None)
                events.append((record.name, record.time_ns, record.step, record.data))
        if writer is not None:
            writer.add_events(events)

    def _add_lines(self, log: Log, file: FileProgress, lines: list[bytes]) -> None:
        log.good += len(lines)
        writer = self.writers.get(log)
        events = None if writer is None else plain_events(lines)
        if writer and events and not any(map(is_own, {event[0] for event in events})):
            writer.add_events(events)
            return
        records = parse_lines(lines)
        first_number = file.lines + 1
        if set(map(type, records)) != {WindowLine}:
            log.skip_bad(records, lines, (file.name, first_number))
        self.add_records(log, records, (file.name, first_number))

    def _begin(self, log: Log, start: Event | None) -> _Writer:
        """Begin the process that the log's next lines are of."""
        if log in self.writers:
            before = self.writers[log]
            if start is not None and _goes_on_with(before, start):
                return before
            before.settle()
        process = Process(log.name, log.skip_damaged)
        if start is None:
            run = self.contents(None)
        else:
            self.tracked.add(log.name)
            run = self._join_run(process, start)
        wanted = self.selection.attempt
        if wanted is not None and (start is None or process.attempt != wanted):
            self.unselected.add(log.name)
            run = _unread_run()
        run.processes.append(process)
        writer = _Writer(run, process)
        self.writers[log] = writer
        return writer

    def _join_run(self, process: Process, start: Event) -> Contents:
        """Tell a process what its start event says, and return the run that gets its lines."""
        data = start.data
        process.start = data
        process.start_ns = start.time_ns
        process.only_stacks = "only_stacks" in data
        process.rank = typed(data, "rank", int)
        process.attempt = typed(data, "attempt", int) or 1
        process.timeline = Timeline(typed(data, "clock_shift_ns", int))
        run = self.contents(data["run_id"])
        run.attempts.add(process.attempt)
        process.cut = run.cuts.get(process.attempt)

        identity = (run.run_id, process.attempt, process.rank, start.time_ns, repr(data.get("pid")))
        first_log = self._started.setdefault(identity, process.log)
        if first_log != process.log:
            self.notes.append(f"{process.log} repeats a process of {first_log}, which counts once.")
            return _unread_run()
        return run

    def contents(self, run_id: str | None) -> Contents:
        if run_id not in self.runs:
            cuts = self.cuts.get(run_id, {})
            self.runs[run_id] = Contents(run_id, self.selection, cuts)
        return self.runs[run_id]


def _repeats_start(event: Event, writer: _Writer | None) -> bool:
    """Whether it only opens a later part. If the earlier ones are gone, it counts as the start."""
    if event.name != RUN_START or PARTS_BEFORE not in event.data:
        return False
    if writer is None or writer.process.start is None:
        return False
    return writer.process.start.get("pid") == event.data.get("pid")  # or it is a slot's next user


def _goes_on_with(before: _Writer, start: Event) -> bool:
    """Let one `Process` stand for the children that use a log in turn, or memory would grow."""
    process = before.process
    earlier = process.start or {}
    is_alike = all(earlier.get(key) == start.data.get(key) for key in _OF_SIBLINGS)
    if not (is_alike and process.is_helper) or process.has_failed:
        return False
    if process.end is None and process.only_stacks:
        process.cut_stacks += 1
    elif process.end is None:
        process.cut_off += 1
    process.start = start.data
    process.only_stacks = "only_stacks" in start.data
    process.end = None
    return True


def _unread_run() -> Contents:
    """A place for lines that are not to count."""
    return Contents(None, NOTHING, {})
