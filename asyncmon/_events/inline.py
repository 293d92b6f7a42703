"""Delivery on the thread that logs.

Invariant: a call begins only while its event counts as pending, so whoever unregisters the
handler, and then waits until nothing is pending, sees no call start afterwards.
"""

import functools
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from asyncmon._events.accounting import DeliveryCounts
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.target import Flush, Target, stopping
from asyncmon._runtime import greenlets, native
from asyncmon._runtime.backlog import Queue, local

_TOO_LATE = object()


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
        self._closing = native.Lock()

    def accept(self, event: Event, queue: Queue | None = None) -> None:
        if not self.accepting:
            self._refuse()
            return
        counts, call = self.counts, self._call
        if queue:
            del queue[0]
        if greenlets.hub is not None and greenlets.needs_stand_in():
            greenlets.hand_over(functools.partial(self._accept_in_turn, event))
            return
        try:  # Ctrl-C can land after any call, so each count is on the right side of this `try`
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
            else:
                next(counts.dropped if result is _TOO_LATE else counts.delivered)
        finally:
            if not self.accepting:
                self._finish()

    def _accept_in_turn(self, event: Event) -> None:
        local.backlog.call_later(functools.partial(self.accept, event))
        local.backlog.run()

    def request_flush(self, blocking: bool) -> Flush:
        return Flush(succeeded=self._run_hook("flush"))

    def stop(self) -> None:
        super().stop()
        self._finish()

    def is_idle(self) -> bool:
        return not self.counts.statistics().pending

    def _finish(self) -> None:
        """Whoever leaves last closes the handler."""
        if self.is_idle() and self._closing.acquire(blocking=False):
            self._run_hook("flush")
            self._run_hook("close")
        stopping.notify()
