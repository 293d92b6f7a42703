"""How much of a stretch of time a thread's own code is to blame for.

That is its CPU time, and its sleeps and waits for I/O or locks. It is not the time in which the
thread could have run, had it had a core or the GIL.
"""

import os
import sys
import threading
import weakref
from os import close, open
from time import process_time_ns, thread_time_ns
from typing import NamedTuple

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon.testing._guards.sampler import sampler

if sys.platform == "linux":
    import resource

_SMALLEST_SHARE = 8  # the GIL's holder is taken to get at least an eighth of a core


class Usage(NamedTuple):
    """A thread's counters, in nanoseconds unless they count. What the system hides is None."""

    wall: int
    cpu: int
    others_cpu: int  # of the process's other threads, but for the sampler
    sleeps: int | None  # how often it gave up its core of its own accord
    queued: int | None  # ready to run, with no core free
    slices: int | None  # how often it got a core


class _ThisThread(threading.local):
    usage: Usage | None = None
    statistics: "_Statistics | None" = None


_this_thread = _ThisThread()
after_fork(Layer.FEATURES, lambda: vars(_this_thread).clear())

# Asking the scheduler lets go of the GIL, so it is done outside the time that is measured.


def usage_at_start(since: int) -> Usage:
    """The calling thread's counters, as they were at some time after `since`."""
    if (usage := _this_thread.usage) is None or usage.wall <= since:
        queued, slices = _read_scheduler()
        usage = _this_thread.usage = Usage(*_read_clocks(), queued, slices)
    return usage


def usage_at_end() -> Usage:
    return Usage(*_read_clocks(), *_read_scheduler())


def own_time(before: Usage, after: Usage, paused_wall: int, paused_cpu: int) -> int:
    """The nanoseconds between two readings that are the thread's own, less a paused part."""
    cpu = after.cpu - before.cpu - paused_cpu
    queued = _change(before.queued, after.queued) or 0
    asleep = after.wall - before.wall - paused_wall - cpu - queued
    for_gil = max(after.others_cpu - before.others_cpu, 0)
    if (sleeps := _change(before.sleeps, after.sleeps)) is not None:
        if sleeps == 0:  # so any time that is missing was taken by a hypervisor
            return cpu
        # A thread that waits for the GIL wakes at every switch interval, so one long sleep is no
        # such wait. The GIL's holder must also queue for a core, about as long as this thread.
        for_gil = min(
            for_gil * _SMALLEST_SHARE, round((sleeps - 1) * sys.getswitchinterval() * 1e9)
        )
        for_gil += (sleeps - 1) * queued // (_change(before.slices, after.slices) or 1)
    return cpu + max(asleep - for_gil, 0)


def _change(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before


def _read_clocks() -> tuple[int, int, int, int | None]:
    sleeps = None
    if sys.platform == "linux":
        sleeps = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    cpu = thread_time_ns()
    return real_ns(), cpu, process_time_ns() - cpu - sampler.cpu_ns, sleeps


class _Statistics:
    """Linux's file on one thread. It stays open, as opening it costs ten times a read."""

    def __init__(self) -> None:
        self.file = open("/proc/thread-self/schedstat", os.O_RDONLY)
        weakref.finalize(self, close, self.file).atexit = False


def _read_scheduler() -> tuple[int, int] | tuple[None, None]:
    try:
        if (statistics := _this_thread.statistics) is None:
            statistics = _this_thread.statistics = _Statistics()
        _, queued, slices = os.pread(statistics.file, 100, 0).split()
    except (OSError, ValueError):  # not Linux, or a sandbox without it
        return None, None
    return int(queued), int(slices)
