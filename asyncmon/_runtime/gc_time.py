"""The time that Python's garbage collector takes.

Invariant: the collector's callback runs no Python code. Python would handle a pending Ctrl-C in
such code, and it discards what a callback raises, so that Ctrl-C would be lost.
"""

import gc
import itertools
import operator
import time
from collections import deque
from functools import partial


class GcTime:
    def __init__(self) -> None:
        began = deque([time.perf_counter()], maxlen=1)
        self._total = deque([0.0], maxlen=1)
        self._taken = 0.0
        now = iter(time.perf_counter, None)
        pauses = map(operator.sub, now, map(began.__getitem__, itertools.repeat(0)))

        class Phases:
            start = property(partial(next, map(began.append, now)))
            stop = property(partial(next, map(self._total.append, itertools.accumulate(pauses))))

        self._callback = partial(getattr, Phases())  # it is called with "start" or "stop"
        gc.callbacks.append(self._callback)

    def take(self) -> float:
        """The seconds since the last call."""
        before, self._taken = self._taken, self._total[0]
        return self._taken - before

    def close(self) -> None:
        if self._callback in gc.callbacks:
            gc.callbacks.remove(self._callback)
