"""Which row of a trace each span is drawn on. A viewer needs the spans of one row to nest."""

import itertools
from collections import OrderedDict
from collections.abc import Hashable

_MAX_OWNERS = 10_000  # tasks and threads that are remembered
_MAX_SPANS = 256  # on one track


class Track:
    def __init__(self, number: int) -> None:
        self.number = number
        self.is_named = False
        # Of the outermost spans, which are in order and apart.
        self._starts: list[int] = []
        self._ends: list[int] = []

    def take(self, start: int, end: int) -> bool:
        """Add a span, which ended after the earlier ones, unless it cuts across one of them."""
        starts = self._starts
        ends = self._ends
        if ends and ends[-1] > end:
            return False
        before = len(starts)  # how many began before it; it is around the others
        while before and starts[before - 1] >= start:
            before -= 1
        if before and ends[before - 1] > start:
            return False
        starts[before:] = [start]
        ends[before:] = [end]
        if len(starts) > _MAX_SPANS:
            self._forget_a_gap()
        return True

    def _forget_a_gap(self) -> None:
        # A long span that began in this gap will go to another track, which is still correct.
        middle = _MAX_SPANS // 2
        del self._ends[middle]
        del self._starts[middle + 1]


class Tracks:
    """A task or thread has one track, and more if its spans cross, as those of generators can."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._by_owner: OrderedDict[Hashable, list[Track]] = OrderedDict()

    def place(self, owner: Hashable, start: int, end: int) -> Track:
        tracks = self._by_owner.setdefault(owner, [])
        self._by_owner.move_to_end(owner)
        if len(self._by_owner) > _MAX_OWNERS:
            self._by_owner.popitem(last=False)
        for track in tracks:
            if track.take(start, end):
                return track
        track = Track(next(self._numbers))
        tracks.append(track)
        track.take(start, end)
        return track

    def forget(self) -> None:
        self._by_owner.clear()
