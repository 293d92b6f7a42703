"""The numbers that a closed window reports."""

import enum
import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Literal

from asyncmon._runtime.checks import brief
from asyncmon._summary.summary import Summary
from asyncmon._text.values import SECONDS

Kind = Literal["samples", "timer", "counter", "gauge"]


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
    RATE = 7  # the sum per second or, for durations, the count per second
    P50 = 8
    P90 = 9
    P95 = 10
    P99 = 11
    P999 = 12

    def __int__(self) -> int:
        return int(self.value)


Aggregations = tuple[Aggregation, ...]

_A = Aggregation
DEFAULT_AGGREGATIONS: dict[Kind, Aggregations] = {
    "samples": (_A.MEAN, _A.MIN, _A.MAX, _A.COUNT, _A.SUM, _A.VALUE),
    "timer": (_A.COUNT, _A.SUM, _A.MEAN, _A.MAX, _A.P50, _A.P90, _A.P99),
    "counter": (_A.SUM, _A.RATE),
    "gauge": (_A.VALUE, _A.MIN, _A.MAX, _A.MEAN),
}
FOR_TIMERS = DEFAULT_AGGREGATIONS["timer"]

# By each aggregation's name in lower case, which is its column in the log. RATE needs the window.
_COLUMNS: dict[str, Callable[[Summary], float]] = {
    "value": attrgetter("last"),
    "mean": attrgetter("mean"),
    "count": lambda summary: float(summary.count),
    "sum": attrgetter("sum"),
    "max": attrgetter("max"),
    "min": attrgetter("min"),
    "stddev": attrgetter("stddev"),
    "p50": lambda summary: summary.quantile(0.5),
    "p90": lambda summary: summary.quantile(0.9),
    "p95": lambda summary: summary.quantile(0.95),
    "p99": lambda summary: summary.quantile(0.99),
    "p999": lambda summary: summary.quantile(0.999),
}


def check_aggregations(aggregations: Iterable[Aggregation]) -> Aggregations:
    is_many = isinstance(aggregations, Iterable) and not isinstance(aggregations, str)
    chosen = tuple(aggregations) if is_many else ()
    if not is_many or not all(isinstance(item, Aggregation) for item in chosen):
        raise TypeError(
            "aggregations must be an iterable of Aggregation, such as "
            f"[Aggregation.MEAN, Aggregation.P99], not {brief(chosen or aggregations)}"
        )
    return tuple(dict.fromkeys(chosen))


def column_names(aggregations: Aggregations) -> list[str]:
    return [aggregation.name.lower() for aggregation in aggregations]


def compute_columns(
    names: Iterable[str], summary: Summary, span_ns: int, kind: Kind, unit: str | None
) -> dict[str, float]:
    """These columns of one window, and `nonfinite` if it is not zero."""
    columns = {}
    for name in names:
        if name != "rate":
            columns[name] = _COLUMNS[name](summary)
        elif span_ns <= 0:
            columns[name] = math.nan
        else:
            are_durations = unit in SECONDS and kind != "counter"
            amount = summary.count if are_durations else summary.sum
            columns[name] = amount / (span_ns / 1e9)
    if summary.nonfinite:
        columns["nonfinite"] = float(summary.nonfinite)
    return columns
