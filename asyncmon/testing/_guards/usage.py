"""How much of a stretch of time a thread's own code is to blame for.

That is its CPU time, and its sleeps and waits for I/O or locks. It is not the time in which the
thread could have run, had it had a core or the GIL.
"""

import sys
import threading
from os import O_RDONLY, close, open, read  # bound now, like the clocks, as tests mock them
from time import process_time_ns, thread_time_ns
from typing import NamedTuple

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon.testing._guards.sampler import sampler

if sys.platform == "linux":
    from resource import RUSAGE_THREAD, getrusage

_SMALLEST_SHARE = 8  # the GIL's holder is taken to get at least an eighth of a core


class ThreadUsage(NamedTuple):
    """A thread's counters, in nanoseconds unless they count. What the system hides is None."""

    wall: int
    cpu: int
    others_cpu: int  # of the process's other threads, but for the sampler
    sleeps: int | None  # how often it gave up its core of its own accord
    queued: int | None  # ready to run, with no core free
    slices: int | None  # how often it got a core


class Spent(NamedTuple):
    """A part of a thread's time, in nanoseconds."""

    wall: int = 0
    cpu: int = 0
    queued: int = 0


class _ThisThread(threading.local):
    usage: ThreadUsage | None = None  # the last from `usage_at_start`


_this_thread = _ThisThread()
after_fork(Layer.FEATURES, lambda: vars(_this_thread).clear())

# Asking the scheduler lets go of the GIL, so it is done outside the time that is measured.


def usage_at_start(since: int) -> ThreadUsage:
    """The calling thread's counters, as they were at some time after `since`."""
    usage = _this_thread.usage
    if usage is None or usage.wall <= since:
        queued, slices = _read_scheduler()
        usage = ThreadUsage(*_read_clocks(), queued, slices)
        _this_thread.usage = usage
    return usage


def usage_at_end() -> ThreadUsage:
    """The calling thread's counters now."""
    return ThreadUsage(*_read_clocks(), *_read_scheduler())


def spent_so_far() -> Spent:
    queued, _ = _read_scheduler()
    return Spent(real_ns(), thread_time_ns(), queued or 0)


def own_time(before: ThreadUsage, after: ThreadUsage, paused: Spent) -> int:
    """The nanoseconds between two readings that are the thread's own, less a paused part."""
    cpu = after.cpu - before.cpu - paused.cpu
    queued = max((_change(before.queued, after.queued) or 0) - paused.queued, 0)
    asleep = after.wall - before.wall - paused.wall - cpu - queued
    others_cpu = max(after.others_cpu - before.others_cpu, 0)
    sleeps = _change(before.sleeps, after.sleeps)
    if sleeps == 0:  # so any time that is missing was taken by a hypervisor
        return cpu
    if sleeps is None:
        for_gil = others_cpu
    else:
        # A thread that waits for the GIL wakes at every switch interval, so one long sleep is no
        # such wait.
        wakings = sleeps - 1
        between_wakings = round(wakings * sys.getswitchinterval() * 1e9)
        for_gil = min(others_cpu * _SMALLEST_SHARE, between_wakings)
        # The GIL's holder must also queue for a core, about as long as this thread.
        slices = _change(before.slices, after.slices) or 1
        for_gil += wakings * queued // slices
    return cpu + max(asleep - for_gil, 0)


def _change(before: int | None, after: int | None) -> int | None:
    return None if before is None or after is None else after - before


def _read_clocks() -> tuple[int, int, int, int | None]:
    """The first four fields of a `ThreadUsage`."""
    sleeps = None
    if sys.platform == "linux":
        sleeps = getrusage(RUSAGE_THREAD).ru_nvcsw
    cpu = thread_time_ns()
    return real_ns(), cpu, process_time_ns() - cpu - sampler.cpu_ns, sleeps


def _read_scheduler() -> tuple[int, int] | tuple[None, None]:
    """The last two fields of a `ThreadUsage`."""
    try:
        # It is not kept open, as a test may count its descriptors, or close them all.
        descriptor = open("/proc/thread-self/schedstat", O_RDONLY)
        try:
            _, queued, slices = read(descriptor, 100).split()
        finally:
            close(descriptor)
    except (OSError, ValueError):  # not Linux, or a sandbox without it
        return None, None
    return int(queued), int(slices)
