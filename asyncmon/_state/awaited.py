"""Whom a thread or a task waits for, within its own process."""

from asyncmon._sites.roles import serves
from asyncmon._sites.waits import QUEUES, For
from asyncmon._state import locks, serving
from asyncmon._state.waiters import Waiter

_FOR_SOMEONE_UNSEEN = (For.LIMIT, For.POOL, *QUEUES)


def awaited_by(first: Waiter, everyone: list[Waiter]) -> list[Waiter]:
    """Itself, those that it waits for, and so on.

    A request's handler is never among them, as the next request may do just as well.
    """
    others = [waiter for waiter in everyone if not serving.is_handler(waiter)]
    found = [first]
    for waiter in found:
        following = _next_after(waiter, others)
        is_dead_end = all(one in found for one in following)
        if is_dead_end and waiter.what in _FOR_SOMEONE_UNSEEN:
            following = list(filter(_is_likely_cause, others))
        found += [one for one in following if one not in found]
    return found


def servers_of(victim: Waiter, among: list[Waiter]) -> list[Waiter]:
    """Those that hold its lock, or seem to fill or drain its queue."""
    if victim.what in QUEUES:
        return [one for one in among if serves({one.stack: 1}, victim.what is For.ITEM)]
    return locks.holders_for(victim, among)


def _next_after(waiter: Waiter, among: list[Waiter]) -> list[Waiter]:
    if waiter.is_loop:
        return [one for one in among if one.stack.actor == "main task"]
    if waiter.what is For.POOL:
        return [one for one in among if one.stack.actor == "worker" and one.what is not For.WORK]
    if waiter.what is not For.OTHERS:
        return servers_of(waiter, among)
    if waiter.is_task:
        return [one for one in among if one.stack.actor == "task"]
    threads = [one for one in among if not one.is_task]
    return [thread for thread in threads if thread.is_joined] or threads


def _is_likely_cause(waiter: Waiter) -> bool:
    """Any other read may be idle for days, but an HTTP request is meant to be answered."""
    return serving.is_in_client(waiter) and not serving.waits_for_work(waiter)
