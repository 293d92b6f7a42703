"""Noticing that the whole process was suspended, as by Ctrl-Z, Slurm or a paused container.

A thread of ours then wakes up late. So it does behind a call that keeps the GIL, but there it
wakes at each switch interval to ask for that, and Linux counts those wake-ups.
"""

import ctypes
import sys
from collections import deque

from _asyncmon_hook.cpu_timer import libc
from asyncmon._runtime import clock
from asyncmon._runtime.native import has_gil

_SHORTEST_NS = 500_000_000  # a throttled or crowded machine delays a thread by less
_FEWEST_ASKINGS = 40  # that a wait for the GIL would have had, to be told apart
_MOST_KEPT = 32

_RUSAGE_THREAD = 1
_Usage = ctypes.c_long * 18  # Linux's `struct rusage`
_VOLUNTARY_SWITCHES = 16  # its `ru_nvcsw`

_recent: deque[tuple[int, int]] = deque(maxlen=_MOST_KEPT)  # each one's beginning and end


class Sleep:
    """Make it on the thread that is about to sleep until `due_ns`, by the real clock."""

    def __init__(self, due_ns: int) -> None:
        self._due_ns = max(due_ns, clock.real_ns())
        self._wake_ups = _wake_ups()

    def suspended_ns(self) -> int:
        """Once it is awake: for how long past its time the process was suspended, or 0."""
        late_ns = clock.real_ns() - self._due_ns
        if late_ns < _SHORTEST_NS or not has_gil():
            return 0
        askings = late_ns / 1e9 / sys.getswitchinterval()
        wake_ups = _wake_ups() - self._wake_ups
        if askings >= _FEWEST_ASKINGS and 0 < wake_ups < askings / 4:
            return late_ns
        return 0

    def remember(self) -> None:
        """Keep that for `ran_ns`. Only the scheduler does, so none counts twice."""
        if length_ns := self.suspended_ns():
            _recent.append((self._due_ns, self._due_ns + length_ns))


def ran_ns(since_ns: int, until_ns: int) -> int:
    """The time between two readings of the library's clock, less that of suspensions."""
    passed_ns = until_ns - since_ns
    if not clock.is_manual():
        for start, end in list(_recent):
            passed_ns -= max(min(end, until_ns) - max(start, since_ns), 0)
    return passed_ns


def has_ended_since(moment_ns: int) -> bool:
    """Whether one has, after that reading of the real clock."""
    return bool(_recent) and _recent[-1][1] > moment_ns


def _wake_ups() -> int:
    """Not by `resource`, a name that programs give their modules."""
    if libc is None:
        return 0
    usage = _Usage()
    libc.getrusage(_RUSAGE_THREAD, usage)
    return int(usage[_VOLUNTARY_SWITCHES])
