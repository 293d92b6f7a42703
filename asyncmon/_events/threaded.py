"""Delivery on a thread of the handler's own."""

import multiprocessing
import threading
from collections.abc import Callable
from contextvars import Context
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.ledger import Ledger
from asyncmon._events.mailbox import DEFAULT_CAPACITY, Overflow
from asyncmon._events.matching import DROPPED_EVENT, FAILED_EVENT, Patterns
from asyncmon._events.queued import QueuedTarget
from asyncmon._events.target import Call, progress, refuse_coroutine
from asyncmon._runtime.complaints import complain_once
from asyncmon._runtime.lifecycle import Roster, at_fork
from asyncmon._runtime.loops import Task

_FORK_PATIENCE = 0.5

_threaded: Roster["ThreadTarget"] = Roster()
_forking: set[int] = set()  # threads that are about to fork


class ThreadTarget(QueuedTarget):
    _linger: float | None = None  # seconds that an idle thread stays

    def __init__(
        self, handler: Any, patterns: Patterns, ledger: Ledger, capacity: int, overflow: Overflow
    ) -> None:
        super().__init__(handler, patterns, ledger, capacity, overflow)
        self._serving = threading.Lock()  # never waited for: who gets it starts the one thread
        self._logs_losses = patterns.matches(DROPPED_EVENT) or patterns.matches(FAILED_EVENT)
        self._thread_id: int | None = None
        self._stuck_call: Call | None = None
        _threaded.add(self)

    def accept(self, event: Event) -> None:
        super().accept(event)
        if not self._serving.locked():
            self.start()

    def start(self) -> None:
        """Make sure that the thread runs. If it cannot, the next event or flush tries again."""
        if not self._serving.acquire(blocking=False):
            return
        name = f"asyncmon {self.ledger.owner}"
        thread = threading.Thread(target=self._serve, args=[self._linger], name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            if threading.main_thread().is_alive():
                self._serving.release()
                complain_once(name, f"{self.ledger.owner} has no thread: {error}")
            else:  # Python 3.12.0 to 3.12.2 start no thread at exit, and there is no next time
                Context().run(self._serve, linger=0)

    def is_idle(self) -> bool:
        return self.finished or not self._serving.locked()

    def consumer(self) -> Task | None:
        return True if self._can_answer(blocking=True) else None

    def after_fork(self) -> None:
        super().after_fork()
        self._serving, self._thread_id = threading.Lock(), None

    def _wake(self) -> None:
        super()._wake()
        if self.ledger.accepted.value or self._hook("flush") or self._hook("close"):
            self.start()

    def _can_answer(self, blocking: bool) -> bool:
        return self._thread_id != threading.get_ident() and super()._can_answer(blocking)

    def _serve(self, linger: float | None) -> None:
        self._thread_id = threading.get_ident()
        mailbox = self.mailbox
        while self.accepting or mailbox.items:
            if mailbox.items or mailbox.changed.wait(self._has_work, linger):
                self._work()
                # Each wake-up takes the GIL from the host, and runs on cold caches. Workers
                # hold nothing back, as leaving `with Pool()` kills them.
                if self._batched and linger is None and not multiprocessing.parent_process():
                    mailbox.gather(self._is_awaited)
                continue
            self._thread_id = None
            self._serving.release()
            if self._has_work():  # it came while the lock still said that a thread runs
                self.start()
            return
        mailbox.close(None)
        flushed = self._run_hook("flush")
        self._run_hook("close")
        self._thread_id = None
        self._mark_finished(flushed)

    def _work(self) -> None:
        self.call = call = Call()
        if _forking:  # `call` is set first, so either the fork waits or this thread does
            self.call = None
            progress.notify()
            progress.wait(lambda: not _forking)
            return
        if events := self._take(call):
            try:
                refuse_coroutine(self._invoke(events))
            except BaseException as error:
                self.ledger.fail(len(events), error)
            else:
                self.ledger.delivered.add(len(events))
        if self._logs_losses and not self.mailbox.items:  # now there is room for the news
            self.ledger.losses.announce(urgent=False)
        if self._flushes and (due := self._due_flushes()):
            self._answer(due, self._run_hook("flush"))
        self._end_call(call)
        if _forking or not self.accepting:
            progress.notify()


class Courier(ThreadTarget):
    """Runs the library's own jobs in order, on a thread that exists only while there are some."""

    _linger = 2.0

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(lambda job: job(), Patterns("*"), ledger, DEFAULT_CAPACITY, "drop_oldest")

    def post(self, job: Callable[[], object]) -> None:
        self.mailbox.put(job)
        self.start()

    def is_behind(self) -> bool:
        return bool(self.mailbox.items) or self.call is not None

    def _take(self, call: Call) -> list[Any]:
        return self.mailbox.take(1)


def _park_threads() -> None:
    """Let calls in progress end, so that the child inherits no lock that a handler holds."""
    me = threading.get_ident()
    _forking.add(me)

    def in_a_call() -> list[ThreadTarget]:
        others = (each for each in _threaded if each._thread_id != me)
        return [each for each in others if each.call not in (None, each._stuck_call)]

    if not progress.wait(lambda: not in_a_call(), _FORK_PATIENCE):
        for target in in_a_call():
            target._stuck_call = target.call  # the next fork need not wait for it again


def _release_threads() -> None:
    _forking.discard(threading.get_ident())
    progress.notify()


at_fork(before=_park_threads, after_in_parent=_release_threads, after_in_child=_forking.clear)
