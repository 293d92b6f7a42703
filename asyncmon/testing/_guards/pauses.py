"""The stretches of a thread's time that are no block: collections, and excused code."""

import itertools
from collections import deque
from collections.abc import Iterator
from threading import get_ident
from time import thread_time_ns

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.collector import CollectorHook

WallAndCpu = tuple[int, int]  # the wall clock and the thread's CPU time, in nanoseconds
Stretch = tuple[WallAndCpu, WallAndCpu]  # a start and an end
_Run = tuple[int, WallAndCpu, WallAndCpu]  # a thread, a start and an end

_COLLECTIONS_KEPT = 10_000  # a turn that causes more has made millions of objects


class Collections:
    """Notes the garbage collector's latest runs on all threads, until `stop`."""

    def __init__(self) -> None:
        self._runs: deque[_Run] = deque(maxlen=_COLLECTIONS_KEPT)
        # The collector's callbacks must run no Python code, so they are made of iterators. The
        # first keeps a reading. The second appends the thread, that reading and a new one.
        self._began = deque([(0, 0)], maxlen=1)  # when the latest did
        readings = zip(iter(real_ns, None), iter(thread_time_ns, None), strict=False)
        starts = map(self._began.__getitem__, itertools.repeat(0))
        runs = zip(iter(get_ident, None), starts, readings, strict=False)
        note_start = map(self._began.append, readings)
        note_run = map(self._runs.append, runs)
        self._hook = CollectorHook(note_start.__next__, note_run.__next__)
        self._hook.install()

    def stop(self) -> None:
        self._hook.remove()

    def of_this_thread(self, since: int) -> list[Stretch]:
        thread_id = get_ident()
        return [(run[1], run[2]) for run in self._ended_after(since) if run[0] == thread_id]

    def time_between(self, first: int, last: int) -> int:
        """By the wall clock, on any thread, and with one that is still running."""
        latest, _ = self._began[0]
        ends = {start: end for _, (start, _), (end, _) in self._ended_after(first)}
        last_run = self._runs[-1] if self._runs else None
        if latest and (last_run is None or last_run[1][0] != latest):
            ends[latest] = last
        return sum(max(min(end, last) - max(start, first), 0) for start, end in ends.items())

    def _ended_after(self, moment: int) -> Iterator[_Run]:
        return itertools.takewhile(lambda run: run[2][0] > moment, reversed(self._runs.copy()))


class Pauses:
    """The pauses of one thread. Others may only use `is_open`, `last_end` and `unpaused`."""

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

    def unpaused(self, first: int, last: int) -> int:
        """The time that a stack which is seen at `last` stands for, if it was before at `first`."""
        if self.is_open:
            return 0
        first = max(first, self.last_end)
        return last - first - self._collections.time_between(first, last)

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
