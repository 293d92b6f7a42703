"""Delivery on the thread that logs.

Invariant: a call begins only while its event counts as pending, so whoever unregisters the
handler, and then waits until nothing is pending, sees no call start afterwards.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.target import Flush, Target, stopping
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._runtime import greenlets, native
from asyncmon._runtime.backlog import Queue, local

_TOO_LATE = object()  # in the place of a call's result: the handler was stopped meanwhile


class InlineTarget(Target):
    def __init__(
        self,
        handler: Any,
        patterns: Patterns,
        counts: DeliveryCounts,
        turned_async: Callable[[Coroutine[Any, Any, object]], None],
    ) -> None:
        super().__init__(patterns, counts)
        self.handler = handler
        self._call = handler if callable(handler) else lambda event: handler.handle_batch([event])
        self._turned_async = turned_async
        self._closing = native.Lock()  # whoever takes it closes the handler
        self._for_hub: deque[Event] = deque()  # from our threads, under gevent

    def accept(self, event: Event, queue: Queue | None = None) -> None:
        if not self.accepting:
            self._refuse()
            return
        counts = self.counts
        call = self._call
        if queue:
            del queue[0]
        if greenlets.hub is not None and greenlets.needs_stand_in():
            self._for_hub.append(event)
            greenlets.hand_over(self._catch_up)
            return
        try:  # so that Ctrl-C leaves no event pending: see `_runtime/backlog.py`
            next(counts.accepted)
            result = call(event) if self.accepting else _TOO_LATE
        except (KeyboardInterrupt, SystemExit):  # a signal handler's, as likely as not
            next(counts.failed)
            raise
        except BaseException as error:
            counts.fail(1, [event], error)
        else:
            if result is None:
                next(counts.delivered)
            elif type(result) is CoroutineType:
                self._turned_async(result)
            elif result is _TOO_LATE:
                next(counts.dropped)
            else:
                next(counts.delivered)
        finally:
            if not self.accepting:
                self._finish()

    def request_flush(self, blocking: bool) -> Flush:
        self._catch_up()
        return Flush(succeeded=self._run_hook("flush"))

    def after_fork(self) -> None:
        super().after_fork()
        self._for_hub.clear()

    def stop(self) -> None:
        self._catch_up()
        super().stop()
        self._finish()

    def is_idle(self) -> bool:
        return not self.counts.statistics().pending

    def _catch_up(self) -> None:
        """Deliver what waits for gevent's hub. The hub calls it, or whoever cannot wait."""
        if not self._for_hub:
            return
        with contextlib.suppress(IndexError):  # another thread has taken the rest
            while True:
                event = self._for_hub.popleft()
                local.backlog.call_later(functools.partial(self.accept, event))
        local.backlog.run()

    def _finish(self) -> None:
        """Whoever leaves last closes the handler."""
        if self.is_idle() and self._closing.acquire(blocking=False):
            self._run_hook("flush")
            self._run_hook("close")
        stopping.notify()
