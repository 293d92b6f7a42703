"""A worker's side: sending its stats to its parent, up to its very end.

Invariant: frames are taken and sent under `_sending`, so they arrive whole and in order, also when
SIGTERM comes in the middle of one.
"""

import contextlib
import json
import os
import selectors
import signal
from collections import deque

import msgspec

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._events.delivery.target import Target
from asyncmon._events.matching import Patterns
from asyncmon._probes.watchdog import watch_like_parent
from asyncmon._runtime import signals
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.lock import DeferringLock
from asyncmon._runtime.threads import start_thread
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn
from asyncmon.remote._copies import leave_to_originals, restore_copies
from asyncmon.remote._messages import MessageReader, with_length
from asyncmon.remote._outbox import Gatherer
from asyncmon.remote._workers import protocol
from asyncmon.remote._workers.protocol import (
    GOODBYE,
    NUMBER,
    TERMINATED,
    UNASKED,
    Address,
    Greeting,
)

_INTERVAL = 0.25
_ALL = Patterns("*")

_senders: dict[Core, "_Sender"] = {}
_alarms: list["_Connection"] = []
_sending = DeferringLock()
_hung_up = Wakeup()


def attach(bus: Bus, address: Address, bus_token: bytes, copies: list[Target]) -> None:
    """From now on the bus's samples and reports go to the parent's bus of that token.

    `copies` are the handlers that the parent has too.
    """
    if (core := core_of(bus)) in _senders:
        return
    try:
        connection = _Connection(address, bus_token)
    except OSError as error:
        warn(f"this worker cannot reach its parent, and logs its own samples: {error!r}")
    else:
        core.close_windows()  # earlier samples are this process's own
        leave_to_originals(copies, _ALL)
        _senders[core] = _Sender(bus, connection)
        _catch_signals(address)


def _catch_signals(address: Address) -> None:
    """Leaving `with Pool()` terminates the workers, as a rule just after their last task."""
    signals.catch(_Sender, timeout=protocol.PATIENCE / 2)
    if signals.catches_sigterm() and not _alarms:
        with contextlib.suppress(OSError):
            _alarms.append(_Connection(address, None))
            signals.tell_of_sigterm(_alarms[0].socket.fileno())


def leave(deadline: Deadline) -> None:
    """Send what is left, and wait until the parent has it."""
    senders = list(_senders.values())
    for sender in senders:
        sender.say_goodbye(deadline)
    _hung_up.wait(lambda: not any(sender.is_open for sender in senders), deadline.left)


class _Connection:
    """Making one waits until the parent knows this worker."""

    def __init__(self, address: Address, bus_token: bytes | None) -> None:
        self.socket = protocol.socket_of(protocol.Socket(address.family).detach())
        self._selector = protocol.new_selector()
        self._selector.register(self.socket, selectors.EVENT_READ)
        self._reader, self._messages = MessageReader(), deque[memoryview]()
        try:
            self.socket.settimeout(None)
            self.socket.connect(address.name)
            self.send(msgspec.msgpack.encode(Greeting(address.secret, os.getpid(), bus_token)))
            self._wait_for(1 if bus_token is None else 2, protocol.PATIENCE * 5)
        except OSError:
            self.socket.close()
            raise

    def send(self, message: bytes) -> None:
        self.socket.sendall(with_length(message))

    def receive(self, timeout: float | None) -> bytes | None:
        """Raises `OSError` once the parent has hung up."""
        self._wait_for(1, timeout)
        return bytes(self._messages.popleft()) if self._messages else None

    def has_message(self) -> bool:
        return bool(self._messages)

    def _wait_for(self, count: int, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        while len(self._messages) < count and self._selector.select(deadline.left):
            if not (data := self.socket.recv(2**16)):
                raise ConnectionResetError("the parent hung up")
            self._messages += self._reader.feed(data)


class _Sender:
    def __init__(self, bus: Bus, connection: _Connection) -> None:
        self._core, self._connection = core_of(bus), connection
        self.is_open, self._has_left = True, False
        self._core.is_muted = True
        self._gatherer = Gatherer(bus, _ALL)
        self._levels: object = [], []  # the gauges and blocks in flight that the parent has
        if is_greeted := connection.has_message():  # else the parent is frozen for now
            self._watch_like_parent()
        if error := start_thread("asyncmon-worker", lambda: self._serve(is_greeted)):
            raise error

    def send(self, request: int) -> None:
        if self._has_left:
            return
        self._has_left = request == GOODBYE
        header, table = frame = self._gatherer.take()
        levels = header.gauges, header.in_flight
        if request != UNASKED or len(table.rows) or header.reports or levels != self._levels:
            self._levels = levels
            data = self._gatherer.encode(frame, self._gatherer.next_number())
            with contextlib.suppress(OSError):  # `_serve` sees that too
                self._connection.send(NUMBER.pack(request) + data)

    def say_goodbye(self, deadline: Deadline) -> None:
        with contextlib.suppress(OSError):  # the host may have closed all descriptors
            self._connection.socket.settimeout(deadline.left)  # the parent may be frozen
        _sending.run(self.send, GOODBYE)

    def close_in_child(self) -> None:
        self._core.is_muted = False
        protocol.close(self._connection.socket)
        self._gatherer.close()

    def _watch_like_parent(self) -> None:
        watch_like_parent(self._core, json.loads(self._connection.receive(None) or b""))

    def _serve(self, is_greeted: bool) -> None:
        try:
            if not is_greeted:
                self._watch_like_parent()
            while True:
                request = self._connection.receive(_INTERVAL)
                number = UNASKED if request is None else NUMBER.unpack(request)[0]
                if number == TERMINATED:
                    signals.terminate(signal.SIGTERM)
                else:
                    _sending.run(self.send, number)
        except OSError:
            if not self._has_left:
                self._has_left = True
                signals.tell_of_sigterm(None)
                restore_copies(self._core.targets)
                warn("this worker's parent is gone, so its further samples are not logged")
        finally:
            self.is_open = False
            _hung_up.notify()


def _reset_in_child() -> None:
    while _alarms:
        protocol.close(_alarms.pop().socket)
    while _senders:
        _senders.popitem()[1].close_in_child()


after_fork(Layer.FEATURES, _reset_in_child)
