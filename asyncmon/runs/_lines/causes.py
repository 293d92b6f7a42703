"""A job's time by cause: of one process, across its ranks, and by line."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from asyncmon._sites.places import Place
from asyncmon._sites.stack import Stack
from asyncmon.runs._lines.following import Blame, Cause, Code, blame_in, total
from asyncmon.runs._lines.in_steps import InSteps
from asyncmon.runs._lines.profile import Job, Profile, Scene, waits_for_ranks

_LATE = 0.1  # of the time, by which a rank waits less than the others if it holds them up


class Culprit(NamedTuple):
    """All the causes of one kind at one line."""

    cause: Cause  # the largest
    seconds: float


def blame_of(scenes: Iterable[Scene], chosen: Callable[[Stack], bool] | None = None) -> Blame:
    return total(blame_in(scene, chosen) for scene in scenes)


def blame_in_steps(steps: InSteps, groups: list[list[Scene]]) -> Blame:
    blame = blame_of((scene for group in groups for scene in group), steps.holds)
    return {cause: time for cause, time in blame.items() if not steps.is_idle_between(cause)}


def blame_across_ranks(job: Job, steps: InSteps | None = None) -> tuple[Blame, Profile | None]:
    """The lead's, with its wait for a late rank put down to what that rank does more of.

    It also returns that rank. With the lead's `steps`, it leaves out the time that lies in none.
    """
    lead = job.lead
    late = job.late
    if lead is None:
        return {}, None
    if steps is not None and steps.groups:
        blame = blame_in_steps(steps, steps.groups)
    else:
        blame = blame_of(lead.scenes)
    if late is None:
        return blame, None
    lost = lead.share_waiting_for_ranks() - late.share_waiting_for_ranks()
    excess = excess_of(late, lead) if lost >= _LATE else []
    if not excess:
        return blame, None
    waits = {cause: seconds for cause, seconds in blame.items() if waits_for_ranks(cause.stack)}
    if not waits:
        return blame, None
    waited = sum(waits.values())
    explained = min(lost * lead.seconds, waited)
    for cause in waits:
        blame[cause] *= 1 - explained / waited
    wait = max(waits, key=waits.__getitem__).stack
    whole = sum(culprit.seconds for culprit in excess)
    for cause, seconds in excess:
        blame[cause._replace(via=(wait, *cause.via))] = explained * seconds / whole
    return blame, late


def excess_of(slow: Profile, usual: Profile) -> list[Culprit]:
    """The lines at which one rank spends more of its time than another. The largest is first."""
    blames = [blame_of(profile.scenes) for profile in (slow, usual)]
    own = {
        cause: seconds for cause, seconds in blames[0].items() if not waits_for_ranks(cause.stack)
    }
    return growth(blames[1], usual.seconds, own, slow.seconds)


def growth(before: Blame, per_before: float, after: Blame, per_after: float) -> list[Culprit]:
    """The lines that take longer, for each of so many steps or seconds. The largest is first."""
    if not (per_before and per_after):
        return []
    had = {_key(cause): seconds / per_before for cause, seconds in by_line(before)}
    grown = [
        Culprit(cause, seconds / per_after - had.get(_key(cause), 0.0))
        for cause, seconds in by_line(after)
    ]
    return sorted((one for one in grown if one.seconds > 0), key=lambda one: -one.seconds)


def by_line(blame: Blame) -> list[Culprit]:
    """Largest first."""
    groups: dict[tuple[Code, Place | None], Blame] = defaultdict(dict)
    for cause, seconds in blame.items():
        groups[_key(cause)][cause] = seconds
    culprits = [
        Culprit(max(one, key=one.__getitem__), sum(one.values())) for one in groups.values()
    ]
    return sorted(culprits, key=lambda culprit: -culprit.seconds)


def main_culprit(blame: Blame) -> Culprit | None:
    """The largest line of the largest kind. Computing is often spread over many lines."""
    kinds: dict[Code, float] = defaultdict(float)
    for cause, seconds in blame.items():
        kinds[cause.code] += seconds
    code = max(kinds, key=kinds.__getitem__, default=None)
    return next((culprit for culprit in by_line(blame) if culprit.cause.code == code), None)


def _key(cause: Cause) -> tuple[Code, Place | None]:
    return cause.code, cause.place
