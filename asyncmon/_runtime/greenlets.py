"""Living with a host that gevent has patched, whose locks and queues belong to one thread.

If a real thread takes such a lock, the greenlets that wait for it die of `LoopExit`. So our threads
have a greenlet on the host's thread call the host's code, and the host waits for us cooperatively.
"""

import os
import sys
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

from asyncmon._runtime import endings, gate, native, threads

_LOOK_EVERY = 0.05  # seconds, at whether the host's thread has stopped for good
_PATIENCE = 0.25  # seconds that `hand_over` waits for the hub

hub: Any = None
"""The host's event loop. It is None without gevent."""

_stand_ins: dict[object, int] = {}  # greenlets, and the threads of ours for which they call
_overdue: "_Errand | None" = None  # the last call that `hand_over` left unfinished


def notice_host() -> None:
    """Find the host's hub, which only the host's own thread can do.

    The host may patch at any time, and a forked child may have a new hub. So call this wherever
    the host gives our threads work that leads back into its code.
    """
    global hub
    if not _has_hub() and _is_patched() and not threads.is_ours():
        found = sys.modules["gevent"].get_hub()
        if found.main_hub:
            hub = found


def needs_stand_in() -> bool:
    """Whether this thread must not call the host's code."""
    return _has_hub() and threads.is_ours() and not endings.is_sudden()


def call_host(function: Callable[[], object]) -> Any:
    """From any thread: call the host's code where that is safe. None if the process ends first."""
    if needs_stand_in():
        return _Errand(function).wait()
    return function()


def hand_over(function: Callable[[], object]) -> None:
    """`call_host` for a thread that has other work: if the hub is stuck, the call comes later."""
    global _overdue
    errand = _Errand(function)
    is_stuck = _overdue is not None and not _overdue.is_done()
    if is_stuck or not errand.is_done(_PATIENCE):
        _overdue = errand


def pass_to_host(error: KeyboardInterrupt | SystemExit) -> None:
    """From a stand-in: have the hub raise it, as a signal handler may mean to end the program."""
    if is_stand_in():
        hub.handle_system_error(type(error), error)


def thread_id() -> int:
    """The id of this thread, or of the one that waits for this greenlet's call."""
    if _stand_ins:
        return _stand_ins.get(sys.modules["gevent"].getcurrent(), native.get_ident())
    return native.get_ident()


def is_stand_in() -> bool:
    return thread_id() != native.get_ident()


def can_yield() -> bool:
    """Whether this is a greenlet of the host's, whose waiting must let the others run."""
    notice_host()
    return _is_on_hubs_thread() and not is_in_hub()


def is_in_hub() -> bool:
    """Whether the hub itself is calling, as in a signal handler. No greenlet runs meanwhile."""
    return _is_on_hubs_thread() and sys.modules["gevent"].getcurrent() is hub


def yield_for(seconds: float) -> None:
    sys.modules["gevent"].sleep(seconds)


def _has_hub() -> bool:
    return hub is not None and hub.loop is not None  # a child process may have destroyed it


def _is_on_hubs_thread() -> bool:
    return _has_hub() and hub.thread_ident == native.get_ident()


def _is_patched() -> bool:
    is_module_patched = getattr(sys.modules.get("gevent.monkey"), "is_module_patched", None)
    return is_module_patched is not None and is_module_patched("threading")


class _Errand:
    """One call, which the first to take `_unclaimed` makes. Making it sends it to the hub."""

    def __init__(self, call: Callable[[], object]) -> None:
        self._call = call
        self._context = copy_context()
        self._thread_id = native.get_ident()
        self._pid = os.getpid()
        self._unclaimed = native.Lock()
        self._until_done = native.Lock()
        self._until_done.acquire()
        self._result: object = None
        self._error: BaseException | None = None
        hub.loop.run_callback_threadsafe(sys.modules["gevent"].spawn_raw, self._run)

    def is_done(self, timeout: float = 0) -> bool:
        with gate.outside():
            is_done = self._until_done.acquire(timeout=timeout)
        if is_done:
            self._until_done.release()
        return is_done or self._pid != os.getpid()

    def wait(self) -> object:
        while not self.is_done(_LOOK_EVERY):
            if endings.is_sudden():  # so the hub will not run again
                if self._unclaimed.acquire(blocking=False):
                    return self._call()
                return None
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
        except (KeyboardInterrupt, SystemExit) as error:
            pass_to_host(error)
        except BaseException as error:
            self._error = error
        finally:
            del _stand_ins[greenlet]
            self._until_done.release()
