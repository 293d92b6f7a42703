"""Waiting for room in mailboxes, where that wait can end."""

import anyio

from asyncmon._events.dispatch import Route
from asyncmon._events.queued import MailboxTarget
from asyncmon._events.target import Target
from asyncmon._runtime.loops import Task, current_task

_RECHECK = 0.05  # seconds; nothing announces that a consumer has ended

_waiting_for: dict[Task, Target] = {}


async def wait_for_room(route: Route) -> tuple[Target, ...]:
    """Return the targets that have a live consumer, once none of them is full."""
    await anyio.lowlevel.checkpoint()
    me = current_task()
    while True:
        live = [each for each in route if isinstance(each, MailboxTarget) and _drains(each, me)]
        full = next((each for each in live if not each.mailbox.has_room()), None)
        if full is None:
            return tuple(live)
        _waiting_for[me] = full
        try:
            with anyio.move_on_after(_RECHECK):
                await full.mailbox.room.until(full.mailbox.has_room)
        finally:
            del _waiting_for[me]


def _drains(target: Target, me: Task) -> bool:
    """Whether it has a consumer that is not `me`, nor waiting for `me` through others."""
    seen = {me}
    blocker: Target | None = target
    while blocker is not None:
        consumer = blocker.consumer()
        if consumer in seen or (consumer is None and blocker is target):
            return False
        seen.add(consumer)
        blocker = _waiting_for.get(consumer)
    return True
