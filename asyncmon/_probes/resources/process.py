"""What this process and its descendants use.

Reading the descendants takes longer the more there are, and finding the memory that they share
takes longer the more there is. So each is done only as often as its budget of CPU time allows.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from asyncmon._probes.resources import limits

_SHORTEST_SPAN = 0.05  # seconds; the system counts other processes' CPU time in ticks of 10 ms
_ROUNDING = 0.025  # seconds by which a total can fall when the same ticks are added up anew
_MOST_SAVED = 0.01  # seconds of CPU time
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC
_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")


class _Usage(NamedTuple):
    memory: float
    threads: int
    open_files: int


class _Budget:
    """CPU seconds for a costly job: `allowance` for each reading, and at least for each second."""

    def __init__(self, allowance: float) -> None:
        self._allowance, self._saved, self._at = allowance, _MOST_SAVED, time.monotonic()

    def run(self, job: Callable[[], None]) -> None:
        before, self._at = self._at, time.monotonic()
        self._saved = min(self._saved + self._allowance * max(self._at - before, 1), _MOST_SAVED)
        if self._saved > 0:
            began = time.thread_time()
            job()
            self._saved -= time.thread_time() - began


class _Cores:
    """The rate at which a total of CPU seconds rises. It is None until there are two totals."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._last: tuple[float, float] | None = None

    def update(self, seconds: float) -> None:
        now = time.monotonic()
        if self._last is not None:
            span = now - self._last[0]
            if span < _SHORTEST_SPAN and self.value is not None:
                return
            if seconds < self._last[1] - _ROUNDING:
                # A process has ended, and its time is not in its parent's. If it is by the next
                # reading, that rise is its whole life's, so start afresh from there.
                self._last = None
                return
            self.value = max(seconds - self._last[1], 0) / max(span, _SHORTEST_SPAN)
        self._last = now, seconds


class ProcessTree:
    def __init__(self) -> None:
        self._root = psutil.Process()
        self._own_cores, self._childrens_cores = _Cores(), _Cores()
        self._children: dict[int, _Usage] = {}  # by pid
        self._shared: dict[int, float] = {}  # a child's resident bytes that others count too
        self._limits: dict[str, float] = {}
        self._for_children, self._for_sharing = _Budget(6e-4), _Budget(3e-4)
        self._for_limits = _Budget(5e-5)

    def read(self) -> dict[str, float]:
        """The gauges' values, by name. The CPU's is the mean since the last call."""
        self._own_cores.update(time.process_time())
        self._for_limits.run(self._read_limits)
        self._for_children.run(self._read_children)
        if self._children:
            self._for_sharing.run(self._measure_sharing)
        memory, threads, files = map(
            sum, zip(_usage_of(self._root), *self._children.values(), strict=True)
        )
        shared = sum(min(self._shared[pid], each.memory) for pid, each in self._children.items())
        values = {
            "process/memory": memory - shared,
            "process/threads": threads,
            "process/open_files": files,
        }
        if (cores := self._own_cores.value) is not None:
            values["process/cpu"] = cores + (self._childrens_cores.value or 0)
        return values | self._limits

    def _read_limits(self) -> None:
        self._limits = {
            "process/cpu_limit": limits.cpu_limit(),
            "process/memory_limit": limits.memory_limit(),
        }

    def _read_children(self) -> None:
        # An ended child's time moves to its parent, so the sum over all goes on rising.
        children, shared, seconds = {}, {}, (ended := sum(os.times()[2:4]))
        for child in _descendants(self._root):
            with contextlib.suppress(psutil.Error), child.oneshot():  # it may have ended
                seconds += sum(child.cpu_times()[:4])
                known = self._shared.get(child.pid)
                shared[child.pid] = _guess_shared(child) if known is None else known
                children[child.pid] = _usage_of(child)
        if ended == sum(os.times()[2:4]):  # or one that ended just now would be in neither part
            self._childrens_cores.update(seconds)
        self._children, self._shared = children, shared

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
        for pid, size in sizes.items():
            self._shared[pid] = (size.rss - size.uss) * (1 - among_children / (shared or 1))


def _descendants(parent: psutil.Process) -> Iterator[psutil.Process]:
    """psutil looks at every process of the host, so Linux's own lists are used where they exist."""
    with contextlib.suppress(psutil.Error, OSError):  # it has ended, or a sandbox hides it
        if not _LISTS_CHILDREN:
            yield from parent.children(recursive=True)
            return
        for thread in os.listdir(folder := f"/proc/{parent.pid}/task"):
            for pid in _listed_in(Path(folder, thread, "children")):
                with contextlib.suppress(psutil.Error):
                    yield (child := psutil.Process(pid))
                    yield from _descendants(child)


def _listed_in(file: Path) -> list[int]:
    with contextlib.suppress(OSError):  # the thread has ended
        return [int(pid) for pid in file.read_bytes().split()]
    return []


def _guess_shared(child: psutil.Process) -> float:
    """Until it is measured: a fork shares all that it has, and a new program only its files."""
    memory, flags = child.memory_info(), 0
    with contextlib.suppress(OSError):  # only Linux tells, and elsewhere forks are rare
        flags = int(Path(f"/proc/{child.pid}/stat").read_bytes().rpartition(b")")[2].split()[6])
    return float(memory.rss if flags & _FORKED_WITHOUT_EXEC else getattr(memory, "shared", 0))


def _usage_of(process: psutil.Process) -> _Usage:
    files = 0
    with contextlib.suppress(psutil.AccessDenied):  # it is a zombie, or another user's
        files = getattr(process, "num_fds" if psutil.POSIX else "num_handles")()
    return _Usage(process.memory_info().rss, process.num_threads(), files)
