"""Whom a thread or a task waits for, within its own process."""

from asyncmon._sites.roles import serves
from asyncmon._sites.waits import QUEUES, For
from asyncmon._state import locks
from asyncmon._state.waiters import Waiter


def awaited_by(first: Waiter, everyone: list[Waiter]) -> list[Waiter]:
    """Itself, those that it waits for, and so on.

    A request's handler is never among them, as the next request may do just as well.
    """
    others = [waiter for waiter in everyone if not _is_handler(waiter)]
    found = [first]
    for waiter in found:
        found += [one for one in _next_after(waiter, others) if one not in found]
    return found


def servers_of(victim: Waiter, among: list[Waiter]) -> list[Waiter]:
    """Those that hold its lock, or seem to fill or drain its queue."""
    if victim.what in QUEUES:
        return [one for one in among if serves({one.stack: 1}, victim.what is For.ITEM)]
    return locks.holders_for(victim, among)


def _next_after(waiter: Waiter, among: list[Waiter]) -> list[Waiter]:
    if waiter.what is For.POOL:
        return [one for one in among if one.stack.actor == "worker"]
    if waiter.what is For.TASKS or (waiter.what is For.OTHERS and waiter.is_task):
        return [one for one in among if one.stack.actor in ("main task", "task")]
    if waiter.what is For.OTHERS:
        threads = [one for one in among if not one.is_task]
        return [thread for thread in threads if thread.is_joined] or threads
    return servers_of(waiter, among)


def _is_handler(waiter: Waiter) -> bool:
    return any(line.function == "process_request_thread" for line in waiter.stack.lines)
