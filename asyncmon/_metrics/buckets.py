"""OpenTelemetry's exponential histogram at scale 6: bucket `i` covers `(b**i, b**(i + 1)]`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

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


class Side(NamedTuple):
    """The used buckets of one sign, in ascending order, as lists or arrays that never change."""

    indexes: Any = ()
    weights: Any = ()

    def as_lists(self) -> tuple[list[int], list[float]]:
        if isinstance(self.indexes, np.ndarray):
            return self.indexes.tolist(), self.weights.tolist()
        return list(self.indexes), list(self.weights)

    def as_mapping(self) -> Mapping[int, float]:
        return MappingProxyType(dict(zip(*self.as_lists(), strict=True)))


EMPTY = Side()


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
        return EMPTY, 0, _side(values, weights)

    def side(members: NDArray[np.intp]) -> Side:
        return _side(np.abs(values.take(members)), None if weights is None else weights[members])

    zeros = values == 0
    zero = int(np.count_nonzero(zeros)) if weights is None else float(weights[zeros].sum())
    return side(np.flatnonzero(values < 0)), zero, side(np.flatnonzero(values > 0))


def _side(magnitudes: Floats, weights: Floats | None) -> Side:
    if not len(magnitudes):
        return EMPTY
    scaled = np.log2(magnitudes)
    scaled *= _PER_DOUBLING
    indexes = np.ceil(scaled, out=scaled).astype(np.intp)
    indexes -= 1
    return _gather(indexes, weights)


def _gather(indexes: NDArray[np.intp], weights: NDArray[Any] | None) -> Side:
    """Add up the weights of equal indexes. It overwrites `indexes`."""
    first = indexes.min()
    indexes -= first
    totals = np.bincount(indexes, weights)
    used = totals.nonzero()[0]
    return Side(used + first, totals[used].astype(np.intp if weights is None else weights.dtype))


def add_sides(sides: Iterable[Side]) -> Side:
    used = [side for side in sides if len(side.indexes)]
    if len(used) < 2:
        return used[0] if used else EMPTY
    indexes, weights = zip(*used, strict=True)
    return _gather(np.concatenate(indexes), np.concatenate(weights))


def ascending(negative: Side, zero: float, positive: Side) -> Iterator[tuple[int, int, float]]:
    """Each bucket's sign, index and weight, from the lowest values to the highest."""
    below = zip(itertools.repeat(-1), *(each[::-1] for each in negative.as_lists()))
    return itertools.chain(below, [(0, 0, zero)], zip(itertools.repeat(1), *positive.as_lists()))


def value_of(sign: int, index: int) -> float:
    return sign * math.exp2(index / _PER_DOUBLING) * _MIDDLE
