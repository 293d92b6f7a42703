"""How each process has ended, and which of those ends caused the others."""

import math
import re
from collections.abc import Hashable, Sequence

from asyncmon._log.format import typed
from asyncmon._sites.places import Place
from asyncmon._state import words
from asyncmon._state.waiters import foremost_in, last_place_in
from asyncmon._text.values import counted
from asyncmon.runs._read.field_series import LoggedField
from asyncmon.runs._read.groups import grouped
from asyncmon.runs._read.series import Process

_WORST_FIRST = ("running", "failed", "unfinished", "terminated", "cancelled", "ok")
_TIMED_OUT = re.compile(r"collective.*timeout|Timed out waiting \d+ms", re.I)
# What a collective raises when another rank is gone, and what a parent does when a child is.
_LOST_PEER = re.compile(r"Connection (closed|reset)|by peer|remote process|DistNetworkError", re.I)
_LOST_CHILD = re.compile(r"worker .*(killed by signal|exited unexp)|terminated (abruptly|with sig)")

Group = list[Process]
"""Processes that have ended alike, the likeliest cause first."""


def status_of(processes: Sequence[Process]) -> str:
    """The worst over these processes."""
    found = {_status(process) for process in processes}
    return next((status for status in _WORST_FIRST if status in found), "unknown")


def fate_of(process: Process) -> str:
    """Its status, or "crashed"."""
    return "crashed" if process.end is None and process.crash else _status(process)


def _status(process: Process) -> str:
    if process.end is None:
        if process.is_running:
            return "running"
        return "failed" if process.crash else "unfinished"
    status = typed(process.end, "status", str)
    if status == "terminated" and process.is_child:  # that is how a pool ends its workers
        return "ok"
    return status if status in ("terminated", "cancelled", "ok") else "failed"


def last_step(process: Process) -> int | None:
    if process.end_step is not None:
        return process.end_step
    steps = [series.steps[1] for series in process.series.values() if not series.has_own_steps]
    _, events_step = process.last_event
    states_step = process.presence and process.presence.state.step
    steps += [step for step in (events_step, states_step) if type(step) is int]
    last = max(steps, default=-math.inf)
    return int(last) if math.isfinite(last) else None


def last_time_ns(process: Process) -> float:
    logged = list(process.series.values())
    times: list[float] = [process.start_ns + (process.lifetime or 0) * 1e9]
    if process.timeline.was_set:  # events' times are then by another clock
        logged = [series for series in logged if not isinstance(series, LoggedField)]
    else:
        times.append(process.last_event[0])
    return max(times + [series.last_ns for series in logged])


def place_of(process: Process) -> Place | None:
    """Where it failed, crashed or was stopped, or else was last seen."""
    end = process.end or {}
    if has_shut_down(process):
        return None
    if fate_of(process) == "terminated" and process.presence is not None:
        foremost = foremost_in(process.presence.state)
        if foremost and foremost.is_task:
            return foremost.site.place  # its end event has only the line that runs the loop
    if file := typed(end, "file", str):
        return Place(file, typed(end, "line", int) or 0, typed(end, "function", str) or "")
    if process.crash and (place := words.place_of(process.crash)):
        return place
    if process.presence is None or fate_of(process) == "failed":
        return None
    return last_place_in(process.presence.state)


def has_shut_down(process: Process) -> bool:
    """Whether it is uvicorn, which takes a signal, finishes its work, and only then dies of it."""
    last_frame = (typed(process.end or {}, "traceback", str) or "").rpartition('  File "')[2]
    return fate_of(process) == "terminated" and ", in capture_signals" in last_frame


def error_of(process: Process) -> str:
    return (typed(process.end or {}, "error", str) or "").strip()


def signal_of(process: Process) -> str | None:
    if fate_of(process) == "crashed" and process.crash:
        return process.crash.error
    return typed(process.end or {}, "signal", str)


def program_of(process: Process) -> str | None:
    """The one that it replaced itself with."""
    return typed(process.end or {}, "program", str)


def has_timed_out(process: Process) -> bool:
    """In a collective."""
    return process.rank is not None and bool(_TIMED_OUT.search(error_of(process)))


def lost_a_peer(process: Process) -> bool:
    is_lost = process.rank is not None and bool(_LOST_PEER.search(error_of(process)))
    return is_lost or has_timed_out(process)


def lost_a_child(process: Process) -> bool:
    return bool(_LOST_CHILD.search(error_of(process)))


def follows_from_another(process: Process) -> bool:
    return lost_a_peer(process) or lost_a_child(process)


def groups_of(processes: Sequence[Process], fate: str) -> list[Group]:
    """Those with this fate, by the type and line of their error."""
    chosen = [process for process in processes if fate_of(process) == fate]
    chosen.sort(key=_likeliest_cause_first)
    return list(grouped(chosen, _way_of_ending).values())


def by_place(alike: Group) -> list[Group]:
    """The odd ones first."""
    return sorted(grouped(alike, place_of).values(), key=len)


def own_failures(processes: Sequence[Process]) -> list[Group]:
    """Those that follow from no other process's end."""
    failures = [one for one in groups_of(processes, "failed") if not follows_from_another(one[0])]
    return groups_of(processes, "crashed") + failures


def causes_first(processes: Sequence[Process]) -> list[Group]:
    """The groups of processes that did not end well."""
    groups = own_failures(processes) + groups_of(processes, "unfinished")
    signalled = signalled_first(processes)
    if signalled:
        groups.append(signalled)
    groups += [alike for alike in groups_of(processes, "failed") if follows_from_another(alike[0])]
    others = [process for process in processes if process not in signalled]
    return groups + groups_of(others, "terminated")


def signalled_first(processes: Sequence[Process]) -> Group:
    """Those that died of a signal, as on a preempted node, and so made the others fail."""
    failed = [process for process in processes if _status(process) == "failed"]
    if not failed or not all(map(lost_a_peer, failed)) or groups_of(processes, "unfinished"):
        return []
    first_failure = min(process.end_ns for process in failed)
    earlier = [process for process in processes if process.end_ns <= first_failure]
    return next(iter(groups_of(earlier, "terminated")), [])


def who(alike: Sequence[Process]) -> str:
    if all(process.rank is not None for process in alike):
        return words.of_ranks([process.rank or 0 for process in alike])
    if len(alike) > 1:
        return counted(len(alike), "process")
    start = alike[0].start or {}
    return f"process {start.get('pid')} of {start.get('host')}"


def at_step(alike: Sequence[Process]) -> str:
    """One that has gone without a word may have taken more steps after its last state."""
    step = last_step(alike[0])
    word = "after" if alike[0].end is None else "at"
    return "" if step is None else f" {word} step {step:,}"


def _way_of_ending(process: Process) -> Hashable:
    kind = error_of(process).partition(":")[0]
    place = place_of(process) if fate_of(process) in ("failed", "crashed") else None
    is_oom = bool(process.presence and process.presence.oom_kills)
    return kind, place, signal_of(process), program_of(process), is_oom


def _likeliest_cause_first(process: Process) -> tuple[bool, float]:
    return follows_from_another(process), process.end_ns or last_time_ns(process)
