"""Telling a frame that is lost from one that is late.

Frames are numbered within a channel, which one `Outbox` uses at a time. Two that are open together
may serve two drivers, and neither driver misses the other's frames. One that follows another takes
over its channel, so that a loss shows even where each task makes an outbox for a single frame.
"""

import itertools

from asyncmon._runtime import clock
from asyncmon.remote._frame import ChannelPlace

_MAX_GAP = 10**7  # frames; counting more would hold up the driver

_ids = itertools.count()


class Channel:
    """The sender's side."""

    def __init__(self) -> None:
        self._id = next(_ids)
        self._numbers = itertools.count(1)
        self._began_ns: int | None = None

    def next_place(self) -> ChannelPlace:
        if self._began_ns is None:
            self._began_ns = clock.wall_ns()
        return ChannelPlace(self._id, next(self._numbers), self._began_ns)


class Gaps:
    """The receiver's side: the frames that later ones have overtaken.

    Invariant: each number up to `_settled` has come or has been given up. `_old` counts those
    that are missing from there up to `_due`, and `_new` those from there up to `_highest`.
    """

    def __init__(self, first: ChannelPlace, listening_since_ns: int) -> None:
        # Frames from before this driver's time went to another, and no one knows how many did.
        start = 0 if first.began_ns >= listening_since_ns else first.number
        self._settled = start
        self._due = start
        self._highest = start
        self._old = 0
        self._new = 0

    @property
    def missing(self) -> int:
        return self._old + self._new

    def add(self, number: int) -> None:
        """Note a frame that has not come before."""
        if number > self._highest:
            self._new += min(number - self._highest - 1, _MAX_GAP)
            self._highest = number
        elif number > self._due:
            self._new -= 1
        elif number > self._settled:
            self._old -= 1

    def give_up_old(self) -> int:
        """Stop waiting for the frames that were missing at the last call, and return how many."""
        lost = self._old
        self._old = self._new
        self._new = 0
        self._settled = self._due
        self._due = self._highest
        return lost
