"""Logging what a watchdog finds: once, in order, and never on the scheduler's thread.

Invariant: all watchdogs change their state under `lock`, so no end is logged before its beginning.
"""

import itertools
import os
import socket
from collections.abc import Callable, Hashable
from contextvars import Context
from typing import Any

from asyncmon._events.values import capture
from asyncmon._metrics.registry import Registry
from asyncmon._runtime import scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.lifecycle import at_fork
from asyncmon._runtime.lock import DeferringLock

lock = DeferringLock()

_ids = itertools.count(1)
_open: set[Hashable] = set()  # the subjects that some watchdog has reported
at_fork(after_in_child=_open.clear)


class Alert:
    """One trouble, from its report to its end. Use it under the lock."""

    def __init__(
        self, registry: Registry, name: str, subject: Hashable, context: Context | None
    ) -> None:
        self._router, self._name, self._subject = registry.router, name, subject
        self._context = context or Context()
        self._fields: dict[str, Any] = {"id": next(_ids)}
        rank = registry.windows.publisher.rank
        self._process = {"host": socket.gethostname(), "pid": os.getpid(), "rank": rank}
        _open.add(subject)

    @staticmethod
    def is_open(subject: Hashable) -> bool:
        return subject in _open

    def begin(self, describe: Callable[[], dict[str, Any]]) -> None:
        def fields() -> dict[str, Any]:
            self._fields |= describe() | self._process
            return self._fields

        self._log(self._name, fields)

    def end(self, duration: float) -> None:
        def fields() -> dict[str, Any]:
            kept = {key: self._fields[key] for key in self._fields if key not in ("age", "stack")}
            return kept | {"duration": duration}

        self.abandon()
        self._log(f"{self._name}.end", fields)

    def abandon(self) -> None:
        _open.discard(self._subject)

    def _log(self, name: str, fields: Callable[[], dict[str, Any]]) -> None:
        router = self._router
        event = router.own_event(name, {}, self._context)

        def publish() -> None:
            event.data.update(capture(fields(), name, router.is_secret))
            router.publish(event)

        if scheduler.is_current_thread() or router.dispatcher.is_behind():
            router.post(router.dispatcher, publish)
        else:
            local.backlog.call_later(publish)
