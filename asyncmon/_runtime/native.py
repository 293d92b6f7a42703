"""The system's threads, locks and waits, whatever the host has patched.

gevent and eventlet swap these for cooperative ones, before we are imported or while our threads
run. A mix of the two kinds loses wake-ups, so all that our threads share is of this kind.
"""

import contextlib
import importlib.util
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

__all__ = ["Doorbell", "Lock", "RLock", "get_ident", "select", "sleep", "start_new_thread"]

Lock = _thread.allocate_lock
RLock = _thread.RLock
get_ident = _thread.get_ident
sleep = time.sleep
start_new_thread = _thread.start_new_thread


class Doorbell:
    """One thread waits, and any other, or a signal handler, rings.

    Not a `SimpleQueue`: on Python 3.11, its `get` waits for ever if the time-out passes just as the
    wait begins.
    """

    def __init__(self) -> None:
        self._silence = Lock()
        self._silence.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has rung already
            self._silence.release()

    def wait(self, timeout: float | None) -> bool:
        """Whether it has rung since the last wait, or does within so many seconds."""
        return self._silence.acquire(True, -1 if timeout is None else timeout)
