"""Wake-ups for tasks, on the real clock.

An event loop rounds its timers to milliseconds, and a test may have frozen its clock, so a
thread keeps the time. The heap changes only under its lock.
"""

import heapq
import itertools
from collections.abc import Callable
from functools import partial
from typing import Self

from asyncmon._runtime import clock, native
from asyncmon._runtime.loops import require_loop
from asyncmon._runtime.threads import Thread
from asyncmon._runtime.wakeup import Flag

OnAlarm = Callable[[], object]

_LONGEST_WAIT = 3600  # seconds; a lock refuses a timeout that is too long


class Alarms:
    """Calls back at precise times. Enter it on the loop that is to run the callbacks."""

    def __init__(self) -> None:
        self._loop = require_loop()
        self._heap: list[tuple[int, int, OnAlarm]] = []
        self._order = itertools.count()  # breaks ties, as callbacks cannot be compared
        self._lock = native.Lock()  # for the heap
        self._changed = Flag()
        self._closed = False

    def __enter__(self) -> Self:
        self._thread = Thread("asyncmon alarms", self._run)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._changed.set()
        self._thread.join()

    def call_at(self, time_ns: int, callback: OnAlarm) -> None:
        entry = time_ns, next(self._order), callback
        with self._lock:
            heapq.heappush(self._heap, entry)
            if self._heap[0] is entry:
                self._changed.set()

    def _run(self) -> None:
        while due := self._wait_for_due():
            self._loop.call_soon(partial(_call_all, due))

    def _wait_for_due(self) -> list[OnAlarm]:
        """The callbacks whose time has come, or none once closed."""
        heap = self._heap
        due: list[OnAlarm] = []
        while not (due or self._closed):
            with self._lock:
                self._changed.clear()
                now = clock.real_ns()
                timeout = None
                while heap:
                    time_ns, _, callback = heap[0]
                    if time_ns > now:
                        timeout = min((time_ns - now) / 1e9, _LONGEST_WAIT)
                        break
                    heapq.heappop(heap)
                    due.append(callback)
            if not (due or self._closed):  # `clear` may have undone the closing's `set`
                self._changed.wait(timeout)
        return due


def _call_all(callbacks: list[OnAlarm]) -> None:
    for callback in callbacks:
        callback()
