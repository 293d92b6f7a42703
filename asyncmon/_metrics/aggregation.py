"""The numbers that a closed window reports."""

import enum
import math
from collections.abc import Iterable

from asyncmon._metrics.summary import Summary
from asyncmon._runtime.checks import brief

SECONDS = ("s", "seconds")  # the units that a timer may have


class Aggregation(enum.Enum):
    """A window reports each under the key `<stat name>.<lower-case name>`."""

    __module__ = "asyncmon"

    VALUE = 0  # the last sample
    MEAN = 1
    COUNT = 2
    SUM = 3
    MAX = 4
    MIN = 5
    STDDEV = 6
    RATE = 7  # the sum per second or, for a stat in seconds, the count per second
    P50 = 8
    P90 = 9
    P95 = 10
    P99 = 11
    P999 = 12

    def __int__(self) -> int:
        return int(self.value)


Aggregations = tuple[Aggregation, ...]

_A = Aggregation
FOR_RECORDS = (_A.MEAN, _A.MIN, _A.MAX, _A.COUNT, _A.SUM, _A.VALUE)
FOR_TIMERS = (_A.COUNT, _A.SUM, _A.MEAN, _A.MAX, _A.P50, _A.P90, _A.P99)
_QUANTILES = {"P50": 0.5, "P90": 0.9, "P95": 0.95, "P99": 0.99, "P999": 0.999}


def check_aggregations(aggregations: Iterable[Aggregation]) -> Aggregations:
    is_many = isinstance(aggregations, Iterable) and not isinstance(aggregations, str)
    chosen = tuple(aggregations) if is_many else ()
    if not is_many or not all(isinstance(each, Aggregation) for each in chosen):
        raise TypeError(
            "aggregations must be an iterable of Aggregation, such as "
            f"[Aggregation.MEAN, Aggregation.P99], not {brief(chosen or aggregations)}"
        )
    return tuple(dict.fromkeys(chosen))


def aggregate(aggregation: Aggregation, summary: Summary, span_ns: int, unit: str | None) -> float:
    name = aggregation._name_
    if name in _QUANTILES:
        return summary.quantile(_QUANTILES[name])
    if name == "RATE":
        amount = summary.count if unit in SECONDS else summary.sum
        return amount / (span_ns / 1e9) if span_ns > 0 else math.nan
    return float(getattr(summary, "last" if name == "VALUE" else name.lower()))
