"""The stretches of a thread's time that are no block: collections, and allowed code."""

from threading import get_ident
from time import thread_time_ns
from typing import Any

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.collector import CollectorHook

WallAndCpu = tuple[int, int]  # the wall clock and the thread's CPU time, in nanoseconds


class Pauses:
    """Notes the pauses of the calling thread, until `stop`. Only that thread may use it."""

    def __init__(self) -> None:
        self._thread_id = get_ident()
        self._allowed: list[tuple[WallAndCpu, WallAndCpu]] = []  # a start and an end
        self._collections: list[Any] = []  # a thread and a reading, at each start and each stop
        self.open_since: WallAndCpu | None = None  # while allowed code runs
        # The collector's callback must run no Python code, so it is made of iterators. Each call
        # appends `(get_ident(), (real_ns(), thread_time_ns()))` to the collections.
        readings = zip(iter(real_ns, None), iter(thread_time_ns, None), strict=False)
        marks = zip(iter(get_ident, None), readings, strict=False)
        note = map(self._collections.append, marks).__next__
        self._hook = CollectorHook(note, note)
        self._hook.install()

    def stop(self) -> None:
        self._hook.remove()

    def open(self) -> None:
        self.open_since = real_ns(), thread_time_ns()

    def close(self) -> None:
        if self.open_since is not None:
            self._allowed.append((self.open_since, (real_ns(), thread_time_ns())))
            self.open_since = None

    def forget(self) -> None:
        self._allowed.clear()
        self._collections.clear()

    def total(self, first: int, last: int) -> WallAndCpu:
        """The length of the pauses between two times. One inside another counts once."""
        wall = 0
        cpu = 0
        counted_until = first
        for (start, start_cpu), (end, end_cpu) in sorted(self._allowed + self._own_collections()):
            if counted_until <= start and end <= last:
                wall += end - start
                cpu += end_cpu - start_cpu
                counted_until = end
        return wall, cpu

    def _own_collections(self) -> list[tuple[WallAndCpu, WallAndCpu]]:
        """The start and the end of each collection that this thread ran."""
        marks = self._collections.copy()
        readings = [reading for thread, reading in marks if thread == self._thread_id]
        return list(zip(readings[::2], readings[1::2], strict=False))
