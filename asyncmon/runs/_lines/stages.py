"""The stages of a pipeline that a wait at a queue may be for.

The samples do not say which queue it is. But a wait that lasts is for a stage that is always at
work, so there is doubt only if several are.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from asyncmon._sites.places import site_of
from asyncmon._sites.roles import is_idle, role_of, serves
from asyncmon._sites.stack import Seconds, Stack
from asyncmon._sites.waits import QUEUES, For, wait_of

_AS_BUSY = 0.85


class Stage(NamedTuple):
    role: object
    work: Seconds  # all but its waits at queues
    load: float  # the share of its time that this is


def stages_behind(waits: Sequence[Stack], times: Seconds, wall: float) -> list[Stage]:
    """Those that could end the last of these waits in a row. The busiest is first."""
    passed = {role_of(stack) for stack in waits if wait_of(stack).what in QUEUES}
    by_role: dict[object, Seconds] = defaultdict(dict)
    for stack, seconds in times.items():
        if role_of(stack) not in passed and site_of(stack).is_users and not is_idle(stack):
            by_role[role_of(stack)][stack] = seconds
    wants_item = wait_of(waits[-1]).what is For.ITEM
    stages = [_stage(role, own, wall) for role, own in by_role.items() if serves(own, wants_item)]
    return sorted(stages, key=lambda stage: -stage.load)


def rival_of(path: Sequence[Stack], times: Seconds, wall: float) -> Stack | None:
    """If a path of waits passes a queue: the largest stack of a stage that fits as well."""
    for index, wait in enumerate(path[:-1]):
        if wait_of(wait).what not in QUEUES:
            continue
        stages = stages_behind(path[: index + 1], times, wall)
        for stage in stages:
            is_other = stage.role != role_of(path[index + 1])
            if is_other and stage.work and stage.load >= _AS_BUSY * stages[0].load:
                return max(stage.work, key=stage.work.__getitem__)
    return None


def _stage(role: object, times: Seconds, wall: float) -> Stage:
    idle = (*QUEUES, For.TURN)
    work = {stack: seconds for stack, seconds in times.items() if wait_of(stack).what not in idle}
    return Stage(role, work, sum(work.values()) / max(sum(times.values()), wall))
