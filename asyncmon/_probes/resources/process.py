"""What this process and its descendants use.

Reading the descendants takes longer the more there are, and finding the memory that they share
takes longer the more there is. So each is done only as often as its budget of CPU time allows.

A page that is copied on write changes no process's size, and shows only as a page fault. So many
faults bring the next measurement of the sharing forward, on a budget of its own.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from asyncmon._probes.resources import limits
from asyncmon._runtime import identity

_SHORTEST_SPAN = 0.05  # seconds; the system counts other processes' CPU time in ticks of 10 ms
_ROUNDING = 0.025  # seconds by which a total can fall when the same ticks are added up anew
_MOST_SAVED = 0.01  # seconds of CPU time
_NOTABLE = 0.02  # of all memory
_SHORTEST_WAIT = 0.5  # seconds before an early measurement
_BACKOFF = 4
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_FLAGS = 6  # its place in /proc/PID/stat, after the name
_MINOR_FAULTS = 7  # likewise


class _ProcessUsage(NamedTuple):
    memory: float
    threads: int
    open_files: int
    faults: int


class _Budget:
    """CPU seconds for a costly job: `allowance` for each reading, and at least for each second."""

    def __init__(self, allowance: float, most_saved: float = _MOST_SAVED) -> None:
        self._allowance = allowance
        self._most_saved = most_saved
        self._saved = most_saved  # below zero, the job has yet to be paid for
        self._paid_at = time.monotonic()

    def run(self, job: Callable[[], None]) -> None:
        """Add the allowance, and run the job if there is anything to spend."""
        now = time.monotonic()
        earned = self._allowance * max(now - self._paid_at, 1)
        self._paid_at = now
        self._saved = min(self._saved + earned, self._most_saved)
        if self._saved > 0:
            began = time.thread_time()
            job()
            self._saved -= time.thread_time() - began


class _Cores:
    """The rate at which a total of CPU seconds rises. It is None until there are two totals."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._last: tuple[float, float] | None = None  # a time, and the total then

    def update(self, seconds: float) -> None:
        now = time.monotonic()
        if self._last is not None:
            then, seconds_then = self._last
            span = now - then
            if span < _SHORTEST_SPAN and self.value is not None:
                return
            if seconds < seconds_then - _ROUNDING:
                # A process has ended, and its time is not in its parent's. If it is by the next
                # reading, that rise is its whole life's, so start afresh from there.
                self._last = None
                return
            self.value = max(seconds - seconds_then, 0) / max(span, _SHORTEST_SPAN)
        self._last = now, seconds


class _Staleness:
    """Tells from page faults when the last measurement of the sharing may no longer hold.

    A program that allocates and frees also faults, so each false alarm puts the next one off.
    """

    def __init__(self) -> None:
        self._faults: dict[int, int] = {}  # by pid, at the last measurement
        self._measured_at = time.monotonic()
        self._wait = _SHORTEST_WAIT

    def most_copied(self, usages: dict[int, _ProcessUsage]) -> int:
        """The bytes that may have been copied since the last measurement."""
        faults = sum(usage.faults - self._faults.get(pid, 0) for pid, usage in usages.items())
        return faults * mmap.PAGESIZE

    def has_waited(self) -> bool:
        return time.monotonic() - self._measured_at >= self._wait

    def note_measurement(self, usages: dict[int, _ProcessUsage]) -> None:
        self._faults = {pid: usage.faults for pid, usage in usages.items()}
        self._measured_at = time.monotonic()

    def back_off(self) -> None:
        self._wait *= _BACKOFF

    def expect_change(self) -> None:
        self._wait = _SHORTEST_WAIT


class ProcessTree:
    """This process and its descendants, which are all called its children here."""

    def __init__(self) -> None:
        self._root = psutil.Process()
        self._own_cores = _Cores()
        self._childrens_cores = _Cores()
        self._children: dict[int, _ProcessUsage] = {}  # by pid
        self._shared: dict[int, float] = {}  # a child's resident bytes that others count too
        self._staleness = _Staleness()
        self._has_had_children = False
        self._limits: dict[str, float] = {}
        self._for_children = _Budget(6e-4)
        self._for_sharing = _Budget(3e-4)
        self._for_early_sharing = _Budget(3e-4, most_saved=1.0)  # copying comes in bursts
        self._for_limits = _Budget(5e-5)

    def read(self) -> dict[str, float]:
        """The gauges' values, by name. The CPU's is the mean since the last call."""
        self._own_cores.update(time.process_time())
        self._for_limits.run(self._read_limits)
        self._for_children.run(self._read_children)
        by_pid = {self._root.pid: _usage_of(self._root)} | self._children
        if self._children:
            self._update_sharing(by_pid)
        usages = by_pid.values()
        values = {
            "process/memory": sum(usage.memory for usage in usages) - self._total_shared(),
            "process/threads": sum(usage.threads for usage in usages),
            "process/open_files": sum(usage.open_files for usage in usages),
        }
        self._has_had_children |= bool(self._children)
        if self._has_had_children:
            values["process/children"] = len(self._children)
        if self._own_cores.value is not None:
            values["process/cpu"] = self._own_cores.value + (self._childrens_cores.value or 0)
        return values | self._limits

    def _total_shared(self) -> float:
        return sum(min(self._shared[pid], child.memory) for pid, child in self._children.items())

    def _read_limits(self) -> None:
        self._limits = {
            "process/cpu_limit": limits.cpu_limit(),
            "process/memory_limit": limits.memory_limit(),
        }

    def _read_children(self) -> None:
        children = {}
        shared = {}
        # An ended child's time moves to its parent, so the sum over all goes on rising.
        ended = _seconds_of_ended_children()
        seconds = ended
        for child in identity.children_of(self._root, recursive=True):
            with contextlib.suppress(psutil.Error), child.oneshot():  # it may have ended
                times = child.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
                known = self._shared.get(child.pid)
                shared[child.pid] = _guess_shared(child) if known is None else known
                children[child.pid] = _usage_of(child)
        if ended == _seconds_of_ended_children():  # or one that just ended would be in neither part
            self._childrens_cores.update(seconds)
        if children.keys() - self._children.keys():
            self._staleness.expect_change()
        self._children = children
        self._shared = shared

    def _update_sharing(self, usages: dict[int, _ProcessUsage]) -> None:
        """Measure it in its turn, or early if a notable part may have been copied."""
        shared = self._total_shared()
        memory = sum(usage.memory for usage in usages.values()) - shared
        notable = _NOTABLE * memory

        def measure() -> None:
            self._measure_sharing()
            self._staleness.note_measurement(usages)

        def measure_early() -> None:
            measure()
            self._staleness.back_off()

        self._for_sharing.run(measure)
        most_copied = min(self._staleness.most_copied(usages), shared)
        if most_copied > notable and self._staleness.has_waited():
            self._for_early_sharing.run(measure_early)
        if abs(self._total_shared() - shared) > notable:
            self._staleness.expect_change()

    def _measure_sharing(self) -> None:
        sizes = {}
        for pid in [self._root.pid, *self._children]:
            with contextlib.suppress(psutil.Error):
                sizes[pid] = psutil.Process(pid).memory_full_info()
        proportional = sum(getattr(size, "pss", 0) for size in sizes.values())  # on Linux
        own = sizes.pop(self._root.pid, None) or self._root.memory_info()
        private = sum(size.uss for size in sizes.values())
        shared = sum(size.rss for size in sizes.values()) - private
        # What children share only with each other is neither private nor this process's.
        among_children = max(proportional - own.rss - private, 0)
        counted_elsewhere = 1 - among_children / (shared or 1)  # as a share of `shared`
        for pid, size in sizes.items():
            self._shared[pid] = (size.rss - size.uss) * counted_elsewhere


def _seconds_of_ended_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _guess_shared(child: psutil.Process) -> float:
    """Until it is measured: a fork shares all that it has, and a new program only its files."""
    memory = child.memory_info()
    if _is_fork(child):
        return float(memory.rss)
    return float(getattr(memory, "shared", 0))


def _is_fork(child: psutil.Process) -> bool:
    return bool(_stat_field(child, _FLAGS) & _FORKED_WITHOUT_EXEC)


def _stat_field(process: psutil.Process, place: int) -> int:
    try:
        stat = Path(f"/proc/{process.pid}/stat").read_bytes()
    except OSError:  # only Linux tells, and elsewhere forks are rare
        return 0
    after_name = stat.rpartition(b")")[2]
    return int(after_name.split()[place])


def _usage_of(process: psutil.Process) -> _ProcessUsage:
    count_files = getattr(process, "num_fds" if psutil.POSIX else "num_handles")
    files = 0
    with contextlib.suppress(psutil.AccessDenied):  # it is a zombie, or another user's
        files = count_files()
    faults = _stat_field(process, _MINOR_FAULTS)
    return _ProcessUsage(process.memory_info().rss, process.num_threads(), files, faults)
