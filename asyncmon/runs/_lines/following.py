"""Following each wait to what it waits for, so that all of a run's time lies with some cause.

The samples do not say which queue or lock a wait is for, as they hold no values. So it goes by the
code: a lock's holders are inside a `with` of that name, and a queue is filled by code that `put`s.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from asyncmon._sites.places import Place, Site, site_of
from asyncmon._sites.roles import (
    holds,
    is_idle,
    is_past,
    only_sleeps,
    role_of,
    tickers_among,
)
from asyncmon._sites.stack import Seconds, Stack
from asyncmon._sites.waits import QUEUES, For, Wait, is_in_loader, wait_of
from asyncmon.runs._lines.profile import Scene
from asyncmon.runs._lines.stages import stages_behind

Code = Literal["computing", "waiting", "queueing"]

_DEEPEST = 6  # waits in a row
_INNER_QUEUE = 0.2  # of the holders' time; with that, the inner limit is the one that binds
_SLACK = 0.2
_WHOLE_CORE = 0.75
_MOST_FOLLOWED = 12  # different waits in a group; the smaller ones stay where they are
_PASSED_ON = (For.OTHERS, For.SIGNAL, For.TASKS, For.TURN, For.WORK)
_POOL = Wait(
    For.LIMIT, "a pool of workers", "Give it more workers, if what they wait for can take more."
)


class Cause(NamedTuple):
    code: Code
    stack: Stack
    via: tuple[Stack, ...]
    """The waits that led to it, the first first."""
    limit: Wait | None = None
    holder: Stack | None = None
    """Where those are that have got past the limit."""

    @property
    def place(self) -> Place | None:
        return self.site.place

    @property
    def site(self) -> Site:
        """The user's line: its own or, if it has none, that of the last wait which has."""
        sites = [site_of(stack) for stack in (self.stack, *reversed(self.via))]
        return next((site for site in sites if site.is_users), sites[0])


Blame = dict[Cause, float]  # seconds


def blame_in(scene: Scene, chosen: Callable[[Stack], bool] | None = None) -> Blame:
    """The causes of the main thread's time, or of that of the chosen stacks."""
    start = _where(scene.own, chosen or (lambda stack: stack.actor == "main thread"))
    return _Follower(scene).share(start, sum(start.values()), ())


def total(blames: Iterable[Blame]) -> Blame:
    whole: Blame = defaultdict(float)
    for blame in blames:
        for cause, seconds in blame.items():
            whole[cause] += seconds
    return dict(whole)


class _Follower:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._wall = scene.period.seconds
        self._helpers = _where(scene.helpers, lambda stack: not is_idle(stack))
        busy = _where(scene.own, lambda stack: not is_idle(stack))
        # A task that runs is among its thread's stacks.
        self._tasks = _where(busy, lambda stack: stack.state == "awaiting")
        self._threads = _where(busy, lambda stack: stack.state != "awaiting")
        self._everyone = busy
        self._tickers = tickers_among(busy)

    def share(self, group: Seconds, seconds: float, via: tuple[Stack, ...]) -> Blame:
        """Share so many seconds out as the group spends its own."""
        whole = sum(group.values())
        largest = sorted(group, key=group.__getitem__, reverse=True)
        waits = [stack for stack in largest if stack.state != "running"]
        followed = set(waits[: _MOST_FOLLOWED // (len(via) + 1)] if len(via) < _DEEPEST else ())
        blames = []
        for stack in largest:
            part = seconds * group[stack] / whole
            if stack in followed:
                blames.append(self._follow(stack, part, via))
            else:
                blames.append({_as_it_is(stack, via): part})
        return total(blames)

    def _follow(self, stack: Stack, seconds: float, via: tuple[Stack, ...]) -> Blame:
        wait = wait_of(stack)
        if wait.what is For.LIMIT:
            return self._past_limit(stack, wait, self._holders(stack, via), seconds, via)
        group = self._awaited_by(stack, via)
        if wait.what in (For.POOL, For.OTHERS) and self._is_full_pool(group):
            return self._past_limit(stack, _POOL, group, seconds, via)
        passed = min(seconds, sum(group.values()))  # they cannot explain more time than they spent
        blame = self.share(self._past_the_gil(group), passed, (*via, stack))
        if passed < seconds:
            blame[_as_it_is(stack, via)] = seconds - passed
        return blame

    def _past_limit(
        self, stack: Stack, limit: Wait, holders: Seconds, seconds: float, via: tuple[Stack, ...]
    ) -> Blame:
        inner = self.share(self._past_the_gil(holders), seconds, (*via, stack))
        for code, least in (("queueing", _INNER_QUEUE), ("computing", 0.5)):
            found = {cause: time for cause, time in inner.items() if cause.code == code}
            if found and sum(found.values()) >= least * seconds:
                scale = seconds / sum(found.values())
                return {cause: time * scale for cause, time in found.items()}
        holder = max(inner, key=inner.__getitem__).stack if inner else None
        return {Cause("queueing", stack, via, limit, holder): seconds}

    def _holders(self, waiter: Stack, via: tuple[Stack, ...]) -> Seconds:
        site = site_of(waiter)
        gate = site.line
        if gate is None:
            return {}
        name = site.call.removeprefix("with ").removesuffix(".acquire").rpartition(".")[2]

        def is_through(stack: Stack) -> bool:
            return _is_suspended(stack) and not any(_is_alike(stack, one) for one in (waiter, *via))

        others = _where(self._everyone, is_through)
        named = _where(others, lambda stack: holds(stack, name))
        return named or _where(others, lambda stack: is_past(stack, gate))

    def _awaited_by(self, stack: Stack, via: tuple[Stack, ...]) -> Seconds:
        what = wait_of(stack).what
        if what is For.TASKS:
            main = _where(self._tasks, lambda task: task.actor == "main task")
            is_only_loop = stack.actor == "main thread" and not via
            has_main = is_only_loop and sum(main.values()) > self._wall / 2
            return (has_main and _where(main, _is_suspended)) or self._at_work([self._tasks], via)
        if what is For.LOADER:
            return _where(self._helpers, is_in_loader)
        if what is For.CHILD:
            return self._at_work([self._helpers], via)
        if what is For.POOL:
            return self._workers() or self._at_work([self._everyone], (*via, stack))
        if what in QUEUES:
            return self._slowest_stage(stack, via)
        if what is For.OTHERS:
            peers = self._tasks if stack.state == "awaiting" else self._threads
            others = self._at_work([peers, self._workers()], (*via, stack), or_tickers=True)
            return _without_slack(others)
        if what is For.SIGNAL or (_is_main(stack) and role_of(stack) in self._tickers):
            awake = _where(self._everyone, lambda other: not only_sleeps(other))
            return self._at_work([awake, self._helpers], (*via, stack))
        return {}

    def _at_work(
        self, groups: list[Seconds], via: tuple[Stack, ...], or_tickers: bool = False
    ) -> Seconds:
        """The likeliest to be waited for, in the first group that has any."""
        passed = {role_of(stack) for stack in via if wait_of(stack).what is not For.LIMIT}

        def is_candidate(stack: Stack) -> bool:
            is_new = stack in self._helpers or role_of(stack) not in passed
            return is_new and _can_be_waited_for(stack, via)

        candidates = [_where(group, is_candidate) for group in groups]
        for unlikeliness in range(3 if or_tickers else 2):
            for group in candidates:
                found = {
                    one: time for one, time in group.items() if self._rank(one) <= unlikeliness
                }
                if found:
                    return _where(found, _has_users_code) or found
        return {}

    def _rank(self, stack: Stack) -> int:
        """How unlikely it is that anyone waits for it."""
        if stack.actor == "idle" or role_of(stack) in self._tickers:
            return 2
        return int(stack.actor == "loose task")

    def _workers(self) -> Seconds:
        processes = _where(self._helpers, lambda stack: stack.actor == "main thread")
        processes = _where(processes, lambda stack: not is_in_loader(stack))
        return _where(self._threads, lambda stack: stack.actor == "worker") | processes

    def _is_full_pool(self, group: Seconds) -> bool:
        return self._scene.backlog >= 1 and bool(group) and group.keys() <= self._workers().keys()

    def _slowest_stage(self, waiter: Stack, via: tuple[Stack, ...]) -> Seconds:
        """In a chain of queues, it is the stage that itself waits least at them."""
        stages = stages_behind((*via, waiter), self._everyone, self._wall)
        if not stages:
            return self._at_work([self._everyone, self._helpers], (*via, waiter))
        return stages[0].work

    def _past_the_gil(self, group: Seconds) -> Seconds:
        """Threads that keep a core busy between them wait mostly for each other's GIL."""
        running = _where(group, lambda stack: stack.state == "running" and stack in self._threads)
        return running if sum(running.values()) > _WHOLE_CORE * self._wall else group


def _as_it_is(stack: Stack, via: tuple[Stack, ...]) -> Cause:
    wait = wait_of(stack)
    if wait.what is For.LIMIT:
        return Cause("queueing", stack, via, wait)
    return Cause("computing" if wait.what is For.NOTHING else "waiting", stack, via)


def _where(times: Seconds, test: Callable[[Stack], object]) -> Seconds:
    return {stack: seconds for stack, seconds in times.items() if test(stack)}


def _without_slack(group: Seconds) -> Seconds:
    """Of a stage that often waits at a queue, only that wait counts: its work holds up nobody."""
    whole: dict[object, float] = defaultdict(float)
    at_queues: dict[object, float] = defaultdict(float)
    for stack, seconds in group.items():
        whole[role_of(stack)] += seconds
        at_queues[role_of(stack)] += seconds * (wait_of(stack).what in QUEUES)
    slack = {role for role in whole if at_queues[role] > _SLACK * whole[role]}
    return _where(group, lambda one: role_of(one) not in slack or wait_of(one).what in QUEUES)


def _is_main(stack: Stack) -> bool:
    return stack.actor in ("main thread", "main task")


def _is_suspended(stack: Stack) -> bool:
    return wait_of(stack).what is not For.TURN


def _has_users_code(stack: Stack) -> bool:
    return site_of(stack).is_users


def _can_be_waited_for(stack: Stack, via: tuple[Stack, ...]) -> bool:
    """Those that only wait for others add nothing, as the others are there too."""
    what = wait_of(stack).what
    if what is For.TASKS:  # a loop on another thread
        return not any(wait_of(one).what is For.TASKS for one in via)
    return what not in _PASSED_ON and not any(_is_alike(stack, one) for one in via)


def _is_alike(stack: Stack, other: Stack) -> bool:
    return site_of(stack).line == site_of(other).line and wait_of(stack) == wait_of(other)
