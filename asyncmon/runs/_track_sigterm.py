"""Doing some last work on SIGTERM, and then dying of it.

Invariant: the work runs on a thread of its own, and never in the signal handler. So it starts
though the main thread waits in a C call, such as a collective, where no Python handler can run.
The main thread stops at its next line, or as soon as it holds none of the library's locks.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from asyncmon._runtime import scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.lifecycle import EXIT_TIMEOUT
from asyncmon._runtime.threads import start_thread

_LONGEST_DELAY = EXIT_TIMEOUT + 3  # seconds from the signal to the death

# Unlike the signal module, these see handlers that C code has set, and work on any thread.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int, ctypes.c_size_t)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def can_catch() -> bool:
    """Whether SIGTERM would kill the process now, and this thread may change that."""
    return (
        hasattr(faulthandler, "register")  # Windows has no SIGTERM to catch
        and threading.current_thread() is threading.main_thread()
        and _get_handler(signal.SIGTERM) == signal.SIG_DFL
    )


class SigtermWatch:
    """Make it if `can_catch()`. It stands back while the host has a later handler of its own."""

    def __init__(self, last_work: Callable[[], None]) -> None:
        self._last_work = last_work
        self._is_open, self._is_dying = True, False
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        if start_thread("asyncmon-sigterm", self._serve) is None:
            signal.signal(signal.SIGTERM, self._on_signal)
            # This handler is in C. It writes to the pipe at once, and then calls the one above.
            faulthandler.register(signal.SIGTERM, self._write, all_threads=False, chain=True)

    def close(self) -> None:
        """If the signal has come, this never returns."""
        if self._is_dying:
            _wait_for_death()
        if threading.current_thread() is threading.main_thread():
            self._restore()
            os.close(self._write)
        else:  # only the main thread may remove the handler, so leave one that just dies
            self._last_work = lambda: None

    def close_in_child(self) -> None:
        if self._is_open:
            self._restore()
            os.close(self._write)
            os.close(self._read)

    def _restore(self) -> None:
        handler = signal.SIG_DFL if self._is_in_charge() else signal.getsignal(signal.SIGTERM)
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)
        self._is_open = False

    def _is_in_charge(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_signal

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # A later handler may call the one that it replaced. Whether to end is its decision.
        if not self._is_in_charge():
            return
        if not self._is_open:  # the host has put this handler back after `close`
            _die()
        self._is_dying = True
        with contextlib.suppress(BlockingIOError):
            os.write(self._write, b"!")  # the host may have replaced the handler in C
        if local.backlog.busy:
            local.backlog.call_later(_wait_for_death)
        else:
            _wait_for_death()

    def _serve(self) -> None:
        while os.read(self._read, 2**16):
            if self._is_dying or self._is_in_charge():
                self._is_dying = True
                try:
                    scheduler.call_later(_LONGEST_DELAY, _die)
                    self._last_work()
                finally:
                    _die()
        os.close(self._read)


def _wait_for_death() -> None:
    time.sleep(_LONGEST_DELAY)
    _die()


def _die() -> None:
    _set_handler(signal.SIGTERM, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(1)
    os._exit(128 + signal.SIGTERM)  # a container's first process is immune to the signal
