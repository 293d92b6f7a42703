"""Logging what a watchdog finds: once, in order, and never on the scheduler's thread.

Invariant: all watchdogs change their state under `lock`, so no end is logged before its beginning.
"""

import itertools
import os
from collections.abc import Callable, Hashable, Iterator
from contextvars import Context
from typing import Any

from asyncmon._events.values import capture
from asyncmon._metrics.registry import Registry
from asyncmon._runtime import identity, scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.lifecycle import at_fork
from asyncmon._runtime.lock import DeferringLock

lock = DeferringLock()

_ids: Iterator[int]
_open: set[Hashable] = set()  # the subjects that some watchdog has reported


def own_rank(registry: Registry) -> int | None:
    """As `merge_ranks` or `track` has it for this bus, or else the process's."""
    rank = registry.windows.publisher.rank
    return identity.place().rank if rank is None else rank


class Alert:
    """One trouble, from its report to its end. Use it under the lock."""

    def __init__(
        self, registry: Registry, name: str, subject: Hashable, context: Context | None
    ) -> None:
        self._registry, self._name, self._subject = registry, name, subject
        self._context = context or Context()
        self._fields: dict[str, Any] = {"id": next(_ids)}
        rank = own_rank(registry)
        self._process = {"host": identity.host(), "pid": os.getpid(), "rank": rank}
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
        router = self._registry.router
        event = router.own_event(name, {}, self._context)

        def publish() -> None:
            data = capture(fields(), name, router.is_secret)
            event.data.update(router.masked(data, self._context))
            router.publish(event)

        if scheduler.is_current_thread() or router.dispatcher.is_behind():
            router.post(router.dispatcher, publish)
        else:
            local.backlog.call_later(publish)


def _start_afresh() -> None:
    """Ids begin at a random number, so that those of several processes can share a log."""
    global _ids
    _ids = itertools.count(int.from_bytes(os.urandom(6)))
    _open.clear()


_start_afresh()
at_fork(after_in_child=_start_afresh)
