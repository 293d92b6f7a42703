"""The arithmetic behind `Summary`: measuring samples, merging, and quantiles."""

import bisect
import contextvars
import itertools
import math
from collections.abc import Sequence

import msgspec
import numpy as np

from asyncmon._runtime.checks import brief
from asyncmon._summary import buckets
from asyncmon._summary.buckets import Side
from asyncmon._summary.numbers import Floats, pack

VERSION = 1
_FEW = 48  # up to this many samples, plain Python is quicker than numpy
_CHUNK = 65_536  # values that are measured together, so that the temporaries stay in the cache
_ABSENT = float("nan")  # msgspec leaves out a field that holds this very object


class SummaryData(msgspec.Struct, omit_defaults=True, gc=False):
    """A summary with the keys that are stored, so msgspec reads and writes it. It never changes."""

    version: int
    count: int
    sum: float = _ABSENT
    min: float = _ABSENT
    max: float = _ABSENT
    last: float = _ABSENT
    m2: float = _ABSENT  # the weighted sum of squared distances from the mean
    weight: float | None = None  # None if every sample's weight is 1
    nonfinite: int = 0
    zero: int | float = 0
    negative: Side | None = None
    positive: Side | None = None
    whole: bool = False  # all samples are whole numbers, which makes small quantiles exact


EMPTY = SummaryData(VERSION, 0)


def weight_of(data: SummaryData) -> float:
    return float(data.count) if data.weight is None else data.weight


def mean_of(data: SummaryData) -> float:
    if not (weight := data.count if data.weight is None else data.weight):
        return math.nan
    # Clamped, so that constant samples have exactly their value and no deviation.
    mean = data.sum / weight
    return data.min if mean < data.min else data.max if mean > data.max else mean


def stddev_of(data: SummaryData) -> float:
    return math.sqrt(data.m2 / weight) if (weight := weight_of(data)) else math.nan


def quantile_of(data: SummaryData, q: float) -> float:
    if not (weight := data.count if data.weight is None else data.weight):
        return math.nan
    wanted = q * weight
    if q == 0 or data.min == data.max or (data.weight is None and wanted <= 1):
        return data.min
    if q == 1 or (data.weight is None and wanted > weight - 1):
        return data.max
    below, above = data.negative, data.positive
    weights = [
        *(below.weights[::-1] if below else ()),
        data.zero,
        *(above.weights if above else ()),
    ]
    place = bisect.bisect_left(list(itertools.accumulate(weights)), wanted)
    if place == len(weights):
        return data.max
    if data.weight is not None and data.count == len(weights) - weights.count(0):
        # Each sample has a bucket to itself, so the outer buckets hold the extremes.
        if not any(weights[:place]):
            return data.min
        if not any(weights[place + 1 :]):
            return data.max
    place -= len(below.indexes) if below else 0
    value = 0.0
    if below and place < 0:
        value = -buckets.value_in(below.indexes[-place - 1], data.whole)
    elif above and place > 0:
        value = buckets.value_in(above.indexes[place - 1], data.whole)
    return min(max(value, data.min), data.max)


def repeated(value: float, count: int = 1, weight: float | None = None) -> SummaryData:
    """One value `count` times. `weight` is that of all of them together."""
    if not math.isfinite(value):
        return SummaryData(VERSION, 0, nonfinite=count)
    if weight == count:
        weight = None
    share = count if weight is None else weight
    data = SummaryData(VERSION, count, value * share, value, value, value, 0.0, weight)
    data.whole = value.is_integer()
    if (side := buckets.side_of_sorted([abs(value)] if value else [])) is None:
        data.zero = share
    else:
        side.weights[0] = share
        data.negative, data.positive = (side, None) if value < 0 else (None, side)
    return data


def of_floats(values: list[float]) -> SummaryData:
    """Raises `struct.error` or `TypeError` if an item is no number."""
    count = len(values)
    # A finite sum shows that every sample is finite.
    if not 0 < count <= _FEW or not math.isfinite(total := sum(values, 0.0)):
        return of_arrays(pack(values))
    ordered = sorted(values)
    low, high = ordered[0], ordered[-1]
    mean, m2 = total / count, 0.0
    if low != high:
        for value in ordered:
            m2 += (value - mean) * (value - mean)
    data = SummaryData(VERSION, count, total, low, high, values[-1], m2)
    data.whole = all(map(float.is_integer, values))
    if low <= 0:
        negatives, not_positive = bisect.bisect_left(ordered, 0), bisect.bisect_right(ordered, 0)
        data.negative = buckets.side_of_sorted([-each for each in reversed(ordered[:negatives])])
        data.zero, ordered = not_positive - negatives, ordered[not_positive:]
    data.positive = buckets.side_of_sorted(ordered)
    return data


def of_arrays(values: Floats, weights: Floats | None = None) -> SummaryData:
    """A sample of weight zero is left out of every figure."""
    # `errstate` sets a context variable. If a finalizer does that in the middle of the host's own
    # `ContextVar.set`, Python 3.11 crashes, unless it is done in another context.
    return contextvars.Context().run(_measure_in_chunks, values, weights)


def _measure_in_chunks(values: Floats, weights: Floats | None) -> SummaryData:
    if weights is not None and not weights.all():
        values, weights = values[weights != 0], weights[weights != 0]
    with np.errstate(all="ignore"):  # a sum that overflows is infinite, and no warning
        if len(values) <= _CHUNK:
            return _measure(values, weights)
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(values), _CHUNK))
        return merge(
            [_measure(values[each], None if weights is None else weights[each]) for each in chunks]
        )


def _measure(values: Floats, weights: Floats | None, nonfinite: int = 0) -> SummaryData:
    if not len(values):
        return SummaryData(VERSION, 0, nonfinite=nonfinite)
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = np.isfinite(values)
        kept = values[finite]
        return _measure(kept, None if weights is None else weights[finite], len(values) - len(kept))
    if weights is not None and (weights == 1).all():
        weights = None
    total = float((values if weights is None else values * weights).sum())
    data = SummaryData(VERSION, len(values), total, low, high, float(values[-1]))
    data.weight, data.nonfinite = None if weights is None else float(weights.sum()), nonfinite
    squares = values - mean_of(data)
    squares *= squares
    data.m2 = float((squares if weights is None else squares * weights).sum())
    data.zero, data.negative, data.positive = buckets.fill(values, weights, low)
    data.whole = low.is_integer() and high.is_integer() and bool((np.rint(values) == values).all())
    return data


def merge(parts: Sequence[SummaryData]) -> SummaryData:
    """The summary of all their samples. `last` follows the order given."""
    if len(parts) == 1:
        return parts[0]
    nonfinite = sum([each.nonfinite for each in parts])
    if not (parts := [each for each in parts if each.count]):
        return SummaryData(VERSION, 0, nonfinite=nonfinite)
    _, counts, sums, lows, highs, lasts, m2s, weights, _, zeros, negatives, positives, wholes = zip(
        *map(msgspec.structs.astuple, parts), strict=True
    )
    data = SummaryData(VERSION, sum(counts), sum(sums), min(lows), max(highs), lasts[-1])
    unweighted = weights.count(None) == len(parts)
    if not unweighted:
        data.weight = sum(map(weight_of, parts))
    mean, m2 = mean_of(data), float(sum(m2s))
    for count, weight, total, low, high in zip(counts, weights, sums, lows, highs, strict=True):
        if share := count if weight is None else weight:
            own = total / share  # `mean_of`, without the cost of a call
            distance = (low if own < low else high if own > high else own) - mean
            m2 += share * distance * distance
    data.m2, data.nonfinite, data.zero, data.whole = m2, nonfinite, sum(zeros) or 0, all(wholes)
    data.negative = buckets.add_sides(negatives, unweighted)
    data.positive = buckets.add_sides(positives, unweighted)
    return data


def of_moments(
    counts: Floats, weights: Floats, sums: Floats, lows: Floats, highs: Floats, m2s: Floats
) -> SummaryData:
    """What `merge` gives for summaries held as columns, without their buckets and last sample."""
    data = SummaryData(VERSION, int(counts.sum()), float(sums.sum()))
    data.min, data.max = float(lows.min()), float(highs.max())
    data.weight = float(weights.sum())
    distances = np.clip(sums / weights, lows, highs) - mean_of(data)
    data.m2 = float(m2s.sum() + (weights * distances * distances)[weights > 0].sum())
    return data


def check(data: SummaryData) -> SummaryData:
    """Raises `ValueError`, with the reason, for stored data that no samples can have given."""
    if data.version != VERSION:
        raise ValueError(f"it has version {brief(data.version)}; upgrade asyncmon to read it")
    if data.count < 0 or data.nonfinite < 0:
        raise ValueError("its counts are negative")
    if not data.count:
        return SummaryData(VERSION, 0, nonfinite=data.nonfinite)
    for name in ("sum", "min", "max", "last", "m2"):
        if getattr(data, name) is _ABSENT:
            raise ValueError(f"it lacks {name!r}")
    bucketed = data.zero + _checked_weight(data.negative) + _checked_weight(data.positive)
    if not math.isclose(bucketed, weight_of(data), rel_tol=1e-6) or data.zero < 0:
        raise ValueError("its buckets do not add up to its weight")
    if not -math.inf < data.min <= data.max < math.inf or data.m2 < 0:
        raise ValueError("its min, max or m2 is out of range")
    data.zero = data.zero or 0  # so that 0.0 is left out too
    return data


def _checked_weight(side: Side | None) -> float:
    if side is None:
        return 0
    indexes, weights = side.indexes, side.weights
    if not indexes or len(indexes) != len(weights) or indexes != sorted(indexes):
        raise ValueError("its buckets are out of order")
    if indexes[0] not in buckets.INDEXES or indexes[-1] not in buckets.INDEXES or min(weights) < 0:
        raise ValueError("a bucket is out of range")
    return sum(weights)
