"""Findings on how a run has ended, or hangs, and on what has died in it."""

from collections.abc import Iterator
from dataclasses import replace

from asyncmon._state import words
from asyncmon._text.values import capitalized
from asyncmon.runs._diagnose import fates, obituaries
from asyncmon.runs._diagnose.facts import SOON_NS, Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding, at
from asyncmon.runs._read.deaths import Died
from asyncmon.runs._read.series import Process

_OVERDUE = "Nobody has taken that error so far."


def bad_endings(run: RunFacts) -> Iterator[Finding]:
    """One for each way of ending. The likely cause comes before what followed from it."""
    crashes = _child_crashes(run)
    fatal = [died for died in crashes if _was_fatal(died)]
    yield from map(_of_child_crash, fatal)
    processes = run.last_attempt
    groups = fates.causes_first(processes)
    if not fatal and (killed := _killed_children(run)):
        groups.insert(0, killed)
    findings = [_of_group(alike, run, groups[0], bool(fatal)) for alike in groups]
    if hang := run.hang:
        message = f"{hang.message}{obituaries.open_blocks(processes)}"
        first = len(fates.own_failures(processes)) if run.status == "running" else 0
        findings.insert(first, Finding("hang", message, None, hang.rank, **at(hang.place)))
    yield from findings
    yield from (_of_child_crash(died) for died in crashes if died not in fatal)


def failed_tasks(run: RunFacts) -> Iterator[Finding]:
    """The commonest comes first."""
    everyone = [died for died in run.deaths if died.death.kind != "child"]
    for died in sorted(everyone, key=lambda died: -died.death.count):
        advice = "Its traceback is in the log's asyncmon.task.failed event."
        if died.death.kind == "main thread":
            advice = "Python then waits for the threads that are no daemons."
        elif died.death.is_held:
            advice = _OVERDUE
        elif died.death.kind == "task":
            advice = f"Nobody took that error: await the task, or use a task group. {advice}"
        yield _of_death("task_failed", died, advice)


RULES: list[Rule] = [bad_endings, failed_tasks]


def _child_crashes(run: RunFacts) -> list[Died]:
    """Less those that stand for a process whose own ending is told."""
    told = {process.crash for process in run.last_attempt if process.crash}
    crashes = [died for died in run.deaths if died.death.kind == "child"]
    return [died for died in crashes if died.death not in told]


def _was_fatal(died: Died) -> bool:
    """Whether its parent then failed."""
    parent = died.process
    return parent.has_failed and parent.end_ns - died.time_ns < SOON_NS


def _of_child_crash(died: Died) -> Finding:
    return _of_death("crashed", died, obituaries.advice_on_signal(died.death.error))


def _of_death(code: str, died: Died, advice: str) -> Finding:
    sentence = capitalized(words.of_death(died.death, died.ranks))
    place = at(words.place_of(died.death))
    return Finding(code, f"{sentence} {advice}", None, min(died.ranks, default=None), **place)


def _killed_children(run: RunFacts) -> fates.Group:
    """The first of the helpers that are gone, if a process says that it has lost one."""
    if not any(map(fates.lost_a_child, run.last_attempt)):
        return []
    gone = [one for one in run.helpers if one.presence and one.presence.sign == "gone"]
    return sorted(gone, key=fates.last_time_ns)[:1]


def _of_group(alike: fates.Group, run: RunFacts, first: fates.Group, has_crash: bool) -> Finding:
    process = alike[0]
    fate = fates.fate_of(process)
    subject = _subject(alike, run)
    cause = None if alike is first else first
    if fate == "crashed":
        message = obituaries.crashed(subject, alike)
    elif fate == "unfinished":
        message = obituaries.unfinished(subject, alike, run)
    elif fate == "failed":
        message = obituaries.failed(subject, alike, run, cause, has_crash)
    else:
        message = obituaries.terminated(subject, alike, run, cause)
        process = fates.by_place(alike)[0][0]
    finding = Finding(fate, message, None, run.rank_of(process), **at(fates.place_of(process)))
    return replace(finding, function=finding.function or None)


def _subject(alike: list[Process], run: RunFacts) -> str:
    if alike[0].is_helper and alike[0] not in run.last_attempt:
        rank = run.rank_of(alike[0])
        return "A child process" if rank is None else f"A child process of rank {rank}"
    if len(run.last_attempt) == 1 and alike[0].rank is None:
        return "The process"
    return capitalized(fates.who(alike))
