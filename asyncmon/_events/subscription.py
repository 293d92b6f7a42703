"""Delivery to a task that asks for each event."""

from collections.abc import Coroutine
from typing import Any, Self

from asyncmon._events.delivery.accounting import DeliveryCounts, HandlerStatistics
from asyncmon._events.delivery.mailbox import Overflow, check_mailbox
from asyncmon._events.delivery.queued import MailboxTarget
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.router import Router
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief
from asyncmon._runtime.late import anyio
from asyncmon._runtime.loops import Task, current_task, task_is_done

# How long `aemit` counts on a consumer that it cannot see, in nanoseconds.
_FIRST_RECEIVE_NS = 5 * 10**9  # the task that subscribed may never receive
_NEXT_RECEIVE_NS = 10**9 // 2  # `asyncio.wait_for` can use a new task for each receive


class _Inbox(MailboxTarget):
    reader: Task | None = None  # the task that last waited on it, or else the one that opened it
    has_received = False
    active_ns = 0  # when it was opened, or last waited on

    def consumer(self) -> Task | None:
        idle = clock.real_ns() - self.active_ns
        is_alive = self.reader is not None and not task_is_done(self.reader)
        if self.has_received:
            is_expected = is_alive or idle < _NEXT_RECEIVE_NS
        else:
            is_expected = is_alive and idle < _FIRST_RECEIVE_NS
        return self.reader if is_expected else None


class Subscription:
    """Matching events, from `async with subscribe(...)`. Leaving the block drops unread ones."""

    __module__ = "asyncmon"

    def __init__(
        self, router: Router, patterns: Patterns, capacity: int, overflow: Overflow
    ) -> None:
        check_mailbox(capacity, overflow)
        self._router = router
        match = patterns.globs[0] if len(patterns.globs) == 1 else patterns.globs
        counts = DeliveryCounts(f"the subscription to {brief(match)}", router.losses)
        self._inbox = _Inbox(patterns, counts, capacity, overflow)
        self._entered = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a subscription is entered once; call subscribe() again")
        self._entered = True
        self._inbox.reader = current_task()
        self._inbox.active_ns = clock.real_ns()
        self._router.add(self._inbox)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._router.remove(self._inbox)
        self._inbox.stop()
        self._inbox.abandon(None)
        self._inbox.counts.report_totals()

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Coroutine[Any, Any, Event]:
        return self._next(StopAsyncIteration)

    def receive(self) -> Coroutine[Any, Any, Event]:
        """Await the next event. Raises `anyio.ClosedResourceError` once the block has been left."""
        return self._next(anyio.ClosedResourceError)

    def statistics(self) -> HandlerStatistics:
        """What became of the events that it accepted."""
        return self._inbox.counts.statistics()

    async def _next(self, when_closed: type[Exception]) -> Event:
        inbox = self._inbox
        mailbox = inbox.mailbox
        # Every await comes before the event is taken, so a cancellation loses nothing.
        while True:
            if clock.real_ns() > mailbox.yield_at:
                await self._wait()
            if (letter := mailbox.take()) is not None:
                next(inbox.counts.delivered)
                event: Event = letter.item
                return event
            if mailbox.closed:
                raise when_closed("the subscription's block has been left")
            await self._wait()

    async def _wait(self) -> None:
        if not self._entered:
            raise RuntimeError("enter it first: `async with subscribe(...) as events`")
        mailbox = self._inbox.mailbox
        self._inbox.reader = current_task()
        self._inbox.has_received = True
        await mailbox.share_loop()
        await mailbox.changed.until(lambda: mailbox.has_items() or mailbox.closed)
        self._inbox.active_ns = clock.real_ns()
