"""What a rule may look at."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._state.hangs import Hang, find_hang
from asyncmon.runs._diagnose import fates
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.steps import StepBins, steady_steps
from asyncmon.runs._lines.profile import Job, process_key
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.deaths import Died
from asyncmon.runs._read.series import LoggedSeries, Process
from asyncmon.runs._read.training import training

_OVER_A_CHILD = re.compile(r"CalledProcessError|Process(Raised|Exited)Exception|SystemExit: \d+$")
_OF_TORCH = ("train/backward", "gpu/memory")
_TORCHS_FOLDER = re.compile(r"\btorch[./\\]")
SOON_NS = 10 * 10**9
"""Within which a parent fails over its child."""


class RunFacts:
    """One run, as it was read. What later attempts replace is left out of all of it."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        """All that the logs hold, such as `events`, `fields()` and `incidents`."""
        self.last_attempt = last_attempt_of(contents.processes)
        """Its processes, by rank. Empty without run events."""
        self.last_training = last_attempt_of(training(contents.processes))
        """The same, but passing over attempts that only evaluated."""

        self.status = fates.status_of(self.last_attempt)

    @functools.cached_property
    def ranks(self) -> dict[Process, int | None]:
        """Of all processes. A rank's children count as that rank."""
        return ranks_of(self.contents.processes)

    @functools.cached_property
    def helpers(self) -> list[Process]:
        """Those of the last attempt."""
        attempts = {process.attempt for process in self.last_attempt}
        everyone = self.contents.processes
        return [
            process for process in everyone if process.is_helper and process.attempt in attempts
        ]

    @functools.cached_property
    def deaths(self) -> list[Died]:
        """Of tasks, threads and children, in the last attempt."""
        attempts = {process.attempt for process in self.last_attempt}
        ranks = {one: rank for one, rank in self.ranks.items() if one.attempt in attempts}
        return self.contents.deaths.of(ranks)

    @functools.cached_property
    def hang(self) -> Hang | None:
        """Now, or when the job was stopped. A job that has failed by itself was not stopped."""
        processes = self.last_attempt
        failed = [process for alike in fates.own_failures(processes) for process in alike]
        if self.status != "running" and not all(map(_was_aborted_in_collective, failed)):
            return None
        if self.status == "ok" or any(map(fates.program_of, processes)):
            return None
        everyone = dict.fromkeys([*processes, *self.helpers])
        presences = [process.presence for process in everyone if process.presence]
        presences += [process.lost for process in everyone if process.lost]
        return find_hang(presences, any(map(fates.has_timed_out, processes)))

    @functools.cached_property
    def uses_torch(self) -> bool:
        """Whether it was seen to."""
        if any(series.name.startswith(_OF_TORCH) for series in self.stats):
            return True
        ends = (process.end or {} for process in self.last_attempt)
        if any(_TORCHS_FOLDER.search(str(end.get("traceback"))) for end in ends):
            return True
        return any(map(_is_torchs, self.contents.stacks.lines))

    def rank_of(self, process: Process) -> int | None:
        return self.ranks.get(process)

    @functools.cached_property
    def stats(self) -> list[LoggedSeries]:
        """A series for each stat, set of labels and process."""
        return self.contents.stats()

    @functools.cached_property
    def steps(self) -> StepBins:
        """The steps after the warm-up, with the timers within them."""
        return steady_steps(self.stats)

    @functools.cached_property
    def job(self) -> Job:
        """The samples of stacks, of the latest attempt that trained."""
        processes = training(self.contents.processes)
        sampled = [process.attempt for process in processes if process.samples.periods]
        latest = max(sampled, default=0)
        return Job([process for process in processes if process.attempt == latest])


Rule = Callable[[RunFacts], Iterable[Finding]]


def ranks_of(processes: Sequence[Process]) -> dict[Process, int | None]:
    """A rank's children count as that rank."""
    by_name = {process_key(process, "pid"): process.rank for process in processes}
    return {
        process: by_name.get(process_key(process, "parent")) if process.is_child else process.rank
        for process in processes
    }


def _was_aborted_in_collective(process: Process) -> bool:
    """As NCCL's watchdog does at its time-out."""
    is_waiting = process.presence is not None and process.presence.state.collective is not None
    return is_waiting and fates.signal_of(process) == "SIGABRT"


def _is_torchs(line: CodeLine) -> bool:
    name = line.source.call if line.source else line.module
    return name.partition(".")[0] == "torch"


def last_attempt_of(processes: list[Process]) -> list[Process]:
    """Those whose ends say how the attempt ended, by rank."""
    tracked = [process for process in processes if process.start is not None]
    last = max((process.attempt for process in tracked), default=0)
    everyone = [process for process in tracked if process.attempt == last]
    everyone = [
        process for process in everyone if process.end or not process.only_stacks
    ] or everyone
    latest = [process for process in everyone if not _was_passed_over(process, everyone)]
    main = [process for process in latest if not process.is_helper]
    latest = main + _failed_their_parents(latest) if main else latest
    return sorted(latest, key=lambda process: (process.rank or 0, "parent" in _start(process)))


def _start(process: Process) -> dict[str, Any]:
    return process.start or {}


def _was_passed_over(process: Process, everyone: list[Process]) -> bool:
    """Whether the job went on from its end: by `os.exec`, or after a shell's probe or first try."""
    start = _start(process)
    has_exec = "program" in (process.end or {})
    is_cut_short = process.has_failed or (process.end is None and not process.is_running)
    if not (has_exec or (start.get("launch") and is_cut_short)):
        return False
    since = process.end_ns or process.start_ns
    later = [_start(other) for other in everyone if other.start_ns > since]
    if has_exec:
        return any(all(one.get(key) == start.get(key) for key in ("host", "pid")) for one in later)
    is_probe = start.get("inline") and process.has_failed and process.end_step is None
    return any(is_probe or repeats(one, start) for one in later)


def repeats(later: dict[str, Any], start: dict[str, Any]) -> bool:
    """Whether a shell started the script again: of this process, or of its parent."""
    pid = start.get("parent", start.get("pid"))
    return later.get("host") == start.get("host") and later.get("repeats", "") == pid


def _failed_their_parents(processes: list[Process]) -> list[Process]:
    """A helper's failure is its parent's business, unless the parent then fails over a child."""
    causes = []
    for parent in processes:
        if parent.is_helper or not _OVER_A_CHILD.match(str((parent.end or {}).get("error"))):
            continue
        failed = [process for process in processes if _is_failed_helper_of(parent, process)]
        if failed:
            causes.append(max(failed, key=lambda process: process.end_ns))
    return causes


def _is_failed_helper_of(parent: Process, process: Process) -> bool:
    is_its_child = _start(process).get("parent") == _start(parent).get("pid")
    is_recent = parent.end_ns - process.end_ns < SOON_NS
    return process.has_failed and is_its_child and is_recent and process.is_helper
