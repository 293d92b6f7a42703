"""OpenTelemetry's exponential histogram at scale 6: bucket `i` covers `(b**i, b**(i + 1)]`."""

import itertools
import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from asyncmon import _numpy
from asyncmon._numpy import Array, Floats, Ints, np

SCALE = 6
_PER_DOUBLING = 1 << SCALE
_BASE = math.exp2(1 / _PER_DOUBLING)
# This point of a bucket has the same relative distance from both edges, 0.54%.
_MIDDLE = 2 * _BASE / (1 + _BASE)
_FEW = 64  # up to this many buckets, a dict is quicker than numpy

# float64 has no value outside these, which bounds the number of buckets.
INDEXES = range(-1074 * _PER_DOUBLING - 1, 1024 * _PER_DOUBLING)


class Side(msgspec.Struct, gc=False):
    """The used buckets of one sign, in ascending order. The lists never change."""

    indexes: list[int]
    weights: list[int | float]


NO_SIDE = Side([], [])


class Buckets(NamedTuple):
    """The weight in each bucket, by index. `negative` is indexed by absolute value."""

    scale: int
    negative: Mapping[int, float]
    zero: float
    positive: Mapping[int, float]


def as_mapping(side: Side | None) -> Mapping[int, float]:
    side = side or NO_SIDE
    return MappingProxyType(dict(zip(side.indexes, side.weights, strict=True)))


def side_of_sorted(magnitudes: list[float]) -> Side | None:
    """The buckets of a few positive values in ascending order."""
    indexes: list[int] = []
    weights: list[float] = []
    ceil = math.ceil  # locals are quicker in the loop
    log2 = math.log2
    previous = None
    for magnitude in magnitudes:
        index = ceil(log2(magnitude) * _PER_DOUBLING) - 1
        if index == previous:
            weights[-1] += 1
        else:
            indexes.append(index)
            weights.append(1)
            previous = index
    return Side(indexes, weights) if indexes else None


def fill(
    values: Floats, weights: Floats | None, lowest: float
) -> tuple[float, Side | None, Side | None]:
    """The weight at zero, the negative side and the positive side of finite values."""
    if lowest > 0:
        return 0, None, _side(values, weights)

    def side(members: Ints) -> Side | None:
        their_weights = None if weights is None else weights[members]
        return _side(np.abs(values.take(members)), their_weights)

    is_zero = values == 0
    zero = int(np.count_nonzero(is_zero)) if weights is None else float(weights[is_zero].sum())
    negative = side(np.flatnonzero(values < 0))
    positive = side(np.flatnonzero(values > 0))
    return zero or 0, negative, positive  # 0, unlike 0.0, is left out of what is stored


def _side(magnitudes: Floats, weights: Floats | None) -> Side | None:
    if not len(magnitudes):
        return None
    scaled = np.log2(magnitudes)
    scaled *= _PER_DOUBLING
    indexes = np.ceil(scaled, out=scaled).astype(np.intp)
    indexes -= 1
    return gather(indexes, weights, weights is None)


def gather(indexes: Ints, weights: Array | None, counts: bool) -> Side:
    """Add up the weights of equal indexes. It overwrites `indexes`."""
    first = indexes.min()
    indexes -= first
    totals = np.bincount(indexes, weights)
    used = totals.nonzero()[0]
    used_totals = totals[used].astype(int if counts else float)
    return Side((used + first).tolist(), used_totals.tolist())


def add_sides(sides: Iterable[Side | None], counts: bool) -> Side | None:
    """Add up their buckets. `counts` says that the weights are whole numbers."""
    used = list(filter(None, sides))
    if len(used) < 2:
        return used[0] if used else None
    size = sum([len(side.indexes) for side in used])
    indexes = itertools.chain.from_iterable([side.indexes for side in used])
    weights = itertools.chain.from_iterable([side.weights for side in used])
    if size > _FEW and _numpy.is_loaded():
        return gather(np.fromiter(indexes, int, size), np.fromiter(weights, float, size), counts)
    totals: dict[int, float] = {}
    for index, weight in zip(indexes, weights, strict=True):
        totals[index] = totals.get(index, 0) + weight
    order = sorted(totals)
    return Side(order, [totals[index] for index in order])


def value_in(index: int, whole: bool) -> float:
    """The magnitude that stands for a bucket. `whole`: its samples are all whole numbers."""
    lower = math.exp2(index / _PER_DOUBLING)
    if whole and lower < 256:  # above that, every bucket holds several
        highest = math.floor(math.exp2((index + 1) / _PER_DOUBLING))
        if highest - 1 <= lower < highest:
            return float(highest)
    return lower * _MIDDLE


def checked_weight(side: Side | None) -> float:
    """Raises `ValueError`, with the reason, for a stored side that no samples can have given."""
    if side is None:
        return 0
    indexes = side.indexes
    if not indexes or len(indexes) != len(side.weights) or indexes != sorted(indexes):
        raise ValueError("its buckets are out of order")
    if indexes[0] not in INDEXES or indexes[-1] not in INDEXES or min(side.weights) < 0:
        raise ValueError("a bucket is out of range")
    return sum(side.weights)
