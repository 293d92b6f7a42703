"""Where one request has been seen, and for how long each sighting stands.

Two looks share the time between them. Invariant: only the thread of the looks changes a trail, and
the request's own thread reads it once, at the end.
"""

from collections import Counter
from typing import Any, Literal, NamedTuple

from asyncmon._runtime.loops import Task

State = Literal["awaiting", "in thread", "on loop", "queueing", "held up"]

_LOOKS = 20  # within `slow_after`, and within the age of a request that is older
_SHORTEST_GAP_NS = 5_000_000
_LONGEST_GAP_NS = 50_000_000
_TAIL = 3  # gaps after the last look, beyond which it is not known where the request was
_MOST_LINES = 10


class Line(NamedTuple):
    file: str
    line: int
    function: str
    callee: str | None
    state: State


class Sighting(NamedTuple):
    lines: list[Line]
    """One for each of its tasks that is at work. They share the time."""
    task: Task
    """The first of those."""
    mark: object
    """Equal for as long as none of them wakes up."""
    is_held_up: bool
    """Whether they need the loop, and that may not have turned since the last look."""
    holder: Line | None
    """Of the code that holds it."""


def gap_for(slow_ns: int | None) -> int:
    """The nanoseconds between two looks."""
    if slow_ns is None:
        return _LONGEST_GAP_NS
    return min(max(slow_ns // _LOOKS, _SHORTEST_GAP_NS), _LONGEST_GAP_NS)


class Trail:
    """Times are the library's, in nanoseconds."""

    def __init__(self, start_ns: int, since_ns: int, gap_ns: int) -> None:
        """Its first look will stand for the time from `since_ns` on."""
        self.looks = 0
        self.due_ns = since_ns
        self._unseen_ns = since_ns - start_ns
        self._start_ns = start_ns
        self._gap_ns = gap_ns
        self._looked_ns = since_ns
        self._passed_ns = 0  # between the last two looks
        self._last: Sighting | None = None
        self._seen: Counter[Line] = Counter()
        self._doubtful: Counter[Line] = Counter()  # the loop was held, maybe to no effect

    @property
    def task(self) -> Task | None:
        """The one that was last seen to do its work."""
        return self._last and self._last.task

    def add(self, sighting: Sighting, now: int, late_ns: int) -> None:
        """A look that is late had to wait for the GIL, and so for what it has seen."""
        self._passed_ns = now - self._looked_ns
        earlier_ns = 0
        if self._last is not None and not sighting.is_held_up:
            earlier_ns = max(self._passed_ns - late_ns, 0) // 2
            self._count(self._last, earlier_ns)
        if self._last is not None and self._doubtful:
            self._settle(self._last, sighting)
        self._count(sighting, self._passed_ns - earlier_ns)
        self._last = sighting
        self.looks += 1
        self._looked_ns = now
        self.due_ns = now + (now - self._start_ns) // _LOOKS  # so a long stream costs little

    def explains(self, seconds: float) -> bool:
        """Whether it has most of a request that has taken so long."""
        return self._last is not None and self._unseen_ns < seconds * 1e9 / 2

    def lines(self, seconds: float) -> list[dict[str, Any]]:
        """Of a request that has taken so long. The largest first, as an event has them."""
        if self._last is None:
            return []
        times = self._seen.copy() + self._doubtful.copy()
        tail = round(seconds * 1e9) - (self._looked_ns - self._start_ns)
        if 0 < tail <= _TAIL * max(self._gap_ns, self._passed_ns):
            _credit(times, self._last, tail)
        largest = times.most_common(_MOST_LINES)
        return [line._asdict() | {"seconds": round(time / 1e9, 6)} for line, time in largest]

    def _count(self, sighting: Sighting, nanoseconds: int) -> None:
        _credit(self._doubtful if sighting.is_held_up else self._seen, sighting, nanoseconds)

    def _settle(self, before: Sighting, sighting: Sighting) -> None:
        """If it still awaits the same though the loop has turned, it would have waited anyway."""
        has_woken = sighting.mark != before.mark
        if sighting.is_held_up and not has_woken:
            return
        doubtful = self._doubtful
        self._doubtful = Counter()
        if has_woken:
            self._seen += doubtful
        else:
            _credit(self._seen, sighting, doubtful.total())


def _credit(times: Counter[Line], sighting: Sighting, nanoseconds: int) -> None:
    lines = [sighting.holder] if sighting.holder else sighting.lines
    for line in lines:
        times[line] += nanoseconds // len(lines)
