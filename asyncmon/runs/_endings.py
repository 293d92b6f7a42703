"""How a run's processes ended."""

import math
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from asyncmon.runs._finding import Finding
from asyncmon.runs._incidents import typed
from asyncmon.runs._series import Process
from asyncmon.runs._text import counted, duration, listed

_WORST_FIRST = ("failed", "unfinished", "terminated", "cancelled", "ok")
_LONGEST_ERROR = 300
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
    return max(process.last_event[0], *(each.last_ns for each in series), process.start_ns)


def ending(processes: Sequence[Process]) -> str:
    """Such as "failed at step 412 on rank 1 (MemoryError, train.py:88)"."""
    status = status_of(processes)
    if status == "unknown":
        return "no run events, so how it ended is unknown"
    alike = _groups(processes, status)[0]
    if status == "ok":
        steps = [step for step in map(last_step, alike) if step is not None]
        return f"ok, up to step {max(steps):,}" if steps else "ok"
    who = f" on {_who(alike)}" if len(processes) > 1 else ""
    cause = _cause(alike[0])
    return f"{status}{_at(alike)}{who}{f' ({cause})' if cause else ''}"


def ending_findings(processes: Sequence[Process]) -> Iterator[Finding]:
    """One for each way of ending. Among failures the earliest comes first, as the likely cause."""
    failures = _groups(processes, "failed")
    killed = _groups(processes, "unfinished")
    for alike in failures:
        advice = "Its traceback is in the log's asyncmon.run.end event."
        if "memory" in _cause(alike[0]).lower():
            advice = "Try a smaller batch, or activation checkpointing."
        elif alike is not failures[0]:
            advice = f"It came after the failure of {_who(failures[0])}, so mend that first."
        elif killed:
            advice = f"It may only have lost {_who(killed[0])}, which left no end event."
        message = f"{_subject(alike, processes)} failed{_at(alike)}: {_cause(alike[0])}. {advice}"
        yield Finding("failed", message, rank=alike[0].rank)
    for alike in killed:
        yield Finding("unfinished", _unfinished(alike, processes), rank=alike[0].rank)
    for alike in _groups(processes, "terminated"):
        advice = "Look for a time limit or a preemption in the scheduler's log, and resume."
        if failures or killed:
            advice = (
                f"A launcher does that once a rank is gone, so see {_who((failures or killed)[0])}."
            )
        how = f"died of {_cause(alike[0]) or 'a signal'}{_at(alike)}"
        yield Finding(
            "terminated", f"{_subject(alike, processes)} {how}. {advice}", rank=alike[0].rank
        )


def _unfinished(alike: list[Process], processes: Sequence[Process]) -> str:
    first, step = alike[0], last_step(alike[0])
    ran = duration(max(last_time_ns(first) - first.start_ns, 0) / 1e9)
    stops = f"after {ran}" if step is None else f"at step {step:,}, after {ran}"
    advice = "Look for the kernel's OOM killer in dmesg, or for a kill in the scheduler's log."
    last = {s.name: s.last for s in first.series.values() if s.name.startswith("process/memory")}
    if (share := last.get("process/memory", 0) / (last.get("process/memory_limit") or math.inf)) > (
        _NEARLY_FULL
    ):
        advice = f"It used {share:.0%} of its memory limit, so it probably ran out of memory."
    return (
        f"{_subject(alike, processes)} left no end event: killed, crashed or still running. "
        f"The log stops {stops}. {advice}"
    )


def _groups(processes: Sequence[Process], status: str) -> list[list[Process]]:
    """Those with this status, by their cause. What stopped first comes first."""
    groups: dict[str, list[Process]] = {}
    for each in sorted(processes, key=lambda each: each.end_ns or last_time_ns(each)):
        if _status(each) == status:
            groups.setdefault(_cause(each), []).append(each)
    return list(groups.values())


def _cause(process: Process) -> str:
    end = process.end or {}
    error = (typed(end, "error", str) or "").strip().partition("\n")[0].rstrip(".")
    if len(error) > _LONGEST_ERROR:
        error = f"{error[:_LONGEST_ERROR]}..."
    file = typed(end, "file", str)
    place = file and f"{PurePath(file).name}:{typed(end, 'line', int)}"
    return ", ".join(filter(None, [error, place, typed(end, "signal", str)]))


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
