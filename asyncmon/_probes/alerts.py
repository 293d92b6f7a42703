"""Logging what a watchdog finds: once, in order, and never on the scheduler's thread.

Invariant: all watchdogs change their state under `lock`, so no end is logged before its beginning.
"""

import itertools
import os
from collections.abc import Callable, Hashable, Iterator
from contextvars import Context
from typing import Any

from asyncmon._core import Core
from asyncmon._events.event import Event
from asyncmon._events.values import capture
from asyncmon._runtime import identity
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.lock import DeferringLock

lock = DeferringLock()
on_report: list[Callable[[str, dict[str, Any]], object]] = []
"""Called with the name and the fields of each report, which they must not wait with."""

_ONLY_AT_BEGINNING = ("age", "stack")  # the fields that the event of an end does not repeat

_ids: Iterator[int]
_open: dict[Hashable, int] = {}  # the subjects that some watchdog has reported, with the ids


def own_rank(core: Core) -> int | None:
    """The rank that `merge_ranks` or `track` gave this bus, or else the process's."""
    rank = core.rank
    return identity.place().rank if rank is None else rank


class Alert:
    """One trouble, from its report to its end. Use it under the lock."""

    def __init__(self, core: Core, name: str, subject: Hashable, context: Context | None) -> None:
        self._core = core
        self._name = name
        self._subject = subject  # what is in trouble, so that no other watchdog reports it too
        self._context = context or Context()
        self._fields: dict[str, Any] = {"id": next(_ids)}
        self._process = identity.as_fields() | {"rank": own_rank(core)}
        _open[subject] = self._fields["id"]

    @staticmethod
    def is_open(subject: Hashable) -> bool:
        return subject in _open

    @staticmethod
    def id_of(subject: Hashable) -> int | None:
        """That of its open report. It needs no lock."""
        return _open.get(subject)

    def begin(self, describe: Callable[[], dict[str, Any]]) -> None:
        """Log the report. `describe` is called later, outside the lock."""

        def fields() -> dict[str, Any]:
            self._fields |= describe() | self._process
            for listener in on_report.copy():
                listener(self._name, self._fields)
            return self._fields

        self._log(self._name, fields)

    def end(self, duration: float) -> None:
        """Log that the trouble is over, after so many seconds."""

        def fields() -> dict[str, Any]:
            reported = self._fields.items()
            kept = {key: value for key, value in reported if key not in _ONLY_AT_BEGINNING}
            return kept | {"duration": duration}

        self.abandon()
        self._log(f"{self._name}.end", fields)

    def abandon(self) -> None:
        """Let the subject be reported again, without logging an end."""
        _open.pop(self._subject, None)

    def _log(self, name: str, fields: Callable[[], dict[str, Any]]) -> None:
        """Stamp the event now, and fill it in when its turn comes."""
        core = self._core
        event = core.own_event(name, {}, self._context)

        def completed() -> Event:
            data = capture(fields(), name, core.is_secret)
            event.data.update(core.masked(data, self._context))
            return event

        core.publish_in_turn(completed)


def _start_afresh() -> None:
    """Ids begin at a random number, so that those of several processes can share a log."""
    global _ids
    _ids = itertools.count(int.from_bytes(os.urandom(6)))
    _open.clear()
    on_report.clear()


_start_afresh()
after_fork(Layer.FEATURES, _start_afresh)
