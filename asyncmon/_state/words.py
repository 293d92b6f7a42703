"""Processes, places and deaths, in words."""

from collections.abc import Sequence

from asyncmon._sites.places import Place, site_of
from asyncmon._sites.stack import Stack
from asyncmon._state.format import Death
from asyncmon._state.presence import Presence
from asyncmon._text.values import counted, cut_to, duration, listed

LONGEST_ERROR = 200


def of_ranks(ranks: Sequence[int]) -> str:
    """Such as "rank 3" or "ranks 0-2 and 4"."""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts: list[object] = []
    for run in runs:
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"{'ranks' if len(set(ranks)) > 1 else 'rank'} {listed(parts)}"


def of_crowd(actor: str, count: int) -> str:
    """Such as "the main thread" or "46 tasks"."""
    noun = "task" if "task" in actor else "thread"
    if count != 1:
        return counted(count, noun)
    return f"the {actor}" if actor.startswith("main") else f"a {noun}"


def of_site(stack: Stack) -> str:
    """Such as "train.py:31 in decode (json.loads)"."""
    site = site_of(stack)
    place = site.place or "a place that was not seen"
    is_telling = site.callee and site.is_users
    return f"{place} ({site.callee})" if is_telling else str(place)


def place_of(death: Death) -> Place | None:
    if death.file is None or death.line is None:
        return None
    return Place(death.file, death.line, death.function or "?")


def short_error(error: str, longest: int = LONGEST_ERROR) -> str:
    first_line = error.strip().partition("\n")[0]
    return cut_to(first_line.rstrip("."), longest)


def of_death(death: Death, ranks: Sequence[int] = ()) -> str:
    """A sentence, such as "3 tasks died of KeyError: 'a', at job.py:5 in produce."."""
    noun = {"child": "child process", "process": "child process"}.get(death.kind, death.kind)
    subject = f"a {noun}" if death.count == 1 else counted(death.count, noun)
    if death.kind == "main thread":
        subject = "the main thread"
    if ranks:
        subject += f" of {of_ranks(ranks)}"
    verb = "crashed with" if death.kind == "child" and death.error != "SIGKILL" else "died of"
    place = place_of(death)
    return f"{subject} {verb} {short_error(death.error)}{f', at {place}' if place else ''}."


def of_absence(presence: Presence) -> str:
    """What is the matter with one that writes no state, such as "is suspended"."""
    if presence.sign == "ended":
        return "has ended"
    if presence.crash is not None:
        return f"has crashed with {presence.crash.signal}"
    if presence.sign == "gone":
        return "is gone without a word"
    length = duration(presence.silence)
    if presence.sign == "suspended":
        return f"has been suspended for {length}, as by SIGSTOP, Ctrl-Z or a debugger"
    if not presence.is_here:
        length += ", by its host's clock"
    return f"is alive, but has run no Python for {length}: it is frozen, or a call keeps the GIL"
