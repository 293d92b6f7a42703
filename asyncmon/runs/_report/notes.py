"""Sentences on attempts that replace others, and on steps that come more than once."""

import math
from collections.abc import Iterator, Sequence

from asyncmon._text.values import counted, listed
from asyncmon.runs._read.attempts import Trails, leaders_of
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.series import PASS, LoggedSeries, Process, grouped, trails_of
from asyncmon.runs._read.trail import MOST_PASSES

_UNEVEN = 3  # times the usual distance between logged steps, which is no gap yet


def standing(contents: Contents) -> list[Process]:
    """Those whose attempts are not replaced wholly."""
    return [p for p in contents.processes if p.cut is None or p.cut.wholly_by is None]


def most_passes(stats: Sequence[LoggedSeries]) -> int:
    return max((s.trail.earlier_passes + s.trail.restarts + 1 for s in stats), default=1)


def on_attempts(contents: Contents) -> list[str]:
    return [*_begun_again(contents), *_missing_steps(contents), *_without_steps(contents)]


def on_repeated_steps(stats: Sequence[LoggedSeries]) -> list[str]:
    return [*_started_over(stats), *[*_gone_back(stats), *_overlapping(stats)][:1]]


def _begun_again(contents: Contents) -> Iterator[str]:
    replaced: dict[int, list[int]] = {}
    for attempt, cut in sorted(contents.cuts.items()):
        if cut.wholly_by is not None:
            replaced.setdefault(cut.wholly_by, []).append(attempt)
    for later, attempts in replaced.items():
        step = contents.cuts[attempts[-1]].step
        yield (
            f"Attempt {later} began again at step {step:,}, so it replaces all of "
            f"{_attempts(attempts)}. --attempt {attempts[-1]}, or attempt={attempts[-1]} in "
            "load, shows what was replaced."
        )


def _missing_steps(contents: Contents) -> Iterator[str]:
    """Between the last window that stands of an attempt, and the step at which it is resumed."""
    trails = trails_of(contents.processes)
    killed = {process.attempt for process in contents.processes if process.end is None}
    for attempt, cut in sorted(contents.cuts.items()):
        leaders = [trails[attempt][name] for name in leaders_of(trails.get(attempt, {}))]
        if cut.wholly_by is not None or cut.step == math.inf or not leaders:
            continue
        leader = max(leaders, key=lambda trail: (trail.kept_restarts, trail.kept_until))
        is_whole = leader.kept_until == leader.last and attempt not in killed
        if is_whole or leader.is_event:
            continue
        resumed_at = int(cut.step)
        first = int(max(leader.kept_until + 1, leader.first))
        if leader.kept_restarts < cut.restarts:
            steps = f"the steps of its last pass before {resumed_at:,}, and some earlier ones"
        elif resumed_at - first > _UNEVEN * _passed_over(contents, trails, leader.name):
            steps = f"{counted(resumed_at - first, 'step')}, from {first:,} to {resumed_at - 1:,}"
        else:
            continue
        yield (
            f"Left out of attempt {attempt}: {steps}, as their window was never logged, or also "
            f"holds steps that were replaced, from {resumed_at:,} on."
        )


def _passed_over(contents: Contents, trails: dict[int, Trails], name: str) -> float:
    """How many steps lie between two at which a name is logged."""
    named = [by_name[name] for by_name in trails.values() if name in by_name]
    strides = [trail.second - trail.first for trail in named if trail.second < math.inf]
    for series in contents.stats():
        if series.name == name and series.summary.count:  # a window of time hides the stride
            strides.append((series.steps[1] - series.trail.first + 1) / series.summary.count)
    return max([1, *strides]) - 1


def _without_steps(contents: Contents) -> Iterator[str]:
    """Nothing tells work that is done again from work that goes on."""
    processes = standing(contents)
    if len({process.attempt for process in processes}) < 2:
        return
    having: dict[str, list[int]] = {}
    for attempt, trails in sorted(trails_of(processes).items()):
        if not any(trail.points for trail in trails.values()):
            for name in (name for name, trail in trails.items() if not trail.is_event):
                having.setdefault(name, []).append(attempt)
    alike = sorted({n for attempts in having.values() if len(attempts) > 1 for n in attempts})
    if alike:
        yield (
            f"The figures add up {_attempts(alike)}, which have no steps to tell whether one "
            f"repeats another. --attempt {alike[-1]}, or attempt={alike[-1]} in load, shows one."
        )


def _started_over(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    split = [series for series in stats if series.pass_name is not None]
    if not split:
        return
    passes = most_passes(split)
    names = listed(sorted({series.name for series in split}))
    note = (
        f"The steps of {names} start over, as with folds, which makes {passes:,} passes. "
        f"All count, and the label '{PASS}' tells them apart"
    )
    if passes > MOST_PASSES:
        note += f", up to the {MOST_PASSES}th: use --group-by {PASS}"
    if any("-" in (series.pass_name or "") for series in split):
        note += ". Some windows of time hold several passes, which window_size='step' avoids"
    yield f"{note}."


def _gone_back(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    """Within a process, nothing tells an abandoned step from one that is logged late."""
    for series in stats:
        if not series.went_back or series.pass_name is not None or not series.trail.is_followed:
            continue
        advice = "Use asyncmon.track to count only the later"
        if series.process.start is not None:
            advice = "Enter track anew after a rollback to count only the later"
        yield (
            f"In {series.process.log}, {series.name} goes back from step {series.went_back[0]:,} "
            f"to {series.went_back[1]:,}, as after a resume, and repeated steps are blended. "
            f"{advice}, or choose a part with --since."
        )


def _overlapping(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    untracked = [series for series in stats if series.process.start is None]
    for alike in grouped(untracked, lambda s: (s.name, s.labels, s.rank, s.merged)).values():
        first, *others = sorted(alike, key=lambda series: series.steps)
        if others and others[0].steps[0] < first.steps[1]:
            yield (
                f"{first.process.log} and {others[0].process.log} have {first.name} at the same "
                "steps, and no run id or rank tells them apart, so they are blended. If they are "
                "two runs, use asyncmon compare."
            )


def _attempts(numbers: list[int]) -> str:
    return f"attempt{'s' * (len(numbers) > 1)} {listed(numbers)}"
