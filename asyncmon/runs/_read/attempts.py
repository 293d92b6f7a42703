"""What later attempts replace of earlier ones.

docs/slow-runs.md gives the rule in words. Change both together.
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
    restarts: int = 0
    leader: str | None = None
    """Only its last pass is resumed: what comes once `leader` has had so many `restarts`."""
    earlier_passes: int = 0
    """How many the attempts that it resumes had finished."""

    def from_step(self, name: str) -> float:
        return self.own_steps.get(name, self.step)

    def replaces(self, name: str, step: int | None, restarts: int) -> bool:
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
    """Without the attempts that stand as they were logged."""
    numbers = sorted(attempts)
    cuts = {number: Cut() for number in numbers}
    for index, number in enumerate(numbers):
        cut, earlier = cuts[number], attempts[number]
        leaders = leaders_of(earlier)
        is_in_its_pass = True
        for later_number in numbers[index + 1 :]:
            later = attempts[later_number]
            leader = _first_to_begin(later, earlier, leaders)
            if leader is not None and leader.first <= earlier[leader.name].first:
                cut = cuts[number] = Cut(wholly_by=later_number, step=leader.first)
            if cut.wholly_by is not None or not is_in_its_pass:
                continue
            _extend(cut, earlier, later, leader)
            if leader is not None:
                cuts[later_number].earlier_passes = cut.earlier_passes + cut.restarts
                is_in_its_pass = not leader.restarts
    evaluations = evaluations_among(attempts)
    evaluated = Cut()
    for number in numbers:
        if number not in evaluations:
            evaluated = cuts[number]
        elif (evaluated.wholly_by or 0) > number:
            cuts[number] = evaluated
    return {number: cut for number, cut in cuts.items() if cut != Cut()}


def evaluations_among(attempts: dict[int, Trails]) -> set[int]:
    """Those whose names say so, and those that have nothing of a training with timed steps."""
    evaluations = set()
    of_timed_training: set[str] = set()
    trained_until = -math.inf
    for number, trails in sorted(attempts.items()):
        leaders = leaders_of(trails)
        names = leaders or [trail.name for trail in _telling(list(trails.values()))]
        if names and all(map(is_evaluation, names)):
            evaluations.add(number)
        elif any(map(is_step, leaders)):
            of_timed_training.update(leaders)
            trained_until = max(trails[name].last for name in leaders)
        elif leaders and of_timed_training and of_timed_training.isdisjoint(leaders):
            is_next_stage = any(trained_until < trails[name].second < math.inf for name in leaders)
            if not is_next_stage:
                evaluations.add(number)
    return evaluations


def leaders_of(trails: Trails) -> list[str]:
    """The names that follow the training most closely. One that is logged seldom begins late."""
    stepped = _telling([trail for trail in trails.values() if trail.points])
    in_a_pass = {trail.name: trail.points / (trail.restarts + 1) for trail in stepped}
    most = max(in_a_pass.values(), default=0)
    dense = [name for name, points in in_a_pass.items() if points >= most / 2]
    return sorted([name for name in dense if not is_evaluation(name)] or dense)


def _telling(trails: list[Trail]) -> list[Trail]:
    """Those that tell best what an attempt was doing."""
    stats = [trail for trail in trails if not trail.is_event]
    most = max((trail.points for trail in stats), default=0)
    dense = [trail for trail in stats if trail.points >= most / 2]
    return [trail for trail in dense if not _is_incidental(trail)] or stats or trails


def _is_incidental(trail: Trail) -> bool:
    """An evaluation may well have the training's gauges, or its loader's timer."""
    return trail.kind == "gauge" or (trail.kind == "timer" and not is_step(trail.name))


def _first_to_begin(later: Trails, earlier: Trails, names: list[str]) -> Trail | None:
    shared = [later[name] for name in names if name in later and later[name].points]
    if all(map(_is_incidental, shared)) and all(map(is_evaluation, leaders_of(later))):
        return None
    # A check before resuming does not say where the attempt began, once that has gone on.
    went_on = [trail for trail in shared if trail.second < math.inf] or shared
    began_again = [trail for trail in went_on if trail.first <= earlier[trail.name].first]
    telling = _resumed(went_on, earlier) or began_again or went_on
    return min(telling, key=lambda trail: trail.first, default=None)


def _resumed(later: list[Trail], earlier: Trails) -> list[Trail]:
    """Empty if the training began again. A count of its own, such as an actor's, always may."""
    resumed = [trail for trail in later if _is_well_into(earlier[trail.name], trail.first)]
    steps = [trail for trail in later if is_training_step(trail.name)]
    if steps:
        steps = [trail for trail in steps if trail.first > earlier[trail.name].first]
        return steps + resumed if steps else []
    return resumed if len(resumed) >= len(later) / 2 else []


def _is_well_into(trail: Trail, step: float) -> bool:
    """A first episode, say, may end a little later than it did before."""
    return step - trail.first > (trail.last - trail.first) / 10


def _extend(cut: Cut, earlier: Trails, later: Trails, leader: Trail | None) -> None:
    """Add what one later attempt replaces."""
    begins = last = math.inf
    restarts = 0
    if leader is not None:
        begins = leader.first
        last = earlier[leader.name].last
        restarts = earlier[leader.name].restarts
        if restarts:
            cut.restarts = restarts
            cut.leader = leader.name
    steps = {name: min(step, begins) for name, step in cut.own_steps.items()}
    for name in earlier.keys() & later.keys():
        own = later[name]
        step = begins
        if leader is None and _is_incidental(own):
            continue
        if earlier[name].restarts > restarts:  # as an evaluation's batches, counted anew each time
            step = math.inf
        elif leader is None and own.points:
            cut.checks.setdefault(name, set()).add((own.first, own.last))
        elif own.first < begins <= own.second:
            cut.checks.setdefault(name, set()).add((own.first, own.first))
        elif own.first < begins or (earlier[name].last > last + 1 and own.first < math.inf):
            step = own.first
        steps[name] = min(step, cut.from_step(name))
    cut.step = min(cut.step, begins)
    cut.own_steps = {name: step for name, step in steps.items() if step != cut.step}
