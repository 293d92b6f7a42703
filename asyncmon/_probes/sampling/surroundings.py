"""What explains a window's stacks: the cores, the queues of pools, and torch's compiler."""

import sys
import time
from pathlib import Path
from typing import Any

from asyncmon._probes.resources import limits
from asyncmon._probes.sampling import kernel
from asyncmon._probes.sampling.window import StackWindow


class Cores:
    """What the process's threads got of them, and wanted."""

    def __init__(self) -> None:
        self._cpu = time.process_time()
        self._readings: dict[int, tuple[int | None, int]] = {}  # each thread's CPU and ready time
        self.take_ready_ns()
        self._cgroups: list[Path] | None = None  # they are slow to find, so a short run does not
        self._limit = 0.0
        self._throttled = 0.0

    def take_ready_ns(self) -> dict[int, int]:
        """For each thread, by its native id: its time without a core since the last call."""
        before = self._readings
        self._readings = {}
        taken = {}
        for thread in kernel.thread_ids():
            cpu_before, ready_before = before.get(thread, (None, 0))
            cpu_ns = kernel.cpu_ns_of(thread)
            # Its clock is far quicker to read, and of thousands of threads most are idle.
            ready_ns = ready_before if cpu_ns == cpu_before else kernel.ready_ns_of(thread)
            self._readings[thread] = cpu_ns, ready_ns
            taken[thread] = max(ready_ns - ready_before, 0)
        return taken

    def describe(self, window: StackWindow, ready_ns: dict[int, int]) -> None:
        before = self._cpu
        self._cpu = time.process_time()
        window.cpu = round(self._cpu - before, 3)
        window.ready = round(sum(ready_ns.values()) / 1e9, 3)
        is_first = self._cgroups is None
        if self._cgroups is None:
            self._cgroups = limits.cpu_cgroups()
            self._limit = limits.cpu_limit()
        window.cores = self._limit
        before = self._throttled
        self._throttled = limits.throttled_seconds(self._cgroups)
        if not is_first:
            window.throttled = round(self._throttled - before, 3)


def queued_calls() -> int:
    """How many wait for a worker, in all the pools of `concurrent.futures`."""
    count = 0
    if queues := _registry("concurrent.futures.thread", "_threads_queues"):
        count += sum(queue.qsize() for queue in set(queues.values()))
    for reference in _registry("concurrent.futures.process", "_threads_wakeups"):
        if (manager := reference()) is not None:
            count += max(len(manager.pending_work_items) - len(manager.processes), 0)
    return count


def compilations() -> int:
    """How often torch has compiled the function that it has compiled most often."""
    module = sys.modules.get("torch._dynamo.convert_frame")
    counts: dict[object, int] = dict(getattr(module, "FRAME_COMPILE_COUNTER", {}))
    return max(counts.values(), default=0)


def _registry(module: str, name: str) -> dict[Any, Any]:
    """A copy of a `WeakKeyDictionary`'s contents, which another thread may be changing."""
    found = getattr(sys.modules.get(module), name, None)
    return {} if found is None else found.data.copy()
