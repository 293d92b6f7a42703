"""A series' mutable state. Nothing outside this module and its subclass touches its fields.

Invariant: recorders append to `_buffer` with no lock. Everything else happens under `lock`, which
takes samples from the buffer's front and never replaces the list, so each is taken exactly once.
Where samples move, the new state is worked out first and then stored with no call in between.
Ctrl-C lands only at calls and at loops' ends, so it finds each sample in one place or the other.
That is why lists are extended with `+=` here: `extend` is a call.
"""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsFloat

import msgspec

from asyncmon._metrics.series import tensors
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import MAX_LOOSE, Aggregate, OnDevice, Part, fold, joined
from asyncmon._metrics.series.totals import CUMULATIVE, Total
from asyncmon._runtime import clock
from asyncmon._runtime.lock import DeferringLock
from asyncmon._runtime.untraced import untraced
from asyncmon._summary.aggregation import Aggregation
from asyncmon._summary.numbers import as_arrays, as_float, as_weight
from asyncmon._summary.summary import of_arrays

if TYPE_CHECKING:
    from asyncmon._metrics.series.windows import Windows

BUFFER_SIZE = 8192  # samples that are summarised together
NO_WINDOW = -1
AT_STEP = 2**100  # the end of a window that `step()` closes
_IDLE_STEPS = 8
_FEW = 32  # up to here, adding one by one is quicker than summarising

# One lock for all cells: with one each, two finalizers that record could wait for each other.
lock = DeferringLock()


class StepSpan(msgspec.Struct, frozen=True):
    """The steps of a window that no `step()` closed."""

    first_step: int  # the first to end after its first sample; if none did, the one to come
    restarts: int  # how often the steps started over after that


class Window(msgspec.Struct, gc=False):  # no sample leads back to its window
    """A closed window's samples. Its edges are readings of `clock.now_ns`."""

    info: SeriesInfo
    parts: list[Part]
    start: int
    end: int
    steps: StepSpan | None = None


class Cell:
    """Takes one series' samples, and hands them on to its windows and its total."""

    __slots__ = (
        "__weakref__",
        "_buffer",
        "_end",
        "_idle_steps",
        "_info",
        "_last",
        "_limit",
        "_owner",
        "_quota",
        "_reduce",
        "_room",
        "_sealed",
        "_start",
        "_total",
    )

    def __init__(self, info: SeriesInfo, owner: "Windows", start: int) -> None:
        self._buffer: list[Any] = []  # the latest samples
        self._info = info
        self._owner = owner
        # How far the buffer may grow without the lock. A quota needs the lock for every sample.
        self._limit = BUFFER_SIZE if info.max_samples is None else 0
        self.reset(start)

    @property
    def info(self) -> SeriesInfo:
        return self._info

    @property
    def start(self) -> int:
        return self._start

    @property
    def end(self) -> int:
        """When the open window ends: a reading of the clock, `AT_STEP` or `NO_WINDOW`."""
        return self._end

    @property
    def last(self) -> Window | None:
        return self._last

    def pickle_with(self, reduce: Callable[[SeriesInfo], Any]) -> None:
        """Say how to pickle it, as users pickle its methods: a handle's `add`, `inc` or `set`."""
        self._reduce = reduce

    def __reduce__(self) -> Any:
        return self._reduce(self._info)

    def is_empty(self) -> bool:
        return not (self._buffer or self._sealed)

    def fingerprint(self) -> object:
        """After `seal`: an object that stays the same until it records again."""
        if self._buffer:
            return object()
        return self._sealed  # each `seal` of new samples makes a new list

    # Recording needs no lock.

    @untraced
    def add(self, v: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        if type(v) is not float or weight is not None:
            self._add_any(v, weight)
        elif len(self._buffer) < self._room:
            self._buffer.append(v)
        else:
            self.put(v)

    def add_many(self, values: Any, weights: Any) -> None:
        quota = self._info.max_samples
        if tensors.on_device(values) or tensors.on_device(weights):
            for held in tensors.hold_many(values, weights, quota, self.has_device_room):
                self.merge(OnDevice(held))
            return
        samples, shares = as_arrays(values, weights)
        if quota is None and len(samples) > _FEW:
            self.merge(Aggregate(of_arrays(samples, shares)))
            return
        for index, sample in enumerate(samples[:quota].tolist()):
            weight = None if shares is None else float(shares[index])
            self.add(sample, weight)

    def put(self, part: Part) -> None:
        """Record one sample in any form. Near a window's end it checks the clock."""
        if len(self._buffer) < self._room:
            self._buffer.append(part)
            return
        end = self._end
        if clock.now_ns() < end and len(self._buffer) < self._limit:
            self._buffer.append(part)
            if self._end != end:  # it closed just now, so this sample needs the next window
                self._owner.catch_up(self)
        else:
            self._owner.admit(self, part)

    def merge(self, part: Aggregate | OnDevice) -> None:
        """Record samples that are summarised already, or are on a device."""
        self._owner.admit(self, part)

    def has_device_room(self, count: int) -> bool:
        return self._owner.has_device_room(self._info.name, count)

    def _add_any(self, value: Any, weight: Any) -> None:
        if type(value) is int and weight is None and -1e308 < value < 1e308:
            self.add(float(value))
        elif tensors.on_device(value) or tensors.on_device(weight):
            held = tensors.hold_one(value, weight, self.has_device_room)
            if held is not None:
                self.merge(OnDevice(held))
        elif weight is None:
            self.add(as_float(value))
        else:
            sample = as_float(value)
            share = as_weight(weight)
            if share:
                self.put((sample, share))

    def __del__(self) -> None:
        if sys.is_finalizing() or not hasattr(self, "_total"):  # `__init__` stores that last
            return
        # A forked child deletes other threads' locals before it has forgotten the parent's samples.
        if self._owner.pid == os.getpid() and not self.is_empty():
            self._owner.close_now(self)

    # The rest is called under `lock`.

    def reset(self, start: int) -> None:
        """Forget every sample."""
        self._room = 0  # `add` appends without a look at the clock while the buffer is shorter
        self._buffer.clear()
        self._sealed: list[Part] = []  # the window's samples that have left the buffer
        self._start = start
        self._end = NO_WINDOW
        self._quota = self._info.max_samples  # the samples that the window may still take
        self._last: Window | None = None
        self._idle_steps = 0
        self._total: Total | None = None

    def describe(self, info: SeriesInfo) -> None:
        self._info = info
        if self._total is not None and self._total.info.key == info.key:
            self._total.info = info

    def total(self) -> Total:
        if self._total is None:
            self._total = self._owner.total_of(self._info)
        return self._total

    def open(self, start: int, end: int, checks_clock: bool) -> None:
        """Begin a window, or go on with the open one until a new end."""
        if self.is_empty() and not self._reaches_back(end):
            self._start = max(self._start, start)
        self._end = end
        self._idle_steps = 0
        self._room = 0 if checks_clock else self._limit

    def check_clock(self) -> None:
        """From now on `add` checks the clock, so each sample lands in the right window."""
        self._room = 0

    def suspend(self, clock_jump: int = 0) -> None:
        """Have no window until the next `open`. The samples so far stay."""
        self._start += clock_jump
        self._end = NO_WINDOW
        self._room = 0

    def append(self, part: Part) -> bool:
        """Add to the open window. Whether that used up its quota."""
        if self._quota == 0:
            return False
        if self._quota is not None:
            self._quota -= 1
        self._buffer.append(part)
        if type(part) is Aggregate or len(self._buffer) >= BUFFER_SIZE:
            self.seal()
        return self._quota == 0

    def seal(self) -> None:
        """Move the buffer's samples on, to the window and the totals."""
        parts = self._buffer[:]
        if not parts:
            return
        taken = len(parts)
        if taken >= MAX_LOOSE or type(parts[-1]) is Aggregate:
            parts = fold(parts)
        sealed = joined(self._sealed, parts)
        recent = self._recent()
        del self._buffer[:taken]
        self._sealed = sealed
        recent += parts

    def close(self, end: int, renew_quota: bool = True) -> Window | None:
        """End the window, and return it if it has samples. The caller must publish that."""
        parts = self._buffer[:]
        taken = len(parts)
        if renew_quota:
            self._quota = self._info.max_samples
        if 0 < taken < MAX_LOOSE and not self._sealed:  # `seal` and the rest, in short
            window = Window(self._info, parts, self._start, end)
            recent = self._recent()
            del self._buffer[:taken]
            recent += parts
        else:
            self.seal()
            if not self._sealed:
                # Steps still close a cell that they have suspended for being idle.
                planned_end = AT_STEP if self._idle_steps else self._end
                if not self._reaches_back(planned_end):
                    self._start = end
                return None
            window = Window(self._info, self._sealed, self._start, end)
            self._sealed = []
        self._last = window
        self._start = end
        self._idle_steps = 0
        return window

    def note_idle_step(self) -> bool:
        """After a step without samples. Whether steps may now pass it over."""
        self._idle_steps += 1
        if self._idle_steps == _IDLE_STEPS:
            self.suspend()  # a recorder that saw room has one more step in which to append
        return self._idle_steps > _IDLE_STEPS

    def is_continuous(self) -> bool:
        """Whether it has something to report in every window."""
        return False

    def snapshot(self) -> list[Part]:
        """The open window's samples. It is safe without the lock too."""
        return self._sealed + self._buffer

    def all_parts(self) -> list[Part]:
        """All that its series has recorded. A gauge's buffer holds no samples, so not for those."""
        return self.total().parts(CUMULATIVE) + self._buffer

    def _recent(self) -> list[Part]:
        """The total's list that sealed samples are added to, emptied first if it is bulky."""
        total = self._total or self.total()
        recent = total.recent
        if len(recent) >= MAX_LOOSE or (recent and type(recent[-1]) is Aggregate):
            total.settle()
        return recent

    def _reaches_back(self, end: int) -> bool:
        """Whether a window begins where the last logged one ended, so that a rate omits no time."""
        return end == AT_STEP and Aggregation.RATE in self._info.aggregations
