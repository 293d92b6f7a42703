"""Rules on what the run got over: stalls that ended, and events that were lost."""

from collections import Counter
from collections.abc import Iterator

from asyncmon._metrics.collecting import LOST_FRAMES
from asyncmon._text.values import counted, listed
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.stalls import stall_finding
from asyncmon.runs._read.series import Process


def ended_stalls(run: RunFacts) -> Iterator[Finding]:
    for stall in run.contents.incidents.stalls():
        if not stall.unended:
            yield stall_finding(stall)


def lost_events(run: RunFacts) -> Iterator[Finding]:
    _, absorb = LOST_FRAMES
    for handler, counts in sorted(run.contents.incidents.losses.items()):
        if handler == absorb:
            yield Finding("dropped", _lost_frames(counts["dropped"]))
        elif counts["dropped"] > 0 or counts["failed"] > 0:
            yield Finding("dropped", _gaps(handler, counts))


def lost_children(run: RunFacts) -> Iterator[Finding]:
    """Helpers that were killed. While a parent has no end event, they may still be running."""
    unended = {process.attempt for process in run.contents.processes if _is_cut_off(process)}
    lost = 0
    for process in run.contents.processes:
        lost += process.cut_off
        is_lost = process.is_helper and process.end is None and not process.only_stacks
        is_lost &= not process.is_running
        if is_lost and process.attempt not in unended:
            lost += 1
    if lost:
        message = (
            f"{counted(lost, 'child process')} left no end event, so the stats lack what was in "
            "open windows there. SIGKILL or a crash does that: let children end, or use terminate."
        )
        yield Finding("dropped", message)


RULES: list[Rule] = [ended_stalls, lost_events, lost_children]


def _is_cut_off(process: Process) -> bool:
    return process.end is None and not process.is_child


def _lost_frames(count: int) -> str:
    return (
        f"{counted(count, 'frame')} of another process's samples never reached absorb, so the "
        "stats lack them. Deliver all that Outbox.take returns."
    )


def _gaps(owner: str, counts: Counter[str]) -> str:
    """The owner is a handler, a subscription, or a part of asyncmon, such as `merge_ranks`."""
    lost = []
    advice = "See the job's warnings on the asyncmon logger."
    if counts["dropped"] > 0:
        lost.append(f"dropped {counted(counts['dropped'], 'event')}")
        if owner == "handler ProcessLog":
            advice = "Log fewer events, use longer windows, or track to a faster disk."
        elif owner.startswith(("handler ", "the subscription ")):
            advice = "Raise its capacity, or give it fewer events with match=."
    if counts["failed"] > 0:
        lost.append(f"failed on {counted(counts['failed'], 'event')}")
    return f"There are gaps, as {owner} {listed(lost)}. {advice}"
