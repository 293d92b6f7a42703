"""Which of a process's samples lie in its steps."""

import math
from collections.abc import Iterator

from asyncmon._sites.stack import Stack
from asyncmon.runs._lines.profile import Profile, Scene
from asyncmon.runs._read import curve
from asyncmon.runs._read.curve import greatest
from asyncmon.runs._read.stacks import seconds_in


class InSteps:
    """Those inside the steps' `timer`. With None, all from one step's end to the next."""

    def __init__(self, profile: Profile, timer: str | None) -> None:
        longest = _longest_step(timer, profile)
        groups = _up_to_each_end_of_step(profile.scenes)
        self.groups = [_without_pause(group, longest) for group in groups]
        """Steps ended only in the last scene of each. A long step takes several."""
        self._outside = set() if timer is None else _timers_outside(timer, profile)

    def holds(self, stack: Stack) -> bool:
        """Whether it is the main thread's, and its timer does not show it to lie between steps."""
        if stack.actor != "main thread":
            return False
        # On a loop, the step's timer is a task's, and the thread runs others or idles meanwhile.
        return stack.is_on_loop or stack.timer not in self._outside


def _up_to_each_end_of_step(scenes: list[Scene]) -> Iterator[list[Scene]]:
    group = []
    for scene in scenes:
        group.append(scene)
        if scene.period.steps:
            yield group
            group = []


def _longest_step(timer: str | None, profile: Profile) -> float:
    """After the warm-up, as far as its windows set that apart. Infinite without a timer."""
    own = [series for series in profile.process.series.values() if series.name == timer]
    tables = [one.table for series in own for one in series.curves.values()]
    warm_ns = profile.periods[0].end_ns
    late = [table[curve.MAX][table[curve.END] > warm_ns] for table in tables]
    longest = greatest([greatest(maxima) for maxima in late])
    return math.inf if math.isnan(longest) else longest


def _without_pause(group: list[Scene], longest_step: float) -> list[Scene]:
    before = seconds_in([scene.period for scene in group[:-1]])
    return group[-1:] if before > longest_step else group


def _timers_outside(timer: str, profile: Profile) -> set[str | None]:
    """With None for no timer. Empty unless the main thread itself was seen to make steps."""
    paths = [path for series in profile.process.series.values() for path in series.paths]
    inside = {name for path in paths if timer in path for name in path[path.index(timer) :]}
    known = {name for path in paths for name in path}  # one that never closed ends no path
    outside = {None, *known} - inside
    main = [stack for stack in profile.own if stack.actor == "main thread"]
    makes_steps = any(not (stack.is_on_loop or stack.timer in outside) for stack in main)
    return outside if makes_steps else set()
