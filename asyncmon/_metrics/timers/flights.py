"""Which timed blocks are in flight."""

import contextlib
import sys
import traceback
from typing import NamedTuple

from asyncmon._metrics.series.labels import LabelKey
from asyncmon._metrics.timers.blocks import Block, Owner
from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._metrics.timers.timer import Timer


class Flight(NamedTuple):
    """One use of a timer that has begun. It stays valid after that has ended."""

    name: str
    timer: Timer
    start: int

    @property
    def labels(self) -> LabelKey:
        """As they are now."""
        return self.timer._current_labels()

    @property
    def block(self) -> Block | None:
        return self.timer._block

    def is_running(self) -> bool:
        return self.timer._is_running_since(self.start)

    def seconds(self) -> float:
        """How long it took, once it has ended. If the timer is in use again, at most how long."""
        return self.timer._seconds_of_use(self.start)

    def note(self, block: Block) -> None:
        """Give a block that began while nothing watched the details that have been found since."""
        self.timer._block = block


def flights_of(series: TimedSeries) -> list[Flight]:
    _forget_abandoned(series)
    flights = [Flight(series.name, timer, start) for timer, start in list(series.running.items())]
    return [flight for flight in flights if flight.is_running()]


def give_owner(timer: Timer, owner: Owner) -> tuple[int, Owner | None]:
    """To a block that has just begun, while timers nest. Return its depth, and the owner it had."""
    block = timer._block
    if block is None or block.path is None:
        return 1, None
    outer = block.owner
    block.owner = owner
    return len(block.path), outer


def follow_clock(series: TimedSeries, jump: int) -> None:
    for timer, start in list(series.running.items()):
        if series.running.get(timer) is start:
            series.running[timer] = start + jump
            if (block := timer._block) is not None:
                block.start += jump
                block.children_since += jump


def _forget_abandoned(series: TimedSeries) -> None:
    """Discard the blocks that will never end, as Ctrl-C landed before `__exit__`'s first line.

    Such a timer is held by nothing but `running`. A weak reference would tell the same, but would
    cost each block a fifth more.
    """
    _release_interrupted_timer()
    control = {Timer(): 0}  # held just as an abandoned timer is, to compare the counts with
    timers = [*series.running, *control]
    *counts, when_abandoned = map(sys.getrefcount, timers)
    for timer, count in zip(timers, counts, strict=False):
        if count <= when_abandoned:
            timer._discard()


def _release_interrupted_timer() -> None:
    """Let go of a timer that an interactive session holds through its last error."""
    exits = Timer.__exit__.__code__, Timer.__aexit__.__code__
    for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None)):
        if frame.f_code in exits:
            with contextlib.suppress(RuntimeError):
                frame.clear()
