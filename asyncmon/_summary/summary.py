"""The one aggregate: exact moments and a histogram, both of which merge."""

import bisect
import contextvars
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from asyncmon import _numpy
from asyncmon._numpy import Floats, np
from asyncmon._runtime.checks import brief
from asyncmon._summary import buckets
from asyncmon._summary.buckets import Buckets, Side
from asyncmon._summary.numbers import as_arrays, pack

VERSION = 1
QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}  # those that reports show

_FEW = 48  # up to this many samples, plain Python is quicker than numpy
_CHUNK = 65_536  # values that are measured together, so that the temporaries stay in the cache
_ABSENT = float("nan")  # msgspec leaves out a field that holds this very object


class Summary(
    msgspec.Struct,
    kw_only=True,
    omit_defaults=True,
    rename=lambda field: field.removeprefix("_"),
    eq=False,
    gc=False,
):
    """Any number of samples in bounded memory. Immutable; `Summary()` is the empty one.

    NaN and infinite samples are counted in `nonfinite` and kept out of everything else. With no
    other sample, `mean`, `min`, `max`, `last`, `stddev` and quantiles are NaN.
    """

    __module__ = "asyncmon"
    __rich_repr__ = None  # type: ignore[assignment]  # so that rich shows `repr`, not the fields

    # Less their underscore, these are the keys that are stored. One that holds its default is
    # left out, so the first two have a factory instead.
    _version: int = msgspec.field(default_factory=lambda: VERSION)
    _count: int = msgspec.field(default_factory=int)
    _sum: float = _ABSENT
    _min: float = _ABSENT
    _max: float = _ABSENT
    _last: float = _ABSENT
    _m2: float = _ABSENT  # the weighted sum of squared distances from the mean
    _weight: float | None = None  # None if every sample's weight is 1
    _nonfinite: int = 0
    _zero: int | float = 0
    _negative: Side | None = None
    _positive: Side | None = None
    _whole: bool = False  # all samples are whole numbers, which makes small quantiles exact

    @staticmethod
    def of(values: Any, weights: Any = None) -> "Summary":
        """Summarise an iterable, array or tensor. A weight of 0 or False leaves a sample out."""
        return of_arrays(*as_arrays(values, weights))

    @staticmethod
    def merge(summaries: Iterable["Summary"]) -> "Summary":
        """The summary of all their samples together. `last` follows the order given."""
        is_iterable = isinstance(summaries, Iterable) or hasattr(summaries, "__getitem__")
        parts = list(summaries) if is_iterable else None
        if parts is None or not all(isinstance(part, Summary) for part in parts):
            raise TypeError(f"merge takes an iterable of Summary, not {brief(summaries)}")
        return merge(parts)

    @property
    def count(self) -> int:
        """The number of finite samples, whatever their weights."""
        return self._count

    @property
    def nonfinite(self) -> int:
        """The number of samples that were NaN or infinite."""
        return self._nonfinite

    @property
    def weighted(self) -> bool:
        """Whether any sample's weight is not 1. If none is, the buckets hold counts."""
        return self._weight is not None

    @property
    def weight(self) -> float:
        """The sum of the samples' weights."""
        return float(self._count) if self._weight is None else self._weight

    @property
    def sum(self) -> float:
        """The sum of each sample times its weight."""
        return self._sum if self._count else 0.0

    @property
    def mean(self) -> float:
        weight = self._count if self._weight is None else self._weight
        if not weight:
            return math.nan
        return _clamped(self._sum / weight, self._min, self._max)

    @property
    def min(self) -> float:
        return self._min

    @property
    def max(self) -> float:
        return self._max

    @property
    def last(self) -> float:
        return self._last

    @property
    def stddev(self) -> float:
        """The population standard deviation, as numpy's `std` gives."""
        weight = self.weight
        return math.sqrt(self._m2 / weight) if weight else math.nan

    @property
    def buckets(self) -> Buckets:
        """`scale`, `negative`, `zero` and `positive`, as in an exponential histogram."""
        negative = buckets.as_mapping(self._negative)
        positive = buckets.as_mapping(self._positive)
        return Buckets(buckets.SCALE, negative, self._zero, positive)

    def quantile(self, q: float) -> float:
        """The lowest sample with a share `q` of the weight at or below it, to within 0.55%."""
        is_number = type(q) is float or isinstance(q, numbers.Real)
        if not is_number or not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, such as 0.99 for the p99, not {brief(q)}")
        is_counted = self._weight is None
        weight = self._count if self._weight is None else self._weight
        if not weight:
            return math.nan
        wanted = q * weight
        if q == 0 or self._min == self._max or (is_counted and wanted <= 1):
            return self._min
        if q == 1 or (is_counted and wanted > weight - 1):
            return self._max
        return self._value_at(wanted)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `from_dict`. Fields that hold nothing are left out."""
        plain: dict[str, Any] = msgspec.to_builtins(self)
        return plain

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Summary":
        """Raises `ValueError` for anything that `to_dict` cannot have written."""
        try:
            version = data["version"]
            if type(version) is int:
                _check_version(version)  # first, as another version's keys may mean anything
            if "count" not in data:
                raise KeyError("count")
            plain = msgspec.to_builtins(dict(data), enc_hook=np.generic.item)
            return msgspec.convert(plain, Summary)._checked()
        except (LookupError, OverflowError, TypeError, ValueError, msgspec.MsgspecError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{brief(data)} is not from Summary.to_dict(): {problem}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary.from_dict, (self.to_dict(),)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Summary):
            return NotImplemented
        # Stored summaries may lack `whole`.
        return self.to_dict() | {"whole": None} == other.to_dict() | {"whole": None}

    __ne__ = object.__ne__  # the opposite of `__eq__`, where a Struct's would compare identities

    def __hash__(self) -> int:
        return hash((self.count, self.nonfinite, self.weight))

    def __repr__(self) -> str:
        shown = [f"count={self.count}"]
        if self.count:
            shown += [f"{name}={getattr(self, name):.6g}" for name in ("mean", "min", "max")]
        if self.nonfinite:
            shown.append(f"nonfinite={self.nonfinite}")
        return f"Summary({', '.join(shown)})"

    def _checked(self) -> "Summary":
        """Raises `ValueError`, with the reason, for stored data that no samples can have given."""
        _check_version(self._version)
        if self._count < 0 or self._nonfinite < 0:
            raise ValueError("its counts are negative")
        if not self._count:
            return of_nonfinite(self._nonfinite)
        for field in ("_sum", "_min", "_max", "_last", "_m2"):
            if getattr(self, field) is _ABSENT:
                raise ValueError(f"it lacks {field.removeprefix('_')!r}")
        bucketed = self._zero
        bucketed += buckets.checked_weight(self._negative)
        bucketed += buckets.checked_weight(self._positive)
        if not math.isclose(bucketed, self.weight, rel_tol=1e-6) or self._zero < 0:
            raise ValueError("its buckets do not add up to its weight")
        if not -math.inf < self._min <= self._max < math.inf or self._m2 < 0:
            raise ValueError("its min, max or m2 is out of range")
        self._zero = self._zero or 0  # so that 0.0 is left out too
        return self

    def _value_at(self, weight_below: float) -> float:
        negative = self._negative or buckets.NO_SIDE
        positive = self._positive or buckets.NO_SIDE
        weights = [*negative.weights[::-1], self._zero, *positive.weights]
        place = bisect.bisect_left(list(itertools.accumulate(weights)), weight_below)
        if place == len(weights):
            return self._max
        if self._weight is not None and self._count == len(weights) - weights.count(0):
            # Each sample has a bucket to itself, so the outer buckets hold the extremes.
            if not any(weights[:place]):
                return self._min
            if not any(weights[place + 1 :]):
                return self._max
        from_zero = place - len(negative.indexes)
        value = 0.0
        if from_zero < 0:
            value = -buckets.value_in(negative.indexes[-from_zero - 1], self._whole)
        elif from_zero > 0:
            value = buckets.value_in(positive.indexes[from_zero - 1], self._whole)
        return _clamped(value, self._min, self._max)


EMPTY = Summary()


def of_nonfinite(count: int) -> Summary:
    return Summary(_nonfinite=count)


def repeated(value: float, count: int = 1, weight: float | None = None) -> Summary:
    """One value `count` times. `weight` is that of all of them together."""
    if not math.isfinite(value):
        return of_nonfinite(count)
    if weight == count:
        weight = None
    share = count if weight is None else weight
    side = buckets.side_of_sorted([abs(value)] if value else [])
    if side is not None:
        side.weights[0] = share
    return Summary(
        _version=VERSION,
        _count=count,
        _sum=value * share,
        _min=value,
        _max=value,
        _last=value,
        _m2=0.0,
        _weight=weight,
        _zero=0 if value else share,
        _negative=side if value < 0 else None,
        _positive=side if value > 0 else None,
        _whole=value.is_integer(),
    )


def of_floats(values: list[float]) -> Summary:
    """Raises `struct.error` or `TypeError` if an item is no number."""
    count = len(values)
    total = sum(values, 0.0) if 0 < count <= _FEW else math.nan
    if not math.isfinite(total):  # a finite sum shows that every sample is finite
        return _of_any_floats(values)
    ordered = sorted(values)
    low = ordered[0]
    high = ordered[-1]
    m2 = 0.0
    if low != high:
        mean = total / count
        for value in ordered:
            m2 += (value - mean) * (value - mean)
    negative = None
    zeros = 0
    if low <= 0:
        negatives = bisect.bisect_left(ordered, 0)
        zeros = bisect.bisect_right(ordered, 0) - negatives
        negative = buckets.side_of_sorted([-value for value in reversed(ordered[:negatives])])
        ordered = ordered[negatives + zeros :]
    return Summary(
        _version=VERSION,
        _count=count,
        _sum=total,
        _min=low,
        _max=high,
        _last=values[-1],
        _m2=m2,
        _zero=zeros,
        _negative=negative,
        _positive=buckets.side_of_sorted(ordered),
        _whole=all(map(float.is_integer, values)),
    )


def _of_any_floats(values: list[float]) -> Summary:
    if _numpy.is_loaded():
        return of_arrays(pack(values))
    return merge([repeated(float(value)) for value in values])


def of_arrays(values: Floats, weights: Floats | None = None) -> Summary:
    """A sample of weight zero is left out of every figure."""
    # `errstate` sets a context variable. If a finalizer does that in the middle of the host's own
    # `ContextVar.set`, Python 3.11 crashes, unless it is done in another context.
    return contextvars.Context().run(_measure_in_chunks, values, weights)


def merge(parts: Sequence[Summary]) -> Summary:
    """`Summary.merge`, without its check."""
    if len(parts) == 1:
        return parts[0]
    nonfinite = sum([part._nonfinite for part in parts])
    parts = [part for part in parts if part._count]  # the property costs a call
    if not parts:
        return of_nonfinite(nonfinite)
    _, counts, sums, lows, highs, lasts, m2s, weights, _, zeros, negatives, positives, wholes = zip(
        *map(msgspec.structs.astuple, parts), strict=True
    )
    is_counted = weights.count(None) == len(parts)
    shares = counts if is_counted else [part.weight for part in parts]
    total = sum(sums)
    weight = sum(shares)
    low = min(lows)
    high = max(highs)
    mean = _clamped(total / weight, low, high) if weight else math.nan
    m2 = float(sum(m2s))
    for share, own_sum, own_low, own_high in zip(shares, sums, lows, highs, strict=True):
        if share:
            own_mean = own_sum / share
            if not own_low <= own_mean <= own_high:  # rare, so most parts cost no call
                own_mean = _clamped(own_mean, own_low, own_high)
            distance = own_mean - mean
            m2 += share * distance * distance
    return Summary(
        _version=VERSION,
        _count=sum(counts),
        _sum=total,
        _min=low,
        _max=high,
        _last=lasts[-1],
        _m2=m2,
        _weight=None if is_counted else weight,
        _nonfinite=nonfinite,
        _zero=sum(zeros) or 0,
        _negative=buckets.add_sides(negatives, is_counted),
        _positive=buckets.add_sides(positives, is_counted),
        _whole=all(wholes),
    )


def merged_m2(weights: Floats, sums: Floats, lows: Floats, highs: Floats, m2s: Floats) -> float:
    """The `m2` that `merge` gives, for summaries that are held as columns."""
    weight = float(weights.sum())
    if not weight:
        return float(m2s.sum())
    total = float(sums.sum())
    mean = _clamped(total / weight, float(lows.min()), float(highs.max()))
    distances = np.clip(sums / weights, lows, highs) - mean
    squares = weights * distances * distances
    return float(m2s.sum() + squares[weights > 0].sum())


def _clamped(mean: float, low: float, high: float) -> float:
    """So that constant samples have exactly their value, and no deviation."""
    if mean < low:
        return low
    if mean > high:
        return high
    return mean


def _measure_in_chunks(values: Floats, weights: Floats | None) -> Summary:
    if weights is not None and not weights.all():
        values = values[weights != 0]
        weights = weights[weights != 0]
    with np.errstate(all="ignore"):  # a sum that overflows is infinite, and no warning
        if len(values) <= _CHUNK:
            return _measure(values, weights)
        parts = []
        for start in range(0, len(values), _CHUNK):
            chunk = slice(start, start + _CHUNK)
            their_weights = None if weights is None else weights[chunk]
            parts.append(_measure(values[chunk], their_weights))
        return merge(parts)


def _measure(values: Floats, weights: Floats | None, nonfinite: int = 0) -> Summary:
    if not len(values):
        return of_nonfinite(nonfinite)
    low = float(values.min())
    high = float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        is_finite = np.isfinite(values)
        finite = values[is_finite]
        their_weights = None if weights is None else weights[is_finite]
        return _measure(finite, their_weights, len(values) - len(finite))
    if weights is not None and (weights == 1).all():
        weights = None
    weight = None if weights is None else float(weights.sum())
    total = _weighted_sum(values, weights)
    squares = values - _clamped(total / (weight or len(values)), low, high)
    squares *= squares
    zero, negative, positive = buckets.fill(values, weights, low)
    may_be_whole = low.is_integer() and high.is_integer()
    return Summary(
        _version=VERSION,
        _count=len(values),
        _sum=total,
        _min=low,
        _max=high,
        _last=float(values[-1]),
        _m2=_weighted_sum(squares, weights),
        _weight=weight,
        _nonfinite=nonfinite,
        _zero=zero,
        _negative=negative,
        _positive=positive,
        _whole=may_be_whole and bool((np.rint(values) == values).all()),
    )


def _weighted_sum(values: Floats, weights: Floats | None) -> float:
    if weights is not None:
        values = values * weights
    return float(values.sum())


def _check_version(version: int) -> None:
    if version != VERSION:
        raise ValueError(f"it has version {brief(version)}; upgrade asyncmon to read it")
