"""One series' samples along its steps or times, in bounded memory and in any order."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

from asyncmon import Summary
from asyncmon.cli._report.pile import Pile
from asyncmon.cli._report.windows import Stored

Axis = Literal["step", "time", "line"]

_MOST_LOOSE = 2**15  # the numbers that a series holds before it summarises them


class Point(NamedTuple):
    """The samples from one step, time or line up to the next point's."""

    at: int
    summary: Summary


@dataclass(frozen=True)
class Row:
    """A series as it is shown."""

    name: str
    labels: dict[str, str]
    unit: str | None
    summary: Summary
    last: float
    axis: Axis
    points: list[Point]
    merged: bool
    ranks: list[int]
    slowest_rank: int | None

    @property
    def title(self) -> str:
        labels = ", ".join(f"{key}={value}" for key, value in self.labels.items())
        return f"{self.name} {{{labels}}}" if labels else self.name


class _Curve:
    """Bins of equal width, a power of two, which doubles whenever there are too many."""

    __slots__ = ("_most", "bins", "shift")

    def __init__(self, most: int) -> None:
        self._most = most
        self.bins: dict[int, Pile] = {}
        self.shift = 0

    def new_bin(self, at: int) -> Pile:
        self.bins[at >> self.shift] = Pile(at)
        while len(self.bins) > self._most:
            self.shift += 1
            narrow, self.bins = self.bins, {}
            for key, each in narrow.items():
                if (kept := self.bins.setdefault(key >> 1, each)) is not each:
                    kept.absorb(each)
        return self.bins[at >> self.shift]

    def points(self) -> list[Point]:
        return [Point(each.at, each.summarise()) for _, each in sorted(self.bins.items())]


class Track:
    """A series' merged windows, or its local ones."""

    def __init__(self, most_points: int, by_step: bool) -> None:
        self._steps, self._times, self._lines = (_Curve(most_points) for _ in range(3))
        self._by_step = by_step
        self._room = _MOST_LOOSE
        self._last_ns: float = -math.inf
        self._last = math.nan
        self.unit: str | None = None
        self.ranks: set[int] = set()
        self.slowest: Counter[int] = Counter()

    def add(self, content: float | Stored, time_ns: int, step: int | None, line: int) -> None:
        if step is not None and self._by_step:
            curve, at = self._steps, step
        elif time_ns:
            curve, at = self._times, time_ns
        else:
            curve, at = self._lines, line
        held = curve.bins.get(at >> curve.shift) or curve.new_bin(at)
        if isinstance(content, float):
            held.samples.append(content)
            self._room -= 1
        else:
            self._room -= held.add_window(content)
            content = content.last
        if time_ns >= self._last_ns:
            self._last_ns, self._last = time_ns, content
        if self._room <= 0:
            self._curves()

    def _curves(self) -> dict[Axis, list[Point]]:
        self._room = _MOST_LOOSE
        steps, times, lines = self._steps.points(), self._times.points(), self._lines.points()
        return {"step": steps, "time": times, "line": lines}

    def row(self, name: str, labels: dict[str, str], merged: bool, slowest: int | None) -> Row:
        """All samples count. Only those on the axis that has the most are drawn."""
        curves = self._curves()
        totals = {axis: Summary.merge(p.summary for p in points) for axis, points in curves.items()}
        axis = max(totals, key=lambda axis: _size(totals[axis]))
        total, ranks = Summary.merge(totals.values()), sorted(self.ranks)
        return Row(
            name, labels, self.unit, total, self._last, axis, curves[axis], merged, ranks, slowest
        )


def row_of(name: str, labels: dict[str, str], tracks: dict[bool, Track]) -> Row:
    """Merged windows repeat the samples of local ones, so take the fuller kind and never both."""
    slowest = tracks[True].slowest.most_common(1) if True in tracks else []
    rank = slowest[0][0] if slowest else None
    rows = [tracks[merged].row(name, labels, merged, rank) for merged in sorted(tracks)]
    return max(rows, key=lambda row: _size(row.summary))


def _size(summary: Summary) -> int:
    return summary.count + summary.nonfinite
