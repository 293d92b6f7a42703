"""Wake-ups for tasks, on the real clock.

An event loop rounds its timers to milliseconds, and a test may have frozen its clock, so a
thread keeps the time. The heap changes only under the condition's lock.
"""

import heapq
import itertools
import threading
from collections.abc import Callable
from functools import partial
from typing import Self

from asyncmon._runtime import clock
from asyncmon._runtime.loops import require_loop
from asyncmon._runtime.threads import Thread

Callback = Callable[[], object]


class Alarms:
    """Use it as a context manager, on the loop that is to run the callbacks."""

    def __init__(self) -> None:
        self._loop = require_loop()
        self._heap: list[tuple[int, int, Callback]] = []
        self._order = itertools.count()
        self._changed = threading.Condition(threading.Lock())
        self._closed = False

    def __enter__(self) -> Self:
        self._thread = Thread("asyncmon alarms", self._run)
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def call_at(self, time_ns: int, callback: Callback) -> None:
        entry = time_ns, next(self._order), callback
        with self._changed:
            heapq.heappush(self._heap, entry)
            if self._heap[0] is entry:
                self._changed.notify()

    def _run(self) -> None:
        while due := self._wait_for_due():
            self._loop.call_soon(partial(_call_all, due))

    def _wait_for_due(self) -> list[Callback]:
        """The callbacks whose time has come, or none once closed."""
        heap, due = self._heap, list[Callback]()
        with self._changed:
            while not (due or self._closed):
                now = clock.real_ns()
                while heap and heap[0][0] <= now:
                    due.append(heapq.heappop(heap)[2])
                if not due:
                    self._changed.wait(min((heap[0][0] - now) / 1e9, 3600) if heap else None)
        return due


def _call_all(callbacks: list[Callback]) -> None:
    for callback in callbacks:
        callback()
