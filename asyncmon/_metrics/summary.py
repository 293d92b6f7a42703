"""The one aggregate: exact moments and a histogram, both of which merge."""

import contextvars
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from asyncmon._metrics import buckets
from asyncmon._metrics.buckets import EMPTY, Buckets, Side
from asyncmon._metrics.numbers import Floats, as_arrays
from asyncmon._runtime.checks import brief

_FORMAT = 1
_CHUNK = 65_536  # values that are measured together, so that the temporaries stay in the cache


class _State(NamedTuple):
    samples: int = 0
    nonfinite: int = 0
    weighted: bool = False
    weight: float = 0.0
    sum: float = 0.0
    min: float = math.nan
    max: float = math.nan
    last: float = math.nan
    m2: float = 0.0  # the weighted sum of squared distances from the mean
    negative: Side = EMPTY
    zero: float = 0
    positive: Side = EMPTY


class Summary:
    """Any number of samples in bounded memory. Immutable; `Summary()` is the empty one.

    NaN and infinite samples are counted in `nonfinite` and kept out of everything else. With no
    other sample, `mean`, `min`, `max`, `last`, `stddev` and quantiles are NaN.
    """

    __module__ = "asyncmon"
    __slots__ = ("_state",)

    def __init__(self) -> None:
        self._state = _State()

    @staticmethod
    def of(values: Any, weights: Any = None) -> "Summary":
        """Summarise an iterable, array or tensor. Boolean `weights` are a mask."""
        return of_arrays(*as_arrays(values, weights))

    @staticmethod
    def merge(summaries: Iterable["Summary"]) -> "Summary":
        """The summary of all their samples together. `last` follows the order given."""
        try:
            states = [summary._state for summary in summaries]
        except (AttributeError, TypeError):
            raise TypeError(f"merge takes an iterable of Summary, not {brief(summaries)}") from None
        return _wrap(_merge(states))

    @property
    def count(self) -> int:
        """The number of finite samples, whatever their weights."""
        return self._state.samples

    @property
    def nonfinite(self) -> int:
        return self._state.nonfinite

    @property
    def weighted(self) -> bool:
        """Whether any sample's weight is not 1. If none is, the buckets hold counts."""
        return self._state.weighted

    @property
    def weight(self) -> float:
        return self._state.weight

    @property
    def sum(self) -> float:
        return self._state.sum

    @property
    def mean(self) -> float:
        return _mean(self._state)

    @property
    def min(self) -> float:
        return self._state.min

    @property
    def max(self) -> float:
        return self._state.max

    @property
    def last(self) -> float:
        return self._state.last

    @property
    def stddev(self) -> float:
        """The population standard deviation, as numpy's `std` gives."""
        state = self._state
        return math.sqrt(state.m2 / state.weight) if state.weight else math.nan

    @property
    def buckets(self) -> Buckets:
        """`scale`, `negative`, `zero` and `positive`, as in an exponential histogram."""
        state = self._state
        negative, positive = state.negative.as_mapping(), state.positive.as_mapping()
        return Buckets(buckets.SCALE, negative, state.zero, positive)

    def quantile(self, q: float) -> float:
        """The lowest sample with a share `q` of the weight at or below it, to within 0.55%."""
        if not isinstance(q, numbers.Real) or not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, such as 0.99 for the p99, not {brief(q)}")
        state = self._state
        if not state.weight:
            return math.nan
        if q in (0, 1) or state.min == state.max:
            return state.max if q else state.min
        wanted, seen = q * state.weight, 0.0
        for sign, index, weight in buckets.ascending(state.negative, state.zero, state.positive):
            seen += weight
            if seen >= wanted and weight:
                return min(max(buckets.value_of(sign, index), state.min), state.max)
        return state.max

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `from_dict`. Fields that hold nothing are left out."""
        state = self._state
        data: dict[str, Any] = {"version": _FORMAT, "count": state.samples}
        if state.samples:
            data |= {name: getattr(state, name) for name in ("sum", "min", "max", "last", "m2")}
        if state.weighted:
            data["weight"] = state.weight
        data |= {name: value for name in ("nonfinite", "zero") if (value := getattr(state, name))}
        for name, side in (("negative", state.negative), ("positive", state.positive)):
            if len(side.indexes):
                data[name] = dict(zip(Side._fields, side.as_lists(), strict=True))
        return data

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Summary":
        """Raises `ValueError` for anything that `to_dict` cannot have written."""
        try:
            return _wrap(_parse(data))
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{brief(data)} is not from Summary.to_dict(): {problem}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Summary.from_dict, (self.to_dict(),)

    def __eq__(self, other: object) -> bool:
        return self.to_dict() == other.to_dict() if isinstance(other, Summary) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.count, self.nonfinite, self.weight))

    def __repr__(self) -> str:
        shown = [f"count={self.count}"]
        if self.count:
            shown += [f"{name}={getattr(self, name):.6g}" for name in ("mean", "min", "max")]
        if self.nonfinite:
            shown.append(f"nonfinite={self.nonfinite}")
        return f"Summary({', '.join(shown)})"


def of_arrays(values: Floats, weights: Floats | None = None) -> Summary:
    if len(values) == 1 and weights is None:
        return repeated(float(values[0]), 1)
    # `errstate` sets a context variable. If a finalizer does that in the middle of the host's own
    # `ContextVar.set`, Python 3.11 crashes, unless it is done in another context.
    return _wrap(contextvars.Context().run(_measure_quietly, values, weights))


def repeated(value: float, count: int) -> Summary:
    """One value `count` times, without numpy's fixed cost: most step windows hold one sample."""
    if not math.isfinite(value):
        return _wrap(_State(nonfinite=count))
    side = Side([buckets.index_of(abs(value))], [count]) if value else EMPTY
    sides = (side if value < 0 else EMPTY, 0 if value else count, side if value > 0 else EMPTY)
    return _wrap(
        _State(count, 0, False, float(count), value * count, value, value, value, 0.0, *sides)
    )


def _wrap(state: _State) -> Summary:
    summary = Summary.__new__(Summary)
    summary._state = state
    return summary


def _mean(state: _State) -> float:
    # Clamped, so that constant samples have exactly their value and no deviation.
    return min(max(state.sum / state.weight, state.min), state.max) if state.weight else math.nan


def _measure_quietly(values: Floats, weights: Floats | None) -> _State:
    with np.errstate(all="ignore"):  # a sum that overflows is infinite, and no warning
        if len(values) <= _CHUNK:
            return _measure(values, weights)
        chunks = (slice(start, start + _CHUNK) for start in range(0, len(values), _CHUNK))
        return _merge(
            [_measure(values[each], None if weights is None else weights[each]) for each in chunks]
        )


def _measure(values: Floats, weights: Floats | None, nonfinite: int = 0) -> _State:
    if not len(values):
        return _State(nonfinite=nonfinite)
    low, high = float(values.min()), float(values.max())
    if not (math.isfinite(low) and math.isfinite(high)):
        finite = np.isfinite(values)
        kept = values[finite]
        return _measure(kept, None if weights is None else weights[finite], len(values) - len(kept))
    if weights is not None and (weights == 1).all():
        weights = None
    weight = float(len(values) if weights is None else weights.sum())
    total = float((values if weights is None else values * weights).sum())
    state = _State(len(values), nonfinite, weights is not None, weight, total, low, high)
    squares = values - (_mean(state) if weight else low)
    squares *= squares
    m2 = float((squares if weights is None else (squares * weights)[weights > 0]).sum())
    return _State(*state[:7], float(values[-1]), m2, *buckets.fill(values, weights, low))


def _merge(states: list[_State]) -> _State:
    nonfinite = sum([state.nonfinite for state in states])
    states = [state for state in states if state.samples]
    if not states:
        return _State(nonfinite=nonfinite)
    counts, _, weighted, weights, sums, lows, highs, lasts, m2s, negatives, zeros, positives = zip(
        *states, strict=True
    )
    whole = _State(
        sum(counts), nonfinite, any(weighted), sum(weights), sum(sums), min(lows), max(highs)
    )
    mean, m2 = _mean(whole), float(sum(m2s))
    for state in states:
        if state.weight:
            distance = _mean(state) - mean
            m2 += state.weight * distance * distance
    sides = buckets.add_sides(negatives), sum(zeros), buckets.add_sides(positives)
    return _State(*whole[:7], lasts[-1], m2, *sides)


def _parse(data: Mapping[str, Any]) -> _State:
    if data["version"] != _FORMAT:
        raise ValueError(f"it has version {brief(data['version'])}; upgrade asyncmon to read it")
    count, nonfinite = data["count"], data.get("nonfinite", 0)
    if type(count) is not int or type(nonfinite) is not int or count < 0 or nonfinite < 0:
        raise ValueError("its counts are not whole numbers")
    if not count:
        return _State(nonfinite=nonfinite)
    state = _State(
        count,
        nonfinite,
        "weight" in data,
        float(data.get("weight", count)),
        float(data["sum"]),
        float(data["min"]),
        float(data["max"]),
        float(data["last"]),
        float(data["m2"]),
        _parse_side(data.get("negative")),
        data.get("zero", 0),
        _parse_side(data.get("positive")),
    )
    bucketed = sum(state.negative.weights) + state.zero + sum(state.positive.weights)
    if not math.isclose(bucketed, state.weight, rel_tol=1e-6) or state.zero < 0:
        raise ValueError("its buckets do not add up to its weight")
    if not -math.inf < state.min <= state.max < math.inf or state.m2 < 0:
        raise ValueError("its min, max or m2 is out of range")
    return state


def _parse_side(data: Mapping[str, Any] | None) -> Side:
    if data is None:
        return EMPTY
    indexes, weights = sorted(data["indexes"]), list(data["weights"])
    if indexes != data["indexes"] or len(indexes) != len(weights) or type(sum(indexes)) is not int:
        raise ValueError("its buckets are out of order")
    if indexes[0] not in buckets.INDEXES or indexes[-1] not in buckets.INDEXES or min(weights) < 0:
        raise ValueError("a bucket is out of range")
    return Side(indexes, weights)
