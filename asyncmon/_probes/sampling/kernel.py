"""What Linux tells of this process's threads, and its timers on their CPU clocks.

The calls keep the GIL. A thread that lets go of it beside a busy event loop hardly gets it back.
"""

import ctypes
import os
import sys
import time
from typing import Any

_SIGEV_THREAD_ID = 4
_TIMER_ABSTIME = 1
_COARSE_CLOCK = 6  # CLOCK_MONOTONIC_COARSE
_REPEAT_AFTER = 10  # seconds; only if nobody sets the timer again, as when Ctrl-C ends a handler
_LONGEST_FILE = 512

TICK_NS = round(time.clock_getres(_COARSE_CLOCK) * 1e9) if sys.platform == "linux" else 0
"""A timer on a CPU clock fires only at the kernel's ticks, which are so far apart."""

_listdir = os.listdir  # a test of the program's may put a mock there
_libc: Any = ctypes.PyDLL(None) if sys.platform == "linux" else None
_RUNTIME = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")) if _libc else 0
_RUNTIME_SIZE = 150_000 if sys.version_info < (3, 12) else 300_000  # at least; the GIL is in there


class _SignalEvent(ctypes.Structure):
    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    )


class CpuTimer:
    """Sends a signal to one thread when the CPU clock of one thread reaches a moment.

    Raises `OSError` where there is no such timer. It ends at a fork and at an exec.
    """

    def __init__(self, clock_thread: int, signal: int, to_thread: int) -> None:
        self._id = ctypes.c_void_p()
        self._times = (ctypes.c_long * 4)(_REPEAT_AFTER, 0, 0, 0)
        event = _SignalEvent(None, signal, _SIGEV_THREAD_ID, to_thread)
        create = getattr(_libc, "timer_create", None)
        clock = _clock_of(clock_thread)
        if create is None or create(clock, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError("this system has no timer on a thread's CPU clock")
        self._is_open = True

    def set(self, cpu_ns: int) -> None:
        """0 stops it."""
        self._times[2:] = [*divmod(cpu_ns, 10**9)]
        if self._is_open:
            _libc.timer_settime(self._id, _TIMER_ABSTIME, self._times, None)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            _libc.timer_delete(self._id)


def cpu_ns_of(thread: int | None) -> int | None:
    """By a thread's native id. None if it has ended, or the system does not tell."""
    if thread is None or _libc is None:
        return None
    try:
        return time.clock_gettime_ns(_clock_of(thread))
    except OSError:
        return None


def is_blocked(thread: int | None) -> bool | None:
    """Whether it waits for anything but a core or the GIL. None if the system does not tell."""
    words = _read(thread, "syscall").split()
    if len(words) < 2:
        return False if words else None  # it says "running"
    # A wait for the GIL is a futex call on an address within Python's own state.
    return not 0 <= int(words[1], 16) - _RUNTIME < _RUNTIME_SIZE


def thread_ids() -> list[int]:
    """The native ids of all the process's threads."""
    try:
        return list(map(int, _listdir("/proc/self/task")))
    except OSError:
        return []


def ready_ns_of(thread: int) -> int:
    """How long it has been ready to run without getting a core."""
    figures = _read(thread, "schedstat").split()
    return int(figures[1]) if figures else 0


def _clock_of(thread: int) -> int:
    """As the kernel numbers it. `pthread_getcpuclockid` may crash for a thread that has ended."""
    return ~thread << 3 | 6


def _read(thread: int | None, name: str) -> bytes:
    if thread is None or _libc is None:
        return b""
    descriptor = _libc.open(f"/proc/self/task/{thread}/{name}".encode(), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    try:
        buffer = ctypes.create_string_buffer(_LONGEST_FILE + 1)
        _libc.read(descriptor, buffer, ctypes.c_size_t(_LONGEST_FILE))
    finally:
        _libc.close(descriptor)
    return buffer.value
