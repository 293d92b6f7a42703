"""Whose samples speak for a run, and which of them come after its start-up."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from asyncmon._sites.places import site_of
from asyncmon._sites.stack import Seconds, Stack
from asyncmon._sites.waits import For, wait_of
from asyncmon.runs._read.groups import grouped
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.stacks import Period, added, seconds_in, times_in

_WARM_UP_SHARE = 0.1
_SHORTEST_STEADY = 0.2  # seconds


class Scene(NamedTuple):
    """All that one process and its helpers did in one period. It has no imports."""

    period: Period
    own: Seconds
    helpers: Seconds
    backlog: float  # how many calls queued for a pool, on average


class Profile:
    """Of one process and its helpers."""

    def __init__(self, process: Process, helpers: Sequence[Process]) -> None:
        self.process = process
        self._helpers = helpers
        self.periods = _after_warm_up(process.samples.periods)

    @functools.cached_property
    def scenes(self) -> list[Scene]:
        return [self._scene_of(period) for period in self.periods]

    @functools.cached_property
    def own(self) -> Seconds:
        return _without_imports(times_in(self.periods))

    @functools.cached_property
    def seconds(self) -> float:
        return sum(seconds for stack, seconds in self.own.items() if stack.actor == "main thread")

    def total(self, figure: str) -> float:
        """Of one of a window's figures that add up, such as "cpu"."""
        return sum(period.totals[figure] for period in self.periods)

    def share_waiting_for_ranks(self) -> float:
        waited = sum(seconds for stack, seconds in self.own.items() if waits_for_ranks(stack))
        return waited / self.seconds if self.seconds else 0.0

    def _scene_of(self, period: Period) -> Scene:
        helpers = added((other.times, share) for other, share in during(period, self._helpers))
        backlog = period.totals["backlog"] / period.seconds
        return Scene(period, _without_imports(period.times), _without_imports(helpers), backlog)


class Job:
    """The sampled processes of one attempt."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self.processes = [process for process in processes if process.samples.periods]
        helpers = [process for process in self.processes if process.is_helper]
        self._helpers = grouped(helpers, lambda helper: process_key(helper, "parent"))
        main = [process for process in self.processes if not process.is_helper]
        ranks = [process for process in main if process.rank is not None]
        self.ranks = {process.rank: self._profile_of(process) for process in ranks}
        self._main = main or self.processes

    @functools.cached_property
    def lead(self) -> Profile | None:
        """The one to begin at. Among ranks, it is one that waits for the others as most do."""
        if self.ranks:
            ranks = sorted(self.ranks.values(), key=Profile.share_waiting_for_ranks)
            return ranks[len(ranks) // 2]
        if not self._main:
            return None
        return self._profile_of(max(self._main, key=_importance))

    @functools.cached_property
    def late(self) -> Profile | None:
        """The rank that waits least for the others."""
        return min(self.ranks.values(), key=Profile.share_waiting_for_ranks, default=None)

    def _profile_of(self, process: Process) -> Profile:
        return Profile(process, self._helpers.get(process_key(process, "pid"), []))


def during(period: Period, processes: Sequence[Process]) -> Iterator[tuple[Period, float]]:
    """These processes' periods, each with the share of it that lies in that one."""
    for process in processes:
        for other in process.samples.periods:
            if share := other.share_within(period.start_ns, period.end_ns):
                yield other, share


def waits_for_ranks(stack: Stack) -> bool:
    """If there are any. DistributedDataParallel waits for them in `backward`."""
    if stack.actor != "main thread" or stack.state != "waiting":
        return False
    site = site_of(stack)
    is_backward = any(line.module.startswith("torch.autograd") for line in site.below)
    is_handle = site.verb == "wait" and not site.below
    return is_backward or is_handle or wait_of(stack).what is For.RANKS


def process_key(process: Process, key: str) -> str:
    """With "pid" its own, and with "parent" its parent's."""
    start = process.start or {}
    return repr((process.attempt, start.get("host"), start.get(key)))


def _importance(process: Process) -> tuple[bool, float]:
    periods = process.samples.periods
    return any(period.steps for period in periods), seconds_in(periods)


def _after_warm_up(periods: list[Period]) -> list[Period]:
    """Without what came before the first step, and without the first tenth of the steps."""
    stepping = list(itertools.dropwhile(lambda period: period.step_before is None, periods))
    steps = sum(period.steps for period in stepping)
    if not steps or seconds_in(stepping) < _SHORTEST_STEADY:
        return periods
    warm_up = int(_WARM_UP_SHARE * steps)
    while len(stepping) > 2 and warm_up and stepping[0].steps <= warm_up:
        warm_up -= stepping.pop(0).steps
    return stepping


def _without_imports(times: Seconds) -> Seconds:
    return {stack: seconds for stack, seconds in times.items() if stack.end != "import"}
