"""Linux's timers on a thread's CPU clock. They fire only while it computes, so they cut no wait.

The calls keep the GIL. A thread that lets go of it beside a busy event loop hardly gets it back.
"""

import ctypes
import sys

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

_SIGEV_THREAD_ID = 4
_TIMER_ABSTIME = 1

libc: "Any" = ctypes.PyDLL(None) if sys.platform == "linux" else None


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

    If nobody sets it again, as when Ctrl-C ends a handler, it repeats after `repeat_ns`. It ends at
    a fork and at an exec. Raises `OSError` where there is no such timer.
    """

    def __init__(
        self, clock_thread: int, signal: int, to_thread: int, repeat_ns: int = 10**10
    ) -> None:
        self._id = ctypes.c_void_p()
        self._times = (ctypes.c_long * 4)(*divmod(repeat_ns, 10**9), 0, 0)
        event = _SignalEvent(None, signal, _SIGEV_THREAD_ID, to_thread)
        create = getattr(libc, "timer_create", None)
        clock = clock_of(clock_thread)
        if create is None or create(clock, ctypes.byref(event), ctypes.byref(self._id)):
            raise OSError("this system has no timer on a thread's CPU clock")
        self._is_open = True

    def set(self, cpu_ns: int) -> None:
        """0 stops it."""
        self._times[2:] = [*divmod(cpu_ns, 10**9)]
        if self._is_open:
            libc.timer_settime(self._id, _TIMER_ABSTIME, self._times, None)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            libc.timer_delete(self._id)


def clock_of(thread: int) -> int:
    """As the kernel numbers it. `pthread_getcpuclockid` may crash for a thread that has ended."""
    return ~thread << 3 | 6


def is_monitored() -> bool:
    """Whether a debugger or a profiler would see a handler, though it has set no trace function."""
    if sys.version_info < (3, 12):
        return False
    tools = sys.monitoring.DEBUGGER_ID, sys.monitoring.PROFILER_ID
    return any(map(sys.monitoring.get_tool, tools))
