"""The memory and the CPU time that a run takes, and the CPU time that it is denied."""

import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from asyncmon._probes.resources import limits
from asyncmon._probes.sampling.kernel import ready_ns_of
from asyncmon._probes.sampling.surroundings import Cores
from asyncmon._runtime.threads import Thread
from asyncmon._runtime.wakeup import Flag

BUSY = 0.85
"""The share of a core from which it counts as fully used."""
_SAMPLE_SECONDS = 0.05
_SHORTEST_STRETCH = 0.25


class Footprint(NamedTuple):
    peak_memory: int
    """In bytes."""
    cpu_time: float
    """In seconds."""
    core_wait: float
    """The seconds for which threads were ready and got no core, summed over them."""


class FootprintMeter:
    """Watches this process's memory while it is entered, and its CPU time from `start()` on."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._earlier_peak = self._lifetime_peak()
        self._sampled_peak = self._resident()
        self._cpu_start: float | None = None
        self._cores = Cores()
        self._cgroups = limits.cpu_cgroups()
        self._throttled_before = 0.0
        self._closed = Flag()

    def __enter__(self) -> Self:
        self._thread = Thread("asyncmon memory", self._sample)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()

    def start(self) -> None:
        self._cores.take_ready_ns()
        self._throttled_before = limits.throttled_seconds(self._cgroups)
        self._cpu_start = time.process_time()

    def read(self) -> Footprint:
        cpu_time = 0.0
        core_wait = 0.0
        if self._cpu_start is not None:
            cpu_time = time.process_time() - self._cpu_start
            ready = sum(self._cores.take_ready_ns().values()) / 1e9
            throttled = limits.throttled_seconds(self._cgroups) - self._throttled_before
            core_wait = max(ready, throttled)
        # The system's own figure misses no brief peak, but it is the run's only if it rose.
        lifetime = self._lifetime_peak()
        exact = lifetime if lifetime > self._earlier_peak else 0
        return Footprint(max(exact, self._sampled_peak, self._resident()), cpu_time, core_wait)

    def _sample(self) -> None:
        while not self._closed.wait(_SAMPLE_SECONDS):
            self._sampled_peak = max(self._sampled_peak, self._resident())

    def _resident(self) -> int:
        try:
            return self._process.memory_info().rss
        except OSError:  # A run with many connections can use up the file descriptors.
            return 0

    def _lifetime_peak(self) -> int:
        if sys.platform == "win32":
            return self._process.memory_info().peak_wset
        if sys.platform == "linux":  # There, `getrusage` starts from the parent's peak.
            with suppress(OSError, IndexError):
                status = Path("/proc/self/status").read_bytes()
                kibibytes = status.split(b"VmHWM:")[1].split()[0]
                return int(kibibytes) * 1024
            return 0
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class LoopMeter:
    """For how many seconds the thread that makes and samples it was fully busy.

    A mean over the run would hide that: a run of long calls fills up and drains slowly.
    """

    def __init__(self) -> None:
        self.saturated_seconds = 0.0
        # Both as they were when the current stretch began.
        self._elapsed = 0.0
        self._busy = _thread_busy_seconds()

    def sample(self, elapsed: float, *, last: bool = False) -> None:
        stretch = elapsed - self._elapsed
        if last or stretch >= _SHORTEST_STRETCH:
            busy = _thread_busy_seconds()
            if busy - self._busy >= BUSY * stretch:
                self.saturated_seconds += stretch
            self._elapsed = elapsed
            self._busy = busy


def _thread_busy_seconds() -> float:
    """How long this thread has run and, on Linux, has been waiting for a core to run on."""
    return time.thread_time() + ready_ns_of(threading.get_native_id()) / 1e9
