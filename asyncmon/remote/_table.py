"""Many series' summaries as columns, so that merging a thousand tables takes a few numpy calls."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, Path, PathTotals
from asyncmon._numpy import Array, Floats, Ints, np
from asyncmon._summary.buckets import Side
from asyncmon._summary.numbers import pack
from asyncmon._summary.summary import Summary

# A row's columns. Those before WEIGHT hold whole numbers, and those before MIN add up in a merge.
# NEGATIVES and POSITIVES count the row's buckets. WEIGHTED and FRACTIONAL are flags.
NEGATIVES, POSITIVES, COUNT, NONFINITE, WEIGHTED, FRACTIONAL, SPAN_NS = range(7)
WEIGHT, ZERO, SUM, M2, MIN, MAX, LAST, COLUMNS = range(7, 15)
DETAIL_COLUMNS = 3  # count, total and self time

_MAX_SPARSENESS = 16  # up to this many slots for each bucket, counting is quicker than sorting


class TableLayout(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a table's numbers belong to. It rarely changes, so frames cache it."""

    series: tuple[SeriesInfo, ...] = ()
    details: tuple[tuple[int, str | Path], ...] = ()  # a row, and an exception's type or a path


class Table(msgspec.Struct, frozen=True, eq=False):
    """It has a row for each of the layout's series, and may hold a series more than once."""

    layout: TableLayout
    rows: Floats
    details: Floats
    bucket_indexes: Array  # for each row its negative buckets, then its positive ones
    bucket_weights: Floats


def to_table(
    entries: Iterable[tuple[SeriesInfo, Aggregate]], spans_ns: Iterable[int] | None = None
) -> Table:
    """A row for each entry. `spans_ns` has how long each entry's window lasted."""
    series: list[SeriesInfo] = []
    names: list[tuple[int, str | Path]] = []
    rows: list[float] = []
    details: list[float] = []
    indexes: list[int] = []
    weights: list[float] = []
    for (info, aggregate), span in zip(entries, spans_ns or itertools.repeat(0), strict=False):
        summary = aggregate.summary
        for side in (summary._negative, summary._positive):
            if side:
                rows.append(len(side.indexes))
                indexes += side.indexes
                weights += side.weights
            else:
                rows.append(0)
        rows += _measures(summary, span)
        for error, count in (aggregate.errors or {}).items():
            names.append((len(series), error))
            details += count, 0, 0
        for totals in aggregate.paths or ():
            names.append((len(series), totals.path))
            details += totals.count, totals.total, totals.self_time
        series.append(info)
    return Table(
        TableLayout(tuple(series), tuple(names)),
        pack(rows).reshape(-1, COLUMNS),
        pack(details).reshape(-1, DETAIL_COLUMNS),
        np.array(indexes, np.int32),
        pack(weights),
    )


def _measures(summary: Summary, span: int) -> tuple[float, ...]:
    """A row from COUNT on. Without samples, it holds what changes nothing in a merge."""
    if not summary.count:
        return 0, summary.nonfinite, 0, 0, span, 0, 0, 0, 0, math.inf, -math.inf, 0
    return (
        summary.count,
        summary.nonfinite,
        summary.weighted,
        not summary._whole,
        span,
        summary.weight,
        summary._zero,
        summary.sum,
        summary._m2,
        summary.min,
        summary.max,
        summary.last,
    )


def from_table(table: Table) -> list[tuple[SeriesInfo, Aggregate]]:
    """An entry for each row. Raises `ValueError` if no samples can have given one of them."""
    if not table.bucket_weights.min(initial=0) >= 0:  # or it is NaN
        raise ValueError("a bucket is out of range")
    indexes = table.bucket_indexes.tolist()
    weights = table.bucket_weights.tolist()
    counts = table.bucket_weights.clip(0, 2**62).astype(int).tolist()
    aggregates = []
    start = 0  # of the next side's buckets
    for row in table.rows.tolist():
        shares = weights if row[WEIGHTED] else counts
        sides: list[Side | None] = []
        for size in row[:COUNT]:
            end = start + int(size)
            if end > start:
                sides.append(Side(indexes[start:end], shares[start:end]))
            else:
                sides.append(None)
            start = end
        negative, positive = sides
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
            _negative=negative,
            _positive=positive,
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
    if not any(len(table.rows) for table in tables):
        return to_table([])
    return GroupedRows(tables).merge()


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
        layouts = {id(table.layout): table.layout for table in tables}  # most share one
        ids_by_layout = {key: self._ids_in(layout) for key, layout in layouts.items()}
        ids_by_table = [ids_by_layout[id(table.layout)] for table in tables]

        # These follow the order of the tables.
        series_ids = np.concatenate([of_series for of_series, _ in ids_by_table])
        self._detail_of_row = np.concatenate([of_details for _, of_details in ids_by_table])
        rows = np.concatenate([table.rows for table in tables])
        table_ids = np.arange(len(tables)).repeat([len(table.rows) for table in tables])
        self._sides = (series_ids[:, None] * 2 + (NEGATIVES, POSITIVES)).ravel()  # two ids a row
        self._sizes = rows[:, :COUNT].astype(np.intp).ravel()  # of each side, in buckets

        order = series_ids.argsort(kind="stable")
        self.rows: Floats = rows.take(order, axis=0)
        self.series_of_row: Ints = series_ids[order]
        self.table_of_row: Ints = table_ids[order]
        self.starts: Ints = self.series_of_row.searchsorted(np.arange(len(self.series)))

    def merge(self) -> Table:
        """The arithmetic of `Summary.merge`, for all series at once."""
        rows = self.rows
        starts = self.starts
        with np.errstate(all="ignore"):  # a sum that overflows is infinite, and no warning
            merged = np.add.reduceat(rows, starts)
            merged[:, MIN] = np.minimum.reduceat(rows[:, MIN], starts)
            merged[:, MAX] = np.maximum.reduceat(rows[:, MAX], starts)
            has_samples = rows[:, COUNT] > 0
            merged[:, LAST] = rows[self.last_where(has_samples), LAST]
            distances = means(rows) - means(merged)[self.series_of_row]
            row_weights = rows[:, WEIGHT]
            spread = np.where(row_weights > 0, row_weights * distances * distances, 0)
            merged[:, M2] += np.add.reduceat(spread, starts)
        columns = np.concatenate([table.details for table in self._tables]).T
        sums = [np.bincount(self._detail_of_row, column) for column in columns]
        details = np.array(sums, float).T
        sides, indexes, weights = self._merge_buckets()
        sizes = np.bincount(sides, minlength=2 * len(merged))
        merged[:, :COUNT] = sizes.reshape(-1, 2)
        layout = TableLayout(tuple(self.series), tuple(self._detail_ids))
        return Table(layout, merged, details, indexes, weights)

    def last_where(self, chosen: Array) -> Ints:
        """For each series, the index of its last chosen row, or of its first row if it has none."""
        places = np.where(chosen, np.arange(len(chosen)), 0)
        last: Ints = np.maximum(np.maximum.reduceat(places, self.starts), self.starts)
        return last

    def _ids_in(self, layout: TableLayout) -> tuple[Ints, Ints]:
        """The ids of its series and of its details. Those that are new get the next ones."""
        ids = [self._id_of(info) for info in layout.series]
        known = self._detail_ids
        details = []
        for row, name in layout.details:
            details.append(known.setdefault((ids[row], name), len(known)))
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
        indexes = np.concatenate([table.bucket_indexes for table in self._tables])
        weights = np.concatenate([table.bucket_weights for table in self._tables])
        lowest = int(indexes.min(initial=0))
        width = int(indexes.max(initial=0)) - lowest + 1
        # Each side has `width` slots, one for each index.
        slots = (self._sides * width - lowest).repeat(self._sizes)
        slots += indexes
        totals: Array
        if 2 * len(self.series) * width <= _MAX_SPARSENESS * len(slots):
            totals = np.bincount(slots, weights)
            used = np.flatnonzero(totals != 0)
            totals = totals[used]
        else:
            used, places = np.unique(slots, return_inverse=True)
            totals = np.bincount(places, weights)
        return used // width, used % width + lowest, totals.astype(float, copy=False)


def means(rows: Floats) -> Floats:
    """Each row's mean, clamped as in `Summary.mean`. Call it with numpy's warnings off."""
    unclamped = rows[:, SUM] / rows[:, WEIGHT]
    return np.minimum(np.maximum(unclamped, rows[:, MIN]), rows[:, MAX])


def identity_of(info: SeriesInfo) -> Hashable:
    """Equal for the series that merge. Samples and timers may share a name, and no other kinds."""
    kind = "samples" if info.kind == "timer" else info.kind
    return info.name, info.labels, kind


def _combined(first: SeriesInfo, other: SeriesInfo) -> SeriesInfo:
    """It reports all that either does. Where other options conflict, the first's hold."""
    aggregations = tuple(dict.fromkeys(first.aggregations + other.aggregations))
    with contextlib.suppress(ValueError):
        first = first.declaring(replace(other, declared_aggregations=None))
    return replace(first, declared_aggregations=aggregations)
