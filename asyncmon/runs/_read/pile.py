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

from asyncmon._log.windows import WindowLine, seconds_of
from asyncmon._summary import buckets
from asyncmon._summary.buckets import Side
from asyncmon._summary.numbers import Floats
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


_LONE_SAMPLE, _WEIGHTED, _WHOLE = 1, 2, 4  # the bits of `form`
_NO_SIDE = b"", b""
_pack = struct.Struct(f"{len(Columns._fields)}d").pack


class Pile:
    """Windows of one series."""

    def __init__(self) -> None:
        self.places: list[Any] = []
        """For each window, what the caller gave to know it by."""
        self._numbers = bytearray()
        self._texts: list[Any] = []  # four for each window: two lists for each sign

    def add(self, window: WindowLine, nested: float, place: Any) -> None:
        """Raises `ValueError` for a window with no samples at all."""
        step = math.nan if window.step is None else window.step
        start, end = window.start_ns, window.time_ns
        # fmt: off
        if (x := window.sample) is not None:
            weight = seconds_of(window) if window.kind == "gauge" else 1.0
            self._numbers += _pack(
                step, start, end, 1.0, 0.0, weight, x * weight, x, x, 0.0, x, 0.0, _LONE_SAMPLE,
                nested,
            )
            self._texts += _NO_SIDE * 2
        elif (s := window.summary) is not None:
            weight, form = (s.count, 0) if s.weight is None else (s.weight, _WEIGHTED)
            self._numbers += _pack(
                step, start, end, s.count, s.nonfinite, weight, s.sum, s.min, s.max, s.m2, s.last,
                s.zero, form + _WHOLE * s.whole, nested,
            )
            # A copy lets go of the line.
            low, high = s.negative, s.positive
            self._texts += _NO_SIDE if low is None else (low.indexes.copy(), low.weights.copy())
            self._texts += _NO_SIDE if high is None else (high.indexes.copy(), high.weights.copy())
        else:
            raise ValueError("it has neither a sample nor a summary")
        # fmt: on
        self.places.append(place)

    def columns(self, some: Any = slice(None)) -> Columns:
        """Of all windows, or of those with these indexes. Add no more afterwards."""
        return Columns(*np.frombuffer(self._numbers).reshape(-1, len(Columns._fields))[some].T)

    def merge(self, some: list[int] | None = None) -> Summary:
        """The samples of all windows, or of some. Raises `ValueError` if one is damaged."""
        columns, texts = self.columns(slice(None) if some is None else some), self._texts
        if some is not None:
            texts = [text for index in some for text in texts[4 * index : 4 * index + 4]]
        is_lone, has_samples = columns.form == _LONE_SAMPLE, columns.samples > 0
        parts = [of_nonfinite(int(columns.nonfinite.sum()))]
        if is_lone.any():
            parts.append(of_arrays(columns.last[is_lone], columns.weight[is_lone]))
        if (is_stored := has_samples & ~is_lone).any():
            stored = columns if is_stored.all() else Columns(*(c[is_stored] for c in columns))
            parts.append(_merged(stored, texts))
        whole = merge(parts if parts[0].nonfinite or len(parts) == 1 else parts[1:])
        if whole.count:
            whole._last = float(columns.last[has_samples][-1])
        return whole


def _merged(stored: Columns, texts: list[Any]) -> Summary:
    if not (stored.min <= stored.max).all():
        raise ValueError("its min is above its max")
    form = stored.form.astype(int)
    is_counted = not (form & _WEIGHTED).any()
    zero = float(stored.zero.sum())
    summary = Summary(
        _count=int(stored.samples.sum()),
        _sum=float(stored.sum.sum()),
        _min=float(stored.min.min()),
        _max=float(stored.max.max()),
        _last=float(stored.last[-1]),
        _m2=merged_m2(stored.weight, stored.sum, stored.min, stored.max, stored.m2),
        _weight=None if is_counted else float(stored.weight.sum()),
        _zero=int(zero) if is_counted else zero,
        _negative=_side(b"".join(texts[0::4]), b"".join(texts[1::4]), is_counted),
        _positive=_side(b"".join(texts[2::4]), b"".join(texts[3::4]), is_counted),
        _whole=bool((form & _WHOLE).all()),
    )
    return summary._checked()


def _side(index_lists: bytes, weight_lists: bytes, counts: bool) -> Side | None:
    if not index_lists:
        return None
    indexes, weights = _items(index_lists, _decode_indexes), _items(weight_lists, _decode_weights)
    if not 0 < len(indexes) == len(weights):
        raise ValueError("its buckets' indexes and weights do not pair up")
    valid = buckets.INDEXES
    if indexes.min() < valid.start or indexes.max() >= valid.stop or weights.min() < 0:
        raise ValueError("a bucket is out of range")
    side = buckets.gather(indexes, weights, counts)
    return side if side.indexes else None


def _items(lists: bytes, decode: Callable[[bytes], list[Any]]) -> NDArray[Any]:
    """The items of JSON lists that follow each other."""
    is_plain = len(lists) > _SHORT_TEXT and not any(mark in lists for mark in _NOT_WHOLE)
    if is_plain and (numbers := _whole_numbers(lists)) is not None:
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
    at = np.flatnonzero(is_digit[:-1] > is_digit[1:])
    numbers, unfinished = digits.take(at).astype(np.int32), np.ones(len(at), bool)
    for place in range(1, 9):
        at -= unfinished
        before = digits.take(at)
        unfinished &= before < 10
        if not unfinished.any():
            return np.where(before == _MINUS, -numbers, numbers)
        numbers += (before * unfinished).astype(np.int32) * 10**place
    return None
