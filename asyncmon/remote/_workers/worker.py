"""A worker's side: sending its stats to its parent, up to its very end.

Invariant: frames are taken and sent under `_sending`, so they arrive whole and in order, also when
SIGTERM comes in the middle of one.
"""

import contextlib
import json
import signal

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
from asyncmon.remote._outbox import Gatherer
from asyncmon.remote._workers import protocol
from asyncmon.remote._workers.connection import ParentConnection
from asyncmon.remote._workers.protocol import (
    GOODBYE,
    NUMBER,
    TERMINATED,
    UNASKED,
    ParentAddress,
)

_INTERVAL = 0.25  # seconds between the frames that nobody has asked for
_ALL = Patterns("*")

_uplinks: dict[Core, "_Uplink"] = {}
_alarms: list[ParentConnection] = []  # at most one, through which SIGTERM tells the parent
_sending = DeferringLock()
_hung_up = Wakeup()


def attach(bus: Bus, address: ParentAddress, bus_token: bytes, copies: list[Target]) -> None:
    """From now on the bus's samples and reports go to the parent's bus of that token.

    `copies` are the handlers that the parent has too.
    """
    core = core_of(bus)
    if core in _uplinks:
        return
    try:
        connection = ParentConnection(address, bus_token)
    except OSError as error:
        warn(f"this worker cannot reach its parent, and logs its own samples: {error!r}")
    else:
        core.close_windows()  # earlier samples are this process's own
        leave_to_originals(copies, _ALL)
        _uplinks[core] = _Uplink(bus, connection)
        _catch_signals(address)


def _catch_signals(address: ParentAddress) -> None:
    """Leave in order on SIGTERM, which `with Pool()` sends just after a worker's last task."""
    signals.catch(_Uplink, timeout=protocol.PATIENCE / 2)
    if signals.catches_sigterm() and not _alarms:
        with contextlib.suppress(OSError):
            alarm = ParentConnection(address)
            _alarms.append(alarm)
            signals.tell_of_sigterm(alarm.socket.fileno())


def leave(deadline: Deadline) -> None:
    """Send what is left, and wait until the parent has it."""
    uplinks = list(_uplinks.values())
    for uplink in uplinks:
        uplink.say_goodbye(deadline)
    _hung_up.wait(lambda: not any(uplink.is_open for uplink in uplinks), deadline.left)


class _Uplink:
    """Sends one bus's frames to the parent, from a thread of its own."""

    def __init__(self, bus: Bus, connection: ParentConnection) -> None:
        self._core = core_of(bus)
        self._connection = connection
        self.is_open = True  # until its thread ends, when the parent has hung up
        self._has_left = False  # if so, it sends no more
        self._core.is_muted = True
        self._gatherer = Gatherer(bus, _ALL)
        self._levels: object = [], []  # the gauges and blocks in flight that the parent has
        is_greeted = connection.has_message()  # else the parent is frozen for now
        if is_greeted:
            self._watch_like_parent()
        if error := start_thread("asyncmon-worker", lambda: self._serve(is_greeted)):
            raise error

    def send(self, request: int) -> None:
        """Send a frame, unless it is unasked and has nothing new. Call it under `_sending`."""
        if self._has_left:
            return
        self._has_left = request == GOODBYE
        frame = self._gatherer.take()
        levels = frame.header.gauges, frame.header.in_flight
        has_news = len(frame.table.rows) or frame.header.reports or levels != self._levels
        if request == UNASKED and not has_news:
            return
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
        self._connection.socket.close()
        self._gatherer.close()

    def _watch_like_parent(self) -> None:
        stall_limits = json.loads(self._connection.receive(None) or b"")
        watch_like_parent(self._core, stall_limits)

    def _serve(self, is_greeted: bool) -> None:
        try:
            if not is_greeted:
                self._watch_like_parent()
            while True:
                request = self._connection.receive(_INTERVAL)
                number = UNASKED
                if request is not None:
                    [number] = NUMBER.unpack(request)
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
        _alarms.pop().socket.close()
    while _uplinks:
        _, uplink = _uplinks.popitem()
        uplink.close_in_child()


after_fork(Layer.FEATURES, _reset_in_child)
