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
        self._outermost: list[tuple[int, int]] = []  # starts and ends, in order and apart

    def take(self, start: int, end: int) -> bool:
        """Add a span, which ended after the earlier ones, unless it cuts across one of them."""
        spans = self._outermost
        inside = len(spans)
        while inside and spans[inside - 1][0] >= start:
            inside -= 1
        if (spans and spans[-1][1] > end) or (inside and spans[inside - 1][1] > start):
            return False
        spans[inside:] = [(start, end)]
        if len(spans) > _MAX_SPANS:
            self._forget_a_gap()
        return True

    def _forget_a_gap(self) -> None:
        # A long span that began in this gap will go to another track, which is still correct.
        middle = _MAX_SPANS // 2
        first, second = self._outermost[middle : middle + 2]
        self._outermost[middle : middle + 2] = [(first[0], second[1])]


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
        tracks.append(track := Track(next(self._numbers)))
        track.take(start, end)
        return track

    def forget(self) -> None:
        self._by_owner.clear()
