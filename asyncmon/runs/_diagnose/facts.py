"""What a rule may look at."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.steps import StepBins, steady_steps
from asyncmon.runs._lines.profile import Job
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.series import LoggedSeries, Process
from asyncmon.runs._read.training import training

_OVER_A_CHILD = re.compile(r"CalledProcessError|Process(Raised|Exited)Exception|SystemExit: \d+$")
_SOON_NS = 10 * 10**9


class RunFacts:
    """One run, as it was read. What later attempts replace is left out of all of it."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        """All that the logs hold, such as `events`, `fields()` and `incidents`."""
        self.last_attempt = last_attempt_of(contents.processes)
        """Its processes, by rank. Empty without run events."""
        self.last_training = last_attempt_of(training(contents.processes))
        """The same, but passing over attempts that only evaluated."""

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
    is_cut_short = process.has_failed or process.end is None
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
    is_recent = parent.end_ns - process.end_ns < _SOON_NS
    return process.has_failed and is_its_child and is_recent and process.is_helper
