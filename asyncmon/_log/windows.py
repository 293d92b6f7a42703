"""Closed windows in the form that is cheapest to read, for those who merge very many.

Most of a window's line is its buckets. They stay JSON text until `merge`, which parses those of
many windows in one call. So some kinds of damage show only there.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import UNSET, Raw, UnsetType
from numpy.typing import NDArray

from asyncmon._log.decoder import restore
from asyncmon._log.format import VERSION, Record
from asyncmon._metrics import buckets, summary_data
from asyncmon._metrics.buckets import Side
from asyncmon._metrics.samples import PathTotals
from asyncmon._metrics.summary import Summary, unwrap
from asyncmon._metrics.summary_data import SummaryData

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
_NotNegative = Annotated[float, msgspec.Meta(ge=0)]
_Column = float | None | UnsetType

_NOT_WHOLE = b'.eE"n{'  # any JSON value but a whole number or a list has one of these
_DEEPEST = 4  # of the numbers on a window's line
_SHORT_TEXT = 2000  # bytes, below which numpy's fixed cost outweighs its speed
_MINUS = (ord("-") - ord("0")) % 256

_decode_indexes = msgspec.json.Decoder(list[_Int64]).decode
_decode_weights = msgspec.json.Decoder(list[_NotNegative]).decode


class _SideText(msgspec.Struct, gc=False):
    indexes: Raw
    weights: Raw


class _SummaryText(SummaryData, gc=False):
    version: Literal[1]
    count: _Count
    sum: float
    min: float
    max: float
    last: float
    m2: _NotNegative
    weight: _NotNegative | None = None
    nonfinite: _Count = 0
    negative: _SideText | None = None  # type: ignore[assignment]
    positive: _SideText | None = None  # type: ignore[assignment]


class Window(msgspec.Struct, gc=False):
    """A line with a `stat`. It has either a `sample` or a `summary`."""

    asyncmon: Literal[1]
    event: str
    time_ns: _Int64
    stat: str
    start_ns: _Int64
    step: _Int64 | None = None
    labels: dict[str, str] | None = None
    unit: str | None = None
    kind: str | None = None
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
    # The reader sets these, to name the line should `merge` refuse it.
    file: Any = None
    line: Any = None


decode_window = msgspec.json.Decoder(Window).decode


def window_of(record: Record) -> Window:
    """For a line that `decode_window` refuses. Raises `ValueError` for a damaged one."""
    restore(record)
    record = _with_ints(record)
    stored = record.pop("summary", None)
    if type(labels := record.get("labels")) is dict:
        record["labels"] = {key: str(value) for key, value in labels.items()}
    try:
        window = msgspec.convert(record | {"asyncmon": VERSION}, Window)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is a damaged window: {error}") from None
    if window.sample is None or not math.isfinite(window.sample):
        summary = Summary.from_dict(stored) if window.sample is None else Summary.of([math.nan])
        window.sample, window.summary = None, _as_text(unwrap(summary))
    return window


def _with_ints(value: Any, depth: int = 0) -> Any:
    """A tool that rewrites a log, such as pandas, may turn 1 into 1.0."""
    if type(value) is dict and depth < _DEEPEST:
        return {key: _with_ints(item, depth + 1) for key, item in value.items()}
    if type(value) is list and depth < _DEEPEST:
        return [_with_ints(item, depth + 1) for item in value]
    return (
        int(value) if type(value) is float and value.is_integer() and abs(value) < 2**63 else value
    )


def _as_text(data: SummaryData) -> _SummaryText:
    fields = msgspec.structs.asdict(data)
    for name in ("negative", "positive"):
        if side := fields[name]:
            lists = side.indexes, side.weights
            fields[name] = _SideText(*(Raw(msgspec.json.encode(each)) for each in lists))
    return _SummaryText(**fields)


def kind_of(window: Window) -> str:
    if window.kind is not None:
        return window.kind
    has_timer_columns = window.p90 is not UNSET and window.min is UNSET
    return "timer" if window.unit == "s" and has_timer_columns else "samples"


def seconds_of(window: Window) -> float:
    """Never zero, so that a gauge's value counts even in a window of no length."""
    return max(window.time_ns - window.start_ns, 1) / 1e9


def merge(windows: Sequence[Window]) -> SummaryData:
    """All the samples of some windows of one series. Raises `ValueError` if one is damaged."""
    parts = []
    if samples := [each.sample for each in windows if each.sample is not None]:
        if windows[0].kind == "gauge":  # it held that value for the whole window
            held = [seconds_of(each) for each in windows if each.sample is not None]
            parts.append(summary_data.of_arrays(np.array(samples), np.array(held)))
        else:
            parts.append(summary_data.of_floats(samples))
    stored = [each.summary for each in windows if each.summary is not None]
    if len(samples) + len(stored) != len(windows):
        raise ValueError("it needs either a sample or a summary")
    if stored:
        parts.append(summary_data.check(summary_data.merge_with(stored, _add_sides)))
    return summary_data.merge(parts)


def _add_sides(sides: Iterable[_SideText | None], counts: bool) -> Side | None:
    if not (used := list(filter(None, sides))):
        return None
    indexes = _numbers([side.indexes for side in used], _decode_indexes)
    weights = _numbers([side.weights for side in used], _decode_weights)
    if not 0 < len(indexes) == len(weights):
        raise ValueError("its buckets' indexes and weights do not pair up")
    valid = buckets.INDEXES
    if indexes.min() < valid.start or indexes.max() >= valid.stop or weights.min() < 0:
        raise ValueError("a bucket is out of range")
    side = buckets.gather(indexes, weights, counts)
    return side if side.indexes else None


def _numbers(lists: list[Raw], decode: Callable[[bytes], list[Any]]) -> NDArray[Any]:
    """The items of JSON lists."""
    text = b"".join(lists)
    is_plain = len(text) > _SHORT_TEXT and not any(mark in text for mark in _NOT_WHOLE)
    if is_plain and (numbers := _whole_numbers(text)) is not None:
        return numbers
    try:
        return np.array(decode(text.replace(b"][", b",")))
    except msgspec.MsgspecError:
        raise ValueError("its buckets are not lists of numbers") from None


def _whole_numbers(text: bytes) -> NDArray[np.intp] | None:
    """The whole numbers in JSON lists, or None if one is long.

    It reads them all at once, from their last digits leftward. That takes under half the time of
    `np.fromstring`, and parsing is otherwise most of the time of a report.
    """
    digits = np.frombuffer(text, np.uint8) - np.uint8(ord("0"))  # all else wraps to 10 or more
    is_digit = digits < 10
    at = np.flatnonzero(is_digit[:-1] > is_digit[1:])
    numbers, unfinished = digits.take(at).astype(np.int32), np.ones(len(at), bool)
    for place in range(1, 9):
        at -= unfinished
        before = digits.take(at)
        unfinished &= before < 10
        if not unfinished.any():
            return np.where(before == _MINUS, -numbers, numbers).astype(np.intp)
        numbers += (before * unfinished).astype(np.int32) * 10**place
    return None
