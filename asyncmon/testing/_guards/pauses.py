"""The stretches of a thread's time that are no block: collections, and excused code."""

import itertools
from collections import deque
from collections.abc import Iterator
from threading import get_ident
from time import thread_time_ns

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.collector import CollectorHook
from asyncmon.testing._guards.usage import Spent, spent_so_far

WallAndCpu = tuple[int, int]  # the wall clock and the thread's CPU time, in nanoseconds
Stretch = tuple[Spent, Spent]  # at its start and at its end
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
        return [
            (_as_spent(*start), _as_spent(*end))
            for thread, start, end in self._ended_after(since)
            if thread == thread_id
        ]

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


def _as_spent(wall: int, cpu: int) -> Spent:
    """A collection does not sleep, so it waits for a core whenever it does not run."""
    return Spent(wall, cpu, queued=wall - cpu)


class Pauses:
    """The pauses of one thread. Others may only use `is_open`, `last_end` and `unpaused`."""

    def __init__(self, collections: Collections) -> None:
        self._collections = collections
        self._closed: list[Stretch] = []
        self._depth = 0  # how many are open, one inside the other
        self._open_since = Spent()
        self.last_end = 0  # by the wall clock

    @property
    def is_open(self) -> bool:
        return self._depth > 0

    def open(self) -> None:
        if not self._depth:
            self._open_since = spent_so_far()
        self._depth += 1

    def close(self) -> None:
        if self._depth == 1:
            end = spent_so_far()
            self.last_end = end.wall
            self._closed.append((self._open_since, end))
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

    def total(self, first: int, last: int) -> Spent:
        """The length of the pauses between two times. One inside another counts once."""
        wall = 0
        cpu = 0
        queued = 0
        counted_until = first
        for start, end in sorted(self._closed + self._collections.of_this_thread(first)):
            if counted_until <= start.wall and end.wall <= last:
                wall += end.wall - start.wall
                cpu += end.cpu - start.cpu
                queued += end.queued - start.queued
                counted_until = end.wall
        return Spent(wall, cpu, queued)
