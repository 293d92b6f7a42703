"""Samples and whole windows, packed until there are enough to summarise with numpy."""

import functools
import struct
from array import array
from typing import Any

import numpy as np

from asyncmon import Summary
from asyncmon.cli._report.windows import Stored

_MOMENTS = ("count", "weight", "sum", "m2", "zero", "min", "max")


@functools.lru_cache(maxsize=1024)
def _doubles(count: int) -> struct.Struct:
    return struct.Struct(f"{count}d")


_pack_moments = _doubles(len(_MOMENTS)).pack


class Pile:
    """Its summary's `last` means nothing, as it keeps no order."""

    __slots__ = ("_columns", "_nonfinite", "_parts", "at", "samples")

    def __init__(self, at: int) -> None:
        self.at = at
        self.samples = array("d")
        self._nonfinite = 0
        # Each window's moments, then the indexes and the weights of each of its two sides.
        self._columns = [bytearray() for _ in range(5)]
        self._parts: list[Summary] = []

    def add_window(self, stored: Stored) -> int:
        """Return how many numbers that added."""
        self._nonfinite += stored.nonfinite
        if not stored.count:
            return 0
        columns, size = self._columns, len(_MOMENTS)
        columns[0] += _pack_moments(
            stored.count, stored.weight, stored.sum, stored.m2, stored.zero, stored.min, stored.max
        )
        for column, side in ((1, stored.negative), (3, stored.positive)):
            if side:
                pack = _doubles(len(side.indexes)).pack
                columns[column] += pack(*side.indexes)
                columns[column + 1] += pack(*side.weights)
                size += 2 * len(side.indexes)
        return size

    def absorb(self, other: "Pile") -> None:
        self.at = min(self.at, other.at)
        self.samples += other.samples
        self._nonfinite += other._nonfinite
        self._parts += other._parts
        for ours, theirs in zip(self._columns, other._columns, strict=True):
            ours += theirs

    def summarise(self) -> Summary:
        if self.samples:
            self._parts.append(Summary.of(np.array(self.samples)))
            self.samples = array("d")
        if self._columns[0] or self._nonfinite:
            data = _pooled(*map(np.frombuffer, self._columns)) if self._columns[0] else {"count": 0}
            self._parts.append(
                Summary.from_dict(data | {"version": 1, "nonfinite": self._nonfinite})
            )
            self._nonfinite, self._columns = 0, [bytearray() for _ in self._columns]
        if len(self._parts) != 1:
            self._parts = [Summary.merge(self._parts)]
        return self._parts[0]


def _pooled(moments: Any, *sides: Any) -> dict[str, Any]:
    """The fields of the `Summary` that merging one for each window would give."""
    counts, weights, sums, m2s, zeros, lows, highs = moments.reshape(-1, len(_MOMENTS)).T
    with np.errstate(all="ignore"):  # a sum may overflow, and a weight may be zero
        count, weight, total = int(counts.sum()), weights.sum(), sums.sum()
        between = weights * (sums / weights - total / weight) ** 2
        m2 = m2s.sum() + between[weights > 0].sum()
    data = {"count": count, "sum": total, "m2": m2, "min": lows.min(), "max": highs.max()}
    data |= {"last": highs[-1], "zero": float(zeros.sum())}
    data |= {"negative": _side(*sides[:2]), "positive": _side(*sides[2:])}
    return data if weight == count else data | {"weight": weight}


def _side(indexes: Any, weights: Any) -> dict[str, Any] | None:
    if not weights.any():
        return None
    first = int(indexes.min())
    totals = np.bincount(indexes.astype(np.intp) - first, weights)
    [used] = totals.nonzero()
    return {"indexes": (used + first).tolist(), "weights": totals[used].tolist()}
