"""Counting without a lock."""

import itertools
from collections import deque


class Tally(itertools.count):  # type: ignore[type-arg]
    """A count that `next()` raises atomically, with or without the GIL, and with no lock."""

    def add(self, amount: int) -> None:
        if amount == 1:
            next(self)
        else:
            deque(itertools.islice(self, amount), maxlen=0)

    @property
    def value(self) -> int:
        return int(repr(self).partition("(")[2][:-1])  # the only way to look without counting
