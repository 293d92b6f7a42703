"""Delivery on the thread that logs."""

import threading
from collections.abc import Callable, Coroutine
from types import CoroutineType
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.ledger import Ledger
from asyncmon._events.matching import Patterns
from asyncmon._events.target import Flush, Target, progress

_TOO_LATE = object()


class InlineTarget(Target):
    def __init__(
        self,
        handler: Any,
        patterns: Patterns,
        ledger: Ledger,
        turned_async: Callable[[Event, Coroutine[Any, Any, object]], None],
    ) -> None:
        super().__init__(patterns, ledger)
        self.handler = handler
        self._call = handler if callable(handler) else lambda event: handler.handle_batch([event])
        self._turned_async = turned_async
        self._closing = threading.Lock()

    def accept(self, event: Event) -> None:
        if not self.accepting:
            self._refuse()
            return
        ledger, call = self.ledger, self._call
        try:  # Ctrl-C can land after any call, so each count is on the right side of this `try`
            next(ledger.accepted)
            # Look again now that the event is pending, which makes unregistering wait for it.
            result = call(event) if self.accepting else _TOO_LATE
        except (KeyboardInterrupt, SystemExit):  # a signal handler's, as likely as not
            next(ledger.failed)
            raise
        except BaseException as error:
            ledger.fail(1, error)
        else:
            if result is None:
                next(ledger.delivered)
            elif type(result) is CoroutineType:
                self._turned_async(event, result)
            else:
                next(ledger.dropped if result is _TOO_LATE else ledger.delivered)
        finally:
            if not self.accepting:
                self._finish()

    def request_flush(self, blocking: bool) -> Flush:
        return Flush(succeeded=self._run_hook("flush"))

    def stop(self) -> None:
        super().stop()
        self._finish()

    def is_idle(self) -> bool:
        return not self.ledger.statistics().pending

    def _finish(self) -> None:
        """Whoever leaves last closes the handler."""
        if self.is_idle() and self._closing.acquire(blocking=False):
            self._run_hook("flush")
            self._run_hook("close")
        progress.notify()
