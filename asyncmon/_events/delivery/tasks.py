"""Delivery in a task, on whichever loop hosts the handler.

Invariant: only the task of the current `_consumer` calls the handler, and that place changes
hands only between two calls. So order holds when the host changes.
"""

import functools
import inspect
from collections.abc import Coroutine
from typing import Any

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.mailbox import Overflow
from asyncmon._events.delivery.queued import QueuedTarget
from asyncmon._events.delivery.target import Call, stopping
from asyncmon._events.matching import Patterns
from asyncmon._runtime import native
from asyncmon._runtime.callables import is_async
from asyncmon._runtime.late import anyio
from asyncmon._runtime.loops import Loop, Task, current_loop, current_task, is_cancellation
from asyncmon._runtime.warn import warn_once


class _Consumer:
    """The task that calls a handler on one loop. It has no `task` or `scope` until it starts."""

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.task: Task | None = None
        self.scope: anyio.CancelScope | None = None
        self.left_in_order = False  # it was dismissed, and not cancelled by the host


class TaskTarget(QueuedTarget):
    def __init__(
        self,
        handler: Any,
        patterns: Patterns,
        counts: DeliveryCounts,
        capacity: int,
        overflow: Overflow,
    ) -> None:
        super().__init__(handler, patterns, counts, capacity, overflow)
        self.home = current_loop()  # where it was registered
        self.host: Loop | None = None  # where it is to run now
        self._consumer: dict[None, _Consumer] = {}  # a dict, for its atomic `setdefault`
        self._closing = native.Lock()  # whoever takes it closes the handler

    def move_to(self, host: Loop | None) -> None:
        if host != self.host or not self.has_consumer:
            self.host = host
            self._wake()

    def adopt(self, started: Coroutine[Any, Any, object]) -> None:
        """Finish a call that was made inline, and so is counted as accepted already."""
        self.mailbox.put_first(started)
        self._wake()

    def is_leaving(self, loop: Loop) -> bool:
        """Whether its task is still on `loop`, which no longer hosts it."""
        consumer = self._consumer.get(None)
        return consumer is not None and consumer.loop == loop and self.host != loop

    def cancel_call(self, loop: Loop) -> None:
        """From `loop`: interrupt the consumer there."""
        consumer = self._consumer.get(None)
        if consumer is not None and consumer.loop == loop and consumer.scope is not None:
            consumer.scope.cancel()

    def is_idle(self) -> bool:
        consumer = self._consumer.get(None)
        if self.call is None or consumer is None:
            return True
        return consumer.loop.thread_id == native.get_ident()

    def stop(self) -> None:
        self.accepting = False
        self.host = None
        self.mailbox.close("it was unregistered; `async with handle` drains it first")
        if not self._consumer:
            self._finish_here()

    def consumer(self) -> Task | None:
        self._wake()
        consumer = self._consumer.get(None)
        if consumer is None or not super()._can_answer(blocking=False):
            return None
        return consumer.task or True  # True until its task has started

    def after_fork(self) -> None:
        super().after_fork()
        self.home = None
        self.host = None
        self._consumer = {}

    def _wake(self) -> None:
        super()._wake()
        current = self._consumer.get(None)
        if current is not None and current.loop != self.host and self._is_gone(current.loop):
            self.has_consumer = False
            self._consumer.clear()
        if self.host is not None and self.accepting:
            consumer = _Consumer(self.host)
            if self._consumer.setdefault(None, consumer) is consumer:
                self.has_consumer = True
                consumer.loop.spawn(
                    functools.partial(self._serve, consumer),
                    functools.partial(self._leave, consumer),
                    f"asyncmon {self.counts.owner}",
                )

    def _is_gone(self, loop: Loop) -> bool:
        can_move = self.host is not None and self.call is None
        return not loop.is_alive() or (can_move and loop.is_paused())

    def _leave(self, consumer: _Consumer) -> None:
        if self._consumer.get(None) not in (consumer, None):  # another has taken its place
            return
        self.has_consumer = False
        self._consumer.clear()
        if not self.accepting:
            self._finish_here()
        elif consumer.left_in_order:  # not if the host cancelled it: the loop may be closing
            self._wake()
        stopping.notify()

    def _can_answer(self, blocking: bool) -> bool:
        if self.host is None or (blocking and self.host.thread_id == native.get_ident()):
            return False
        consumer = self._consumer.get(None)
        if self.call is not None and consumer is not None and consumer.loop.is_paused():
            warn_once(
                self.counts,
                f"{self.counts.owner} is in the middle of a call on an event loop that is not "
                "running; register it on the loop that logs, or await aflush() before leaving that",
            )
            return False
        return super()._can_answer(blocking)

    def _flush_here(self) -> bool:
        if self.call is not None:
            return False
        if is_async(self._hook("flush")):
            return not self.counts.accepted.value
        return self._run_hook("flush")

    def _finish_here(self) -> None:
        if self._closing.acquire(blocking=False):
            flushed = is_async(self._hook("flush")) or self._run_hook("flush")
            self._run_hook("close")
            self._mark_finished(flushed)

    async def _serve(self, consumer: _Consumer) -> None:
        def dismissed() -> bool:
            is_current = self._consumer.get(None) is consumer
            return not (self.accepting and is_current and self.host == consumer.loop)

        consumer.task = current_task()
        with anyio.CancelScope() as consumer.scope:
            while True:
                await self.mailbox.share_loop()
                await self.mailbox.changed.until(lambda: self._has_work() or dismissed())
                if dismissed():
                    break
                call = Call()
                self.call = call
                try:
                    await self._work(call)
                finally:
                    self._end_call(call)
            if not self.accepting and self._closing.acquire(blocking=False):
                flushed = await self._await_hook("flush")
                await self._await_hook("close")
                self._mark_finished(flushed)
        consumer.left_in_order = True

    async def _work(self, call: Call) -> None:
        items, size = self._take(call)
        if items:
            await self._deliver(items, size)
        if self._flushes and (due := self._due_flushes()):
            self._answer(due, await self._await_hook("flush"))

    async def _deliver(self, items: list[Any], size: int) -> None:
        try:
            is_adopted = inspect.iscoroutine(items[0])
            result = items[0] if is_adopted else self._invoke(items)
            if inspect.isawaitable(result):
                await result
        except BaseException as error:
            if _ends_task(error):
                self.counts.drop(size, "it was cancelled in the middle of a call")
                raise
            self._fail(size, items, error)
        else:
            self.counts.delivered.add(size)

    async def _await_hook(self, name: str) -> bool:
        try:
            if hook := self._hook(name):
                result = hook()
                if inspect.isawaitable(result):
                    await result
        except BaseException as error:
            if _ends_task(error):
                raise
            self.counts.fail_in(name, error)
            return False
        return True


def _ends_task(error: BaseException) -> bool:
    """Whether it must pass through the consumer, and is no failure of the handler's."""
    is_exit = isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit)
    return is_exit or is_cancellation(error)
