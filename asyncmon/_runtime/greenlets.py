"""Living with a host that gevent has patched, whose locks and queues belong to one thread.

If a real thread takes such a lock, the greenlets that wait for it die of `LoopExit`. So our threads
have a greenlet on the host's thread call the host's code, and the host waits for us cooperatively.
"""

import os
import sys
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, TypeVar, TypeVarTuple

from asyncmon._runtime import endings, native, threads

T = TypeVar("T")
Args = TypeVarTuple("Args")

_LOOK_EVERY = 0.05  # seconds, at whether the host's thread has stopped for good

hub: Any = None
"""The host's event loop. It is None without gevent."""

_stand_ins: dict[object, int] = {}  # greenlets, and the threads of ours for which they call


def notice_host() -> None:
    """Only the host's own thread can find its hub."""
    global hub
    if hub is None and _is_patched() and not threads.is_ours():
        found = sys.modules["gevent"].get_hub()
        if found.main_hub:
            hub = found


def call_host(function: Callable[[*Args], T], *args: *Args) -> T:
    """From any thread: call the host's code where that is safe."""
    if hub is None or not threads.is_ours() or endings.is_sudden():
        return function(*args)
    result: T = _Errand(lambda: function(*args)).wait()
    return result


def thread_id() -> int:
    """Of this thread, or of the one that waits for this greenlet's call."""
    if _stand_ins:
        return _stand_ins.get(sys.modules["gevent"].getcurrent(), native.get_ident())
    return native.get_ident()


def is_stand_in() -> bool:
    return thread_id() != native.get_ident()


def can_yield() -> bool:
    """Whether this is a greenlet of the host's, whose waiting must let the others run."""
    notice_host()
    if hub is None or hub.thread_ident != native.get_ident():
        return False
    return sys.modules["gevent"].getcurrent() is not hub


def yield_for(seconds: float) -> None:
    sys.modules["gevent"].sleep(seconds)


def _is_patched() -> bool:
    is_module_patched = getattr(sys.modules.get("gevent.monkey"), "is_module_patched", None)
    return is_module_patched is not None and is_module_patched("threading")


class _Errand:
    """One call, which the first to take `_unclaimed` makes."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._context = copy_context()
        self._thread_id = native.get_ident()
        self._pid = os.getpid()
        self._unclaimed = native.Lock()
        self._until_done = native.Lock()
        self._until_done.acquire()
        self._result: Any = None
        self._error: BaseException | None = None

    def wait(self) -> Any:
        hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn_raw, self._run)
        with threads.outside_host_code():
            while not self._until_done.acquire(timeout=_LOOK_EVERY):
                if endings.is_sudden() and self._unclaimed.acquire(blocking=False):
                    return self._call()
        if self._error is not None:
            raise self._error
        return self._result

    def _run(self) -> None:
        if self._pid != os.getpid() or not self._unclaimed.acquire(blocking=False):
            return
        greenlet = sys.modules["gevent"].getcurrent()
        _stand_ins[greenlet] = self._thread_id
        try:
            self._result = self._context.run(self._call)
        except KeyboardInterrupt as error:  # it is meant for the host
            self._error = error
            hub.handle_system_error(type(error), error)
        except BaseException as error:
            self._error = error
        finally:
            del _stand_ins[greenlet]
            self._until_done.release()
