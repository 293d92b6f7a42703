"""The system's threads, locks and waits, whatever the host has patched.

gevent and eventlet swap these for cooperative ones, before we are imported or while our threads
run. A mix of the two kinds loses wake-ups, so all that our threads share is of this kind.
"""

import _queue
import contextlib
import importlib.util
import sys
from typing import TYPE_CHECKING, Any


def _unpatched(name: str) -> Any:
    """A new copy of a module that is written in C."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread
    import select
    import time
else:
    _thread = _unpatched("_thread")
    select = _unpatched("select")
    time = _unpatched("time")

__all__ = [
    "Doorbell",
    "Lock",
    "RLock",
    "get_ident",
    "has_gil",
    "select",
    "sleep",
    "start_new_thread",
]

get_ident = _thread.get_ident
sleep = time.sleep
start_new_thread = _thread.start_new_thread


def has_gil() -> bool:
    """Importing an extension can turn it on, and nothing turns it off."""
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


class _SafeToEnter:
    """A lock that Ctrl-C cannot leave held at the start of a `with`.

    Python 3.14 handles signals after an `__enter__` that is written in C, before the block is
    protected. It handles none after one that is written in Python, nor at the step of a `for`.
    `__exit__` stays the lock's own, since Ctrl-C could land at the entry of one in Python.
    """

    __slots__ = ("__exit__", "_lock", "acquire", "release")

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self.acquire = lock.acquire
        self.release = lock.release
        self.__exit__ = lock.__exit__

    def __enter__(self) -> None:
        for _ in iter(self.acquire, False):
            return

    def locked(self) -> bool:
        is_locked: bool = self._lock.locked()
        return is_locked


if TYPE_CHECKING or sys.version_info < (3, 14):
    Lock = _thread.allocate_lock
    RLock = _thread.RLock
else:

    def Lock() -> _SafeToEnter:
        return _SafeToEnter(_thread.allocate_lock())

    def RLock() -> _SafeToEnter:
        return _SafeToEnter(_thread.RLock())


class _LockDoorbell:
    def __init__(self) -> None:
        self._silence = Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has rung already
            self._silence.release()

    def wait(self, timeout: float | None) -> bool:
        return self._silence.acquire(True, -1 if timeout is None else timeout)


class _QueueDoorbell:
    def __init__(self) -> None:
        self._rings: _queue.SimpleQueue[bool] = _queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(True)

    def wait(self, timeout: float | None) -> bool:
        try:
            return self._rings.get(True, timeout)
        except _queue.Empty:
            return False


# One thread waits, and any other, or a signal handler, rings. `wait` tells whether it has rung
# since the last wait, or does within so many seconds.
#
# Before Python 3.13, `SimpleQueue.get` waits for ever if its time-out passes just as it begins.
# From 3.13, a lock without the GIL gives up its core 40 times before it sleeps, and a signal that
# comes meanwhile is not handled until the wait ends.
if sys.version_info >= (3, 13):
    Doorbell = _QueueDoorbell
else:
    Doorbell = _LockDoorbell
