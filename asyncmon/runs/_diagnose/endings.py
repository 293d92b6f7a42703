"""How a run's processes ended."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from asyncmon._log.format import typed
from asyncmon._text.values import counted, cut_to, duration, listed
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._read.series import LoggedField, Process

_WORST_FIRST = ("failed", "unfinished", "terminated", "cancelled", "ok")
_LONGEST_ERROR = 200
_LONGEST_IN_HEADLINE = 80
# What a collective raises when another rank is gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|by peer|remote process|DistNetworkError|collective.*timeout", re.I
)
_NEARLY_FULL = 0.9


def status_of(processes: Sequence[Process]) -> str:
    """The worst over these processes."""
    found = {_status(process) for process in processes}
    return next((status for status in _WORST_FIRST if status in found), "unknown")


def _status(process: Process) -> str:
    if process.end is None:
        return "unfinished"
    status = typed(process.end, "status", str)
    if status == "terminated" and process.is_child:  # that is how a pool ends its workers
        return "ok"
    return status if status in _WORST_FIRST else "failed"


def last_step(process: Process) -> int | None:
    if process.end_step is not None:
        return process.end_step
    steps = [series.steps[1] for series in process.series.values() if not series.has_own_steps]
    _, events_step = process.last_event
    if events_step is not None:
        steps.append(events_step)
    last = max(steps, default=-math.inf)
    return int(last) if math.isfinite(last) else None


def last_time_ns(process: Process) -> float:
    logged = list(process.series.values())
    times: list[float] = [process.start_ns]
    if process.timeline.was_set:  # events' times are then by another clock
        logged = [series for series in logged if not isinstance(series, LoggedField)]
    else:
        times.append(process.last_event[0])
    return max(times + [series.last_ns for series in logged])


def ending(processes: Sequence[Process]) -> str:
    """Such as "failed at step 412 on rank 1 (MemoryError, train.py:88)"."""
    status = status_of(processes)
    if status == "unknown":
        return "no run events, so how it ended is unknown"
    alike = _groups(processes, status)[0]
    if status == "ok":
        steps = [step for step in map(last_step, alike) if step is not None]
        return f"ok, up to step {max(steps):,}" if steps else "ok"
    words = f"{status}{_at(alike)}"
    if len(processes) > 1:
        words += f" on {_who(alike)}"
    killed = _groups(processes, "unfinished")
    if killed and _lost_a_peer(alike[0]):
        return f"{words}, having lost {_who(killed[0])}"
    if signalled := _signalled_first(processes):
        return f"{words}, having lost {_who(signalled)} to {_signal(signalled)}"
    cause = _cause(alike[0], _LONGEST_IN_HEADLINE)
    return f"{words} ({cause})" if cause else words


def bad_endings(run: RunFacts) -> Iterator[Finding]:
    """One for each way of ending. The likely cause comes before what followed from it."""
    processes = run.last_attempt
    groups = _causes_first(processes)
    for alike in groups:
        status = _status(alike[0])
        cause = None if alike is groups[0] else groups[0]
        if status == "unfinished":
            message = _unfinished(alike, processes)
        elif status == "failed":
            message = _failed(alike, processes, cause)
        else:
            message = _terminated(alike, processes, cause)
        end = alike[0].end or {}
        file = typed(end, "file", str)
        yield Finding(status, message, None, alike[0].rank, file, typed(end, "line", int))


RULES: list[Rule] = [bad_endings]


def _causes_first(processes: Sequence[Process]) -> list[list[Process]]:
    """The groups of processes that did not end well."""
    failures = _groups(processes, "failed")
    groups = [alike for alike in failures if not _lost_a_peer(alike[0])]
    groups += _groups(processes, "unfinished")
    signalled = _signalled_first(processes)
    if signalled:
        groups.append(signalled)
    groups += [alike for alike in failures if _lost_a_peer(alike[0])]
    others = [process for process in processes if process not in signalled]
    return groups + _groups(others, "terminated")


def _signalled_first(processes: Sequence[Process]) -> list[Process]:
    """Those that died of a signal, as on a preempted node, and so made the others fail."""
    failed = [process for process in processes if _status(process) == "failed"]
    if not failed or not all(map(_lost_a_peer, failed)) or _groups(processes, "unfinished"):
        return []
    first_failure = min(process.end_ns for process in failed)
    earlier = [process for process in processes if process.end_ns <= first_failure]
    return next(iter(_groups(earlier, "terminated")), [])


def _failed(alike: list[Process], processes: Sequence[Process], cause: list[Process] | None) -> str:
    error = _cause(alike[0], _LONGEST_ERROR)
    advice = "Its traceback is in the log's asyncmon.run.end event."
    if cause and _lost_a_peer(alike[0]):
        advice = f"That follows from losing {_who(cause)}, so look there first."
    elif "memory" in error.lower():
        advice = "Try a smaller batch, or activation checkpointing."
    return f"{_subject(alike, processes)} failed{_at(alike)}: {error}. {advice}"


def _terminated(
    alike: list[Process], processes: Sequence[Process], cause: list[Process] | None
) -> str:
    subject = _subject(alike, processes)
    if program := _program(alike[0]):
        return (
            f"{subject} replaced itself with the program {program}{_at(alike)}, by os.exec. "
            "What that program did is no part of this attempt."
        )
    advice = "Look for a time limit or a preemption in the scheduler's log, and resume."
    if _signal(alike) == "SIGHUP":
        advice = (
            "That usually comes when a terminal or an SSH connection closes: start the job under "
            "nohup, tmux or a scheduler."
        )
    elif cause:
        advice = f"A launcher does that once a rank is gone, so see {_who(cause)}."
    return f"{subject} died of {_signal(alike)}{_at(alike)}. {advice}"


def _program(process: Process) -> str | None:
    """The one that it replaced itself with."""
    return typed(process.end or {}, "program", str)


def _signal(alike: list[Process]) -> str:
    return _cause(alike[0], _LONGEST_ERROR) or "a signal"


def _unfinished(alike: list[Process], processes: Sequence[Process]) -> str:
    first = alike[0]
    step = last_step(first)
    ran = duration(max(last_time_ns(first) - first.start_ns, 0) / 1e9)
    stops = f"after {ran}" if step is None else f"at step {step:,}, after {ran}"
    advice = "Look for the kernel's OOM killer in dmesg, or for a kill in the scheduler's log."
    last = {series.name: series.last for series in first.series.values()}
    limit = last.get("process/memory_limit") or math.inf
    share = last.get("process/memory", 0) / limit
    if share > _NEARLY_FULL:
        advice = f"It used {share:.0%} of its memory limit, so it probably ran out of memory."
    return (
        f"{_subject(alike, processes)} left no end event: killed, crashed or still running. "
        f"The log stops {stops}. {advice}"
    )


def _groups(processes: Sequence[Process], status: str) -> list[list[Process]]:
    """Those with this status, by the type and line of their error, the likeliest cause first."""
    groups: dict[str, list[Process]] = {}
    for process in sorted(processes, key=_likeliest_cause_first):
        if _status(process) == status:
            end = process.end or {}
            origin = map(end.get, ("file", "line", "signal", "program"))
            key = _error(process).partition(":")[0], *origin
            groups.setdefault(repr(key), []).append(process)
    return list(groups.values())


def _likeliest_cause_first(process: Process) -> tuple[bool, float]:
    return _lost_a_peer(process), process.end_ns or last_time_ns(process)


def _error(process: Process) -> str:
    return (typed(process.end or {}, "error", str) or "").strip()


def _lost_a_peer(process: Process) -> bool:
    return process.rank is not None and bool(_LOST_PEER.search(_error(process)))


def _cause(process: Process, longest: int) -> str:
    end = process.end or {}
    first_line = _error(process).partition("\n")[0]
    error = cut_to(first_line.rstrip("."), longest)
    file = typed(end, "file", str)
    place = file and f"{PurePath(file).name}:{typed(end, 'line', int)}"
    program = _program(process)
    replacement = program and f"os.exec of {PurePath(program).name}"
    return ", ".join(filter(None, [error, place, typed(end, "signal", str), replacement]))


def _at(alike: list[Process]) -> str:
    step = last_step(alike[0])
    return "" if step is None else f" at step {step:,}"


def _who(alike: Sequence[Process]) -> str:
    if all(process.rank is not None for process in alike):
        ranks = listed(sorted(process.rank or 0 for process in alike))
        return f"ranks {ranks}" if len(alike) > 1 else f"rank {ranks}"
    if len(alike) > 1:
        return counted(len(alike), "process")
    start = alike[0].start or {}
    return f"process {start.get('pid')} of {start.get('host')}"


def _subject(alike: Sequence[Process], processes: Sequence[Process]) -> str:
    if len(processes) == 1 and alike[0].rank is None:
        return "The process"
    who = _who(alike)
    return who[0].upper() + who[1:]
