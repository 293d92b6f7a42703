"""Waiting for room in mailboxes, first come, first served.

Invariant: of the tasks on one loop that wait for the same mailboxes, only the first watches them.
So an event that is taken wakes one task, however many wait. A task never waits for a consumer
that cannot get on while it does.
"""

from asyncmon._events.delivery.queued import MailboxTarget
from asyncmon._events.delivery.routes import Route
from asyncmon._runtime.late import anyio
from asyncmon._runtime.loops import Loop, Task, current_task, require_loop

_RECHECK = 0.05  # seconds; nothing announces that a consumer has ended

Targets = tuple[MailboxTarget, ...]


class _WaitingLine:
    """The tasks of one loop that wait for the same mailboxes."""

    def __init__(self) -> None:
        self.first = anyio.Lock(fast_acquire=True)
        self.length = 0
        self.full: MailboxTarget | None = None  # what the first task waits for


_lines: dict[tuple[Loop, Targets], _WaitingLine] = {}
_waiting_in: dict[Task, _WaitingLine] = {}


async def wait_for_room(route: Route) -> Targets:
    """Return the targets that have a live consumer, once none of them is full."""
    await anyio.lowlevel.checkpoint()
    me = current_task()
    live = _drained(route, me)
    if not _lines and _first_full(live) is None:
        return live
    key = require_loop(), live
    line = _lines.get(key) or _lines.setdefault(key, _WaitingLine())
    _waiting_in[me] = line
    line.length += 1
    try:
        async with line.first:
            return await _wait_as_first(line, live, me)
    finally:
        del _waiting_in[me]
        line.length -= 1
        if not line.length:
            del _lines[key]


async def _wait_as_first(line: _WaitingLine, targets: Targets, me: Task) -> Targets:
    while True:
        live = _drained(targets, me)
        full = _first_full(live)
        if full is None:
            return live
        line.full = full
        try:
            with anyio.move_on_after(_RECHECK):
                await full.mailbox.room.until(full.mailbox.has_room)
        finally:
            line.full = None


def _first_full(targets: Targets) -> MailboxTarget | None:
    for target in targets:
        if not target.mailbox.has_room():
            return target
    return None


def _drained(route: Route, me: Task) -> Targets:
    """The targets whose mailboxes somebody else empties."""
    drained = []
    for target in route:
        if isinstance(target, MailboxTarget) and _drains(target, me):
            drained.append(target)
    return tuple(drained)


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
