"""One pass over some logs, which hands each line to the run and the process that wrote it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from asyncmon._events.event import Event
from asyncmon._events.names import RUN_START
from asyncmon._log.format import typed
from asyncmon._log.lines import Part
from asyncmon._log.reader import parse_lines
from asyncmon._log.windows import WindowLine
from asyncmon._text.values import listed
from asyncmon.runs._read.attempts import Cut
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.logs import Log, Source, logs_of
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.timeline import Timeline

_PATIENCE = 1000  # bad lines before the first good one
_OPENING = 1000  # lines of an attempt, from which to guess where it began

_NOTHING = Selection(steps=(0, -1))

Writer = tuple[Contents, Process]


class Reading:
    """What later attempts replace must be known before it is read, so the logs' openings go first.

    Where they mislead, as when two attempts share a file, `is_stale` says so, and `again` gives a
    reading that knows better.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        selection: Selection,
        cuts: dict[str | None, dict[int, Cut]] | None = None,
    ) -> None:
        self.sources = sources
        self.selection = selection
        self._cuts = cuts
        self.logs: dict[Path, Log] = {}
        self._runs: dict[str | None, Contents] = {}
        self._writers: dict[Log, Writer] = {}  # of each log's latest line
        self._started: dict[tuple[object, ...], str] = {}  # the log that has each start event
        self._tracked: set[Source] = set()
        self._notes: list[str] = []
        self._unselected: set[str] = set()  # logs with other attempts than the one asked for
        self._has_read = False

    def again(self, selection: Selection | None = None) -> "Reading":
        return Reading(self.sources, selection or self.selection, self._true_cuts())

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
        if self._cuts is None:
            self._cuts = self._guess_cuts(logs)
        size, done = sum(log.lines.size for log in logs) or 1, 0
        for log in logs:
            for _ in self._read_log(log, growing):
                yield min((done + log.lines.position) / size, 1.0)
            done += log.lines.position
        self._has_read = True

    def runs(self) -> list[Contents]:
        """In the order of the paths. Lines of no run make one, unless they lie beside a run."""
        with np.errstate(all="ignore"):
            for run, process in self._writers.values():
                run.settle(process)
        order = {log.name: index for index, log in enumerate(self.logs.values())}
        runs = [run for run in self._runs.values() if self._holds_own_lines(run)]
        runs.sort(key=lambda run: min(order[each.log] for each in run.processes))
        runs = runs or [self._contents(None)]
        homes = {each.log for run in runs for each in run.processes} | self._unselected
        for run in runs:
            own = {each.log for each in run.processes}
            # The first run also tells of the logs that belong to none.
            own |= order.keys() - homes if run is runs[0] else set()
            run.logs = [name for name in order if name in own]
            run.notes = [n for log in self.logs.values() if log.name in own for n in log.notes()]
        runs[0].notes += self._notes + self._notes_on_strays(runs)
        return runs

    def check_not_empty(self) -> None:
        """One empty log among others is only a note: its rank may have had nothing to say."""
        logs = list(self.logs.values())
        if not logs:
            raise ValueError(f"{self.sources[0].given} is a folder with no *.jsonl log in it")
        if not any(log.good for log in logs):
            for log in logs:
                if log.is_foreign:
                    raise _foreign(log)
            state = "cut short before the first event" if any(x.cut for x in logs) else "empty"
            names = ", ".join(log.name for log in logs)
            raise ValueError(f"{names} {'is' if len(logs) == 1 else 'are'} {state}")

    def check_attempt(self) -> None:
        wanted = self.selection.attempt
        found = sorted({attempt for run in self._runs.values() for attempt in run.attempts})
        if wanted is None or wanted in found:
            return
        given = self.sources[0].given if len(self.sources) == 1 else "these logs"
        if not found:
            raise ValueError(f"there is no attempt {wanted} in {given}, as track did not write it")
        raise ValueError(f"there is no attempt {wanted} in {given}, only {listed(found)}")

    def _true_cuts(self) -> dict[str | None, dict[int, Cut]]:
        return {run_id: run.true_cuts() for run_id, run in self._runs.items()}

    def _guess_cuts(self, logs: list[Log]) -> dict[str | None, dict[int, Cut]]:
        """From the opening of one log of each attempt."""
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
        sources = {log.name: log.source for log in self.logs.values()}
        return any(
            run.run_id is not None or sources[each.log] not in self._tracked
            for each in run.processes
        )

    def _notes_on_strays(self, runs: list[Contents]) -> list[str]:
        strays = self._runs.get(None)
        if strays is None or strays in runs:
            return []
        return [
            f"Left out the lines of {each.log} that follow no {RUN_START}. "
            "To see them, name that file by itself."
            for each in strays.processes
        ]

    def _read_log(self, log: Log, growing: bool) -> Iterator[None]:
        for part, lines in log.lines.read(growing=growing):
            with np.errstate(all="ignore"):  # a sum may overflow, and a weight may be zero
                self._add(log, part, lines)
            if not log.good and log.bad >= _PATIENCE:
                break
            yield
        if log in self._writers:
            with np.errstate(all="ignore"):
                run, process = self._writers[log]
                run.settle(process)
        # A log that was empty at first may get a banner before its first event.
        log.is_foreign = not log.good and log.bad >= (_PATIENCE if self._has_read else 1)
        if log.is_foreign or not growing:
            log.lines.close()
        if log.is_foreign and not log.source.is_folder:
            raise _foreign(log)

    def _add(self, log: Log, part: Part, lines: list[bytes]) -> None:
        good, file = len(lines), part.name
        writer = self._writers.get(log)
        for number, record in enumerate(parse_lines(lines), part.lines + 1):
            if writer and type(record) is WindowLine:  # nearly every line, so in short
                writer[0].add_window(writer[1], record, (file, number))
            elif isinstance(record, (Event, WindowLine)):
                writer = self._add_record(log, record, (file, number))
            else:
                good -= 1
                if isinstance(record, ValueError):
                    log.skip((file, number), lines[number - part.lines - 1], record)
        log.good += good

    def _add_record(self, log: Log, record: Event | WindowLine, place: tuple[str, int]) -> Writer:
        if isinstance(record, WindowLine):
            run, process = writer = self._writers.get(log) or self._begin(log, None)
            run.add_window(process, record, place)
            return writer
        if record.name == RUN_START and type(record.data.get("run_id")) is str:
            self._begin(log, record)
        run, process = writer = self._writers.get(log) or self._begin(log, None)
        run.add_event(process, record)
        return writer

    def _begin(self, log: Log, start: Event | None) -> Writer:
        if before := self._writers.get(log):
            before[0].settle(before[1])
        process = Process(log.name, log.skip_damaged)
        if start is None:
            run = self._contents(None)
        else:
            data = process.start = start.data
            process.start_ns, process.rank = start.time_ns, typed(data, "rank", int)
            process.attempt = typed(data, "attempt", int) or 1
            self._tracked.add(log.source)
            process.timeline = Timeline(typed(data, "clock_shift_ns", int))
            run = self._contents(data["run_id"])
            run.attempts.add(process.attempt)
            process.cut = run.cuts.get(process.attempt)
            key = run, process.attempt, process.rank, start.time_ns, repr(data.get("pid"))
            if (first := self._started.setdefault(key, log.name)) != log.name:
                self._notes.append(f"{log.name} repeats a process of {first}, which counts once.")
                run = Contents(None, _NOTHING, {})  # nobody reads it
        wanted = self.selection.attempt
        if wanted is not None and (start is None or process.attempt != wanted):
            self._unselected.add(log.name)
            run = Contents(None, _NOTHING, {})
        run.processes.append(process)
        self._writers[log] = run, process
        return run, process

    def _contents(self, run_id: str | None) -> Contents:
        if run_id not in self._runs:
            cuts = (self._cuts or {}).get(run_id, {})
            self._runs[run_id] = Contents(run_id, self.selection, cuts)
        return self._runs[run_id]


def _foreign(log: Log) -> ValueError:
    return ValueError(f"{log.name} is no JSON log from asyncmon or structlog ({log.first_bad})")
