"""Which of a process's samples lie in its steps."""

import math
from collections.abc import Iterator

from asyncmon._sites.roles import role_of
from asyncmon._sites.stack import Stack
from asyncmon.runs._lines.following import Cause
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
        inside = [stack for stack in profile.own if stack.timer not in self._outside]
        self._thread_makes_steps = any(map(_is_plain_main_thread, inside))
        main_tasks = {role_of(stack) for stack in profile.own if stack.actor == "main task"}
        # Only the main task is sure to make the steps itself. Another may have been made in one.
        self._makers = main_tasks.intersection(map(role_of, filter(_is_tasks, inside)))

    def holds(self, stack: Stack) -> bool:
        """Whether it is the main thread's, and its timer does not show it to lie between steps."""
        return stack.actor == "main thread" and not self._lies_between(stack)

    def is_idle_between(self, cause: Cause) -> bool:
        """An idle loop has no timer, but the task that it waits for has."""
        waits = *cause.via, cause.stack
        return waits[0].end == "loop" and len(waits) > 1 and self._lies_between(waits[1])

    def _lies_between(self, stack: Stack) -> bool:
        """Whether the thread or task that makes the steps is outside them there."""
        if stack.timer not in self._outside:
            return False
        if _is_plain_main_thread(stack):
            return self._thread_makes_steps or bool(self._makers)
        # Other tasks that keep the loop busy hold a step up, though its timer is not theirs.
        return _is_tasks(stack) and role_of(stack) in self._makers


def steps_in(groups: list[list[Scene]]) -> int:
    return sum(group[-1].period.steps for group in groups)


def _is_plain_main_thread(stack: Stack) -> bool:
    return stack.actor == "main thread" and not stack.is_on_loop


def _is_tasks(stack: Stack) -> bool:
    return stack.state == "awaiting" or (stack.is_on_loop and stack.end != "loop")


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
    """With None for no timer."""
    paths = [path for series in profile.process.series.values() for path in series.paths]
    inside = {name for path in paths if timer in path for name in path[path.index(timer) :]}
    known = {name for path in paths for name in path}  # one that never closed ends no path
    return {None, *known} - inside
