"""What later attempts replace of earlier ones.

docs/reference/runs.md gives the rule in words. Change both together.
"""

import math
from dataclasses import dataclass, field

from asyncmon._metrics.series.stat_names import is_evaluation, is_step, is_training_step
from asyncmon.runs._read.trail import Trail

Trails = dict[str, Trail]  # one attempt's, by name


@dataclass
class Cut:
    """What is replaced of one attempt. By default, nothing."""

    wholly_by: int | None = None
    """The attempt that began again where this one began, or before."""
    step: float = math.inf
    """The first step that is replaced."""
    own_steps: dict[str, float] = field(default_factory=dict)
    """The same for names whose steps are counted apart, such as an evaluator's."""
    checks: dict[str, set[tuple[float, float]]] = field(default_factory=dict)
    """The first and last steps between which an evaluation logged a name again."""
    leader: str | None = None
    """If its steps start over, the name that shows where they do."""
    restarts: int = 0
    """Only its last pass is resumed: what comes once `leader` has had so many restarts."""
    earlier_passes: int = 0
    """How many the attempts that it resumes had finished."""

    def from_step(self, name: str) -> float:
        """The first step of that name that is replaced."""
        return self.own_steps.get(name, self.step)

    def replaces(self, name: str, step: int | None, restarts: int) -> bool:
        """Whether it replaces what was logged at `step`, after so many `restarts`."""
        if self.wholly_by is not None:
            return True
        if step is None or restarts < self.restarts:
            return False
        is_checked = any(first <= step <= last for first, last in self.checks.get(name, ()))
        return is_checked or step >= self.from_step(name)

    def keeps_before(self, name: str) -> float:
        """A step below which a window of that name needs no look at all."""
        if self.wholly_by is not None or name in self.checks or name == self.leader:
            return -math.inf
        return self.from_step(name)


def cuts_of(attempts: dict[int, Trails]) -> dict[int, Cut]:
    """The cut of each attempt, except those that stand as they were logged."""
    cuts = {number: Cut() for number in sorted(attempts)}
    for number in sorted(attempts):
        _cut_by_later_attempts(number, attempts, cuts)
    _cut_evaluations_with_their_training(cuts, evaluations_among(attempts))
    return {number: cut for number, cut in cuts.items() if cut != Cut()}


def _cut_by_later_attempts(number: int, attempts: dict[int, Trails], cuts: dict[int, Cut]) -> None:
    """Work out one attempt's cut, and tell those that resume it how many passes came before."""
    earlier = attempts[number]
    leaders = leaders_of(earlier)
    is_in_its_pass = True  # until a later attempt's steps start over
    for later_number in sorted(attempts):
        if later_number <= number:
            continue
        later = attempts[later_number]
        leader = _first_to_begin(later, earlier, leaders)
        if leader is not None and _began_again(leader, earlier):
            cuts[number] = Cut(wholly_by=later_number, step=leader.first)
        cut = cuts[number]
        if cut.wholly_by is not None or not is_in_its_pass:
            continue
        _extend(cut, earlier, later, leader)
        if leader is not None:
            cuts[later_number].earlier_passes = cut.earlier_passes + cut.restarts
            is_in_its_pass = not leader.restarts


def _cut_evaluations_with_their_training(cuts: dict[int, Cut], evaluations: set[int]) -> None:
    """An evaluation goes when a later attempt wholly replaces the training that it followed."""
    of_training = Cut()
    for number in sorted(cuts):
        if number not in evaluations:
            of_training = cuts[number]
        elif of_training.wholly_by is not None and of_training.wholly_by > number:
            cuts[number] = of_training


def _extend(cut: Cut, earlier: Trails, later: Trails, leader: Trail | None) -> None:
    """Add what one later attempt replaces. With no `leader`, it did not go on with the training."""
    resumed_at = math.inf
    trained_until = math.inf
    restarts = 0
    if leader is not None:
        resumed_at = leader.first
        trained_until = earlier[leader.name].last
        restarts = earlier[leader.name].restarts
        if restarts:
            cut.restarts = restarts
            cut.leader = leader.name

    steps = {name: min(step, resumed_at) for name, step in cut.own_steps.items()}
    for name in earlier.keys() & later.keys():
        old = earlier[name]
        new = later[name]
        if leader is None and _is_incidental(new):
            continue
        is_counted_anew = old.restarts > restarts  # as an evaluation's batches are, each time
        is_evaluated_again = leader is None and new.points > 0
        is_checked_before_resuming = new.first < resumed_at <= new.second
        counts_slower = new.first < resumed_at
        counts_faster = old.last > trained_until + 1 and new.first < math.inf

        step = resumed_at
        if is_counted_anew:
            step = math.inf
        elif is_evaluated_again:
            cut.checks.setdefault(name, set()).add((new.first, new.last))
        elif is_checked_before_resuming:
            cut.checks.setdefault(name, set()).add((new.first, new.first))
        elif counts_slower or counts_faster:
            step = new.first
        steps[name] = min(step, cut.from_step(name))

    cut.step = min(cut.step, resumed_at)
    cut.own_steps = {name: step for name, step in steps.items() if step != cut.step}


# Where a later attempt began


def _first_to_begin(later: Trails, earlier: Trails, leaders: list[str]) -> Trail | None:
    """The later attempt's trail that says where it began, among the earlier one's `leaders`."""
    shared = [later[name] for name in leaders if name in later and later[name].points]
    shares_no_training = all(map(_is_incidental, shared))
    if shares_no_training and all(map(is_evaluation, leaders_of(later))):
        return None
    # A check before resuming does not say where the attempt began, once that has gone on.
    went_on = [trail for trail in shared if trail.second < math.inf] or shared
    began_again = [trail for trail in went_on if _began_again(trail, earlier)]
    telling = _resumed(went_on, earlier) or began_again or went_on
    return min(telling, key=lambda trail: trail.first, default=None)


def _resumed(later: list[Trail], earlier: Trails) -> list[Trail]:
    """Those that go on in the middle, or none if the training began again.

    A count of its own, such as an actor's, may always begin again. So the training's step timers
    decide, and without any, the majority.
    """
    resumed = [trail for trail in later if _began_well_into(trail, earlier)]
    step_timers = [trail for trail in later if is_training_step(trail.name)]
    if not step_timers:
        are_most = len(resumed) >= len(later) / 2
        return resumed if are_most else []
    resumed_timers = [trail for trail in step_timers if not _began_again(trail, earlier)]
    if not resumed_timers:
        return []
    return resumed_timers + resumed


def _began_again(new: Trail, earlier: Trails) -> bool:
    return new.first <= earlier[new.name].first


def _began_well_into(new: Trail, earlier: Trails) -> bool:
    """Whether it skipped over a tenth. A first episode, say, may end a little later than before."""
    old = earlier[new.name]
    return new.first - old.first > (old.last - old.first) / 10


# What an attempt was doing


def evaluations_among(attempts: dict[int, Trails]) -> set[int]:
    """Those whose names say so, and those that have nothing of a training with timed steps."""
    evaluations = set()
    of_timed_training: set[str] = set()
    trained_until = -math.inf
    for number, trails in sorted(attempts.items()):
        leaders = leaders_of(trails)
        names = leaders or [trail.name for trail in _telling(list(trails.values()))]
        is_named_so = bool(names) and all(map(is_evaluation, names))
        times_its_steps = any(map(is_step, leaders))
        if is_named_so:
            evaluations.add(number)
        elif times_its_steps:
            of_timed_training.update(leaders)
            trained_until = max(trails[name].last for name in leaders)
        elif leaders and of_timed_training:
            shares_nothing = of_timed_training.isdisjoint(leaders)
            is_next_stage = any(trained_until < trails[name].second < math.inf for name in leaders)
            if shares_nothing and not is_next_stage:
                evaluations.add(number)
    return evaluations


def leaders_of(trails: Trails) -> list[str]:
    """The names that follow the training most closely. One that is logged seldom begins late."""
    stepped = _telling([trail for trail in trails.values() if trail.points])
    in_a_pass = {trail.name: trail.points / (trail.restarts + 1) for trail in stepped}
    most = max(in_a_pass.values(), default=0)
    dense = [name for name, points in in_a_pass.items() if points >= most / 2]
    of_training = [name for name in dense if not is_evaluation(name)]
    return sorted(of_training or dense)


def _telling(trails: list[Trail]) -> list[Trail]:
    """Those that tell best what an attempt was doing."""
    stats = [trail for trail in trails if not trail.is_event]
    most = max((trail.points for trail in stats), default=0)
    dense = [trail for trail in stats if trail.points >= most / 2]
    essential = [trail for trail in dense if not _is_incidental(trail)]
    return essential or stats or trails


def _is_incidental(trail: Trail) -> bool:
    """Whether an evaluation may well have it too, like a gauge or the loader's timer."""
    return trail.kind == "gauge" or (trail.kind == "timer" and not is_step(trail.name))
