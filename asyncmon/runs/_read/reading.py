"""One pass over some logs, and the runs that it finds in them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from asyncmon._events.names import RUN_START
from asyncmon._text.values import listed
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.logs import Log, Source, logs_of
from asyncmon.runs._read.router import NOTHING, Cuts, Router
from asyncmon.runs._read.selection import Selection
from asyncmon.runs._read.states import States
from asyncmon.runs._read.workers import Workers, worth_starting

_OPENING = 1000  # lines of an attempt, from which to guess where it began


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
        self._has_cuts = cuts is not None
        self.logs: dict[Path, Log] = {}
        self._router = Router(selection, cuts or {})
        self._states = States()
        self._has_read = False

    def again(self, selection: Selection | None = None) -> "Reading":
        other = Reading(self.sources, selection or self.selection, self._router.true_cuts())
        other._states = self._states  # which need not be watched a second time
        return other

    def is_stale(self) -> bool:
        return any(run.is_stale() for run in self._router.runs.values())

    def close(self) -> None:
        for log in self.logs.values():
            log.lines.close()

    def read(self, growing: bool, on_all_cores: bool = False) -> Iterator[float]:
        """Read what is new. After each batch of lines, yield the share of the logs that is done."""
        for found in logs_of(self.sources):
            if found.path not in self.logs:
                try:
                    self.logs[found.path] = Log(found)
                except FileNotFoundError:
                    if not found.source.is_folder:  # a folder's files may go at any time
                        raise
        logs = {path: log for path, log in self.logs.items() if not log.is_foreign}
        self._states.look(self.logs)
        if not self._has_cuts:
            self._router.cuts = self._guess_cuts(list(logs.values()))
            self._has_cuts = True
        sizes = [log.lines.size for log in logs.values()]
        is_shared = on_all_cores and not (growing or self._has_read)
        whole = sum(sizes) or 1
        for done in self._read_logs(logs, growing, worth_starting(sizes) if is_shared else 0):
            yield min(done / whole, 1.0)
        self._has_read = True

    def runs(self) -> list[Contents]:
        """In the order of the paths. Lines of no run make one, unless they lie beside a run."""
        with np.errstate(all="ignore"):
            for writer in self._router.writers.values():
                writer.settle()
        for path, log in self.logs.items():
            if latest := self._router.writers.get(log):
                self._states.tell(latest.process, path, latest.run)
        paths = {log.name: path for path, log in self.logs.items()}
        order = {log.name: index for index, log in enumerate(self.logs.values())}
        runs = [run for run in self._router.runs.values() if self._holds_own_lines(run)]
        runs.sort(key=lambda run: min(order[name] for name in _log_names(run)))
        runs = runs or [self._router.contents(None)]
        homeless = set(order) - self._router.unselected
        for run in runs:
            homeless -= _log_names(run)
        for run in runs:
            own = _log_names(run)
            if run is runs[0]:  # it also tells of the logs that belong to no run
                own |= homeless
            run.logs = sorted(own, key=order.__getitem__)
            run.notes = []
            for path in map(paths.__getitem__, run.logs):
                run.notes += self.logs[path].notes() + self._states.notes_on(path)
        runs[0].notes += self._router.notes + self._notes_on_strays(runs)
        for source in self.sources:
            runs[0].notes += source.notes()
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
                raise log.foreign_error()
        names = ", ".join(log.name for log in logs)
        verb = "is" if len(logs) == 1 else "are"
        if any(log.cut for log in logs):
            raise ValueError(f"{names} {verb} cut short before the first event")
        raise ValueError(f"{names} {verb} empty")

    def check_attempt(self) -> None:
        """Raise `ValueError` if no run has the attempt that was asked for."""
        wanted = self.selection.attempt
        found = sorted({attempt for run in self._router.runs.values() for attempt in run.attempts})
        if wanted is None or wanted in found:
            return
        given = self.sources[0].given if len(self.sources) == 1 else "these logs"
        if not found:
            raise ValueError(f"there is no attempt {wanted} in {given}, as track did not write it")
        raise ValueError(f"there is no attempt {wanted} in {given}, only {listed(found)}")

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
        trial = Router(NOTHING, {})
        for log in firsts.values():
            trial.add_records(log, log.opening(_OPENING), (log.name, 1))
        return trial.true_cuts()

    def _holds_own_lines(self, run: Contents) -> bool:
        """False for the lines of no run, if all of them lie beside a tracked one."""
        if run.run_id is not None:
            return bool(run.processes)
        sources = {log.name: log.source for log in self.logs.values()}
        tracked = {sources[name] for name in self._router.tracked}
        return any(sources[name] not in tracked for name in _log_names(run))

    def _notes_on_strays(self, runs: list[Contents]) -> list[str]:
        strays = self._router.runs.get(None)
        if strays is None or strays in runs:
            return []
        return [
            f"Left out the lines of {process.log} that follow no {RUN_START}. "
            "To see them, name that file by itself."
            for process in strays.processes
        ]

    def _read_logs(self, logs: dict[Path, Log], growing: bool, cores: int) -> Iterator[int]:
        """It yields how many bytes are done. What no worker has read, it reads itself."""
        empty = Router(self.selection, self._router.cuts)  # each job gets a copy
        jobs = [functools.partial(_read_alone, empty, log) for log in logs.values()]
        read_here = 0
        with contextlib.closing(Workers(jobs)) as workers:
            workers.start(cores)
            for number, (path, log) in enumerate(logs.items()):
                for _ in workers.wait_for(number):
                    yield read_here + workers.bytes_read()
                if (result := workers.take(number)) and self._router.can_take_in(result[0]):
                    router, self.logs[path] = result
                    self.logs[path].source = log.source
                    self._router.take_in(router)
                    continue
                for _ in self._router.read(log, growing, is_first_time=not self._has_read):
                    yield read_here + log.lines.position
                read_here += log.lines.position


def _read_alone(router: Router, log: Log, note: Callable[[int], None]) -> tuple[Router, Log]:
    """A worker's job."""
    for _ in router.read(log, growing=False, is_first_time=True):
        note(log.lines.position)
    return router, log


def _log_names(run: Contents) -> set[str]:
    return {process.log for process in run.processes}
