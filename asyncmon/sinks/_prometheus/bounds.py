"""Which stats are Prometheus histograms, with which bounds, and the counts under those."""

import bisect
import functools
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from asyncmon._events.matching import check_globs, compile_globs
from asyncmon._metrics.series.totals import Series
from asyncmon._runtime.checks import brief
from asyncmon._summary.aggregation import Aggregation
from asyncmon._summary.buckets import NO_SIDE, SCALE
from asyncmon._summary.summary import Summary
from asyncmon._text.values import SECONDS

BucketsOption = Iterable[float] | Mapping[str, Iterable[float]]

FOR_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
# Bounds must not follow the samples, or two scrapes could not be compared. So these reach far.
_POWERS_AND_DIGITS = itertools.product(range(-3, 9), (1, 2.5, 5))
_FOR_OTHERS = [float(f"{digits}e{power}") for power, digits in _POWERS_AND_DIGITS]
_QUANTILES = {aggregation for aggregation in Aggregation if aggregation.name.startswith("P")}


class Bounds:
    """The collector's `buckets` option, checked."""

    def __init__(self, buckets: BucketsOption) -> None:
        self._by_pattern = []
        if isinstance(buckets, Mapping):
            self._for_seconds = _checked(FOR_SECONDS, above=0)
            for glob, bounds in buckets.items():
                pattern = compile_globs(check_globs(glob, "buckets"))
                self._by_pattern.append((pattern, _checked(bounds, above=-math.inf)))
        else:
            self._for_seconds = _checked(buckets, above=0)

    def of(self, members: list[Series]) -> list[float] | None:
        """The bounds for the series of one stat, or None if it is no histogram."""
        for pattern, bounds in self._by_pattern:
            if pattern.match(members[0].name):
                return bounds
        if any(series.timed or series.unit in SECONDS for series in members):
            return self._for_seconds
        if any(_QUANTILES.intersection(series.aggregations) for series in members):
            return _FOR_OTHERS
        return None


def cumulative_counts(summary: Summary, bounds: list[float]) -> list[float]:
    """The weight up to each bound, and then all of it.

    A summary's bucket that straddles a bound counts as under it. That rule does not depend on
    the samples, so no count ever falls.
    """
    negative = summary._negative or NO_SIDE
    positive = summary._positive or NO_SIDE
    rising = [*reversed(negative.weights), summary._zero, *positive.weights]
    in_lowest = list(itertools.accumulate(rising, initial=0.0))  # by the number of buckets

    def buckets_up_to(bound: float) -> int:
        if bound < 0:
            return len(negative.indexes) - bisect.bisect_left(negative.indexes, _index(-bound))
        above_zero = bisect.bisect_right(positive.indexes, _index(bound)) if bound else 0
        return len(negative.indexes) + 1 + above_zero

    counts = [in_lowest[buckets_up_to(bound)] for bound in bounds]
    return [*counts, in_lowest[-1]]


@functools.cache
def _index(magnitude: float) -> int:
    return math.ceil(math.log2(magnitude) * (1 << SCALE)) - 1


def _checked(buckets: Iterable[Any], above: float) -> list[float]:
    bounds = list(buckets) if isinstance(buckets, Iterable) else [None]
    if not all(isinstance(bound, numbers.Real) for bound in bounds):
        raise TypeError(
            "buckets must be seconds, such as [0.1, 1, 10], or bounds by stat, such as "
            f"{{'size': [10, 100]}}, not {brief(buckets)}"
        )
    finite = [float(bound) for bound in bounds if bound != math.inf]
    rises = all(low < high for low, high in itertools.pairwise([above, *finite]))
    if not finite or not rises:
        raise ValueError(
            f"buckets must rise from above {above}, as in [0.1, 1], not {brief(bounds)}"
        )
    return finite
