"""The stretches of a thread's time that are no block: collections, and excused code."""

import itertools
from collections import deque
from threading import get_ident
from time import thread_time_ns

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.collector import CollectorHook

WallAndCpu = tuple[int, int]  # the wall clock and the thread's CPU time, in nanoseconds
Stretch = tuple[WallAndCpu, WallAndCpu]  # a start and an end

_COLLECTIONS_KEPT = 10_000  # a turn that causes more has made millions of objects


class Collections:
    """Notes the garbage collector's latest runs on all threads, until `stop`."""

    def __init__(self) -> None:
        self._runs: deque[tuple[int, WallAndCpu, WallAndCpu]] = deque(maxlen=_COLLECTIONS_KEPT)
        # The collector's callbacks must run no Python code, so they are made of iterators. The
        # first keeps a reading. The second appends the thread, that reading and a new one.
        began = deque([(0, 0)], maxlen=1)
        readings = zip(iter(real_ns, None), iter(thread_time_ns, None), strict=False)
        starts = map(began.__getitem__, itertools.repeat(0))
        runs = zip(iter(get_ident, None), starts, readings, strict=False)
        note_start = map(began.append, readings)
        note_run = map(self._runs.append, runs)
        self._hook = CollectorHook(note_start.__next__, note_run.__next__)
        self._hook.install()

    def stop(self) -> None:
        self._hook.remove()

    def of_this_thread(self, since: int) -> list[Stretch]:
        thread_id = get_ident()
        latest = itertools.takewhile(lambda run: run[1][0] >= since, reversed(self._runs.copy()))
        return [(start, end) for thread, start, end in latest if thread == thread_id]


class Pauses:
    """The pauses of one thread. Other threads may only read `is_open` and `last_end`."""

    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._closed: list[Stretch] = []
        self._depth = 0  # how many are open, one inside the other
        self._open_since = 0, 0
        self.last_end = 0  # by the wall clock

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def open(self) -> None:
        if not self._depth:
            self._open_since = real_ns(), thread_time_ns()
        self._depth += 1

    def close(self) -> None:
        if self._depth == 1:
            self.last_end = real_ns()
            self._closed.append((self._open_since, (self.last_end, thread_time_ns())))
        self._depth -= 1

    def close_all(self) -> None:
        while self.is_open:
            self.close()

    def forget(self) -> None:
        self._closed.clear()

    def total(self, first: int, last: int) -> WallAndCpu:
        """The length of the pauses between two times. One inside another counts once."""
        wall = 0
        cpu = 0
        counted_until = first
        pauses = self._closed + self._collections.of_this_thread(first)
        for (start, start_cpu), (end, end_cpu) in sorted(pauses):
            if counted_until <= start and end <= last:
                wall += end - start
                cpu += end_cpu - start_cpu
                counted_until = end
        return wall, cpu
