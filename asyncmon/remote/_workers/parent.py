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
from collections import deque
from collections.abc import Callable

import msgspec

from asyncmon._core import Core, core_with_token
from asyncmon._events.names import DROPPED_EVENT
from asyncmon._probes.watchdog import stall_limits
from asyncmon._runtime import gate, native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import start_thread
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn, warn_once
from asyncmon.remote._absorb import receive, withdraw
from asyncmon.remote._messages import MessageReader, with_length
from asyncmon.remote._workers import protocol
from asyncmon.remote._workers.followers import Follower, Word
from asyncmon.remote._workers.protocol import GOODBYE, NUMBER, TERMINATED, Greeting, ParentAddress

_READ_SIZE = 2**18
_MAX_GREETING = 1024
_CROWDED = (
    "this process is short of descriptors, so children that outlive its run may log late or to the "
    "wrong run; raise the limit with ulimit -n"
)

_servers: list["_Server"] = []  # the last takes new workers; there are more only after an error
_workers: set["_Worker"] = set()
senders: deque[int] = deque(maxlen=4096)  # the pids of the latest workers
tally_takers: list[Callable[[bytes], None]] = []
_requests = itertools.count(1)
_answers = Wakeup()


def listening_address() -> ParentAddress:
    """Where workers connect. The first call starts the thread."""
    if not _servers or not _servers[-1].is_accepting:
        _servers.append(_Server())
    return _servers[-1].address


def fetch(core: Core | None, deadline: Deadline) -> bool:
    """Wait for all that the workers of this bus, or of any, have recorded so far."""
    workers = [worker for worker in list(_workers) if core in (None, worker.core)]
    request = next(_requests)

    def have_all_answered() -> bool:
        answers = [worker.has_answered(request) for worker in workers]  # a list, so all are asked
        return all(answers)

    return _answers.wait(have_all_answered, deadline.left)


class _Worker:
    """One bus of a worker that has greeted, and what it has been asked."""

    def __init__(self, connection: protocol.Socket, pid: int, core: Core) -> None:
        self._connection = connection
        self.pid = pid
        self.core = core
        self._source: str | None = None  # of its frames, once one has come
        self._asking = native.Lock()
        self._asked = 0  # the number of the latest request that it was sent
        self._answered = 0  # and of the latest that it has answered
        _workers.add(self)
        senders.append(pid)

    def has_answered(self, request: int) -> bool:
        """Whether it has answered this request or a later one, or has ended. It asks if need be.

        One request is out at a time, so a frozen worker fills no buffer.
        """
        with self._asking:
            if self._asked <= self._answered < request and self in _workers:
                self._asked = next(_requests)
                self.send(self._asked)
        return self._answered >= request or self not in _workers

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._connection.write(with_length(NUMBER.pack(number)))

    def take_in(self, message: memoryview) -> bool:
        """Absorb a frame, and return whether more may follow."""
        [request] = NUMBER.unpack_from(message)
        try:
            self._source = receive(self.core, message[NUMBER.size :], is_inline=False)
        except ValueError as error:
            self.core.count_loss(DROPPED_EVENT, "worker_initializer", 1)
            warn(f"samples of the worker with pid {self.pid} are dropped: {error}")
        self._answered = max(self._answered, request)
        _answers.notify()
        return bool(request != GOODBYE)

    def end(self) -> None:
        if self._source is not None:
            withdraw(self.core, self._source)
        with self._asking:
            _workers.discard(self)
        _answers.notify()


class _WorkerConnection:
    """Its greeting makes it a worker's, its SIGTERM alarm, a child's in a run, or a tally's."""

    def __init__(self, connection: protocol.Socket, secret: bytes, is_crowded: bool) -> None:
        self.socket = connection
        self._is_crowded = is_crowded
        self._follower: Follower | None = None
        self._secret = secret
        self._reader = MessageReader()
        self._pid: int | None = None  # once it has greeted
        self._worker: _Worker | None = None
        self._has_tally = False
        self.kill_by: Deadline | None = None  # once it has told of a SIGTERM

    def read(self) -> bool:
        """Act on what has come, and return whether the connection stays open."""
        data = self.socket.read(_READ_SIZE)
        if not data:
            return False
        if self._worker is not None:
            return all(map(self._worker.take_in, self._reader.feed(data)))
        if self._pid is not None:
            if self._follower is None or self._follower.take_in(data):
                self._note_sigterm()
            return True
        messages = self._reader.feed(data)
        if messages and not self._has_tally and not self._greet(messages.pop(0)):
            return False
        if self._has_tally and messages:
            for take_in in tally_takers.copy():
                take_in(bytes(messages[0]))
            return False
        return self._has_tally or self._pid is not None or self._reader.held < _MAX_GREETING

    def kill_if_stuck(self) -> None:
        """Kill a worker whose time is up. Catching SIGTERM must keep none alive."""
        if self._pid is not None and self.kill_by is not None and not self.kill_by.left:
            self.kill_by = None
            with contextlib.suppress(OSError):  # it holds the connection, so the id is its own
                os.kill(self._pid, signal.SIGKILL)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
        if self._follower is not None:
            self._follower.end()
        self.socket.close()

    def _greet(self, message: memoryview) -> bool:
        greeting = msgspec.msgpack.decode(message, type=Greeting)
        core = core_with_token(greeting.bus_token or b"")
        if not hmac.compare_digest(greeting.secret, self._secret):
            return False
        if greeting.bus_token is not None and core is None:  # the bus has been dropped
            return False
        if greeting.has_tally:
            self._has_tally = True
            return True
        self._pid = greeting.pid
        if greeting.follows:
            self._follower = Follower(self.socket, greeting.pid)
            if self._is_crowded:  # the program needs its descriptors more than we do
                warn_once(Follower, _CROWDED)
            return not self._is_crowded
        limits = [] if core is None else stall_limits(core)
        self.socket.write(with_length(json.dumps(limits).encode()))
        if core is not None:
            self._worker = _Worker(self.socket, greeting.pid, core)
            self._worker.has_answered(1)  # this first request tells it that a flush will find it
        return True

    def _note_sigterm(self) -> None:
        if self.kill_by is not None:
            return
        self.kill_by = Deadline(protocol.PATIENCE)
        if self._follower is not None:
            self._follower.tell(Word("terminated"))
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
                    gate.call_through(self._accept)
                else:
                    gate.call_through(functools.partial(self._read, connection))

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
        connection = _WorkerConnection(accepted, self.address.secret, self._listener.is_crowded)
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
    _answers.waiters.clear()
    while _servers:
        _servers.pop().close_in_child()


after_fork(Layer.FEATURES, _reset_in_child)
