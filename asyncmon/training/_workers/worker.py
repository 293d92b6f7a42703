"""A worker's side: sending its stats to its parent, up to its very end.

Invariant: frames are taken and sent under `_sending`, so they arrive whole and in order, also when
SIGTERM comes in the middle of one.
"""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import wait

import msgspec

from asyncmon._bus import Bus
from asyncmon._events.matching import Patterns
from asyncmon._events.target import Target
from asyncmon._metrics import cell
from asyncmon._metrics.registry import Registry, registry_of
from asyncmon._runtime.backlog import local
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import at_fork
from asyncmon._runtime.lock import DeferringLock
from asyncmon._runtime.threads import start_thread
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn
from asyncmon._watchdog.watchdog import watch_like_parent
from asyncmon.remote._copies import leave_to_originals, restore_copies
from asyncmon.remote._outbox import Gatherer
from asyncmon.training._messages import MessageReader, with_length
from asyncmon.training._workers import protocol
from asyncmon.training._workers.protocol import GOODBYE, NUMBER, UNASKED, Address, Greeting

_INTERVAL = 0.25
_ALL = Patterns("*")

_senders: dict[Registry, "_Sender"] = {}
_alarms: list["_Connection"] = []
_sending = DeferringLock()
_hung_up = Wakeup()  # `Thread.join` would deadlock if SIGTERM came inside another join


def attach(bus: Bus, address: Address, bus_token: bytes, copies: list[Target]) -> None:
    """From now on the bus's samples and reports go to the parent's bus of that token.

    `copies` are the handlers that the parent has too.
    """
    if (registry := registry_of(bus)) in _senders:
        return
    try:
        connection = _Connection(address, bus_token)
    except OSError as error:
        warn(f"this worker cannot reach its parent, and logs its own samples: {error!r}")
    else:
        registry.router.close_windows()  # earlier samples are this process's own
        leave_to_originals(registry.router, copies, _ALL)
        _senders[registry] = _Sender(bus, connection)


def catch_sigterm(address: Address) -> None:
    """Leaving `with Pool()` terminates the workers, as a rule just after their last task."""
    if _alarms or not _senders or not _may_handle_sigterm():
        return
    with contextlib.suppress(OSError):  # with no parent, there is nothing to send
        _alarms.append(_Connection(address, None))
        signal.signal(signal.SIGTERM, _on_sigterm)
        # A Python handler cannot run during a long C call. This one writes to the parent at
        # once, which then ends the worker if the worker does not end itself.
        faulthandler.register(signal.SIGTERM, _alarms[0].socket.fileno(), False, chain=True)


def leave(deadline: Deadline) -> None:
    """Send what is left, and wait until the parent has it."""
    senders = list(_senders.values())
    for sender in senders:
        sender.say_goodbye(deadline)
    _hung_up.wait(lambda: not any(sender.is_open for sender in senders), deadline.left)


class _Connection:
    """Making one waits until the parent knows this worker."""

    def __init__(self, address: Address, bus_token: bytes | None) -> None:
        self.socket = socket.socket(address.family)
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
        while len(self._messages) < count and wait([self.socket], deadline.left):
            if not (data := self.socket.recv(2**16)):
                raise ConnectionResetError("the parent hung up")
            self._messages += self._reader.feed(data)


class _Sender:
    def __init__(self, bus: Bus, connection: _Connection) -> None:
        self._registry, self._connection = registry_of(bus), connection
        self.is_open, self._has_left = True, False
        self._registry.windows.publisher.muted = True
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
        self._connection.socket.settimeout(deadline.left)  # the parent may be frozen
        _sending.run(self.send, GOODBYE)

    def close_in_child(self) -> None:
        self._registry.windows.publisher.muted = False
        self._connection.socket.close()
        self._gatherer.close()

    def _watch_like_parent(self) -> None:
        watch_like_parent(self._registry, json.loads(self._connection.receive(None) or b""))

    def _serve(self, is_greeted: bool) -> None:
        try:
            if not is_greeted:
                self._watch_like_parent()
            while True:
                request = self._connection.receive(_INTERVAL)
                _sending.run(self.send, UNASKED if request is None else NUMBER.unpack(request)[0])
        except OSError:
            if not self._has_left:
                self._has_left = True
                restore_copies(self._registry.router)
                warn("this worker's parent is gone, so its further samples are not logged")
        finally:
            self.is_open = False
            _hung_up.notify()


def _may_handle_sigterm() -> bool:
    # A DataLoader ends its workers in good order, and its own handler is hidden from `getsignal`.
    data = sys.modules.get("torch.utils.data")
    return (
        hasattr(faulthandler, "register")
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        and (data is None or data.get_worker_info() is None)
    )


def _on_sigterm(number: int, frame: object) -> None:
    # A later handler may call the one that it replaced. Whether the worker ends is its decision.
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        _outside(cell.lock, lambda: _outside(_sending, _leave_and_die))


def _outside(lock: DeferringLock, action: Callable[[], None]) -> None:
    """Act now or, if the signal came while this thread held the lock, once it has let go."""
    lock.run(lambda: local.backlog.call_later(action))


def _leave_and_die() -> None:
    try:
        leave(Deadline(protocol.PATIENCE / 2))
    finally:
        _restore_sigterm()
        signal.raise_signal(signal.SIGTERM)


def _restore_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _after_fork() -> None:
    while _alarms:
        _restore_sigterm()
        _alarms.pop().socket.close()
    while _senders:
        _senders.popitem()[1].close_in_child()


at_fork(after_in_child=_after_fork)
