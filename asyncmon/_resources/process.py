"""What this process and its descendants use.

Finding the descendants takes longer on a busy host, and finding the memory that they share takes
longer the more there is. So both are done only as often as a small share of a core allows.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from asyncmon._resources import limits

_SHORTEST_SPAN = 0.05  # seconds; the system counts CPU time in ticks of 10 ms


class _Usage(NamedTuple):
    cpu_seconds: float  # with those of its children that have ended
    resident: int
    threads: int
    open_files: int


class _Ration:
    """Lets a costly job run again once it has averaged no more than `share` of a core."""

    def __init__(self, share: float) -> None:
        self._share, self._next = share, 0.0

    def run(self, job: Callable[[], None]) -> None:
        if (now := time.monotonic()) >= self._next:
            began = time.thread_time()
            job()
            self._next = now + (time.thread_time() - began) / self._share


class ProcessTree:
    def __init__(self) -> None:
        self._root = psutil.Process()
        self._children: list[psutil.Process] = []
        self._shared: dict[psutil.Process, float] = {}  # resident bytes that others count too
        self._limits: dict[str, float] = {}
        self._cores: dict[str, float] = {}
        self._searches, self._sharing, self._limit_reads = map(_Ration, (8e-4, 8e-4, 1e-4))
        self._searched_at = self._unknown_since = time.monotonic()
        self._cpu_at: float | None = None
        self._cpu_seconds: dict[psutil.Process, float] = {}

    def read(self) -> dict[str, float]:
        """The gauges' values, by name. The CPU's is the mean since the last call."""
        self._searches.run(self._find_children)
        self._limit_reads.run(self._read_limits)
        usage = dict(self._usage())
        self._update_cores({process: each.cpu_seconds for process, each in usage.items()})
        return {
            **self._cores,
            **self._limits,
            "process/memory": self._memory(usage),
            "process/threads": sum(each.threads for each in usage.values()),
            "process/open_files": sum(each.open_files for each in usage.values()),
        }

    def _find_children(self) -> None:
        self._unknown_since, self._searched_at = self._searched_at, time.monotonic()
        with contextlib.suppress(psutil.Error, OSError):  # a sandbox may hide other processes
            self._children = self._root.children(recursive=True)

    def _read_limits(self) -> None:
        self._limits = {
            "process/cpu_limit": limits.cpu_limit(),
            "process/memory_limit": limits.memory_limit(),
        }

    def _usage(self) -> Iterator[tuple[psutil.Process, _Usage]]:
        own = _usage_of(self._root)
        ended = os.times()
        exact = time.process_time() + ended.children_user + ended.children_system
        yield self._root, own._replace(cpu_seconds=exact)
        for child in self._children:
            with contextlib.suppress(psutil.Error):  # it has ended
                yield child, _usage_of(child)

    def _update_cores(self, seconds: dict[psutil.Process, float]) -> None:
        now, before = time.monotonic(), self._cpu_seconds
        if self._cpu_at is not None:
            span = now - self._cpu_at
            if span < _SHORTEST_SPAN and self._cores:
                return
            # An ended child's time moves to its parent, so the sum goes on rising. A child that
            # was found late has spent its time over more than this span.
            earlier = max(1 - span / (now - self._unknown_since), 0)
            found_late = sum(each for process, each in seconds.items() if process not in before)
            spent = sum(seconds.values()) - sum(before.values()) - found_late * earlier
            own = seconds[self._root] - before[self._root]
            if any(process not in seconds for process in before):
                own = 0  # it now includes time that was counted before
            self._cores = {"process/cpu": min(max(spent, own, 0) / span, os.cpu_count() or 1)}
        self._cpu_at, self._cpu_seconds = now, seconds

    def _memory(self, usage: dict[psutil.Process, _Usage]) -> float:
        children = {each: usage[each].resident for each in usage if each is not self._root}
        # Until it is measured, a new child is taken to share all that it has, as a fork does.
        self._shared = {each: self._shared.get(each, size) for each, size in children.items()}
        if children:
            self._sharing.run(functools.partial(self._measure_sharing, list(children)))
        own = usage[self._root].resident
        return own + sum(max(size - self._shared[each], 0) for each, size in children.items())

    def _measure_sharing(self, children: list[psutil.Process]) -> None:
        sizes = {}
        for process in [self._root, *children]:
            with contextlib.suppress(psutil.Error):
                sizes[process] = process.memory_full_info()
        proportional = sum(getattr(size, "pss", 0) for size in sizes.values())  # on Linux
        own = sizes.pop(self._root, None) or self._root.memory_info()
        private = sum(size.uss for size in sizes.values())
        shared = sum(size.rss for size in sizes.values()) - private
        # What children share only with each other is neither private nor this process's.
        among_children = max(proportional - own.rss - private, 0)
        for child, size in sizes.items():
            self._shared[child] = (size.rss - size.uss) * (1 - among_children / (shared or 1))


def _usage_of(process: psutil.Process) -> _Usage:
    with process.oneshot():
        files = 0
        with contextlib.suppress(psutil.AccessDenied):  # it is a zombie, or another user's
            files = getattr(process, "num_fds" if psutil.POSIX else "num_handles")()
        times = process.cpu_times()
        return _Usage(sum(times[:4]), process.memory_info().rss, process.num_threads(), files)
