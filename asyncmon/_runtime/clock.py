"""The library's time, in nanoseconds.

Read `clock.now_ns` and `clock.wall` through the module at each use: a manual clock replaces
them. `real_ns` is for deadlines and benchmarks, and nothing replaces it.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Protocol

Source = Callable[[], int]

LONGEST_WAIT = 1e6  # seconds; locks refuse huge time-outs


class Wall(Protocol):
    def time_ns(self) -> int: ...


def _unfrozen_counter() -> Source:
    """`time.perf_counter_ns`, also if we are imported while freezegun has swapped it."""
    freezegun = sys.modules.get("freezegun.api")
    return getattr(freezegun, "real_perf_counter_ns", None) or time.perf_counter_ns


# freezegun swaps every module attribute that is one of `time`'s functions. The partial hides this
# one, so freezing the date gives no duration of decades.
_real = functools.partial(_unfrozen_counter())
real_ns: Source = _real
now_ns: Source = real_ns
wall: Wall = time  # its `time_ns` is looked up at each use, so that freezegun can swap it
origin_ns = 0  # the reading of `now_ns` to which windows are aligned

_WALL_STEP_NS = 50_000_000  # less is jitter between the two reads; more, and the clock was set
_wall_offset = wall.time_ns() - now_ns()
_unset_offset = _wall_offset  # what that would be if nobody had set the wall clock

# Called with how far `now_ns` jumped, by whoever holds readings from before a switch.
on_jump: list[Callable[[int], None]] = []


class _Bare:
    """`now_ns` without the partial, for timers, where it shows. freezegun skips instances."""

    def __init__(self) -> None:
        self.now_ns: Source = _real.func


bare = _Bare()


def is_manual() -> bool:
    return now_ns is not real_ns


def wall_ns() -> int:
    return wall.time_ns()


def switch(now: Source, new_wall: Wall, origin: int) -> None:
    """Take time from other sources."""
    global now_ns, wall, origin_ns, _wall_offset, _unset_offset
    shift = shift_ns()
    jump = now() - now_ns()
    now_ns = now
    wall = new_wall
    origin_ns = origin
    bare.now_ns = _real.func if now is real_ns else now
    _wall_offset = wall_ns() - now()
    _unset_offset = _wall_offset - shift
    for listener in on_jump:
        listener(jump)


def to_wall(reading: int) -> int:
    """A reading of `now_ns` as a time since the epoch. Readings keep their order and distance."""
    global _wall_offset
    offset = wall_ns() - now_ns()
    if abs(offset - _wall_offset) > _WALL_STEP_NS:
        _wall_offset = offset
    return reading + _wall_offset


def shift_ns(wall_offset: int | None = None) -> int:
    """By how much the wall clock has been set forward: by now, or when `to_wall(0)` gave that."""
    if wall_offset is None:
        wall_offset = to_wall(0)
    shift = wall_offset - _unset_offset
    return shift if abs(shift) > _WALL_STEP_NS else 0


class Deadline:
    """A moment in real time, which several waits in a row can share."""

    def __init__(self, seconds: float | None) -> None:
        self._at = None if seconds is None else real_ns() + seconds * 1e9

    def extend(self, seconds: float) -> None:
        if self._at is not None:
            self._at += seconds * 1e9

    def cut_to(self, seconds: float) -> None:
        """Leave no more than this."""
        at = real_ns() + seconds * 1e9
        self._at = at if self._at is None else min(self._at, at)

    @property
    def left(self) -> float | None:
        """Seconds from now, never negative, or None for no limit."""
        if self._at is None:
            return None
        seconds = (self._at - real_ns()) / 1e9
        return min(max(seconds, 0.0), LONGEST_WAIT)
