"""The parent's side of worker processes: taking their samples into its own stats."""

import contextlib
import itertools
import os
import signal
import threading
import weakref
from collections.abc import Callable
from multiprocessing.connection import Listener

from asyncmon._bus import Bus
from asyncmon._metrics.registry import Registry, registry_of
from asyncmon._metrics.samples import Aggregate
from asyncmon._metrics.series_info import SeriesInfo
from asyncmon._runtime.checks import brief, check_timeout
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Phase, at_exit, at_fork
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn
from asyncmon.training import _child
from asyncmon.training._child import ALARM, Connection

_listeners: dict[int, Listener] = {}  # by process id
_registries: weakref.WeakValueDictionary[bytes, Registry] = weakref.WeakValueDictionary()
_links: set["_Link"] = set()
_connections: set[Connection] = set()
_requests = itertools.count(1)
_answers = Wakeup()


def worker_initializer(
    then: Callable[..., object] | None = None, *, bus: Bus | None = None
) -> "WorkerInitializer":
    """A `worker_init_fn`, or a pool's `initializer`, that sends the workers' samples here.

    `then` is an initializer of your own, which gets the arguments.
    """
    if then is not None and not callable(then):
        raise TypeError(
            f"then must be a function, not {brief(then)}; as worker_init_fn or initializer, "
            "pass worker_initializer(), with the parentheses"
        )
    registry = registry_of(bus)
    _registries[registry.token] = registry
    return WorkerInitializer(registry, _address(), then)


class WorkerInitializer:
    """Made in the parent, and called in each worker. It pickles if `then` does."""

    def __init__(
        self, registry: Registry, address: str, then: Callable[..., object] | None
    ) -> None:
        self._registry, self._address, self._then = registry, address, then
        self._token, self._parent = registry.token, os.getpid()

    def __call__(self, *args: object) -> None:
        is_child = os.getpid() != self._parent  # a pool of threads needs nothing
        if is_child:
            _child.attach(self._registry, self._address, self._token)
        if self._then is not None:
            self._then(*args)
        if is_child:  # last, so that `then` finds the signal untouched
            _child.catch_sigterm(self._address)

    def flush(self, timeout: float | None = 5.0) -> bool:
        """Wait until this process's stats have all that its workers recorded so far."""
        links = [link for link in list(_links) if link.registry is self._registry]
        return _fetch(links, Deadline(check_timeout(timeout)))


class _Link:
    """One worker. `answered` is the latest request whose answer is in the stats."""

    def __init__(self, registry: Registry, connection: Connection, pid: int) -> None:
        self.registry, self._connection, self.pid = registry, connection, pid
        self.answered = 0
        self._asking = threading.Lock()
        self._asked = 0

    def has_answered(self, request: int) -> bool:
        """Ask if need be. One request is out at a time, so a frozen worker fills no buffer."""
        with self._asking:
            if self._asked <= self.answered < request and self in _links:
                self._asked = next(_requests)
                with contextlib.suppress(OSError):
                    self._connection.send(self._asked)
        return self.answered >= request or self not in _links

    def serve(self) -> None:
        _links.add(self)
        try:
            self.has_answered(1)
            request: int | None = 0
            while request is not None:
                request, batch = self._connection.recv()
                _admit(self.registry, batch)
                self.answered = request or self.answered
                _answers.notify()
        finally:
            with self._asking:
                _links.discard(self)
            _answers.notify()
        self._connection.send(None)


def _fetch(links: list[_Link], deadline: Deadline) -> bool:
    request = next(_requests)
    return _answers.wait(
        lambda: sum(link.has_answered(request) for link in links) == len(links), deadline.left
    )


def _admit(registry: Registry, batch: list[tuple[SeriesInfo, Aggregate]]) -> None:
    for info, samples in batch:
        if info.kind != "gauge":
            registry.family_like(info).cell(info.labels).merge(samples)


def _address() -> str:
    """Of a socket in a folder that only this user can enter, or of a named pipe."""
    if (pid := os.getpid()) not in _listeners:
        listener = Listener(backlog=1024)
        if _listeners.setdefault(pid, listener) is listener:
            _start(_accept, listener)
    return str(_listeners[pid].address)


def _start(target: Callable[..., None], argument: object) -> None:
    threading.Thread(target=target, args=(argument,), name="asyncmon-workers", daemon=True).start()


def _accept(listener: Listener) -> None:
    try:
        while True:
            _connections.add(connection := listener.accept())
            _start(_serve, connection)
    except (OSError, RuntimeError) as error:  # out of files or threads
        _listeners.pop(os.getpid(), None)
        listener.close()
        warn("no more workers can send their samples here", error)


def _serve(connection: Connection) -> None:
    try:
        greeting, pid = connection.recv()
        if greeting == ALARM:
            _see_it_end(connection, pid)
        elif (registry := _registries.get(greeting)) is not None:
            _Link(registry, connection, pid).serve()
    except (EOFError, OSError):  # the worker was killed
        pass
    finally:
        _connections.discard(connection)
        connection.close()


def _see_it_end(alarm: Connection, pid: int) -> None:
    """Make sure that catching SIGTERM keeps no worker alive."""
    alarm.send(None)
    if not os.read(alarm.fileno(), 1):
        return
    deadline = Deadline(_child.PATIENCE)
    _fetch([link for link in list(_links) if link.pid == pid], deadline)
    while alarm.poll(deadline.left):
        if not os.read(alarm.fileno(), 2**16):
            return
    os.kill(pid, signal.SIGKILL)  # it still holds the connection, so the id is still its own


def _at_exit(deadline: Deadline) -> None:
    _fetch(list(_links), Deadline(min(deadline.left or 0, _child.PATIENCE / 2)))
    _child.leave(Deadline(min(deadline.left or 0, _child.PATIENCE)))


def _after_fork() -> None:
    """Let go of the siblings' connections, so that each sees its parent hang up."""
    _links.clear()
    _answers.waiters.clear()
    while _connections:
        _connections.pop().close()


at_exit(Phase.WORKERS, _at_exit)
at_fork(after_in_child=_after_fork)
