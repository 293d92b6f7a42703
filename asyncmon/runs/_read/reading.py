"""One pass over some logs, which hands each line to the run and the process that wrote it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START
from asyncmon._log.format import typed
from asyncmon._log.lines import FileAndLine, FileProgress
from asyncmon._log.reader import parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon._text.values import listed
from asyncmon.runs._read.attempts import Cut
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.logs import Log, Source, logs_of
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.states import States
from asyncmon.runs._read.timeline import Timeline

_PATIENCE = 1000  # bad lines before the first good one
_OPENING = 1000  # lines of an attempt, from which to guess where it began

_OF_SIBLINGS = ("run_id", "attempt", "parent", "rank")

_NOTHING = Selection(steps=(0, -1))

Cuts = dict[str | None, dict[int, Cut]]  # by run id and attempt


@dataclass(slots=True)
class _Writer:
    """Who wrote a line."""

    run: Contents
    process: Process

    def settle(self) -> None:
        self.run.settle(self.process)


class Reading:
    """Reads some logs into the `Contents` of their runs.

    What later attempts replace must be known before it is read, so the logs' openings go first.
    Where they mislead, as when two attempts share a file, `is_stale` says so, and `again` gives a
    reading that knows better.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        selection: Selection,
        cuts: Cuts | None = None,
    ) -> None:
        self.sources = sources
        self.selection = selection
        self._cuts = cuts
        self.logs: dict[Path, Log] = {}
        self._runs: dict[str | None, Contents] = {}
        self._writers: dict[Log, _Writer] = {}  # of each log's latest line
        self._started: dict[tuple[object, ...], str] = {}  # the log that has each start event
        self._tracked: set[Source] = set()  # those with a start event
        self._notes: list[str] = []
        self._unselected: set[str] = set()  # logs with other attempts than the one asked for
        self._states = States()
        self._has_read = False

    def again(self, selection: Selection | None = None) -> "Reading":
        other = Reading(self.sources, selection or self.selection, self._true_cuts())
        other._states = self._states  # which need not be watched a second time
        return other

    def is_stale(self) -> bool:
        return any(run.is_stale() for run in self._runs.values())

    def close(self) -> None:
        for log in self.logs.values():
            log.lines.close()

    def read(self, growing: bool) -> Iterator[float]:
        """Read what is new. After each batch of lines, yield the share of the logs that is done."""
        for path, name, source in logs_of(self.sources):
            if path not in self.logs:
                try:
                    self.logs[path] = Log(path, name, source)
                except FileNotFoundError:
                    if not source.is_folder:  # a folder's files may go at any time
                        raise
        logs = [log for log in self.logs.values() if not log.is_foreign]
        self._states.look(self.logs)
        if self._cuts is None:
            self._cuts = self._guess_cuts(logs)
        size = sum(log.lines.size for log in logs) or 1
        done = 0
        for log in logs:
            for _ in self._read_log(log, growing):
                yield min((done + log.lines.position) / size, 1.0)
            done += log.lines.position
        self._has_read = True

    def runs(self) -> list[Contents]:
        """In the order of the paths. Lines of no run make one, unless they lie beside a run."""
        with np.errstate(all="ignore"):
            for writer in self._writers.values():
                writer.settle()
        for path, log in self.logs.items():
            if latest := self._writers.get(log):
                self._states.tell(latest.process, path, latest.run)
        order = {log.name: index for index, log in enumerate(self.logs.values())}
        runs = [run for run in self._runs.values() if self._holds_own_lines(run)]
        runs.sort(key=lambda run: min(order[name] for name in _log_names(run)))
        runs = runs or [self._contents(None)]
        homeless = set(order) - self._unselected
        for run in runs:
            homeless -= _log_names(run)
        for run in runs:
            own = _log_names(run)
            if run is runs[0]:  # it also tells of the logs that belong to no run
                own |= homeless
            run.logs = [name for name in order if name in own]
            run.notes = []
            for path, log in self.logs.items():
                if log.name in own:
                    run.notes += log.notes() + self._states.notes_on(path)
        runs[0].notes += self._notes + self._notes_on_strays(runs)
        return runs

    def check_not_empty(self) -> None:
        """Raise `ValueError` if no log has an event. Among others, an empty one is only a note."""
        logs = list(self.logs.values())
        if not logs:
            source = self.sources[0]
            message = f"{source.given} is a folder with no *.jsonl log in it"
            raise ValueError(". ".join(filter(None, [message, source.other_format()])))
        if any(log.good for log in logs):
            return
        for log in logs:
            if log.is_foreign or log.why_no_log:
                raise _foreign(log)
        names = ", ".join(log.name for log in logs)
        verb = "is" if len(logs) == 1 else "are"
        if any(log.cut for log in logs):
            raise ValueError(f"{names} {verb} cut short before the first event")
        raise ValueError(f"{names} {verb} empty")

    def check_attempt(self) -> None:
        """Raise `ValueError` if no run has the attempt that was asked for."""
        wanted = self.selection.attempt
        found = sorted({attempt for run in self._runs.values() for attempt in run.attempts})
        if wanted is None or wanted in found:
            return
        given = self.sources[0].given if len(self.sources) == 1 else "these logs"
        if not found:
            raise ValueError(f"there is no attempt {wanted} in {given}, as track did not write it")
        raise ValueError(f"there is no attempt {wanted} in {given}, only {listed(found)}")

    def _true_cuts(self) -> Cuts:
        return {run_id: run.true_cuts() for run_id, run in self._runs.items()}

    def _guess_cuts(self, logs: list[Log]) -> Cuts:
        """Work the cuts out from the opening of one log of each attempt."""
        if len(logs) < 2 or self.selection.attempt is not None:
            return {}
        firsts: dict[tuple[str, int], Log] = {}
        for log in logs:
            if attempt := log.first_attempt():
                firsts.setdefault(attempt, log)
        if len(firsts) < 2:
            return {}
        trial = Reading(self.sources, _NOTHING, {})
        for log in firsts.values():
            for record in log.opening(_OPENING):
                if isinstance(record, WindowLine | Event):
                    trial._add_record(log, record, (log.name, 0))
        return trial._true_cuts()

    def _holds_own_lines(self, run: Contents) -> bool:
        """False for the lines of no run, if all of them lie beside a tracked one."""
        if run.run_id is not None:
            return bool(run.processes)
        sources = {log.name: log.source for log in self.logs.values()}
        return any(sources[name] not in self._tracked for name in _log_names(run))

    def _notes_on_strays(self, runs: list[Contents]) -> list[str]:
        strays = self._runs.get(None)
        if strays is None or strays in runs:
            return []
        return [
            f"Left out the lines of {process.log} that follow no {RUN_START}. "
            "To see them, name that file by itself."
            for process in strays.processes
        ]

    def _read_log(self, log: Log, growing: bool) -> Iterator[None]:
        for file, lines in log.lines.read(growing=growing):
            with np.errstate(all="ignore"):  # a sum may overflow, and a weight may be zero
                self._add_lines(log, file, lines)
            if not log.good and log.bad >= _PATIENCE:
                break
            yield
        if log in self._writers:
            with np.errstate(all="ignore"):
                self._writers[log].settle()
        # A log that was empty at first may get a banner before its first event.
        patience = _PATIENCE if self._has_read else 1
        log.is_foreign = not log.good and log.bad >= patience
        if log.is_foreign or not growing:
            log.lines.close()
        if log.is_foreign and not log.source.is_folder:
            raise _foreign(log)

    def _add_lines(self, log: Log, file: FileProgress, lines: list[bytes]) -> None:
        good = len(lines)
        name = file.name
        first_number = file.lines + 1
        writer = self._writers.get(log)
        for number, record in enumerate(parse_lines(lines), first_number):
            place = (name, number)
            if writer is not None and type(record) is WindowLine:  # nearly every line, so in short
                writer.run.add_window(writer.process, record, place)
            elif isinstance(record, (Event, WindowLine)):
                writer = self._add_record(log, record, place)
            else:
                good -= 1
                if isinstance(record, ValueError):
                    log.skip(place, lines[number - first_number], record)
        log.good += good

    def _add_record(self, log: Log, record: Event | WindowLine, place: FileAndLine) -> _Writer:
        if isinstance(record, WindowLine):
            writer = self._writers.get(log) or self._begin(log, None)
            writer.run.add_window(writer.process, record, place)
            return writer
        if record.name == RUN_START and type(record.data.get("run_id")) is str:
            self._begin(log, record)
        writer = self._writers.get(log) or self._begin(log, None)
        writer.run.add_event(writer.process, record)
        return writer

    def _begin(self, log: Log, start: Event | None) -> _Writer:
        """Begin the process that the log's next lines are of."""
        if log in self._writers:
            before = self._writers[log]
            if start is not None and _goes_on_with(before, start):
                return before
            before.settle()
        process = Process(log.name, log.skip_damaged)
        if start is None:
            run = self._contents(None)
        else:
            self._tracked.add(log.source)
            run = self._join_run(process, start)
        wanted = self.selection.attempt
        if wanted is not None and (start is None or process.attempt != wanted):
            self._unselected.add(log.name)
            run = _unread_run()
        run.processes.append(process)
        writer = _Writer(run, process)
        self._writers[log] = writer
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
        run = self._contents(data["run_id"])
        run.attempts.add(process.attempt)
        process.cut = run.cuts.get(process.attempt)

        identity = (run, process.attempt, process.rank, start.time_ns, repr(data.get("pid")))
        first_log = self._started.setdefault(identity, process.log)
        if first_log != process.log:
            self._notes.append(
                f"{process.log} repeats a process of {first_log}, which counts once."
            )
            return _unread_run()
        return run

    def _contents(self, run_id: str | None) -> Contents:
        if run_id not in self._runs:
            cuts = (self._cuts or {}).get(run_id, {})
            self._runs[run_id] = Contents(run_id, self.selection, cuts)
        return self._runs[run_id]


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


def _log_names(run: Contents) -> set[str]:
    return {process.log for process in run.processes}


def _unread_run() -> Contents:
    """A place for lines that are not to count."""
    return Contents(None, _NOTHING, {})


def _foreign(log: Log) -> ValueError:
    return ValueError(f"{log.name} is no JSON log from asyncmon or structlog ({log.why_no_log})")
