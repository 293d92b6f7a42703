"""Delivery in a task, on whichever loop hosts the handler."""

import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import Any

import anyio

from asyncmon._events.event import Event
from asyncmon._events.ledger import Ledger
from asyncmon._events.mailbox import Overflow
from asyncmon._events.matching import Patterns
from asyncmon._events.queued import QueuedTarget
from asyncmon._events.target import Call, progress
from asyncmon._runtime.callables import is_async
from asyncmon._runtime.loops import Loop, Task, current_loop, current_task, is_cancellation


class _Consumer:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.task: Task | None = None
        self.scope: anyio.CancelScope | None = None
        self.left_in_order = False


class TaskTarget(QueuedTarget):
    """At most one consumer task exists at a time, so order holds when the host changes."""

    def __init__(
        self, handler: Any, patterns: Patterns, ledger: Ledger, capacity: int, overflow: Overflow
    ) -> None:
        super().__init__(handler, patterns, ledger, capacity, overflow)
        self.home = current_loop()
        self.host: Loop | None = None
        self.is_draining = False  # it takes no new events, but goes on with those it has
        self._seat: dict[None, _Consumer] = {}  # a dict, for its atomic `setdefault`
        self._closing = threading.Lock()

    def accept(self, event: Event) -> None:
        if not self.is_draining:
            super().accept(event)
        if not self._seat and self.host is not None:  # the host has cancelled all its tasks
            self._wake()

    def move_to(self, host: Loop | None) -> None:
        self.host = host
        self._wake()

    def adopt(self, event: Event, started: Coroutine[Any, Any, object]) -> None:
        """Finish a call that was made inline, and so is counted as accepted already."""
        event = event._snapshot()
        event._started = started
        self.mailbox.items.append(event)
        self._wake()

    def runs_on(self, loop: Loop) -> bool:
        consumer = self._seat.get(None)
        return consumer is not None and consumer.loop == loop

    def cancel_call(self, loop: Loop) -> None:
        """From `loop`: interrupt the consumer there."""
        consumer = self._seat.get(None)
        if consumer is not None and consumer.loop == loop and consumer.scope is not None:
            consumer.scope.cancel()

    def is_idle(self) -> bool:
        consumer = self._seat.get(None)
        return (
            self.call is None
            or consumer is None
            or consumer.loop.thread_id == threading.get_ident()
        )

    def stop(self) -> None:
        self.accepting, self.host = False, None
        self.mailbox.close("it was unregistered; `async with handle` drains it first")
        if not self._seat:
            self._finish_here()

    def consumer(self) -> Task | None:
        self._wake()
        consumer = self._seat.get(None)
        if consumer is None or not super()._can_answer(blocking=False):
            return None
        return consumer.task or True

    def after_fork(self) -> None:
        super().after_fork()
        self.home = self.host = None
        self._seat = {}

    def _wake(self) -> None:
        super()._wake()
        seated = self._seat.get(None)
        if seated is not None and seated.loop != self.host and not seated.loop.is_alive():
            self._seat.clear()
        if self.host is not None and self.accepting:
            consumer = _Consumer(self.host)
            if self._seat.setdefault(None, consumer) is consumer:
                consumer.loop.spawn(
                    functools.partial(self._serve, consumer),
                    functools.partial(self._vacate, consumer),
                    f"asyncmon {self.ledger.owner}",
                )

    def _vacate(self, consumer: _Consumer) -> None:
        self._seat.clear()
        if not self.accepting:
            self._finish_here()
        elif consumer.left_in_order:  # not if the host cancelled it: the loop may be closing
            self._wake()
        progress.notify()

    def _can_answer(self, blocking: bool) -> bool:
        if self.host is None or (blocking and self.host.thread_id == threading.get_ident()):
            return False
        return super()._can_answer(blocking)

    def _flush_here(self) -> bool:
        if self.call is not None:
            return False
        if is_async(self._hook("flush")):
            return not self.ledger.accepted.value
        return self._run_hook("flush")

    def _finish_here(self) -> None:
        if self._closing.acquire(blocking=False):
            flushed = is_async(self._hook("flush")) or self._run_hook("flush")
            self._run_hook("close")
            self._mark_finished(flushed)

    async def _serve(self, consumer: _Consumer) -> None:
        def dismissed() -> bool:
            return not self.accepting or self.host != consumer.loop

        consumer.task = current_task()
        with anyio.CancelScope() as consumer.scope:
            while True:
                await self.mailbox.share_loop()
                await self.mailbox.changed.until(lambda: self._has_work() or dismissed())
                if dismissed():
                    break
                self.call = call = Call()
                try:
                    await self._work(call)
                finally:
                    self._end_call(call)
                    if not self.accepting:
                        progress.notify()
            if not self.accepting and self._closing.acquire(blocking=False):
                flushed = await self._await_hook("flush")
                await self._await_hook("close")
                self._mark_finished(flushed)
        consumer.left_in_order = True

    async def _work(self, call: Call) -> None:
        if events := self._take(call):
            await self._attempt(functools.partial(self._deliver, events), len(events))
        if self._flushes and (due := self._due_flushes()):
            self._answer(due, await self._await_hook("flush"))

    def _deliver(self, events: list[Event]) -> object:
        return events[0]._started or self._invoke(events)

    async def _await_hook(self, name: str) -> bool:
        hook = self._hook(name)
        return hook is None or await self._attempt(hook, 0, name)

    async def _attempt(self, call: Callable[[], object], events: int, hook: str = "") -> bool:
        """Make and await a call into the handler, and account for its events."""
        try:
            if inspect.isawaitable(result := call()):
                await result
        except BaseException as error:
            ends_task = isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
            if ends_task or is_cancellation(error):
                self.ledger.drop(events, "it was cancelled in the middle of a call")
                raise
            self.ledger.fail(events, error, hook)
            return False
        self.ledger.delivered.add(events)
        return True
