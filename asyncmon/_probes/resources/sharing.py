"""The memory of a process and its children, with what they share counted once.

Measuring what they share takes longer the more there is, so it is done rarely. A page that is
copied on write in between changes no process's size, and shows only as a page fault. So many faults
bring the next measurement forward, on a budget of its own.

A program that allocates and frees also faults, so each false alarm puts the next one off. Alarms
that the machine's own total confirms are put off apart from the others.
"""

import contextlib
import mmap
import time
from typing import NamedTuple

import psutil

from asyncmon._probes.resources import limits
from asyncmon._probes.resources.budget import Budget
from asyncmon._runtime import identity

_NOTABLE = 0.02  # of all memory
_SHORTEST_WAIT = 0.5  # seconds before an early measurement
_BACKOFF = 4
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


class Size(NamedTuple):
    """Of one process."""

    resident: float  # bytes
    faults: int


class TreeMemory(NamedTuple):
    """In bytes."""

    used: float
    unmeasured: float  # by which that may be too low; 0 unless it is notable


class _Measurement(NamedTuple):
    """How things stood when the sharing was measured."""

    sizes: dict[int, Size]
    of_others: float
    time: float


class Sharing:
    """Give `read` the sizes of this process and of the children in the last `follow`, by pid."""

    def __init__(self, root: psutil.Process) -> None:
        self._root = root
        self._shared: dict[int, float] = {}  # a child's resident bytes that others count too
        self._last = _Measurement({}, 0, time.monotonic())
        self._expect_change()
        self._in_turn = Budget(3e-4)
        self._early = Budget(3e-4, most_saved=1.0)  # copying comes in bursts

    def shared_by(self, child: psutil.Process) -> float:
        known = self._shared.get(child.pid)
        return _guess_shared(child) if known is None else known

    def follow(self, shared: dict[int, float]) -> None:
        """These are the children now, each with its `shared_by`."""
        if shared.keys() - self._shared.keys():
            self._expect_change()
        self._shared = shared

    def read(self, sizes: dict[int, Size]) -> TreeMemory:
        """Measure the sharing in its turn, or early if a notable part may have been copied."""
        before = self._used(sizes)
        unmeasured: float

        def measure() -> None:
            self._measure()
            self._last = _Measurement(sizes, self._of_others(sizes), time.monotonic())

        def measure_early() -> None:
            nonlocal unmeasured
            measure()
            unmeasured = 0
            self._waits[is_confirmed] *= _BACKOFF

        self._in_turn.run(measure)
        unmeasured = self._unmeasured(sizes)
        is_confirmed = bool(unmeasured)
        has_waited = time.monotonic() - self._last.time >= self._waits[is_confirmed]
        if has_waited and self._touched(sizes):
            self._early.run(measure_early)
        used = self._used(sizes)
        if abs(used - before) > _NOTABLE * before:
            self._expect_change()
        return TreeMemory(used, unmeasured)

    def _expect_change(self) -> None:
        self._waits = {True: _SHORTEST_WAIT, False: _SHORTEST_WAIT}  # by whether it is confirmed

    def _total_shared(self, sizes: dict[int, Size]) -> float:
        return sum(min(shared, sizes[pid].resident) for pid, shared in self._shared.items())

    def _used(self, sizes: dict[int, Size]) -> float:
        return sum(size.resident for size in sizes.values()) - self._total_shared(sizes)

    def _of_others(self, sizes: dict[int, Size]) -> float:
        """What the machine's other programs hold, and any of ours that we have missed."""
        return limits.resident_on_machine() - self._used(sizes)

    def _touched(self, sizes: dict[int, Size]) -> float:
        """The most bytes that can have ceased to be shared since the last measurement."""
        touched = 0.0
        for pid, size in sizes.items():
            earlier = self._last.sizes.get(pid, Size(0, 0))
            touched += (size.faults - earlier.faults) * mmap.PAGESIZE
            touched += max(earlier.resident - size.resident, 0)  # others may still hold these
        return self._if_notable(min(touched, self._total_shared(sizes)), sizes)

    def _unmeasured(self, sizes: dict[int, Size]) -> float:
        """As many of those as the machine's total confirms."""
        touched = self._touched(sizes)
        if not touched:
            return 0
        unexplained = abs(self._of_others(sizes) - self._last.of_others)
        return self._if_notable(min(touched, unexplained), sizes)

    def _if_notable(self, amount: float, sizes: dict[int, Size]) -> float:
        return amount if amount > _NOTABLE * self._used(sizes) else 0

    def _measure(self) -> None:
        sizes = {}
        for pid in [self._root.pid, *self._shared]:
            with contextlib.suppress(psutil.Error):
                sizes[pid] = psutil.Process(pid).memory_full_info()
        proportional = sum(getattr(size, "pss", 0) for size in sizes.values())  # on Linux
        own = sizes.pop(self._root.pid, None) or self._root.memory_info()
        private = sum(size.uss for size in sizes.values())
        shared = sum(size.rss for size in sizes.values()) - private
        # What children share only with each other is neither private nor this process's.
        among_children = max(proportional - own.rss - private, 0)
        counted_elsewhere = 1 - among_children / (shared or 1)  # as a share of `shared`
        for pid, size in sizes.items():
            self._shared[pid] = (size.rss - size.uss) * counted_elsewhere


def size_of(process: psutil.Process) -> Size:
    return Size(process.memory_info().rss, _stat_field(process, identity.StatField.MINOR_FAULTS))


def _guess_shared(child: psutil.Process) -> float:
    """Until it is measured: a fork shares all that it has, and a new program only its files."""
    memory = child.memory_info()
    if _stat_field(child, identity.StatField.FLAGS) & _FORKED_WITHOUT_EXEC:
        return float(memory.rss)
    return float(getattr(memory, "shared", 0))


def _stat_field(process: psutil.Process, field: identity.StatField) -> int:
    try:
        return identity.stat_field(process.pid, field)
    except OSError:  # only Linux tells, and elsewhere forks are rare
        return 0
