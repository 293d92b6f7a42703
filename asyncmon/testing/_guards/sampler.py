"""A thread that notes where a long turn is, since its stack is gone by the time it ends.

It decides nothing: a turn that it misses is still measured, and reported with a rougher place.
"""

from collections.abc import Callable
from time import thread_time_ns

from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import Thread
from asyncmon._runtime.wakeup import Flag

# It takes a sample if one is due, and returns the seconds until the next may be.
TakeSample = Callable[[], float]


class StackSampler:
    """Calls each watch when it asks to be, on one thread that serves test after test.

    To start or wake a thread for each test would slow a suite.
    """

    def __init__(self) -> None:
        self.cpu_ns = 0  # that its thread has used
        self._callbacks: list[TakeSample] = []
        self._wanted: float | None = None  # the wait of the last `add` since the thread's round
        self._wait: float | None = None  # how long the thread waits at most; None is for ever
        self.forget_thread()

    def forget_thread(self) -> None:
        self._wakeup = Flag()
        self._has_thread = False

    def add(self, take_sample: TakeSample, within: float) -> None:
        """Call it from no later than `within` seconds from now, until `remove`."""
        self._callbacks.append(take_sample)
        self._wanted = within
        if not self._has_thread:
            self._has_thread = True
            Thread("asyncmon-guard", self._serve)
            return
        wait = self._wait  # read once, as the thread changes it
        if wait is None or wait > within:
            self._wakeup.set()

    def remove(self, take_sample: TakeSample) -> None:
        self._callbacks.remove(take_sample)

    def _serve(self) -> None:
        while True:
            self._wait = None  # first, so that an `add` which this round misses sets the wakeup
            self._wakeup.clear()
            wanted = self._wanted
            self._wanted = None
            waits = [take_sample() for take_sample in self._callbacks.copy()]
            # Between tests it keeps the last one's pace for a round, so the next need not wake it.
            self._wait = min(waits, default=wanted)
            self.cpu_ns = thread_time_ns()
            self._wakeup.wait(self._wait)


sampler = StackSampler()
after_fork(Layer.FEATURES, sampler.forget_thread)
