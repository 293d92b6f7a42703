"""What there is to say of processes that did not end well. Advice is given only on evidence."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from asyncmon._log.format import typed
from asyncmon._state import words
from asyncmon._state.format import Memory
from asyncmon._text.values import capitalized, counted, duration, format_value, listed
from asyncmon.runs._diagnose import fates
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._diagnose.fates import Group
from asyncmon.runs._diagnose.headline import cause_of
from asyncmon.runs._read.series import Process

_NEARLY_FULL = 0.9
_GROWN = 1.2  # times what it was
_LEAST_GROWTH = 32 * 2**20  # bytes
_SCATTERED = 0.2  # of a device, which its allocator holds and cannot use
_MOST_TIMERS = 3
_MOST_PLACES = 3
_USE_LESS_MEMORY = "Try a smaller batch, or activation checkpointing."
_ON_SIGNALS = {
    "SIGABRT": "Native code gave up, and has most likely said why on the job's stderr.",
    "SIGBUS": "That comes of a mapped file that shrank or is out of reach, or a full /dev/shm.",
    "SIGFPE": "Native code divided an integer by zero.",
    "SIGILL": "Native code used an instruction that this CPU lacks.",
    "SIGKILL": "It was a worker of a pool, which will never finish its task.",
    "SIGSEGV": "Native code touched memory that is not its own.",
}


def advice_on_signal(signal: str) -> str:
    return _ON_SIGNALS.get(signal, "")


def crashed(subject: str, alike: Group) -> str:
    process = alike[0]
    signal = fates.signal_of(process) or "a signal"
    place = fates.place_of(process)
    crash = process.presence and process.presence.crash
    where = f", at {place}" if place else ""
    if crash and crash.line is None:
        where = f". Its line is not known, but it was last seen at {place}" if place else ""
    elif crash and not crash.is_in_python_thread:
        where = f", in a thread that runs no Python. The main thread was at {place}"
    opening = f"{subject} crashed with {signal}{fates.at_step(alike)}"
    return f"{opening}{where}. {advice_on_signal(signal)}"


def failed(subject: str, alike: Group, run: RunFacts, cause: Group | None, has_crash: bool) -> str:
    process = alike[0]
    error = cause_of(process, words.LONGEST_ERROR)
    advice = "Its traceback is in the log's asyncmon.run.end event."
    devices = typed(process.end or {}, "gpu_memory", dict)
    if has_crash and fates.follows_from_another(process):
        advice = "That follows from the crash."
    elif run.hang and fates.follows_from_another(process):
        advice = "That follows from the hang."
    elif cause and fates.follows_from_another(process):
        advice = f"That follows from losing {fates.who(cause)}, so look there first."
    elif fates.lost_a_peer(process) and (early := _ended_well_before(process, run)):
        advice = (
            f"{capitalized(fates.who(early))} had already ended{fates.at_step(early)}. All "
            "ranks must call as many collectives, so check that they have as many batches."
        )
    elif devices:
        advice = _on_devices(devices) or advice
    elif _is_out_of_memory(process) and run.uses_torch:
        advice = _USE_LESS_MEMORY
    return f"{subject} failed{fates.at_step(alike)}: {error}. {advice}"


def terminated(subject: str, alike: Group, run: RunFacts, cause: Group | None) -> str:
    process = alike[0]
    when = fates.at_step(alike)
    if program := fates.program_of(process):
        return (
            f"{subject} replaced itself with the program {program}{when}, by os.exec. "
            "What that program did is no part of this attempt."
        )
    signal = fates.signal_of(process) or "a signal"
    verb = "was" if len(alike) == 1 else "were"
    sentence = f"{subject} {verb} stopped by {signal}{when}"
    if all(map(fates.has_shut_down, alike)):
        return f"{sentence}, after the server had shut down."
    if run.hang:
        return f"{sentence}."
    sentence += _where_stopped(alike)
    advice = ""
    if signal == "SIGHUP":
        advice = (
            " That usually comes when a terminal or an SSH connection closes: start the job under "
            "nohup, tmux or a scheduler."
        )
    elif cause:
        advice = f" A launcher does that once a rank is gone, so see {fates.who(cause)}."
    elif job := typed(process.start or {}, "allocation", str):
        advice = f" If Slurm sent that, sacct -j {job} says why."
    return f"{sentence}{advice}{'' if cause else open_blocks(alike)}"


def _where_stopped(alike: Group) -> str:
    """The end of a sentence. A rank that is busy elsewhere may be what the others waited for."""
    groups = fates.by_place(alike)
    if len(groups) == 1:
        place = fates.place_of(alike[0])
        return f", at {place}." if place else "."
    if len(groups) > _MOST_PLACES:
        return "."
    parts = [f"{fates.who(group)} at {fates.place_of(group[0]) or 'no line'}" for group in groups]
    return f": {'; '.join(parts)}."


def unfinished(subject: str, alike: Group, run: RunFacts) -> str:
    process = alike[0]
    ran = duration(max(fates.last_time_ns(process) - process.start_ns, 0) / 1e9)
    presence = process.presence
    if presence is None:
        step = fates.last_step(process)
        stops = f"after {ran}" if step is None else f"at step {step:,}, after {ran}"
        return (
            f"{subject} left no end event and no state: killed, crashed or still running. "
            f"The log stops {stops}.{_on_memory(process, None)}"
        )
    verb = "is" if len(alike) == 1 else "are"
    seen = "It" if len(alike) == 1 else capitalized(fates.who(alike[:1]))
    place = fates.place_of(process)
    where = f", at {place}" if place else ""
    when = fates.at_step(alike) and f",{fates.at_step(alike)}"
    sentences = [
        f"{subject} {verb} gone without a word, as after SIGKILL.",
        f" {seen} was last seen {ran} into the run{when}{where}.",
        _on_memory(process, presence.state.memory, presence.oom_kills),
        "" if run.hang else open_blocks(alike),
    ]
    if presence.state.memory and not presence.state.catches_crashes:
        sentences.append(
            " It may also have crashed: the program handles that itself, so see its stderr."
        )
    return "".join(sentences)


def open_blocks(processes: Sequence[Process]) -> str:
    """A sentence, with a space before it."""
    counts: Counter[str] = Counter()
    oldest: dict[str, float] = {}
    for process in processes:
        for blocks in process.presence.state.open_blocks if process.presence else ():
            counts[blocks.timer] += blocks.count
            oldest[blocks.timer] = max(blocks.oldest, oldest.get(blocks.timer, 0))
    parts = [
        f"{counted(count, 'block')} of {timer} ({duration(oldest[timer])})"
        for timer, count in counts.most_common(_MOST_TIMERS)
        if oldest[timer] >= 1
    ]
    return f" Still open: {listed(parts)}." if parts else ""


def _ended_well_before(process: Process, run: RunFacts) -> Group:
    ended = [other for other in run.last_attempt if fates.fate_of(other) == "ok"]
    return [other for other in ended if other.rank is not None and other.end_ns <= process.end_ns]


def _is_out_of_memory(process: Process) -> bool:
    error = fates.error_of(process).lower()
    return any(sign in error for sign in ("memoryerror", "out of memory", "allocate memory"))


def _size(size: float) -> str:
    return format_value(size, "By")


def _on_memory(process: Process, memory: Memory | None, oom_kills: int = 0) -> str:
    last = {series.name: series.last for series in process.series.values()}
    with_children = last.get("process/memory", 0)
    limit = memory.limit if memory else last.get("process/memory_limit")
    used = max(memory.used if memory else 0, with_children)
    text = ""
    if used > 0 and limit:
        at_least = "at least " if last.get("process/memory_unmeasured", 0) > 0 else ""
        text = f" It used {at_least}{_size(used)} of the {_size(limit)} that it may"
        if memory and memory.used > max(_GROWN * memory.earlier, memory.earlier + _LEAST_GROWTH):
            grown = _size(memory.used - memory.earlier)
            text += f", and had grown by {grown} in its last {duration(memory.earlier_by)}"
        text += "."
    if oom_kills:
        return f"{text} Its container then counted {counted(oom_kills, 'kill')} by the OOM killer."
    if limit and used > _NEARLY_FULL * limit:
        return f"{text} That is {used / limit:.0%}, so it probably ran out of memory."
    return text


def _on_devices(devices: dict[str, Any]) -> str:
    """Of the fullest."""
    names = ("allocated", "peak", "reserved", "total")
    figures = {}
    for device, own in devices.items():
        if type(own) is dict and all(typed(own, name, int) is not None for name in names):
            figures[device] = [own[name] for name in names]
    if not figures:
        return ""
    device = max(figures, key=lambda device: figures[device][2])
    allocated, peak, reserved, total = figures[device]
    advice = _USE_LESS_MEMORY
    if reserved - peak > _SCATTERED * total:
        advice = "Much of that was never in use at once: try torch's expandable_segments."
    return (
        f"On {device}, tensors held {_size(allocated)}, and {_size(peak)} at most. torch had "
        f"reserved {_size(reserved)} of {_size(total)}. {advice}"
    )
