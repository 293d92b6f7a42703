"""A thread that notes where a long turn is, since its stack is gone by the time it ends.

It decides nothing: a turn that it misses is still measured, and reported with a rougher place.
"""

from time import thread_time_ns
from typing import Protocol

from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import Thread
from asyncmon._runtime.wakeup import Flag


class Target(Protocol):
    def sample(self) -> float:
        """Take a sample if one is due, and return the seconds until the next may be."""


class Sampler:
    """One thread serves test after test: to start or wake it for each would slow a suite."""

    def __init__(self) -> None:
        self.cpu_ns = 0  # that its thread has used
        self._targets: list[Target] = []
        self._wanted: float | None = None  # by the last target added since the thread's last round
        self._wait: float | None = None  # how long the thread waits at most; None is for ever
        self.forget_thread()

    def forget_thread(self) -> None:
        self._wakeup = Flag()
        self._has_thread = False

    def add(self, target: Target, within: float) -> None:
        """Sample the target from no later than `within` seconds from now."""
        self._targets.append(target)
        self._wanted = within
        if not self._has_thread:
            self._has_thread = True
            Thread("asyncmon-guard", self._serve)
        elif (wait := self._wait) is None or wait > within:
            self._wakeup.set()

    def remove(self, target: Target) -> None:
        self._targets.remove(target)

    def _serve(self) -> None:
        while True:
            self._wait = None  # first, so that a target which this round misses sets the wakeup
            self._wakeup.clear()
            wanted, self._wanted = self._wanted, None
            self._wait = min((each.sample() for each in self._targets.copy()), default=wanted)
            self.cpu_ns = thread_time_ns()
            self._wakeup.wait(self._wait)


sampler = Sampler()
after_fork(Layer.FEATURES, sampler.forget_thread)
