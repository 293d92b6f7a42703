"""Delivery on a thread of the handler's own.

Invariant: only the thread that holds `_serving` calls the handler. A thread takes that lock
itself, so starting several at once, or none because Ctrl-C landed, does no harm.
"""

from contextvars import Context
from typing import Any

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.mailbox import Overflow
from asyncmon._events.delivery.queued import QueuedTarget
from asyncmon._events.delivery.target import Call, refuse_coroutine
from asyncmon._events.matching import Patterns
from asyncmon._events.names import LOSS_EVENTS
from asyncmon._runtime import gate, greenlets, identity, native
from asyncmon._runtime.loops import Task
from asyncmon._runtime.threads import is_exiting, start_thread
from asyncmon._runtime.warn import warn_once

_FAR_BEHIND = 4096  # events


class ThreadTarget(QueuedTarget):
    def __init__(
        self,
        handler: Any,
        patterns: Patterns,
        counts: DeliveryCounts,
        capacity: int,
        overflow: Overflow,
    ) -> None:
        super().__init__(handler, patterns, counts, capacity, overflow)
        self.mailbox.far_behind = min(capacity // 8, _FAR_BEHIND)
        self._logs_losses = any(map(patterns.matches, LOSS_EVENTS))
        self._stays = True  # the thread waits for more events when it has none
        self._forget_thread()

    def start(self) -> None:
        """Start the thread. If that fails, the next event or flush tries again."""
        name = f"asyncmon {self.counts.owner}"
        self._is_expected = True
        greenlets.notice_host()
        error = start_thread(name, self._serve)
        if error is None:
            return
        if is_exiting():  # there is no next time
            self._stays = False
            Context().run(self._serve)
        else:
            self._is_expected = False
            warn_once(name, f"{self.counts.owner} has no thread: {error}")

    def release_thread(self) -> None:
        """Let the thread end whenever it is idle. It is for a bus that has been dropped."""
        self._stays = False
        self.mailbox.changed.notify()

    def is_idle(self) -> bool:
        return self.finished or not self._is_expected

    def consumer(self) -> Task | None:
        return True if self._can_answer(blocking=True) else None

    def after_fork(self) -> None:
        super().after_fork()
        self._forget_thread()

    def _forget_thread(self) -> None:
        self._serving = native.Lock()
        self._thread_id: int | None = None
        self._is_expected = False  # a thread has been started, so one will finish the handler

    def _wake(self) -> None:
        super()._wake()
        if self.has_consumer:
            return
        has_hooks = self._hook("flush") or self._hook("close")
        if self._is_expected or has_hooks or self.counts.accepted.value:
            self.start()

    def _can_answer(self, blocking: bool) -> bool:
        if self._calls_host and greenlets.is_in_hub():
            return False
        return self._thread_id != greenlets.thread_id() and super()._can_answer(blocking)

    def _serve(self) -> None:
        while self._serving.acquire(blocking=False):
            self._thread_id = native.get_ident()
            self.has_consumer = True
            self._work_until_idle()
            if not (self.accepting or self.mailbox.has_items()):
                self._finish()
                return
            self._thread_id = None
            self.has_consumer = False
            self._serving.release()
            if not self._has_work():  # else it came while this thread still counted
                return

    def _work_until_idle(self) -> None:
        mailbox = self.mailbox
        while self.accepting or mailbox.has_items():
            mailbox.changed.wait(lambda: self._has_work() or not self._stays)
            if not (self._stays or self._has_work()):
                return
            gate.call_through(self._work if greenlets.hub is None else self._work_as_host)
            # Each wake-up takes the GIL from the host, and runs on cold caches. Workers hold
            # nothing back, as leaving `with Pool()` kills them.
            if self._batched and self._stays and not identity.is_worker():
                mailbox.gather(self._is_awaited)

    def _work_as_host(self) -> None:
        self._as_host(self._take_a_turn)

    def _take_a_turn(self) -> None:
        """On gevent's hub: handle all events that wait now, as the next turn may be far off."""
        waiting = self.counts.statistics().pending
        self._work()
        for _ in range(waiting - 1):
            if not self.mailbox.has_items():
                return
            self._work()

    def _work(self) -> None:
        call = Call()
        self.call = call
        items, size = self._take(call)
        if items:
            try:
                refuse_coroutine(self._invoke(items))
            except BaseException as error:
                self._fail(size, items, error)
                if isinstance(error, KeyboardInterrupt | SystemExit):
                    greenlets.pass_to_host(error)
            else:
                self.counts.delivered.add(size)
        if self._logs_losses and not self.mailbox.has_items():  # the count is final for now
            self.counts.losses.announce(urgent=False)
        if self._flushes and (due := self._due_flushes()):
            self._answer(due, self._run_hook("flush"))
        self._end_call(call)

    def _finish(self) -> None:
        self.mailbox.close(None)
        flushed = self._run_hook("flush")
        self._run_hook("close")
        self._thread_id = None
        self._mark_finished(flushed)
