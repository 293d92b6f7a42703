"""One bus's targets, and the loops that host its async handlers."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import copy_context
from typing import Any

from asyncmon._events.dispatch import dispatch, local
from asyncmon._events.event import Event
from asyncmon._events.ledger import Ledger, Losses
from asyncmon._events.matching import Routes
from asyncmon._events.target import Target, progress
from asyncmon._events.tasks import TaskTarget
from asyncmon._events.threaded import Courier
from asyncmon._runtime.lifecycle import Roster, at_fork
from asyncmon._runtime.loops import Loop, require_loop

routers: Roster["Router"] = Roster()

# A bus with a handler lives until exit, even if its owner lets go: there may be events to drain.
_in_use: set["Router"] = set()


class Router:
    def __init__(self, close_windows: Callable[[bool], None]) -> None:
        self.close_windows = close_windows  # takes whether the caller may dispatch them itself
        self.routes: Routes[Target] = Routes(())
        self.step: int | None = None
        self.on_change: list[Callable[[], None]] = []
        self.losses = Losses(self._log_loss)
        # Events on their way to the routes, in the order in which a flush must wait for them.
        self.reader = Courier(Ledger("the reader of device samples", self.losses))
        self.courier = Courier(Ledger("the dispatcher of closed windows", self.losses))
        self.running: list[Loop] = []  # one entry for each `running()`, oldest first
        self.leaving: list[object] = []  # those of them that are draining
        self._stand_ins: list[Loop] = []  # loops that wait for handlers which nothing else hosts
        self._targets: dict[object, Target] = {}
        self._lock = threading.RLock()
        routers.add(self)

    def hears(self, name: str) -> bool:
        return bool(self.routes[name])

    def own_event(self, name: str, data: dict[str, Any]) -> Event:
        """An event of the current step and context, from data that is plain already."""
        event = Event(name)
        event._data, event._bus_step, event._origin = data, self.step, copy_context()
        event._restamp = False
        return event

    def publish(self, event: Event) -> None:
        """Dispatch an event just as it is."""
        if route := self.routes[event._topic()]:
            dispatch(route, event)

    def _log_loss(self, name: str, data: dict[str, object]) -> None:
        event = self.own_event(name, data)
        event._awaited, event._context = self.routes[name], {}  # a full mailbox takes it too
        self.publish(event)

    def add(self, target: Target) -> None:
        self._targets[target.ledger] = target  # one that takes over a ledger keeps its place
        self._refresh()

    def remove(self, target: Target) -> None:
        self._targets.pop(target.ledger, None)
        self._refresh()

    def async_targets(self) -> list[TaskTarget]:
        return [each for each in self.routes.targets if isinstance(each, TaskTarget)]

    def start_running(self, loop: Loop) -> None:
        self._forget_dead_loops()
        self.running.append(loop)
        self._rehost()

    def stop_running(self, loop: Loop) -> None:
        with self._lock:
            for index in reversed(range(len(self.running))):  # the loop's oldest entry goes last
                if self.running[index] == loop:
                    del self.running[index]
                    break
            self._rehost()

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Host async handlers on the current loop, for as long as no `running()` does."""
        self._forget_dead_loops()
        stand_ins, loop = self._stand_ins, require_loop()
        stand_ins.append(loop)
        try:
            self._rehost()
            yield
        finally:
            stand_ins.remove(loop)
            self._rehost()

    def _forget_dead_loops(self) -> None:
        for gone in [each for each in self.running if not each.is_alive()]:
            self.stop_running(gone)

    def _refresh(self) -> None:
        with self._lock:
            # A loop, since a finalizer or signal handler on this thread may get in between.
            while (targets := (*self._targets.values(),)) != self.routes.targets:
                self.routes = Routes(targets)
            (_in_use.add if targets else _in_use.discard)(self)
            self._rehost()
            for listener in self.on_change:
                listener()

    def _rehost(self) -> None:
        with self._lock:
            oldest = next(iter(self.running + self._stand_ins), None)
            for target in self.async_targets():
                target.move_to(target.home if target.home in self.running else oldest)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self.running, self.leaving, self._stand_ins = [], [], []
        self.losses.reset()
        for target in (self.reader, self.courier, *self._targets.values()):
            target.after_fork()


def _after_fork() -> None:
    progress.waiters.clear()
    # A child that is forked inside a handler may never return from it.
    local.turn.backlog.clear()
    local.turn.busy = False
    for router in routers:
        router._after_fork()


at_fork(after_in_child=_after_fork)
