"""The lines whose time differs between two runs, though an edit may have moved them."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import PurePath

from asyncmon._probes.sampling.window import CodeLine
from asyncmon._sites.places import Site, site_of
from asyncmon.runs._lines.causes import blame_across_ranks
from asyncmon.runs._lines.following import Blame
from asyncmon.runs._lines.in_requests import Times
from asyncmon.runs._lines.in_steps import InSteps, steps_in
from asyncmon.runs._lines.profile import Job

_SMALLEST = 0.01  # of the longer run's time
_MOST = 20
_BRIEF = 0.1  # seconds
_CLEARLY_MORE = 1.2  # samples than the steps' own time


@dataclass(frozen=True)
class LineChange:
    """One line in both runs. Its place is that in the new run, if that has it."""

    file: str
    line: int
    function: str
    old_line: int | None
    """None if no time was seen at it in the old run."""
    old: float
    new: float
    """The seconds that it accounts for: of a step, of a request, or else of the run."""


@dataclass
class _Timed:
    site: Site
    seconds: float

    @property
    def line(self) -> CodeLine:
        assert self.site.line is not None
        return self.site.line


@dataclass
class RunLines:
    """One run's side of a comparison."""

    timed: list[_Timed]
    is_brief: bool = False
    """A run that is over at once has no samples, and truly no time at any line."""
    has_more_than_steps: bool = False
    """Whether they hold work between the steps, which the samples cannot tell from theirs."""


def lines_of_run(job: Job, seconds: float) -> RunLines:
    blame, _ = blame_across_ranks(job)
    return RunLines(_lines_of(blame, 1.0), is_brief=seconds < _BRIEF)


def lines_of_step(job: Job, step_time: float, timer: str | None) -> RunLines:
    """`step_time` is by the steps' `timer`, or else by the clock."""
    if job.lead is None:
        return RunLines([])
    steps = InSteps(job.lead, timer)
    blame, _ = blame_across_ranks(job, steps)
    sampled = sum(blame.values())
    scale = step_time / sampled if step_time and sampled else 1.0
    lines = RunLines(_lines_of(blame, scale))
    if timer is not None and steps.groups:
        lines.has_more_than_steps = sampled > _CLEARLY_MORE * step_time * steps_in(steps.groups)
    return lines


def line_changes(old: RunLines, new: RunLines) -> list[LineChange]:
    """The greatest change first."""
    if not all(side.timed or side.is_brief for side in (old, new)):
        return []
    return _changes(list(old.timed), list(new.timed))


def request_line_changes(old: Times, new: Times, counts: tuple[int, int]) -> list[LineChange]:
    """The same for two servers, in seconds a request. `counts` is how many each has served."""
    return _changes(_lines_of_request(old, counts[0]), _lines_of_request(new, counts[1]))


def _changes(before: list[_Timed], after: list[_Timed]) -> list[LineChange]:
    whole = max(sum(timed.seconds for timed in side) for side in (before, after))
    changes = []
    for key in _ALIKE:
        changes += _pair_off(before, after, key)
    changes += [_change(timed, None) for timed in before]
    changes += [_change(None, timed) for timed in after]
    notable = [change for change in changes if abs(change.new - change.old) >= _SMALLEST * whole]
    return sorted(notable, key=lambda change: -abs(change.new - change.old))[:_MOST]


def _text_of(timed: _Timed) -> int | None:
    return None if timed.line.source is None else timed.line.source.digest


def _file_of(timed: _Timed) -> str:
    return PurePath(timed.line.file).name


# From the surest sign that two lines are one, to the weakest.
_ALIKE: list[Callable[[_Timed], Hashable]] = [
    lambda one: (_file_of(one), one.line.function, _text_of(one) or one.line.number),
    lambda one: (one.line.function, _text_of(one) or one.line),  # its file has another name
    lambda one: (_file_of(one), one.line.function, one.site.callee),  # its text was edited
    lambda one: (one.line.function, one.site.callee),
    lambda one: (_file_of(one), one.line.function, one.line.number),
]


def _lines_of(blame: Blame, scale: float) -> list[_Timed]:
    lines: dict[object, _Timed] = {}
    for cause in sorted(blame, key=blame.__getitem__, reverse=True):
        if cause.place is not None:
            lines.setdefault(cause.place, _Timed(cause.site, 0.0)).seconds += blame[cause] * scale
    return sorted(lines.values(), key=lambda timed: timed.line.number)


def _lines_of_request(times: Times, count: int) -> list[_Timed]:
    lines: dict[object, _Timed] = {}
    for stack, seconds in times:
        site = site_of(stack)
        lines.setdefault(site.place, _Timed(site, 0.0)).seconds += seconds / count
    return sorted(lines.values(), key=lambda timed: timed.line.number)


def _pair_off(
    before: list[_Timed], after: list[_Timed], key: Callable[[_Timed], Hashable]
) -> list[LineChange]:
    """Take those that have an equal key out of both lists, in their order."""
    waiting: dict[Hashable, list[_Timed]] = defaultdict(list)
    for timed in before:
        waiting[key(timed)].append(timed)
    changes = []
    unpaired = []
    for timed in after:
        if twins := waiting.get(key(timed)):
            same_number = (twin for twin in twins if twin.line.number == timed.line.number)
            twin = next(same_number, twins[0])
            twins.remove(twin)
            changes.append(_change(twin, timed))
        else:
            unpaired.append(timed)
    before[:] = [timed for twins in waiting.values() for timed in twins]
    after[:] = unpaired
    return changes


def _change(old: _Timed | None, new: _Timed | None) -> LineChange:
    shown = new or old
    assert shown is not None
    return LineChange(
        file=shown.line.file,
        line=shown.line.number,
        function=shown.line.function,
        old_line=None if old is None else old.line.number,
        old=0.0 if old is None else old.seconds,
        new=0.0 if new is None else new.seconds,
    )
