"""What this process and its descendants use.

Reading the descendants takes longer the more there are, so it has a budget of CPU time.
"""

import contextlib
import os
import time
from typing import NamedTuple

import psutil

from asyncmon._probes.resources import limits
from asyncmon._probes.resources.budget import Budget
from asyncmon._probes.resources.sharing import Sharing, Size, TreeMemory, size_of
from asyncmon._runtime import identity

_SHORTEST_SPAN = 0.05  # seconds; the system counts other processes' CPU time in ticks of 10 ms
_ROUNDING = 0.025  # seconds by which a total can fall when the same ticks are added up anew


class _ProcessUsage(NamedTuple):
    threads: int
    open_files: int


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


class ProcessTree:
    """This process and its descendants, which are all called its children here."""

    def __init__(self) -> None:
        self._root = psutil.Process()
        self._own_cores = _Cores()
        self._childrens_cores = _Cores()
        self._children: dict[int, _ProcessUsage] = {}  # by pid
        self._sizes: dict[int, Size] = {}  # likewise
        self._sharing = Sharing(self._root)
        self._has_had_children = False
        self._has_had_doubt = False
        self._limits: dict[str, float] = {}
        self._for_children = Budget(6e-4)
        self._for_limits = Budget(5e-5)

    def read(self) -> dict[str, float]:
        """The gauges' values, by name. The CPU's is the mean since the last call."""
        self._own_cores.update(time.process_time())
        self._for_limits.run(self._read_limits)
        self._for_children.run(self._read_children)
        usages = [_usage_of(self._root), *self._children.values()]
        memory = self._memory()
        values = {
            "process/memory": memory.used,
            "process/threads": sum(usage.threads for usage in usages),
            "process/open_files": sum(usage.open_files for usage in usages),
        }
        self._has_had_doubt |= bool(memory.unmeasured)
        if self._has_had_doubt:
            values["process/memory_unmeasured"] = memory.unmeasured
        self._has_had_children |= bool(self._children)
        if self._has_had_children:
            values["process/children"] = len(self._children)
        if self._own_cores.value is not None:
            values["process/cpu"] = self._own_cores.value + (self._childrens_cores.value or 0)
        return values | self._limits

    def _memory(self) -> TreeMemory:
        if not self._children:
            return TreeMemory(self._root.memory_info().rss, unmeasured=0)
        return self._sharing.read({self._root.pid: size_of(self._root)} | self._sizes)

    def _read_limits(self) -> None:
        self._limits = {
            "process/cpu_limit": limits.cpu_limit(),
            "process/memory_limit": limits.memory_limit(),
        }

    def _read_children(self) -> None:
        children = {}
        sizes = {}
        shared = {}
        # An ended child's time moves to its parent, so the sum over all goes on rising.
        ended = _seconds_of_ended_children()
        seconds = ended
        for child in identity.children_of(self._root, recursive=True):
            with contextlib.suppress(psutil.Error), child.oneshot():  # it may have ended
                times = child.cpu_times()
                seconds += times.user + times.system + times.children_user + times.children_system
                usage = _usage_of(child)
                size = size_of(child)
                shared[child.pid] = self._sharing.shared_by(child)  # the last that can fail
                children[child.pid] = usage
                sizes[child.pid] = size
        if ended == _seconds_of_ended_children():  # or one that just ended would be in neither part
            self._childrens_cores.update(seconds)
        self._children = children
        self._sizes = sizes
        self._sharing.follow(shared)


def _seconds_of_ended_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _usage_of(process: psutil.Process) -> _ProcessUsage:
    count_files = getattr(process, "num_fds" if psutil.POSIX else "num_handles")
    files = 0
    with contextlib.suppress(psutil.AccessDenied):  # it is a zombie, or another user's
        files = count_files()
    return _ProcessUsage(process.num_threads(), files)
