"""What delivery on a thread, in a task and to a subscription share.

Invariant: a flush is answered only between two calls of the handler, once the mailbox holds
nothing that was accepted before the request.
"""

import itertools
import sys
from typing import Any

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.batch import Batch, is_marked
from asyncmon._events.delivery.mailbox import Letter, Mailbox, Overflow
from asyncmon._events.delivery.target import (
    CHAIN_TOO_LONG,
    MAX_CHAIN_DEPTH,
    Call,
    Flush,
    Target,
    current_call,
    stopping,
)
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.names import REPORTS
from asyncmon._runtime import greenlets
from asyncmon._runtime.backlog import Queue
from asyncmon._runtime.callables import member
from asyncmon._runtime.loops import Task

_MAX_BATCH = 16_384  # each system call of a sink can cost it a wait for the GIL


class MailboxTarget(Target):
    """A target whose events wait in a mailbox."""

    def __init__(
        self, patterns: Patterns, counts: DeliveryCounts, capacity: int, overflow: Overflow
    ) -> None:
        super().__init__(patterns, counts)
        self.mailbox = Mailbox(counts, capacity, overflow)
        self.is_draining = False  # it takes no new events, but goes on with those it has
        self.has_consumer = True  # if not, the next event starts one

    def accept(self, event: Event, queue: Queue | None = None, force: bool = False) -> None:
        if not self.accepting or self.is_draining:
            self._refuse()
            return
        call = current_call.get()
        depth = call.depth + 1 if call is not None and call.is_running else 0
        if "gevent.monkey" in sys.modules:  # it may have patched since this was registered
            greenlets.notice_host()
        if event.name in REPORTS and not force:
            self.mailbox.put_report(Letter(event, depth), queue)
        else:
            self.mailbox.put(event, depth, queue, force)
        if not self.has_consumer:
            self._wake()

    def accept_reusable(self, event: Event, queue: Queue) -> None:
        self.accept(event._snapshot(), queue)

    def accept_awaited(self, event: Event, queue: Queue) -> None:
        """Take an event that has waited for room, even if another has taken that since."""
        self.accept(event, queue, force=True)

    def accept_batch(self, batch: Batch, queue: Queue) -> None:
        if not self.accepting or self.is_draining:
            self._refuse()
            return
        call = current_call.get()
        depth = call.depth + 1 if call is not None and call.is_running else 0
        self.mailbox.put_report(Letter(batch, depth, len(batch), is_batch=True), queue)
        if not self.has_consumer:
            self._wake()

    def consumer(self) -> Task | None:
        """The task that makes room in its mailbox, or True for a thread."""
        raise NotImplementedError

    def abandon(self, why: str | None) -> None:
        self.mailbox.close(why)

    def after_fork(self) -> None:
        super().after_fork()
        self.mailbox.reset()

    def _wake(self) -> None:
        """Have the consumer look at its work, and start one if there is none."""
        self.mailbox.changed.notify()


class QueuedTarget(MailboxTarget):
    """A handler that a single consumer feeds from a mailbox, one call at a time."""

    def __init__(
        self,
        handler: Any,
        patterns: Patterns,
        counts: DeliveryCounts,
        capacity: int,
        overflow: Overflow,
    ) -> None:
        super().__init__(patterns, counts, capacity, overflow)
        self.handler = handler
        handle_batch = member(handler, "handle_batch")
        self._batched = callable(handle_batch)  # a call gets a list
        self._takes_batches = is_marked(handle_batch)  # which may hold whole batches
        self._flushes: dict[Flush, None] = {}  # oldest first
        self.has_consumer = False
        self.finished = False  # the handler has been closed

    def request_flush(self, blocking: bool) -> Flush:
        # A call outlasts its count by the report of a drop or a failure.
        is_busy = self.counts.statistics().pending or self.call is not None
        if self.finished or not (is_busy or self._hook("flush")):
            return Flush(succeeded=True)
        if not self._can_answer(blocking):
            if self.counts.statistics().pending:
                return Flush(succeeded=False)
            return Flush(succeeded=self._flush_here())
        flush = Flush(due=self.counts.accepted.value)
        self._flushes[flush] = None
        if self.finished:  # too late for the consumer to see the request
            flush.succeeded = True
        self._wake()
        return flush

    def withdraw(self, flush: Flush) -> None:
        self._flushes.pop(flush, None)

    def stop(self) -> None:
        super().stop()
        self._wake()

    def after_fork(self) -> None:
        super().after_fork()
        self._flushes = {}
        self.call = None
        self.has_consumer = False

    def _can_answer(self, blocking: bool) -> bool:
        """Whether the consumer can get on while the caller waits."""
        theirs = self.call
        ours = current_call.get()
        if theirs is None or ours is None or not ours.is_running:
            return True
        return theirs is not ours and not theirs.is_flushing

    def _flush_here(self) -> bool:
        """Flush the handler on the calling thread, if that is its own. Whether all is written."""
        return False

    def _has_work(self) -> bool:
        return self.mailbox.has_items() or self._is_awaited()

    def _is_awaited(self) -> bool:
        return bool(self._flushes) or not self.accepting

    def _take(self, call: Call) -> tuple[list[Any], int]:
        """A call's items, and how many events they are.

        Set `self.call` first, so that whoever stops the handler sees the call coming.
        """
        current_call.set(call)
        limit = _MAX_BATCH if self._batched else 1
        letters = self.mailbox.take_many(limit, self._takes_batches)
        size = sum([letter.size for letter in letters])
        if letters and letters[0].depth:
            call.depth = min([letter.depth for letter in letters])
            if call.depth >= MAX_CHAIN_DEPTH:
                self.counts.drop(size, CHAIN_TOO_LONG)
                return [], 0
        return [letter.item for letter in letters], size

    def _fail(self, size: int, items: list[Any], error: BaseException) -> None:
        if isinstance(error, OSError):
            next(self.counts.losses.failed_writes)
        self.counts.fail(size, items, error)

    def _end_call(self, call: Call) -> None:
        call.is_running = False
        self.call = None
        if not self.accepting:
            stopping.notify()

    def _invoke(self, items: list[Any]) -> object:
        if self._batched:
            return self.handler.handle_batch(items)
        return self.handler(items[0])

    def _due_flushes(self) -> list[Flush]:
        flushes = list(self._flushes)  # copied before looking at the mailbox
        oldest = self.mailbox.oldest_number()
        return list(itertools.takewhile(lambda flush: flush.due <= oldest, flushes))

    def _answer(self, flushes: list[Flush], succeeded: bool) -> None:
        for flush in flushes:
            flush.succeeded = succeeded
            self.withdraw(flush)
            flush.answered.notify()

    def _mark_finished(self, flushed: bool) -> None:
        self.finished = True
        self._answer(list(self._flushes), flushed)
        stopping.notify()
