"""What delivery on a thread and delivery in a task share."""

from typing import Any

from asyncmon._events.dispatch import CHAIN_TOO_LONG, MAX_CHAIN_DEPTH
from asyncmon._events.event import Event
from asyncmon._events.ledger import Ledger
from asyncmon._events.mailbox import Mailbox, Overflow
from asyncmon._events.matching import Patterns
from asyncmon._events.target import Call, Flush, Target, current_call, progress
from asyncmon._runtime import clock
from asyncmon._runtime.callables import member

_MAX_BATCH = 16_384  # each system call of a sink can cost it a wait for the GIL


class MailboxTarget(Target):
    """A target whose events wait in a mailbox."""

    def __init__(
        self, patterns: Patterns, ledger: Ledger, capacity: int, overflow: Overflow
    ) -> None:
        super().__init__(patterns, ledger)
        self.mailbox: Mailbox[Any] = Mailbox(ledger, capacity, overflow)

    def accept(self, event: Event) -> None:
        if self.accepting:
            if not (event._origin or event._restamp):  # empty, and only work for the collector
                event._origin = None
            self.mailbox.put(
                event._snapshot() if event._reusable else event, self in event._awaited
            )
        else:
            self._refuse()

    def abandon(self, why: str | None) -> None:
        self.mailbox.close(why)

    def after_fork(self) -> None:
        super().after_fork()
        self.mailbox.reset()


class QueuedTarget(MailboxTarget):
    """A handler that a single consumer feeds from a mailbox, one call at a time."""

    def __init__(
        self, handler: Any, patterns: Patterns, ledger: Ledger, capacity: int, overflow: Overflow
    ) -> None:
        super().__init__(patterns, ledger, capacity, overflow)
        self.handler = handler
        self._batched = callable(member(handler, "handle_batch"))
        self._flushes: list[Flush] = []
        self.finished = False

    def request_flush(self, blocking: bool) -> Flush:
        # A call outlasts its count by the report of a drop or a failure.
        is_busy = self.ledger.statistics().pending or self.call is not None
        if self.finished or not (is_busy or self._hook("flush")):
            return Flush(succeeded=True)
        if not self._can_answer(blocking):
            return Flush(succeeded=not self.ledger.statistics().pending and self._flush_here())
        flush = Flush(due=len(self.mailbox.items) + self.mailbox.taken)
        self._flushes.append(flush)
        if self.finished:  # too late for the consumer to see the request
            flush.succeeded = True
        self._wake()
        return flush

    def withdraw(self, flush: Flush) -> None:
        """Forget a request, so that a stuck handler does not collect them."""
        try:  # noqa: SIM105 (the consumer may be doing the same)
            self._flushes.remove(flush)
        except ValueError:
            pass

    def stop(self) -> None:
        super().stop()
        self._wake()

    def after_fork(self) -> None:
        super().after_fork()
        self._flushes = []
        self.call = None

    def _wake(self) -> None:
        self.mailbox.changed.notify()

    def _can_answer(self, blocking: bool) -> bool:
        """Whether the consumer can get on while the caller waits."""
        theirs, ours = self.call, current_call.get()
        if theirs is None or ours is None or ours.ended_ns is not None:
            return True
        return theirs is not ours and not theirs.is_flushing

    def _flush_here(self) -> bool:
        """Flush the handler on the calling thread, if that is its own. Whether all is written."""
        return False

    def _has_work(self) -> bool:
        return bool(self.mailbox.items) or self._is_awaited()

    def _is_awaited(self) -> bool:
        return bool(self._flushes) or not self.accepting

    def _take(self, call: Call) -> list[Event]:
        """Take a call's events. Set `self.call` first, so that whoever stops it sees it coming."""
        current_call.set(call)
        events = self.mailbox.take(_MAX_BATCH if self._batched else 1)
        if events and (cause := _depth(events[0])):
            cause = min(map(_depth, events))
            if cause >= MAX_CHAIN_DEPTH:
                self.ledger.drop(len(events), CHAIN_TOO_LONG)
                return []
            call.depth = cause
        return events

    def _end_call(self, call: Call) -> None:
        call.ended_ns, self.call = clock.wall_ns(), None

    def _invoke(self, events: list[Event]) -> object:
        return self.handler.handle_batch(events) if self._batched else self.handler(events[0])

    def _due_flushes(self) -> list[Flush]:
        flushes, mailbox = self._flushes.copy(), self.mailbox  # copied before looking at the items
        return [each for each in flushes if not mailbox.items or mailbox.taken >= each.due]

    def _answer(self, flushes: list[Flush], succeeded: bool) -> None:
        for flush in flushes:
            flush.succeeded = succeeded
            self.withdraw(flush)
        progress.notify()

    def _mark_finished(self, flushed: bool) -> None:
        self.finished = True
        self._answer(self._flushes.copy(), flushed)


def _depth(event: Event) -> int:
    """How many queued calls, each logging the next one's event, led to this one."""
    call = None if event._origin is None else event._origin.get(current_call)
    if call is None or (call.ended_ns is not None and event._logged_ns() > call.ended_ns):
        return 0  # a task that a call started inherits its context, and may outlive it
    return call.depth + 1
