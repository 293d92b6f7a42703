"""Waiting for room in mailboxes, first come, first served.

Invariant: of the tasks on one loop that wait for the same mailboxes, only the first watches them.
So an event that is taken wakes one task, however many wait. A task never waits for a consumer
that cannot get on while it does.
"""

import anyio

from asyncmon._events.delivery.queued import MailboxTarget
from asyncmon._events.delivery.routes import Route
from asyncmon._runtime.loops import Loop, Task, current_task, require_loop

_RECHECK = 0.05  # seconds; nothing announces that a consumer has ended

Targets = tuple[MailboxTarget, ...]


class _Line:
    def __init__(self) -> None:
        self.first = anyio.Lock(fast_acquire=True)
        self.length = 0
        self.full: MailboxTarget | None = None  # what the first task waits for


_lines: dict[tuple[Loop, Targets], _Line] = {}
_waiting_in: dict[Task, _Line] = {}


async def wait_for_room(route: Route) -> Targets:
    """Return the targets that have a live consumer, once none of them is full."""
    await anyio.lowlevel.checkpoint()
    me = current_task()
    live = _drained(route, me)
    if not _lines and _first_full(live) is None:
        return live
    key = require_loop(), live
    line = _waiting_in[me] = _lines.get(key) or _lines.setdefault(key, _Line())
    line.length += 1
    try:
        async with line.first:
            return await _wait_as_first(line, live, me)
    finally:
        del _waiting_in[me]
        line.length -= 1
        if not line.length:
            del _lines[key]


async def _wait_as_first(line: _Line, targets: Targets, me: Task) -> Targets:
    while (full := _first_full(live := _drained(targets, me))) is not None:
        line.full = full
        try:
            with anyio.move_on_after(_RECHECK):
                await full.mailbox.room.until(full.mailbox.has_room)
        finally:
            line.full = None
    return live


def _first_full(targets: Targets) -> MailboxTarget | None:
    return next((each for each in targets if not each.mailbox.has_room()), None)


def _drained(route: Route, me: Task) -> Targets:
    return tuple(each for each in route if isinstance(each, MailboxTarget) and _drains(each, me))


def _drains(target: MailboxTarget, me: Task) -> bool:
    """Whether it has a consumer that is not `me`, nor waiting for `me` through others."""
    seen = {me}
    blocker: MailboxTarget | None = target
    while blocker is not None:
        consumer = blocker.consumer()
        if consumer in seen or (consumer is None and blocker is target):
            return False
        seen.add(consumer)
        line = _waiting_in.get(consumer)
        blocker = None if line is None else line.full
    return True
