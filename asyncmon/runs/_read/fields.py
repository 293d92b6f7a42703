"""The numbers in a program's own events, taken a column at a time.

Events of one name nearly always have the same keys, so most of the work is done once for many.
"""

import contextlib
import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from asyncmon._log.foreign import number_in
from asyncmon._numpy import Floats
from asyncmon._summary.numbers import pack

Moments = list[float]
"""Three numbers for each event: its step or NaN, its time or 0, and its place among the events."""

_NONFINITE = frozenset({"NaN", "Infinity", "-Infinity"})  # as `StructlogSink` spells them
_MAX_DEPTH = 4
_NUMBERS = frozenset({int, float})


class Rows:
    """Events, or dicts inside them, that have the same keys in the same order."""

    def __init__(self) -> None:
        self.moments: Moments = []
        self.dicts: list[dict[str, Any]] = []


class Column(NamedTuple):
    owner: str
    """The event's name, and the keys of the dicts that the field lies in."""
    field: str
    moments: Floats
    """A row for each value."""
    values: Floats


def columns_of(name: str, rows: Rows, may_be_quoted: bool, depth: int = 0) -> Iterator[Column]:
    moments = pack(rows.moments).reshape(-1, 3)
    columns = zip(*map(dict.values, rows.dicts), strict=True)
    for field, values in zip(rows.dicts[0], columns, strict=True):
        kinds = set(map(type, values))
        if kinds <= _NUMBERS:
            with contextlib.suppress(struct.error, OverflowError):  # an int beyond all floats
                yield Column(name, field, moments, pack(values))
                continue
        if dict in kinds and depth < _MAX_DEPTH:
            for inner in _inner_rows(rows, values):
                yield from columns_of(f"{name}.{field}", inner, False, depth + 1)
        if kinds == {str} and all(number_of(text, may_be_quoted) is None for text in set(values)):
            continue
        numbers = [number_of(value, may_be_quoted) for value in values]
        found = [index for index, number in enumerate(numbers) if number is not None]
        if found:
            yield Column(name, field, moments[found], pack([numbers[index] for index in found]))


def number_of(value: Any, may_be_quoted: bool = False) -> float | None:
    if type(value) is str:
        if value in _NONFINITE:
            return float(value)
        return number_in(value) if may_be_quoted else None
    if type(value) not in _NUMBERS:
        return None
    try:
        return float(value)
    except OverflowError:
        return math.inf


def moments_in(columns: Iterable[Column], rows: Rows) -> Moments:
    """Those of the events that have a value in any of these columns."""
    places = {place for column in columns for place in column.moments[:, -1].tolist()}
    found: Moments = []
    for start in range(0, len(rows.moments), 3):
        moment = rows.moments[start : start + 3]
        if moment[-1] in places:
            found += moment
    return found


def _inner_rows(rows: Rows, values: Sequence[Any]) -> Iterable[Rows]:
    """The values that are dicts, alike ones together."""
    by_keys: dict[tuple[str, ...], Rows] = defaultdict(Rows)
    for index, value in enumerate(values):
        if type(value) is dict:
            inner = by_keys[tuple(value)]
            inner.moments += rows.moments[3 * index : 3 * index + 3]
            inner.dicts.append(value)
    return by_keys.values()
