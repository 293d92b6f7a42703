"""What Linux tells of this process's threads. These calls keep the GIL, as the timer's do."""

import ctypes
import os
import sys
import time

from _asyncmon_hook.cpu_timer import clock_of, libc

_COARSE_CLOCK = 6  # CLOCK_MONOTONIC_COARSE
_LONGEST_FILE = 512
_FUTEX = {"x86_64": b"202", "aarch64": b"98"}  # the system call's number
_FUTEX_PRIVATE = 0x80

TICK_NS = round(time.clock_getres(_COARSE_CLOCK) * 1e9) if sys.platform == "linux" else 0
"""A timer on a CPU clock fires only at the kernel's ticks, which are so far apart."""

_listdir = os.listdir  # a test of the program's may put a mock there
_RUNTIME = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime")) if libc else 0
_RUNTIME_SIZE = 150_000 if sys.version_info < (3, 12) else 300_000  # at least; the GIL is in there


def cpu_ns_of(thread: int | None) -> int | None:
    """By a thread's native id. None if it has ended, or the system does not tell."""
    if thread is None or libc is None:
        return None
    try:
        return time.clock_gettime_ns(clock_of(thread))
    except OSError:
        return None


def is_blocked(thread: int | None) -> bool | None:
    """Whether it waits for anything but a core or the GIL. None if the system does not tell."""
    words = _read(thread, "syscall").split()
    if len(words) < 2:
        return False if words else None  # it says "running"
    # A wait for the GIL is a futex call on an address within Python's own state.
    return not 0 <= int(words[1], 16) - _RUNTIME < _RUNTIME_SIZE


def waits_for_own_threads(thread: int | None) -> bool:
    """Whether it waits with no time-out at a lock that no other process can release."""
    words = _read(thread, "syscall").split()
    if len(words) < 5 or words[0] != _FUTEX.get(os.uname().machine):
        return False
    _, operation, _, timeout = (int(word, 16) for word in words[1:5])
    return bool(operation & _FUTEX_PRIVATE) and not timeout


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


def _read(thread: int | None, name: str) -> bytes:
    if thread is None or libc is None:
        return b""
    descriptor = libc.open(f"/proc/self/task/{thread}/{name}".encode(), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    try:
        buffer = ctypes.create_string_buffer(_LONGEST_FILE + 1)
        libc.read(descriptor, buffer, ctypes.c_size_t(_LONGEST_FILE))
    finally:
        libc.close(descriptor)
    return buffer.value
