"""OpenTelemetry's exponential histogram at scale 6: bucket `i` covers `(b**i, b**(i + 1)]`."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asyncmon._metrics.numbers import Floats

SCALE = 6
_PER_DOUBLING = 1 << SCALE
_BASE = math.exp2(1 / _PER_DOUBLING)
# This point of a bucket has the same relative distance from both edges, 0.54%.
_MIDDLE = 2 * _BASE / (1 + _BASE)

# float64 has no value outside these, which bounds the number of buckets.
INDEXES = range(-1074 * _PER_DOUBLING - 1, 1024 * _PER_DOUBLING)

Side = dict[int, float]


class Buckets(NamedTuple):
    """The weight in each bucket, by index. `negative` is indexed by absolute value."""

    scale: int
    negative: Mapping[int, float]
    zero: float
    positive: Mapping[int, float]


def index_of(magnitude: float) -> int:
    return math.ceil(math.log2(magnitude) * _PER_DOUBLING) - 1


def fill(values: Floats, weights: Floats | None, lowest: float) -> tuple[Side, float, Side]:
    """The negative side, the weight at zero and the positive side of finite values."""
    if lowest > 0:
        return {}, 0, _side(values, weights)

    def side(members: NDArray[np.intp]) -> Side:
        return _side(np.abs(values.take(members)), None if weights is None else weights[members])

    zeros = values == 0
    zero = int(np.count_nonzero(zeros)) if weights is None else float(weights[zeros].sum())
    return side(np.flatnonzero(values < 0)), zero, side(np.flatnonzero(values > 0))


def _side(magnitudes: Floats, weights: Floats | None) -> Side:
    if not len(magnitudes):
        return {}
    scaled = np.log2(magnitudes)
    scaled *= _PER_DOUBLING
    upper_edges = np.ceil(scaled, out=scaled).astype(np.intp)
    first = int(upper_edges.min())
    upper_edges -= first
    totals = np.bincount(upper_edges, weights)
    used = totals.nonzero()[0]
    return dict(zip((used + (first - 1)).tolist(), totals[used].tolist(), strict=True))


def add_sides(sides: list[Side]) -> Side:
    sides = [side for side in sides if side]
    if len(sides) < 2:
        return sides[0] if sides else {}  # shared, as no side changes once it is made
    total = sides[0].copy()
    held = total.get
    for side in sides[1:]:
        for index, weight in side.items():
            total[index] = held(index, 0) + weight
    return total


def ascending(negative: Side, zero: float, positive: Side) -> Iterator[tuple[int, int, float]]:
    """Each bucket's sign, index and weight, from the lowest values to the highest."""
    for index in sorted(negative, reverse=True):
        yield -1, index, negative[index]
    yield 0, 0, zero
    for index in sorted(positive):
        yield 1, index, positive[index]


def value_of(sign: int, index: int) -> float:
    return sign * math.exp2(index / _PER_DOUBLING) * _MIDDLE
