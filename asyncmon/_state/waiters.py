"""A state's threads and tasks, with what each waits for."""

import functools
from typing import NamedTuple

from asyncmon._probes.stacks import names_driver
from asyncmon._sites.places import Place, Site, site_of
from asyncmon._sites.roles import is_idle
from asyncmon._sites.stack import Stack
from asyncmon._sites.waits import For, wait_of
from asyncmon._state import words
from asyncmon._state.format import Position, ProcessState

_AT_OTHERS_EVENT = For.OUTSIDE, "wait"  # as at one of `multiprocessing`
_stack_with = functools.lru_cache(maxsize=4096)(Stack)  # most ranks have the same stacks


class Waiter(NamedTuple):
    """Threads or tasks at one place. Those that run wait for `For.NOTHING`."""

    stack: Stack
    number: int
    still: float
    is_joined: bool
    is_timed: bool

    @property
    def what(self) -> For:
        return wait_of(self.stack).what

    @property
    def site(self) -> Site:
        return site_of(self.stack)

    @property
    def is_task(self) -> bool:
        return self.stack.state == "awaiting"

    @property
    def is_asleep(self) -> bool:
        return self.site.verb == "sleep"

    @property
    def is_loop(self) -> bool:
        """Whether it is an event loop that runs no task, though it may be awake for a moment."""
        below = self.site.below
        is_driven = any(names_driver(line.function, line.module) for line in below)
        is_only_asyncio = is_driven and all(line.module.startswith("asyncio.") for line in below)
        return self.what is For.TASKS or self.stack.end == "loop" or is_only_asyncio

    @property
    def is_ticker(self) -> bool:
        """Whether it sleeps in a loop, as a heartbeat or a poller does."""
        line = self.site.line
        if not self.site.is_users:
            return line is not None and line.function == "sleep"
        is_at_event = self.what is For.SIGNAL or (self.what, self.site.verb) == _AT_OTHERS_EVENT
        return (self.is_asleep and self._is_in_while) or (is_at_event and self.polls)

    @property
    def polls(self) -> bool:
        """Whether it waits with a time-out, in a loop."""
        is_this_wait = not self.is_task or any(
            one.function == "wait_for" for one in self.site.below
        )
        return self.is_timed and is_this_wait and self._is_in_while

    @property
    def _is_in_while(self) -> bool:
        sources = [line.source for line in self.stack.lines if line.source is not None]
        return self.stack.state != "running" and any("while" in one.within for one in sources)

    @property
    def crowd(self) -> str:
        return words.of_crowd(self.stack.actor, self.number)

    def does(self, verb: str) -> str:
        """Such as "3 tasks wait"."""
        return f"{self.crowd} {verb}{'s' if self.number == 1 else ''}"


def everyone_in(state: ProcessState) -> list[Waiter]:
    return list(map(_waiter_at, state.positions))


def waiters_in(state: ProcessState) -> list[Waiter]:
    """Without a loop or a worker that has no work, and without libraries' own idle threads."""
    return [one for one in everyone_in(state) if not is_idle(one.stack) and not one.is_loop]


def main_among(waiters: list[Waiter]) -> Waiter | None:
    """The main thread or, while that only runs a loop, the main task."""
    mains = [waiter for waiter in waiters if waiter.stack.actor.startswith("main")]
    return min(mains, key=lambda waiter: waiter.is_task, default=None)


def foremost_in(state: ProcessState) -> Waiter | None:
    """The one that best says where the process is."""
    waiters = waiters_in(state)
    main = main_among(waiters)
    others = [waiter for waiter in waiters if waiter.site.is_users and waiter is not main]
    is_elsewhere = main is None or main.what in (For.OTHERS, For.TURN) or not main.site.is_users
    if is_elsewhere and others:
        return max(others, key=lambda waiter: (waiter.what is For.NOTHING, waiter.number))
    if main is not None and (main.site.is_users or not main.is_task):
        return main
    return next((one for one in everyone_in(state) if one.stack.actor == "main thread"), None)


def last_place_in(state: ProcessState) -> Place | None:
    foremost = foremost_in(state)
    return None if foremost is None else foremost.site.place


def _waiter_at(position: Position) -> Waiter:
    parts = position.state, position.actor, position.lines, position.end, position.is_on_loop
    stack = _stack_with(*parts, None)
    return Waiter(stack, position.count, position.still, position.is_joined, position.is_timed)
