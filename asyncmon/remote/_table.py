"""Many series' summaries as columns, so that merging a thousand tables takes a few numpy calls."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, Path, PathTotals
from asyncmon._summary.buckets import Side
from asyncmon._summary.numbers import Floats, pack
from asyncmon._summary.summary import Summary

Ints = NDArray[np.intp]

# A row's columns. Those before WEIGHT hold whole numbers, and those before MIN add up in a merge.
# NEGATIVES and POSITIVES count the row's buckets. WEIGHTED and FRACTIONAL are flags.
NEGATIVES, POSITIVES, COUNT, NONFINITE, WEIGHTED, FRACTIONAL, SPAN_NS = range(7)
WEIGHT, ZERO, SUM, M2, MIN, MAX, LAST, COLUMNS = range(7, 15)
DETAIL_COLUMNS = 3  # count, total and self time

_MAX_SPARSENESS = 16  # up to this many slots for each bucket, counting is quicker than sorting


class Layout(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a table's numbers belong to. It rarely changes, so frames cache it."""

    series: tuple[SeriesInfo, ...] = ()
    details: tuple[tuple[int, str | Path], ...] = ()  # a row, and an exception's type or a path


class Table(msgspec.Struct, frozen=True, eq=False):
    """It has a row for each of the layout's series, and may hold a series more than once."""

    layout: Layout
    rows: Floats
    details: Floats
    bucket_indexes: NDArray[Any]  # for each row its negative buckets, then its positive ones
    bucket_weights: Floats


def to_table(
    entries: Iterable[tuple[SeriesInfo, Aggregate]], spans_ns: Iterable[int] | None = None
) -> Table:
    """`spans_ns` has how long each entry's window lasted."""
    series: list[SeriesInfo] = []
    names: list[tuple[int, str | Path]] = []
    rows: list[float] = []
    details: list[float] = []
    indexes: list[int] = []
    weights: list[float] = []
    for (info, aggregate), span in zip(entries, spans_ns or itertools.repeat(0), strict=False):
        data = aggregate.summary
        for side in (data._negative, data._positive):
            rows.append(len(side.indexes) if side else 0)
            if side:
                indexes += side.indexes
                weights += side.weights
        rows += _measures(data, span)
        for error, count in (aggregate.errors or {}).items():
            names.append((len(series), error))
            details += count, 0, 0
        for each in aggregate.paths or ():
            names.append((len(series), each.path))
            details += each.count, each.total, each.self_time
        series.append(info)
    return Table(
        Layout(tuple(series), tuple(names)),
        pack(rows).reshape(-1, COLUMNS),
        pack(details).reshape(-1, DETAIL_COLUMNS),
        np.array(indexes, np.int32),
        pack(weights),
    )


def _measures(data: Summary, span: int) -> tuple[float, ...]:
    """A row from COUNT on. Without samples, it holds what changes nothing in a merge."""
    if not data.count:
        return 0, data.nonfinite, 0, 0, span, 0, 0, 0, 0, math.inf, -math.inf, 0
    counts = data.count, data.nonfinite, data.weighted, not data._whole, span
    return *counts, data.weight, data._zero, data.sum, data._m2, data.min, data.max, data.last


def from_table(table: Table) -> list[tuple[SeriesInfo, Aggregate]]:
    """Raises `ValueError` if no samples can have given one of its rows."""
    indexes, weights = table.bucket_indexes.tolist(), table.bucket_weights.tolist()
    if not table.bucket_weights.min(initial=0) >= 0:
        raise ValueError("a bucket is out of range")
    counts = table.bucket_weights.clip(0, 2**62).astype(int).tolist()
    aggregates, end = [], 0
    for row in table.rows.tolist():
        sides = []
        for size in row[:COUNT]:
            start, end = end, end + int(size)
            shares = (weights if row[WEIGHTED] else counts)[start:end]
            sides.append(Side(indexes[start:end], shares) if end > start else None)
        summary = Summary(
            _count=int(row[COUNT]),
            _sum=row[SUM],
            _min=row[MIN],
            _max=row[MAX],
            _last=row[LAST],
            _m2=row[M2],
            _weight=row[WEIGHT] if row[WEIGHTED] else None,
            _nonfinite=int(row[NONFINITE]),
            _zero=row[ZERO] if row[WEIGHTED] else _as_count(row[ZERO]),
            _negative=sides[0],
            _positive=sides[1],
            _whole=not row[FRACTIONAL],
        )
        aggregates.append(Aggregate(summary._checked()))
    details = zip(table.layout.details, table.details.tolist(), strict=True)
    for (index, name), (count, total, self_time) in details:
        aggregate = aggregates[index]
        if isinstance(name, str):
            aggregate.errors = aggregate.errors or {}
            aggregate.errors[name] = _as_count(count)
        else:
            aggregate.paths = aggregate.paths or []
            aggregate.paths.append(PathTotals(name, _as_count(count), total, self_time))
    return list(zip(table.layout.series, aggregates, strict=True))


def _as_count(number: float) -> int:
    if not (number >= 0 and number.is_integer()):
        raise ValueError(f"it has {number} for a count")
    return int(number)


def merge(tables: Sequence[Table]) -> Table:
    """A table with one row for each series. A series' last sample follows the order given."""
    return GroupedRows(tables).merge() if any(len(each.rows) for each in tables) else to_table([])


class GroupedRows:
    """The rows of several tables, at least one row in all, sorted by their series.

    `rows[starts[i]:starts[i + 1]]` are those of `series[i]`, in the order of their tables.
    `series_of_row` and `table_of_row` have, for each row, those two indexes.
    """

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        self.series: list[SeriesInfo] = []
        self._series_ids: dict[Hashable, int] = {}
        self._detail_ids: dict[tuple[int, str | Path], int] = {}
        layouts = {id(each.layout): each.layout for each in tables}
        ids = {key: self._number(layout) for key, layout in layouts.items()}
        series_ids = np.concatenate([ids[id(each.layout)][0] for each in tables])
        self._detail_of_row = np.concatenate([ids[id(each.layout)][1] for each in tables])
        rows = np.concatenate([each.rows for each in tables])
        self._sides = (series_ids[:, None] * 2 + (NEGATIVES, POSITIVES)).ravel()
        self._sizes = rows[:, :COUNT].astype(np.intp).ravel()  # of each side, in buckets

        order = series_ids.argsort(kind="stable")
        self.rows: Floats = rows.take(order, axis=0)
        self.series_of_row: Ints = series_ids[order]
        self.table_of_row: Ints = np.arange(len(tables)).repeat([len(t.rows) for t in tables])[
            order
        ]
        self.starts: Ints = self.series_of_row.searchsorted(np.arange(len(self.series)))

    def merge(self) -> Table:
        """The arithmetic of `Summary.merge`, for all series at once."""
        rows, starts = self.rows, self.starts
        with np.errstate(all="ignore"):  # a sum that overflows is infinite, and no warning
            merged = np.add.reduceat(rows, starts)
            merged[:, MIN] = np.minimum.reduceat(rows[:, MIN], starts)
            merged[:, MAX] = np.maximum.reduceat(rows[:, MAX], starts)
            merged[:, LAST] = rows[self.last_where(rows[:, COUNT] > 0), LAST]
            distances = means(rows) - means(merged)[self.series_of_row]
            spread = np.where(rows[:, WEIGHT] > 0, rows[:, WEIGHT] * distances * distances, 0)
            merged[:, M2] += np.add.reduceat(spread, starts)
        columns = np.concatenate([each.details for each in self._tables]).T
        details = np.array([np.bincount(self._detail_of_row, each) for each in columns], float).T
        sides, indexes, weights = self._merge_buckets()
        merged[:, :COUNT] = np.bincount(sides, minlength=2 * len(merged)).reshape(-1, 2)
        layout = Layout(tuple(self.series), tuple(self._detail_ids))
        return Table(layout, merged, details, indexes, weights)

    def last_where(self, chosen: NDArray[np.bool_]) -> Ints:
        """For each series, the index of its last chosen row, or of its first row if it has none."""
        places = np.where(chosen, np.arange(len(chosen)), 0)
        last: Ints = np.maximum(np.maximum.reduceat(places, self.starts), self.starts)
        return last

    def _number(self, layout: Layout) -> tuple[Ints, Ints]:
        """The ids of its series and of its details."""
        ids, known = [self._id_of(info) for info in layout.series], self._detail_ids
        details = [known.setdefault((ids[row], name), len(known)) for row, name in layout.details]
        return np.array(ids, np.intp), np.array(details, np.intp)

    def _id_of(self, info: SeriesInfo) -> int:
        index = self._series_ids.setdefault(identity_of(info), len(self.series))
        if index == len(self.series):
            self.series.append(info)
        elif info != self.series[index]:
            self.series[index] = _combined(self.series[index], info)
        return index

    def _merge_buckets(self) -> tuple[Ints, Ints, Floats]:
        """The side, index and weight of each used bucket, in order."""
        indexes = np.concatenate([each.bucket_indexes for each in self._tables])
        weights = np.concatenate([each.bucket_weights for each in self._tables])
        lowest = int(indexes.min(initial=0))
        width = int(indexes.max(initial=0)) - lowest + 1
        slots = (self._sides * width - lowest).repeat(self._sizes)
        slots += indexes
        totals: NDArray[Any]
        if 2 * len(self.series) * width <= _MAX_SPARSENESS * len(slots):
            totals = np.bincount(slots, weights)
            used = np.flatnonzero(totals != 0)
            totals = totals[used]
        else:
            used, places = np.unique(slots, return_inverse=True)
            totals = np.bincount(places, weights)
        return used // width, used % width + lowest, totals.astype(float, copy=False)


def means(rows: Floats) -> Floats:
    """Clamped as in `Summary.mean`. Call it with numpy's warnings off."""
    return np.minimum(np.maximum(rows[:, SUM] / rows[:, WEIGHT], rows[:, MIN]), rows[:, MAX])


def identity_of(info: SeriesInfo) -> Hashable:
    """Equal for the series that merge. Samples and timers may share a name, and no other kinds."""
    return info.name, info.labels, "samples" if info.kind == "timer" else info.kind


def _combined(first: SeriesInfo, other: SeriesInfo) -> SeriesInfo:
    """It reports all that either does. Where other options conflict, the first's hold."""
    aggregations = tuple(dict.fromkeys(first.aggregations + other.aggregations))
    with contextlib.suppress(ValueError):
        first = first.declaring(replace(other, declared_aggregations=None))
    return replace(first, declared_aggregations=aggregations)
