"""Closed windows in the form that is cheapest to read, for those who merge very many.

Most of a window's line is its buckets. They stay JSON text here, for a `Pile` to parse those of
many windows in one call.
"""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Raw, UnsetType

from asyncmon._log.decoder import restore
from asyncmon._log.format import VERSION, Record
from asyncmon._metrics.series.samples import PathTotals
from asyncmon._summary.aggregation import Kind
from asyncmon._summary.buckets import Side
from asyncmon._summary.summary import Summary, repeated

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_NotNegative = Annotated[float, msgspec.Meta(ge=0)]
_Column = float | None | UnsetType

_DEEPEST = 4  # of the numbers on a window's line

_decode_side = msgspec.json.Decoder(Side).decode


class _SideText(msgspec.Struct, gc=False):
    indexes: Raw
    weights: Raw


class _SummaryText(msgspec.Struct, gc=False):
    version: Literal[1]
    count: _Count
    sum: float
    min: float
    max: float
    last: float
    m2: _NotNegative
    weight: _NotNegative | None = None
    nonfinite: _Count = 0
    zero: _NotNegative = 0
    negative: _SideText | None = None
    positive: _SideText | None = None
    whole: bool = False

    def max_over_mean(self) -> float:
        """By how much its largest sample exceeds its mean."""
        weight = self.count if self.weight is None else self.weight
        if not weight:
            return 0.0
        excess = self.max - self.sum / weight
        return min(max(excess, 0.0), self.max - self.min)


class WindowLine(msgspec.Struct, gc=False):
    """A line with a `stat`. It has either a `sample` or a `summary`."""

    asyncmon: Literal[1]
    event: str
    time_ns: _Int64
    stat: str
    start_ns: _Int64
    step: _Int64 | None = None
    first_step: _Int64 | None = None
    restarts: _Count = 0
    clock_shift_ns: _Int64 | None = None
    labels: dict[str, str] | None = None
    unit: str | None = None
    kind: Kind | None = None
    rank: _Int64 | None = None
    merged: bool = False
    slowest_rank: _Int64 | None = None
    errors: dict[str, _Count] | None = None
    paths: list[PathTotals] | None = None
    sample: float | None = None
    summary: _SummaryText | None = None
    # Only whether these columns are there matters.
    p90: _Column = UNSET
    min: _Column = UNSET
    rate: _Column = UNSET
    exact: None = None  # a line with this key goes to `window_of`


decode_window = msgspec.json.Decoder(WindowLine).decode


def window_of(record: Record) -> WindowLine:
    """The window of a line that `decode_window` refuses. Raises `ValueError` for a damaged one."""
    restore(record)
    record = _with_ints(record)
    stored = record.pop("summary", None)
    labels = record.get("labels")
    if type(labels) is dict:
        record["labels"] = {key: str(value) for key, value in labels.items()}
    try:
        window = msgspec.convert(record | {"asyncmon": VERSION}, WindowLine)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is a damaged window: {error}") from None
    if window.sample is None:
        window.summary = _as_text(Summary.from_dict(stored))
    elif not math.isfinite(window.sample):
        window.sample = None
        window.summary = _as_text(Summary.of([math.nan]))
    return window


def _with_ints(value: Any, depth: int = 0) -> Any:
    """A copy with 1 for 1.0, which a tool that rewrites a log, such as pandas, may have put."""
    if type(value) is dict and depth < _DEEPEST:
        return {key: _with_ints(item, depth + 1) for key, item in value.items()}
    if type(value) is list and depth < _DEEPEST:
        return [_with_ints(item, depth + 1) for item in value]
    if type(value) is float and value.is_integer() and abs(value) < 2**63:
        return int(value)
    return value


def _as_text(summary: Summary) -> _SummaryText:
    return _SummaryText(
        version=1,
        count=summary.count,
        sum=summary.sum,
        min=summary.min,
        max=summary.max,
        last=summary.last,
        m2=summary._m2,
        weight=summary.weight if summary.weighted else None,
        nonfinite=summary.nonfinite,
        zero=summary._zero,
        negative=_side_as_text(summary._negative),
        positive=_side_as_text(summary._positive),
        whole=summary._whole,
    )


def _side_as_text(side: Side | None) -> _SideText | None:
    if side is None:
        return None
    indexes = msgspec.json.encode(side.indexes)
    weights = msgspec.json.encode(side.weights)
    return _SideText(Raw(indexes), Raw(weights))


def kind_of(window: WindowLine) -> Kind:
    if window.kind is not None:
        return window.kind
    has_timer_columns = window.p90 is not UNSET and window.min is UNSET
    if window.unit == "s" and has_timer_columns:
        return "timer"
    return "samples"


def seconds_of(window: WindowLine) -> float:
    """Its length. Never zero, so that a gauge's value counts even in a window of no length."""
    return max(window.time_ns - window.start_ns, 1) / 1e9


def summary_of(window: WindowLine) -> Summary:
    """Its samples. Raises `ValueError` if it is damaged."""
    if window.sample is not None:
        weight = seconds_of(window) if window.kind == "gauge" else None
        return repeated(window.sample, 1, weight)
    if window.summary is None:
        raise ValueError("it has neither a sample nor a summary")
    stored = window.summary
    summary = Summary(
        _count=stored.count,
        _sum=stored.sum,
        _min=stored.min,
        _max=stored.max,
        _last=stored.last,
        _m2=stored.m2,
        _weight=stored.weight,
        _nonfinite=stored.nonfinite,
        _zero=stored.zero,
        _negative=_parsed_side(stored.negative),
        _positive=_parsed_side(stored.positive),
        _whole=stored.whole,
    )
    return summary._checked()


def _parsed_side(text: _SideText | None) -> Side | None:
    if text is None:
        return None
    try:
        return _decode_side(msgspec.json.encode(text))
    except msgspec.MsgspecError as error:
        raise ValueError(f"its buckets are damaged: {error}") from None
