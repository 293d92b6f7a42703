"""Which of a sender's frames have come, in memory that does not grow with their number."""

import bisect

MAX_GAPS = 10_000  # past this, the oldest gap's frames are taken to have come


class SeenNumbers:
    """A set of whole numbers from 1 up, kept as runs."""

    def __init__(self) -> None:
        self._edges = [0, 1]  # each run's first number, and the one after its last

    @property
    def highest(self) -> int:
        return self._edges[-1] - 1

    def add(self, number: int) -> bool:
        """Whether it is new."""
        edges = self._edges
        place = bisect.bisect_right(edges, number)
        if place % 2:
            return False
        # An edge that two runs would share joins them.
        low = place - (edges[place - 1] == number)
        high = place + (edges[place : place + 1] == [number + 1])
        edges[low:high] = [number] * (low == place) + [number + 1] * (high == place)
        if len(edges) > 2 * (MAX_GAPS + 1):
            del edges[1:3]
        return True
