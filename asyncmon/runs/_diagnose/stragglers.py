"""Which rank or actor holds up the others.

In a collective every rank leaves at the same time, so the slow one shows twice: it spends more
than its peers in some timer, and it waits less than they do. Either is enough to name it.
"""

import itertools
import math
import re
import statistics
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncmon._metrics.series import stat_names
from asyncmon._text.values import duration
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.lines import with_ranks_line
from asyncmon.runs._diagnose.steps import FEWEST_STEPS, SHORTEST_STEP, STANDARD_ERRORS, StepBins
from asyncmon.runs._read.curve import COUNT, MAX, SELF_TIME, SQUARES, SUM, greatest
from asyncmon.runs._read.groups import grouped
from asyncmon.runs._read.series import LoggedSeries

_STEP_SHARE = 0.1  # that a rank must cost
_SLOW_ACTOR = 1.5

_ACTOR_LABEL = re.compile(
    r"(.*[_.])?(actor|worker|rank|env|runner|producer|replica|shard|node|host|pid)(_?(id|index))?",
    re.I,
)


class _TimeSpent(NamedTuple):
    """What one rank or actor spent in one timer after the warm-up."""

    calls: float
    mean: float
    """Of the self time."""
    variance: float
    outlier: float
    """What its longest call adds to `mean`."""


class _Gap(NamedTuple):
    """A difference from the peers that noise does not explain."""

    seconds: float
    """In all its calls together."""
    timer: str
    own: float
    usual: float


class _Suspect(NamedTuple):
    cost: float
    rank: int
    slow: _Gap | None
    wait: _Gap | None


class _SlowActor(NamedTuple):
    gap: _Gap
    actor: str
    actors: int


def slow_rank(run: RunFacts) -> Iterator[Finding]:
    steps = run.steps
    times = {name: _times(steps, _by_rank(group)) for name, group in steps.timers.items()}
    ranks = {rank for by_rank in times.values() for rank in by_rank}
    if len(ranks) < 2 or steps.count < FEWEST_STEPS or not steps.mean >= SHORTEST_STEP:
        return
    elapsed = steps.mean * steps.count
    in_step = _in_step(steps)
    waits = _waits(times, elapsed * len(ranks), in_step)
    gaps = {name: _gaps(name, by_rank, len(ranks)) for name, by_rank in times.items()}
    chores = _chores(times, ranks)
    suspects = [_suspect(rank, gaps, waits, chores[rank], steps, len(ranks)) for rank in ranks]
    suspects = [suspect for suspect in suspects if suspect.cost >= _STEP_SHARE * elapsed]
    if not suspects:
        return
    worst = max(suspects, key=lambda suspect: suspect.cost)
    if len(ranks) == 2 and in_step:  # each may look slow: one in its work, and one in its wait
        worst = max(suspects, key=_strength_among_two)
    yield with_ranks_line(_blame(worst, steps), run)


def slow_actors(run: RunFacts) -> Iterator[Finding]:
    """For each label that names actors, the one that loses most."""
    timers = itertools.chain(*run.steps.timers.values())
    labels = {key for series in timers for key, _ in series.labels}
    for key in sorted(filter(_ACTOR_LABEL.fullmatch, labels)):
        slowest = max(_slow_actors_by(key, run.steps), default=None)
        if slowest is None:
            continue
        gap, actor, actors = slowest
        message = (
            f"{key}={actor} is the slowest of {actors:,}: its {gap.timer} takes "
            f"{_times_of(gap, run.steps)}, which lost "
            f"{duration(gap.seconds)}. Check its host and its share of the work, or restart it."
        )
        rank = int(actor) if key == "rank" and actor.isdecimal() else None
        yield Finding("straggler", message, gap.timer, rank)


RULES: list[Rule] = [slow_rank, slow_actors]


def _slow_actors_by(key: str, steps: StepBins) -> Iterator[_SlowActor]:
    for name, group in steps.timers.items():
        if _is_wait(name) or stat_names.is_chore(name) or stat_names.is_handing_over(name):
            continue  # a quick actor waits longer, as for room in a queue
        times = _times(steps, grouped(group, lambda series: dict(series.labels).get(key)))
        for actor, gap in _gaps(name, times, len(times)).items():
            if gap.own >= max(_SLOW_ACTOR * gap.usual, gap.usual + SHORTEST_STEP):
                yield _SlowActor(gap, actor, len(times))


def _strength_among_two(suspect: _Suspect) -> tuple[bool, bool, float]:
    return bool(suspect.wait), _is_work(suspect.slow), suspect.cost


def _suspect(
    rank: int,
    gaps: dict[str, dict[int, _Gap]],
    waits: set[str],
    chores: float,
    steps: StepBins,
    world_size: int,
) -> _Suspect:
    own = [by_rank[rank] for by_rank in gaps.values() if rank in by_rank]
    own = [gap for gap in own if not stat_names.is_chore(gap.timer)]
    waiting = [gap for gap in own if gap.timer in waits]
    slow = [gap for gap in own if gap.timer not in waits and gap.seconds > 0]
    longer = sum(gap.seconds for gap in waiting if gap.seconds > 0)
    if world_size > 2 and _step_is_longer(steps, rank):
        # Ranks that wait for each other have steps of one length, so this rank did not wait.
        slow += [gap for gap in waiting if gap.seconds > 0 and stat_names.is_backward(gap.timer)]
    cost = sum(gap.seconds for gap in slow)
    if steps.timer and not any(series.paths for series in steps.timers[steps.timer]):
        # Without nesting, the step's time holds that of the other timers.
        whole = sum(gap.seconds for gap in slow if gap.timer == steps.timer)
        cost = max(cost - whole, whole - longer - chores)
        parts = [gap for gap in slow if gap.timer != steps.timer and gap.seconds > whole / 3]
        slow = parts or slow
    spared = -sum(gap.seconds for gap in waiting) - chores
    cost = max(cost, spared)
    return _Suspect(
        cost,
        rank,
        max([gap for gap in slow if gap.seconds > cost / 4], default=None),
        min(waiting) if waiting and spared > cost / 4 else None,
    )


def _blame(suspect: _Suspect, steps: StepBins) -> Finding:
    cost, rank, slow, wait = suspect
    elapsed = steps.mean * steps.count
    evidence = []
    if slow:
        evidence.append(f"its {slow.timer} takes {_times_of(slow, steps)}")
    if wait:
        evidence.append(
            f"it waits least in {wait.timer}, {duration(wait.own)} against {duration(wait.usual)}"
        )
    advice = "Time more of its step, to see where it loses that."
    if slow and stat_names.is_input(slow.timer):
        advice = "Check its share of the data, and its host's disk and CPUs."
    elif slow:
        advice = "Check that its inputs are no larger, then its device and its host."
    message = (
        f"Rank {rank} holds up the others by {duration(cost)}, {min(cost / elapsed, 1):.0%} of "
        f"the steps' time: {', and '.join(evidence) or 'several timers take it longer'}. {advice}"
    )
    named = slow or wait
    return Finding("straggler", message, named and named.timer, rank)


def _times_of(gap: _Gap, steps: StepBins) -> str:
    """They are self times, which a reader would otherwise take for the whole."""
    paths = (path for series in steps.timers[gap.timer] for path in series.paths.values())
    has_inner_timers = any(path.self_time < 0.99 * path.total for path in paths)
    part = " outside its inner timers" if has_inner_timers else ""
    return f"{duration(gap.own)}{part} against {duration(gap.usual)}"


def _times(steps: StepBins, by_owner: dict[Any, list[LoggedSeries]]) -> dict[Any, _TimeSpent]:
    times = {}
    for owner, own in by_owner.items():
        table = steps.table(own)
        calls = table[COUNT].sum()
        if owner is not None and calls:
            whole = table[SUM].sum() / calls
            variance = max(table[SQUARES].sum() / calls - whole**2, 0)
            outlier = (greatest(table[MAX]) - whole) / calls
            times[owner] = _TimeSpent(calls, table[SELF_TIME].sum() / calls, variance, outlier)
    return times


def _gaps(timer: str, times: dict[Any, _TimeSpent], everyone: int) -> dict[Any, _Gap]:
    """Those who differ from the median of the others by more than noise and one long call."""
    if len(times) < 2 or len(times) <= everyone / 2:
        return {}
    ordered = sorted(times.values(), key=lambda time: time.mean)
    lower = ordered[(len(ordered) - 1) // 2]
    upper = ordered[len(ordered) // 2]
    variances = sum(time.variance for time in ordered)
    gaps = {}
    for owner, own in times.items():
        # The noise is that of the quicker side. The slower side's may be the very trouble.
        if own.mean > lower.mean:
            peer = lower
            slower = own
            variance = (variances - own.variance) / (len(times) - 1)
        else:
            peer = upper
            slower = upper
            variance = own.variance
        error = math.sqrt(max(variance, 0) * (1 / own.calls + 1 / peer.calls))
        gap = abs(own.mean - peer.mean)
        is_clear = gap - slower.outlier > max(STANDARD_ERRORS * error, gap / 2)
        if is_clear and min(own.calls, peer.calls) >= FEWEST_STEPS / 2:
            gaps[owner] = _Gap((own.mean - peer.mean) * own.calls, timer, own.mean, peer.mean)
    return gaps


def _is_wait(timer: str) -> bool:
    return stat_names.is_collective(timer) and not stat_names.is_input(timer)


def _is_work(gap: _Gap | None) -> bool:
    return gap is not None and (stat_names.is_input(gap.timer) or stat_names.is_compute(gap.timer))


def _waits(times: dict[str, dict[int, _TimeSpent]], elapsed: float, in_step: bool) -> set[str]:
    """The timers in which ranks wait. Unless a collective has its own, DDP waits in backward."""
    waits = set(filter(_is_wait, times))
    waited = sum(time.mean * time.calls for name in waits for time in times[name].values())
    if in_step and waited < _STEP_SHARE / 2 * elapsed:
        waits.update(filter(stat_names.is_backward, times))
    return waits


def _chores(times: dict[str, dict[int, _TimeSpent]], ranks: set[int]) -> dict[int, float]:
    """By how much each rank does more than the others of what one rank usually does for all."""
    spent = dict.fromkeys(ranks, 0.0)
    for name in filter(stat_names.is_chore, times):
        for rank, time in times[name].items():
            spent[rank] += time.mean * time.calls
    usual = statistics.median_low(spent.values())
    return {rank: max(seconds - usual, 0) for rank, seconds in spent.items()}


def _in_step(steps: StepBins) -> bool:
    """Whether all ranks move from step to step at one pace, as a collective makes them."""
    clocks = [steps.clock(own) for own in _by_rank(steps.stats).values()]
    seconds, counts = np.array(clocks).transpose(1, 0, 2)
    shared = np.flatnonzero(counts.all(axis=0))[:-1]  # the last may end with one rank's death
    paces = seconds[:, shared].sum(axis=1) / counts[:, shared].sum(axis=1)
    return not paces.max() > paces.min() * (1 + _STEP_SHARE / 2)


def _step_is_longer(steps: StepBins, rank: int) -> bool:
    step_timers = steps.timers.get(steps.timer or "", [])
    own = steps.table([series for series in step_timers if series.rank == rank])
    own_pace = own[SUM].sum() / own[COUNT].sum()
    others_seconds = (steps.seconds - own[SUM]).sum()
    others_pace = others_seconds / (steps.counts - own[COUNT]).sum()
    return bool(own_pace > others_pace * (1 + _STEP_SHARE))


def _by_rank(stats: Sequence[LoggedSeries]) -> dict[Hashable, list[LoggedSeries]]:
    ranked = [series for series in stats if series.rank is not None]
    return grouped(ranked, lambda series: series.rank)
