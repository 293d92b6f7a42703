"""Handing each line of a log to the run and the process that wrote it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START
from asyncmon._log.format import typed
from asyncmon._log.lines import FileAndLine, FileProgress
from asyncmon._log.reader import parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon.runs._read.attempts import Cut
from asyncmon.runs._read.contents import Contents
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

    def _add_lines(self, log: Log, file: FileProgress, lines: list[bytes]) -> None:
        good = len(lines)
        name = file.name
        first_number = file.lines + 1
        writer = self.writers.get(log)
        for number, record in enumerate(parse_lines(lines), first_number):
            place = (name, number)
            if writer is not None and type(record) is WindowLine:  # nearly every line, so in short
                writer.run.add_window(writer.process, record, place)
            elif isinstance(record, (Event, WindowLine)):
                writer = self.add_record(log, record, place)
            else:
                good -= 1
                if isinstance(record, ValueError):
                    log.skip(place, lines[number - first_number], record)
        log.good += good

    def add_record(self, log: Log, record: Event | WindowLine, place: FileAndLine) -> _Writer:
        if isinstance(record, WindowLine):
            writer = self.writers.get(log) or self._begin(log, None)
            writer.run.add_window(writer.process, record, place)
            return writer
        if record.name == RUN_START and type(record.data.get("run_id")) is str:
            self._begin(log, record)
        writer = self.writers.get(log) or self._begin(log, None)
        writer.run.add_event(writer.process, record)
        return writer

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
