"""The stretches of a thread's time that are no block: collections, and allowed code."""

from threading import get_ident
from time import thread_time_ns
from typing import Any

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.collector import CollectorHook

Reading = tuple[int, int]  # the wall clock and the thread's CPU time, in nanoseconds


class Pauses:
    """Notes the pauses of the calling thread, until `stop`. Only that thread may use it."""

    def __init__(self) -> None:
        self._thread_id = get_ident()
        self._allowed: list[tuple[Reading, Reading]] = []
        self._collections: list[Any] = []  # a thread and a reading, at each start and each stop
        self.open_since: Reading | None = None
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

    def total(self, first: int, last: int) -> Reading:
        """The length of the pauses between two times. One inside another counts once."""
        own = [reading for thread, reading in self._collections.copy() if thread == self._thread_id]
        wall = cpu = 0
        for start, end in sorted([*self._allowed, *zip(own[::2], own[1::2], strict=False)]):
            if first <= start[0] and end[0] <= last:
                wall, cpu, first = wall + end[0] - start[0], cpu + end[1] - start[1], end[0]
        return wall, cpu
