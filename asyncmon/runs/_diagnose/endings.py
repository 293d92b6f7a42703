"""How a run's processes ended."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from asyncmon._log.format import typed
from asyncmon._text.values import counted, duration, listed
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._read.series import LoggedField, Process

_WORST_FIRST = ("failed", "unfinished", "terminated", "cancelled", "ok")
_LONGEST_ERROR, _LONGEST_IN_HEADLINE = 200, 80
# What a collective raises when another rank is gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset)|by peer|remote process|DistNetworkError|collective.*timeout", re.I
)
_NEARLY_FULL = 0.9


def last_attempt(processes: Sequence[Process]) -> list[Process]:
    tracked = [each for each in processes if each.start is not None]
    last = max((each.attempt for each in tracked), default=0)
    return sorted((each for each in tracked if each.attempt == last), key=lambda p: p.rank or 0)


def status_of(processes: Sequence[Process]) -> str:
    """The worst over these processes."""
    found = {_status(each) for each in processes}
    return next((status for status in _WORST_FIRST if status in found), "unknown")


def _status(process: Process) -> str:
    if process.end is None:
        return "unfinished"
    status = typed(process.end, "status", str)
    return status if status in _WORST_FIRST else "failed"


def last_step(process: Process) -> int | None:
    if process.end_step is not None:
        return process.end_step
    steps = [each.steps[1] for each in process.series.values()]
    last = max([*steps, -math.inf if process.last_event[1] is None else process.last_event[1]])
    return int(last) if math.isfinite(last) else None


def last_time_ns(process: Process) -> float:
    series = list(process.series.values())
    times = [process.start_ns]
    if process.timeline.was_set:  # events' times are then by another clock
        series = [each for each in series if not isinstance(each, LoggedField)]
    else:
        times.append(process.last_event[0])
    return max([*times, *(each.last_ns for each in series)])


def ending(processes: Sequence[Process]) -> str:
    """Such as "failed at step 412 on rank 1 (MemoryError, train.py:88)"."""
    status = status_of(processes)
    if status == "unknown":
        return "no run events, so how it ended is unknown"
    alike = _groups(processes, status)[0]
    if status == "ok":
        steps = [step for step in map(last_step, alike) if step is not None]
        return f"ok, up to step {max(steps):,}" if steps else "ok"
    words = f"{status}{_at(alike)}" + f" on {_who(alike)}" * (len(processes) > 1)
    if _lost_a_peer(alike[0]) and (killed := _groups(processes, "unfinished")):
        return f"{words}, having lost {_who(killed[0])}"
    if signalled := _signalled_first(processes):
        return f"{words}, having lost {_who(signalled)} to {_signal(signalled)}"
    cause = _cause(alike[0], _LONGEST_IN_HEADLINE)
    return f"{words} ({cause})" if cause else words


def ending_findings(processes: Sequence[Process]) -> Iterator[Finding]:
    """One for each way of ending. The likely cause comes before what followed from it."""
    failures, killed = _groups(processes, "failed"), _groups(processes, "unfinished")
    own = [alike for alike in failures if not _lost_a_peer(alike[0])]
    signalled = _signalled_first(processes)
    causes = own + killed + [signalled] * bool(signalled)
    later = _groups([each for each in processes if each not in signalled], "terminated")
    groups = causes + [alike for alike in failures if alike not in own] + later
    for alike in groups:
        status, cause = _status(alike[0]), None if alike is groups[0] else groups[0]
        if status == "unfinished":
            message = _unfinished(alike, processes)
        elif status == "failed":
            message = _failed(alike, processes, cause)
        else:
            message = _terminated(alike, processes, cause)
        yield Finding(status, message, rank=alike[0].rank)


def _signalled_first(processes: Sequence[Process]) -> list[Process]:
    """Those that died of a signal, as on a preempted node, and so made the others fail."""
    failed = [each for each in processes if _status(each) == "failed"]
    if not failed or not all(map(_lost_a_peer, failed)) or _groups(processes, "unfinished"):
        return []
    first_failure = min(each.end_ns for each in failed)
    earlier = [each for each in processes if each.end_ns <= first_failure]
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
    first, step = alike[0], last_step(alike[0])
    ran = duration(max(last_time_ns(first) - first.start_ns, 0) / 1e9)
    stops = f"after {ran}" if step is None else f"at step {step:,}, after {ran}"
    advice = "Look for the kernel's OOM killer in dmesg, or for a kill in the scheduler's log."
    last = {s.name: s.last for s in first.series.values() if s.name.startswith("process/memory")}
    share = last.get("process/memory", 0) / (last.get("process/memory_limit") or math.inf)
    if share > _NEARLY_FULL:
        advice = f"It used {share:.0%} of its memory limit, so it probably ran out of memory."
    return (
        f"{_subject(alike, processes)} left no end event: killed, crashed or still running. "
        f"The log stops {stops}. {advice}"
    )


def _groups(processes: Sequence[Process], status: str) -> list[list[Process]]:
    """Those with this status, by the type and line of their error, the likeliest cause first."""
    groups: dict[str, list[Process]] = {}
    for each in sorted(processes, key=lambda p: (_lost_a_peer(p), p.end_ns or last_time_ns(p))):
        if _status(each) == status:
            end = each.end or {}
            origin = map(end.get, ("file", "line", "signal", "program"))
            key = _error(each).partition(":")[0], *origin
            groups.setdefault(repr(key), []).append(each)
    return list(groups.values())


def _error(process: Process) -> str:
    return (typed(process.end or {}, "error", str) or "").strip()


def _lost_a_peer(process: Process) -> bool:
    return process.rank is not None and bool(_LOST_PEER.search(_error(process)))


def _cause(process: Process, longest: int) -> str:
    end, error = process.end or {}, _error(process).partition("\n")[0].rstrip(".")
    file = typed(end, "file", str)
    place = file and f"{PurePath(file).name}:{typed(end, 'line', int)}"
    error = error[:longest] + "..." * (len(error) > longest)
    program = _program(process)
    replacement = program and f"os.exec of {PurePath(program).name}"
    return ", ".join(filter(None, [error, place, typed(end, "signal", str), replacement]))


def _at(alike: list[Process]) -> str:
    step = last_step(alike[0])
    return "" if step is None else f" at step {step:,}"


def _who(alike: Sequence[Process]) -> str:
    if all(each.rank is not None for each in alike):
        return f"rank{'s' * (len(alike) > 1)} {listed(sorted(each.rank or 0 for each in alike))}"
    if len(alike) > 1:
        return counted(len(alike), "process")
    start = alike[0].start or {}
    return f"process {start.get('pid')} of {start.get('host')}"


def _subject(alike: Sequence[Process], processes: Sequence[Process]) -> str:
    if len(processes) == 1 and alike[0].rank is None:
        return "The process"
    who = _who(alike)
    return who[0].upper() + who[1:]
