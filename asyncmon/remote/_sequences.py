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
        """Add it, and return whether it is new."""
        edges = self._edges
        index = bisect.bisect_right(edges, number)
        if index % 2:  # it is inside a run
            return False
        follows_run = edges[index - 1] == number
        precedes_run = index < len(edges) and edges[index] == number + 1
        if follows_run and precedes_run:
            del edges[index - 1 : index + 1]
        elif follows_run:
            edges[index - 1] = number + 1
        elif precedes_run:
            edges[index] = number
        else:
            edges[index:index] = [number, number + 1]
        if len(edges) > 2 * (MAX_GAPS + 1):
            del edges[1:3]
        return True
