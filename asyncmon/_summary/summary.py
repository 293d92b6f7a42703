"""The one aggregate: exact moments and a histogram, both of which merge."""

# ruff: noqa: SLF001 (the functions at the end are part of `Summary`)

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from asyncmon._runtime.checks import brief
from asyncmon._summary import arithmetic, buckets
from asyncmon._summary.arithmetic import SummaryData
from asyncmon._summary.buckets import Buckets
from asyncmon._summary.numbers import as_arrays

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}  # those that reports show


class Summary:
    """Any number of samples in bounded memory. Immutable; `Summary()` is the empty one.

    NaN and infinite samples are counted in `nonfinite` and kept out of everything else. With no
    other sample, `mean`, `min`, `max`, `last`, `stddev` and quantiles are NaN.
    """

    __module__ = "asyncmon"
    __slots__ = ("_summary",)

    def __init__(self) -> None:
        self._summary = arithmetic.EMPTY

    @staticmethod
    def of(values: Any, weights: Any = None) -> "Summary":
        """Summarise an iterable, array or tensor. A weight of 0 or False leaves a sample out."""
        return wrap(arithmetic.of_arrays(*as_arrays(values, weights)))

    @staticmethod
    def merge(summaries: Iterable["Summary"]) -> "Summary":
        """The summary of all their samples together. `last` follows the order given."""
        try:
            parts = [summary._summary for summary in summaries]
        except (AttributeError, TypeError):
            raise TypeError(f"merge takes an iterable of Summary, not {brief(summaries)}") from None
        return wrap(arithmetic.merge(parts))

    @property
    def count(self) -> int:
        """The number of finite samples, whatever their weights."""
        return self._summary.count

    @property
    def nonfinite(self) -> int:
        """The number of samples that were NaN or infinite."""
        return self._summary.nonfinite

    @property
    def weighted(self) -> bool:
        """Whether any sample's weight is not 1. If none is, the buckets hold counts."""
        return self._summary.weight is not None

    @property
    def weight(self) -> float:
        """The sum of the samples' weights."""
        return arithmetic.weight_of(self._summary)

    @property
    def sum(self) -> float:
        """The sum of each sample times its weight."""
        return self._summary.sum if self._summary.count else 0.0

    @property
    def mean(self) -> float:
        return arithmetic.mean_of(self._summary)

    @property
    def min(self) -> float:
        return self._summary.min

    @property
    def max(self) -> float:
        return self._summary.max

    @property
    def last(self) -> float:
        return self._summary.last

    @property
    def stddev(self) -> float:
        """The population standard deviation, as numpy's `std` gives."""
        return arithmetic.stddev_of(self._summary)

    @property
    def buckets(self) -> Buckets:
        """`scale`, `negative`, `zero` and `positive`, as in an exponential histogram."""
        data = self._summary
        negative, positive = buckets.as_mapping(data.negative), buckets.as_mapping(data.positive)
        return Buckets(buckets.SCALE, negative, data.zero, positive)

    def quantile(self, q: float) -> float:
        """The lowest sample with a share `q` of the weight at or below it, to within 0.55%."""
        if not isinstance(q, numbers.Real) or not 0 <= q <= 1:
            raise ValueError(f"q must be from 0 to 1, such as 0.99 for the p99, not {brief(q)}")
        return arithmetic.quantile_of(self._summary, q)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `from_dict`. Fields that hold nothing are left out."""
        plain: dict[str, Any] = msgspec.to_builtins(self._summary)
        return plain

    @staticmethod
    def from_dict(data: Mapping[str, Any]) -> "Summary":
        """Raises `ValueError` for anything that `to_dict` cannot have written."""
        try:
            if (version := data["version"]) != arithmetic.VERSION and type(version) is int:
                arithmetic.check(SummaryData(version, 0))  # its other keys may mean anything
            plain = msgspec.to_builtins(dict(data), enc_hook=np.generic.item)
            return wrap(arithmetic.check(msgspec.convert(plain, SummaryData)))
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

    def __hash__(self) -> int:
        return hash((self.count, self.nonfinite, self.weight))

    def __repr__(self) -> str:
        shown = [f"count={self.count}"]
        if self.count:
            shown += [f"{name}={getattr(self, name):.6g}" for name in ("mean", "min", "max")]
        if self.nonfinite:
            shown.append(f"nonfinite={self.nonfinite}")
        return f"Summary({', '.join(shown)})"


def wrap(data: SummaryData) -> Summary:
    summary = Summary.__new__(Summary)
    summary._summary = data
    return summary


def unwrap(summary: Summary) -> SummaryData:
    return summary._summary
