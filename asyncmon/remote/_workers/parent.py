"""The parent's side: one thread that takes in the frames of all its workers.

Invariant: that thread never waits for one worker, so a frozen one holds up no other.
"""

import contextlib
import errno
import functools
import hmac
import itertools
import json
import os
import selectors
import signal
from collections.abc import Callable

import msgspec

from asyncmon._core import Core, core_with_token
from asyncmon._events.names import DROPPED_EVENT
from asyncmon._probes.watchdog import stall_limits
from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import call_between_forks, start_thread
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn
from asyncmon.remote._absorb import receive, withdraw
from asyncmon.remote._messages import MessageReader, with_length
from asyncmon.remote._workers import protocol
from asyncmon.remote._workers.protocol import (
    GOODBYE,
    NUMBER,
    STEP,
    TERMINATED,
    Greeting,
    ParentAddress,
)

_READ_SIZE = 2**18
_MAX_GREETING = 1024

_servers: list["_Server"] = []  # the last takes new workers; there are more only after an error
_workers: set["_Worker"] = set()
_runs: dict[bytes, Callable[[], int | None]] = {}  # by token; each gives its latest step
_requests = itertools.count(1)
_answers = Wakeup()


def listening_address() -> ParentAddress:
    """Where workers connect. The first call starts the thread."""
    if not _servers or not _servers[-1].is_accepting:
        _servers.append(_Server())
    return _servers[-1].address


def fetch(core: Core | None, deadline: Deadline) -> bool:
    """Wait for all that the workers of this bus, or of any, have recorded so far."""
    senders = [worker for worker in list(_workers) if worker.core is not None]
    return _ask([worker for worker in senders if core in (None, worker.core)], deadline)


def open_run(token: bytes, latest_step: Callable[[], int | None]) -> ParentAddress | None:
    """Welcome the children that show this token. None if there is no socket or thread for that."""
    _runs[token] = latest_step
    try:
        return listening_address()
    except (OSError, RuntimeError):
        return None


def tell_step(token: bytes, step: int) -> None:
    for child in _children_of(token):
        child.send(STEP, json.dumps(step).encode())


def close_run(token: bytes, deadline: Deadline) -> None:
    """Welcome no more, and wait until those that are there have completed their logs."""
    _runs.pop(token, None)
    _ask(_children_of(token), deadline)


def _children_of(token: bytes) -> list["_Worker"]:
    return [worker for worker in list(_workers) if worker.run_token == token]


def _ask(workers: list["_Worker"], deadline: Deadline) -> bool:
    request = next(_requests)

    def have_all_answered() -> bool:
        answers = [worker.has_answered(request) for worker in workers]  # a list, so all are asked
        return all(answers)

    return _answers.wait(have_all_answered, deadline.left)


class _Worker:
    """One bus of a worker, or a child in a run, that has greeted, and what it has been asked."""

    def __init__(self, connection: protocol.Socket, greeting: Greeting, core: Core | None) -> None:
        self._connection = connection
        self.pid = greeting.pid
        self.run_token = greeting.run_token
        self.core = core
        self._source: str | None = None  # of its frames, once one has come
        self._asking = native.Lock()
        self._asked = 0  # the number of the latest request that it was sent
        self._answered = 0  # and of the latest that it has answered
        _workers.add(self)

    def has_answered(self, request: int) -> bool:
        """Whether it has answered this request or a later one, or has ended. It asks if need be.

        One request is out at a time, so a frozen worker fills no buffer.
        """
        with self._asking:
            if self._asked <= self._answered < request and self in _workers:
                self._asked = next(_requests)
                self.send(self._asked)
        return self._answered >= request or self not in _workers

    def send(self, number: int, rest: bytes = b"") -> None:
        with contextlib.suppress(OSError):
            self._connection.write(with_length(NUMBER.pack(number) + rest))

    def take_in(self, message: memoryview) -> bool:
        """Absorb a frame, and return whether more may follow."""
        [request] = NUMBER.unpack_from(message)
        if self.core is not None:
            self._absorb(self.core, message[NUMBER.size :])
        self._answered = max(self._answered, request)
        _answers.notify()
        return bool(request != GOODBYE)

    def _absorb(self, core: Core, frame: memoryview) -> None:
        try:
            self._source = receive(core, frame, is_inline=False)
        except ValueError as error:
            core.count_loss(DROPPED_EVENT, "worker_initializer", 1)
            warn(f"samples of the worker with pid {self.pid} are dropped: {error}")

    def end(self) -> None:
        if self.core is not None and self._source is not None:
            withdraw(self.core, self._source)
        with self._asking:
            _workers.discard(self)
        _answers.notify()


class _WorkerConnection:
    """It begins unknown. Its greeting makes it a worker's, or that worker's SIGTERM alarm."""

    def __init__(self, connection: protocol.Socket, secret: bytes) -> None:
        self.socket = connection
        self._secret = secret
        self._reader = MessageReader()
        self._pid: int | None = None  # once it has greeted
        self._worker: _Worker | None = None
        self.kill_by: Deadline | None = None  # once it has told of a SIGTERM

    def read(self) -> bool:
        """Act on what has come, and return whether the connection stays open."""
        data = self.socket.read(_READ_SIZE)
        if not data:
            return False
        if self._worker is not None:
            return all(map(self._worker.take_in, self._reader.feed(data)))
        if self._pid is not None:
            self._note_sigterm()
            return True
        messages = self._reader.feed(data)
        if messages:
            return self._greet(messages[0])
        return self._reader.held < _MAX_GREETING

    def kill_if_stuck(self) -> None:
        """Kill a worker whose time is up. Catching SIGTERM must keep none alive."""
        if self._pid is not None and self.kill_by is not None and not self.kill_by.left:
            self.kill_by = None
            with contextlib.suppress(OSError):  # it holds the connection, so the id is its own
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
        self.socket.close()

    def _greet(self, message: memoryview) -> bool:
        greeting = msgspec.msgpack.decode(message, type=Greeting)
        core = core_with_token(greeting.bus_token or b"")
        if not hmac.compare_digest(greeting.secret, self._secret):
            return False
        if greeting.bus_token is not None and core is None:  # the bus has been dropped
            return False
        self._pid = greeting.pid
        if greeting.run_token is not None:
            return self._welcome(greeting, greeting.run_token)
        limits = [] if core is None else stall_limits(core)
        self.socket.write(with_length(json.dumps(limits).encode()))
        if core is not None:
            self._worker = _Worker(self.socket, greeting, core)
            self._worker.has_answered(1)  # this first request tells it that a flush will find it
        return True

    def _welcome(self, greeting: Greeting, token: bytes) -> bool:
        latest_step = _runs.get(token)
        if latest_step is None:
            return False
        self.socket.write(with_length(json.dumps(latest_step()).encode()))
        self._worker = _Worker(self.socket, greeting, None)
        if token not in _runs:  # it was closed just now, and missed this child
            self._worker.has_answered(1)
        return True

    def _note_sigterm(self) -> None:
        if self.kill_by is not None:
            return
        self.kill_by = Deadline(protocol.PATIENCE)
        for worker in list(_workers):
            if worker.pid == self._pid:
                worker.send(TERMINATED)


class _Server:
    """A listener, and the thread that serves it and its connections."""

    def __init__(self) -> None:
        self._listener, self.address = protocol.listen()
        self._listener.setblocking(False)
        self._connections: set[_WorkerConnection] = set()
        self._selector = protocol.new_selector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self.is_accepting = True
        if error := start_thread("asyncmon-workers", self._serve):
            self._listener.close()
            raise error

    def close_in_child(self) -> None:
        """Close a fork's copies of the sockets, or no worker would see its parent hang up."""
        self._listener.close()
        for connection in self._connections:
            connection.socket.close()

    def _serve(self) -> None:
        while self.is_accepting or self._connections:
            ending = self._ending()
            timeout = min((deadline.left or 0 for deadline in ending.values()), default=None)
            ready = [key.data for key, _ in self._selector.select(timeout)]
            for connection in ending.keys() - ready:
                connection.kill_if_stuck()
            for connection in ready:
                if connection is None:  # it is the listener
                    call_between_forks(self._accept)
                else:
                    call_between_forks(functools.partial(self._read, connection))

    def _ending(self) -> dict[_WorkerConnection, Deadline]:
        """Those that have told of a SIGTERM, with the time by which they must have closed."""
        return {
            connection: connection.kill_by for connection in self._connections if connection.kill_by
        }

    def _accept(self) -> None:
        try:
            accepted = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # it has hung up again
            return
        except OSError as error:  # out of files, or the program has closed ours
            self.is_accepting = False
            self._selector.unregister(self._listener)
            self._listener.close()
            if error.errno != errno.EBADF:
                warn("no more workers can send their samples here", error)
            return
        accepted.setblocking(False)
        connection = _WorkerConnection(accepted, self.address.secret)
        self._connections.add(connection)
        self._selector.register(accepted, selectors.EVENT_READ, connection)

    def _read(self, connection: _WorkerConnection) -> None:
        try:
            is_open = connection.read()
        except BlockingIOError:
            return
        except (OSError, msgspec.DecodeError):  # it was killed, or it is no worker
            is_open = False
        except Exception as error:  # the other workers still need this thread
            warn("a worker's further samples are not logged", error)
            is_open = False
        if not is_open:
            self._selector.unregister(connection.socket)
            self._connections.discard(connection)
            connection.close()


def _reset_in_child() -> None:
    _workers.clear()
    _runs.clear()
    _answers.waiters.clear()
    while _servers:
        _servers.pop().close_in_child()


after_fork(Layer.FEATURES, _reset_in_child)
