"""How a run has ended, in a few words."""

from collections.abc import Sequence
from pathlib import PurePath

from asyncmon._state import words
from asyncmon._text.values import file_and_line
from asyncmon.runs._diagnose import fates
from asyncmon.runs._read.series import Process

_LONGEST_ERROR = 80


def headline(processes: Sequence[Process], has_hung: bool = False) -> str:
    """Such as "failed at step 412 on rank 1 (MemoryError, train.py:88)"."""
    status = fates.status_of(processes)
    if status == "unknown":
        return "no run events, so how it ended is unknown"
    steps = [step for step in map(fates.last_step, processes) if step is not None]
    latest = f" at step {max(steps):,}" if steps else ""
    if status == "ok":
        return f"ok, up to step {max(steps):,}" if steps else "ok"
    if status == "running":
        return f"{'hangs' if has_hung else 'running'}{latest}{_without_some(processes)}"
    if has_hung:
        return f"hung{latest}, {_how_stopped(processes)}"
    crashed = fates.groups_of(processes, "crashed")
    alike, *_ = crashed or fates.groups_of(processes, status)
    text = f"{fates.fate_of(alike[0])}{fates.at_step(alike)}"
    if len(processes) > 1:
        text += f" on {fates.who(alike)}"
    killed = fates.groups_of(processes, "unfinished")
    if killed and fates.follows_from_another(alike[0]):
        return f"{text}, having lost {fates.who(killed[0])}"
    if signalled := fates.signalled_first(processes):
        signal = fates.signal_of(signalled[0]) or "a signal"
        return f"{text}, having lost {fates.who(signalled)} to {signal}"
    cause = cause_of(alike[0], _LONGEST_ERROR)
    return f"{text} ({cause})" if cause else text


def cause_of(process: Process, longest: int) -> str:
    """Such as "KeyError: 'a', train.py:88"."""
    place = fates.place_of(process) if fates.fate_of(process) in ("failed", "crashed") else None
    program = fates.program_of(process)
    parts = [
        words.short_error(fates.error_of(process), longest),
        fates.signal_of(process),
        place and file_and_line(place.file, place.line),
        program and f"os.exec of {PurePath(program).name}",
    ]
    return ", ".join(filter(None, parts))


def _without_some(processes: Sequence[Process]) -> str:
    lost = [process for process in processes if fates.fate_of(process) not in ("running", "ok")]
    return f", having lost {fates.who(lost)}" if lost else ""


def _how_stopped(processes: Sequence[Process]) -> str:
    if any(map(fates.has_timed_out, processes)):
        return "until a collective timed out"
    if signal := next(filter(None, map(fates.signal_of, processes)), None):
        return f"stopped by {signal}"
    return "cancelled" if fates.groups_of(processes, "cancelled") else "killed"
