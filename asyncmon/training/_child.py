"""A worker process's side: sending its samples to its parent, up to its very end."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any

from asyncmon._metrics import cell
from asyncmon._metrics.collecting import Tap
from asyncmon._metrics.registry import Registry
from asyncmon._runtime.backlog import local
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import at_fork
from asyncmon._runtime.lock import DeferringLock
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn

Connection = Any  # multiprocessing's, of which Windows has another class

ALARM = b"alarm"  # the greeting of a connection that only tells of a SIGTERM
PATIENCE = 2.0  # seconds that either side waits for the other, when the worker is ending
_INTERVAL = 0.25

_uplinks: dict[Registry, "_Uplink"] = {}
_alarms: list[Connection] = []
_gate = DeferringLock()  # one message at a time, also from a signal handler
_hung_up = Wakeup()  # `Thread.join` would deadlock if SIGTERM came inside another join


def attach(registry: Registry, address: str, token: bytes) -> None:
    if registry in _uplinks:
        return
    try:
        _uplinks[registry] = _Uplink(registry, _connect(address, token))
    except (EOFError, OSError) as error:
        warn(f"this worker cannot reach its parent, and logs its own samples: {error!r}")


def catch_sigterm(address: str) -> None:
    """Leaving `with Pool()` terminates the workers, as a rule just after their last task."""
    if _alarms or not _uplinks or not _may_handle_sigterm():
        return
    with contextlib.suppress(EOFError, OSError):  # with no parent, there is nothing to send
        _alarms.append(_connect(address, ALARM))
        signal.signal(signal.SIGTERM, _on_sigterm)
        # A Python handler cannot run during a long C call. This one writes to the parent at
        # once, which then ends the worker if the worker does not end itself.
        faulthandler.register(signal.SIGTERM, _alarms[0].fileno(), False, chain=True)


def leave(deadline: Deadline) -> None:
    """Send what is left, and wait until the parent has it."""
    uplinks = list(_uplinks.values())
    for uplink in uplinks:
        _gate.run(uplink.send, None)
    _hung_up.wait(lambda: not any(uplink.is_open for uplink in uplinks), deadline.left)


def _connect(address: str, greeting: bytes) -> Connection:
    connection = Client(address)
    connection.send((greeting, os.getpid()))
    connection.poll(PATIENCE * 5)  # the answer shows that the parent knows this worker
    return connection


class _Uplink:
    """A message has the number of the request that it answers, or 0. None says goodbye."""

    def __init__(self, registry: Registry, connection: Connection) -> None:
        self._registry, self.connection = registry, connection
        self.is_open, self._has_left = True, False
        registry.router.close_windows()  # earlier samples are this process's own
        registry.windows.publisher.muted = True
        self._tap = Tap(registry)
        threading.Thread(target=self._serve, name="asyncmon-worker", daemon=True).start()

    def send(self, request: int | None) -> None:
        if self._has_left:
            return
        self._has_left = request is None
        batch = self._tap.read(clear=True)
        if batch or request != 0:
            with contextlib.suppress(OSError):  # `_serve` sees that too
                self.connection.send((request, batch))

    def _serve(self) -> None:
        connection = self.connection
        try:
            while (request := connection.recv() if connection.poll(_INTERVAL) else 0) is not None:
                _gate.run(self.send, request)
        except (EOFError, OSError):
            self._has_left = True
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
        _outside(cell.lock, lambda: _outside(_gate, _leave_and_die))


def _outside(gate: DeferringLock, action: Callable[[], None]) -> None:
    """Act now or, if the signal came inside the gate, once this thread has left it."""
    gate.run(lambda: local.backlog.call_later(action))


def _leave_and_die() -> None:
    try:
        leave(Deadline(PATIENCE / 2))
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
        _alarms.pop().close()
    while _uplinks:
        registry, uplink = _uplinks.popitem()
        registry.windows.publisher.muted = False
        uplink.connection.close()


at_fork(after_in_child=_after_fork)
