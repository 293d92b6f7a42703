"""Logging what a watchdog finds: once, in order, and never on the thread that looks."""

import contextvars
import itertools
from collections.abc import Callable, Hashable
from typing import Any

from asyncmon._events.event import Event
from asyncmon._events.router import Router
from asyncmon._events.values import capture
from asyncmon._runtime import clock
from asyncmon._runtime.gate import Gate
from asyncmon._runtime.lifecycle import at_fork

# All watchdogs change their state inside this gate, so no end is logged before its beginning.
gate = Gate()

_ids = itertools.count(1)
_open: set[Hashable] = set()  # the subjects that some watchdog has reported


class Alert:
    """One trouble, from its report to its end. Use it inside the gate.

    `by_caller` says that this thread is the user's, and may run handlers.
    """

    def __init__(
        self, router: Router, name: str, subject: Hashable, context: contextvars.Context | None
    ) -> None:
        self._router, self._name, self._subject, self._context = router, name, subject, context
        self._fields: dict[str, Any] = {"id": next(_ids)}
        _open.add(subject)

    @staticmethod
    def is_open(subject: Hashable) -> bool:
        return subject in _open

    def begin(self, describe: Callable[[], dict[str, Any]], by_caller: bool) -> None:
        def fields() -> dict[str, Any]:
            self._fields |= describe()
            return self._fields

        self._log(self._name, fields, by_caller)

    def end(self, duration: float, by_caller: bool) -> None:
        def fields() -> dict[str, Any]:
            kept = {key: self._fields[key] for key in self._fields if key not in ("age", "stack")}
            return kept | {"duration": duration}

        self.abandon()
        self._log(f"{self._name}.end", fields, by_caller)

    def abandon(self) -> None:
        _open.discard(self._subject)

    def _log(self, name: str, fields: Callable[[], dict[str, Any]], by_caller: bool) -> None:
        router, event = self._router, Event(name)
        event._bus_step, event._origin, event._restamp = router.step, self._context, False

        def publish() -> None:
            event._data = capture(fields(), name)
            router.publish(event)

        if by_caller and not router.courier.is_behind():
            gate.afterwards(publish)
        else:
            router.courier.post(publish)


def is_manual() -> bool:
    return clock.now_ns is not clock.real_ns


def _after_fork() -> None:
    gate.reset()
    _open.clear()


at_fork(after_in_child=_after_fork)
