"""The fast merge of many stored windows.

Each window is packed as it comes, while it is in the CPU's cache, and its objects are freed soon.
numpy then merges hundreds together. So damage to a window's buckets shows only in `merge`.
"""

import math
import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from asyncmon._log.lines import FileAndLine
from asyncmon._log.windows import WindowLine, seconds_of
from asyncmon._numpy import Floats
from asyncmon._summary import buckets
from asyncmon._summary.buckets import Side
from asyncmon._summary.summary import Summary, merge, merged_m2, of_arrays, of_nonfinite

_SHORT_TEXT = 2000  # bytes, below which numpy's fixed cost outweighs its speed
_NOT_WHOLE = b'.eE"n{'  # any JSON value but a whole number or a list has one of these
_MINUS = (ord("-") - ord("0")) % 256

_Index = Annotated[int, msgspec.Meta(ge=buckets.INDEXES.start, lt=buckets.INDEXES.stop)]
_decode_indexes = msgspec.json.Decoder(list[_Index]).decode
_decode_weights = msgspec.json.Decoder(list[float]).decode


class Columns(NamedTuple):
    """An item for each window. A step that is absent is NaN."""

    step: Floats
    start_ns: Floats
    end_ns: Floats
    samples: Floats
    nonfinite: Floats
    weight: Floats
    sum: Floats
    min: Floats
    max: Floats
    m2: Floats
    last: Floats
    zero: Floats
    form: Floats
    nested: Floats
    """The seconds that a timer spent in the timers inside it."""


# The bits of `form`.
_LONE_SAMPLE = 1
_WEIGHTED = 2
_WHOLE = 4

_NO_SIDE = b"", b""
_pack = struct.Struct(f"{len(Columns._fields)}d").pack


class Pile:
    """Windows of one series."""

    def __init__(self) -> None:
        self.places: list[FileAndLine] = []
        """Where each window is in the log."""
        self._numbers = bytearray()  # a row of `Columns` for each window
        # Four for each window: the negative buckets' indexes and weights, then the positive ones'.
        self._texts: list[Any] = []

    def add(self, window: WindowLine, nested: float, place: FileAndLine) -> None:
        """Raises `ValueError` for a window with no samples at all."""
        step = math.nan if window.step is None else window.step
        start = window.start_ns
        end = window.time_ns
        sample = window.sample
        summary = window.summary
        # fmt: off
        if sample is not None:
            weight = seconds_of(window) if window.kind == "gauge" else 1.0
            self._numbers += _pack(
                step, start, end,
                1.0, 0.0, weight,
                sample * weight, sample, sample, 0.0, sample,
                0.0, _LONE_SAMPLE, nested,
            )
            self._texts += _NO_SIDE * 2
        elif summary is not None:
            form = _WHOLE if summary.whole else 0
            if summary.weight is None:
                weight = summary.count
            else:
                weight = summary.weight
                form += _WEIGHTED
            self._numbers += _pack(
                step, start, end,
                summary.count, summary.nonfinite, weight,
                summary.sum, summary.min, summary.max, summary.m2, summary.last,
                summary.zero, form, nested,
            )
            for side in (summary.negative, summary.positive):
                if side is None:
                    self._texts += _NO_SIDE
                else:  # a copy lets go of the line
                    self._texts += (side.indexes.copy(), side.weights.copy())
        else:
            raise ValueError("it has neither a sample nor a summary")
        # fmt: on
        self.places.append(place)

    def columns(self, some: list[int] | None = None) -> Columns:
        """The numbers of all windows, or of those with these indexes. Add no more afterwards."""
        rows = np.frombuffer(self._numbers).reshape(-1, len(Columns._fields))
        if some is not None:
            rows = rows[some]
        return Columns(*rows.T)

    def merge(self, some: list[int] | None = None) -> Summary:
        """The samples of all windows, or of some. Raises `ValueError` if one is damaged."""
        columns = self.columns(some)
        texts = self._texts
        if some is not None:
            texts = []
            for index in some:
                texts += self._texts[4 * index : 4 * (index + 1)]
        has_samples = columns.samples > 0
        is_lone = columns.form == _LONE_SAMPLE
        is_stored = has_samples & ~is_lone

        parts = []
        if is_lone.any():
            parts.append(of_arrays(columns.last[is_lone], columns.weight[is_lone]))
        if is_stored.any():
            stored = columns
            if not is_stored.all():
                stored = Columns(*(column[is_stored] for column in columns))
            parts.append(_merged(stored, texts))
        nonfinite = int(columns.nonfinite.sum())
        if nonfinite or not parts:
            parts.insert(0, of_nonfinite(nonfinite))
        whole = merge(parts)
        if whole.count:
            whole._last = float(columns.last[has_samples][-1])
        return whole


def _merged(stored: Columns, texts: list[Any]) -> Summary:
    if not (stored.min <= stored.max).all():
        raise ValueError("its min is above its max")
    form = stored.form.astype(int)
    is_counted = not (form & _WEIGHTED).any()
    zero = float(stored.zero.sum())
    # Each of the four lists, of all windows in a row.
    lists = [b"".join(texts[first::4]) for first in range(4)]
    negative_indexes, negative_weights, positive_indexes, positive_weights = lists
    summary = Summary(
        _count=int(stored.samples.sum()),
        _sum=float(stored.sum.sum()),
        _min=float(stored.min.min()),
        _max=float(stored.max.max()),
        _last=float(stored.last[-1]),
        _m2=merged_m2(stored.weight, stored.sum, stored.min, stored.max, stored.m2),
        _weight=None if is_counted else float(stored.weight.sum()),
        _zero=int(zero) if is_counted else zero,
        _negative=_side(negative_indexes, negative_weights, is_counted),
        _positive=_side(positive_indexes, positive_weights, is_counted),
        _whole=bool((form & _WHOLE).all()),
    )
    return summary._checked()


def _side(index_lists: bytes, weight_lists: bytes, is_counted: bool) -> Side | None:
    if not index_lists:
        return None
    indexes = _items(index_lists, _decode_indexes)
    weights = _items(weight_lists, _decode_weights)
    if not 0 < len(indexes) == len(weights):
        raise ValueError("its buckets' indexes and weights do not pair up")
    valid = buckets.INDEXES
    if indexes.min() < valid.start or indexes.max() >= valid.stop or weights.min() < 0:
        raise ValueError("a bucket is out of range")
    side = buckets.gather(indexes, weights, is_counted)
    return side if side.indexes else None


def _items(lists: bytes, decode: Callable[[bytes], list[Any]]) -> NDArray[Any]:
    """The items of JSON lists that follow each other."""
    if len(lists) > _SHORT_TEXT and not any(mark in lists for mark in _NOT_WHOLE):
        numbers = _whole_numbers(lists)
        if numbers is not None:
            return numbers
    try:
        return np.array(decode(lists.replace(b"][", b",")))
    except msgspec.MsgspecError:
        raise ValueError("its buckets are not lists of numbers") from None


def _whole_numbers(text: bytes) -> NDArray[Any] | None:
    """The whole numbers in JSON lists, or None if one is long.

    It reads them all at once, from their last digits leftward. That takes under half the time of
    `np.fromstring`, and parsing is otherwise most of the time of a report.
    """
    digits = np.frombuffer(text, np.uint8) - np.uint8(ord("0"))  # all else wraps to 10 or more
    is_digit = digits < 10
    at = np.flatnonzero(is_digit[:-1] > is_digit[1:])  # each number's last digit
    numbers = digits.take(at).astype(np.int32)
    unfinished = np.ones(len(at), bool)
    for place in range(1, 9):
        at -= unfinished
        before = digits.take(at)
        unfinished &= before < 10
        if not unfinished.any():
            return np.where(before == _MINUS, -numbers, numbers)
        numbers += (before * unfinished).astype(np.int32) * 10**place
    return None
