"""The ranks' windows of one step or interval, on their way to being one event a series."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from asyncmon._metrics.series.gauge_cell import INSTANT, MERGE_RULES
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, summarise
from asyncmon._metrics.series.stat_event import StatEvent, WindowSource
from asyncmon._text.values import SECONDS
from asyncmon.remote._table import (
    COUNT,
    LAST,
    MAX,
    MIN,
    SPAN_NS,
    GroupedRows,
    Table,
    from_table,
    identity_of,
    means,
    merge,
)

_GROUP = 128  # tables that are merged together: many for numpy, and few for the CPU's cache
_MAX_MERGED = 16  # tables of such groups, before those are merged in turn


@dataclass
class _AcrossRanks:
    """What a plain merge of one series loses, as it forgets whose samples were whose."""

    span_ns: int = 0
    slowest: tuple[float, int] | None = None  # the greatest mean, and its rank
    last: tuple[int, float] | None = None  # the highest rank, and its last sample
    levels: list[list[float]] = field(default_factory=list)  # a gauge's min, max, mean and last


class RankWindows:
    """Gathers the ranks' tables of one step or interval.

    With `once_each`, a rank adds one table at most, so tables are merged as they come.
    """

    def __init__(self, once_each: bool) -> None:
        self._once_each = once_each
        self._by_rank: dict[int, Table] = {}  # those that have yet to be merged
        self._merged: list[Table] = []
        self._series: dict[Hashable, _AcrossRanks] = {}

    def add(self, rank: int, table: Table) -> None:
        if len(table.rows):
            if rank in self._by_rank:
                table = merge([self._by_rank[rank], table])
            self._by_rank[rank] = table
        if self._once_each and len(self._by_rank) >= _GROUP:
            self._merge_ranks()

    def events(self, end_ns: int, step: int | None) -> list[StatEvent]:
        """An event for each series, which lasts as long as its longest window.

        Raises `ValueError` if no samples can have given one of them.
        """
        self._merge_ranks()
        tables = self._merged
        if not tables:
            return []
        table = tables[0] if len(tables) == 1 else merge(tables)
        return [self._event(info, samples, end_ns, step) for info, samples in from_table(table)]

    def _event(
        self, info: SeriesInfo, samples: Aggregate, end_ns: int, step: int | None
    ) -> StatEvent:
        series = self._series[identity_of(info)]
        if series.levels:
            samples = _joined_gauge(info, series, samples.summary.nonfinite)
        elif series.last:
            _, samples.summary._last = series.last
        start_ns = end_ns - series.span_ns
        source = WindowSource(info, [samples], by_step=self._once_each)
        event = StatEvent._of_window(source, start_ns, end_ns, step)
        event.merged = True
        if series.slowest and info.unit in SECONDS and info.kind in ("samples", "timer"):
            _, event.slowest_rank = series.slowest
        return event

    def _merge_ranks(self) -> None:
        ranks = sorted(self._by_rank)
        for start in range(0, len(ranks), _GROUP):
            group = ranks[start : start + _GROUP]
            rows = GroupedRows([self._by_rank.pop(rank) for rank in group])
            self._compare_ranks(rows, group)
            self._merged.append(rows.merge())
            if len(self._merged) >= _MAX_MERGED:
                self._merged = [merge(self._merged)]

    def _compare_ranks(self, grouped: GroupedRows, ranks: list[int]) -> None:
        """Note for each series what its rows, one for each rank, would lose in their merge."""
        rows = grouped.rows
        rank_of_row = np.array(ranks)[grouped.table_of_row]
        has_samples = rows[:, COUNT] > 0
        with np.errstate(all="ignore"):
            mean = np.where(has_samples, means(rows), -np.inf)

        # Each of these has an item for each series.
        greatest_mean = np.fmax.reduceat(mean, grouped.starts)
        slowest_row = grouped.last_where(mean == greatest_mean[grouped.series_of_row])
        last_row = grouped.last_where(has_samples)
        spans_ns = np.maximum.reduceat(rows[:, SPAN_NS], grouped.starts).tolist()
        is_measured = has_samples[last_row].tolist()
        slowests = list(zip(greatest_mean.tolist(), rank_of_row[slowest_row].tolist(), strict=True))
        last_samples = rows[last_row, LAST].tolist()
        lasts = list(zip(rank_of_row[last_row].tolist(), last_samples, strict=True))

        edges = [*grouped.starts.tolist(), len(rows)]
        for index, info in enumerate(grouped.series):
            key = identity_of(info)
            series = self._series.get(key) or _AcrossRanks()
            self._series[key] = series
            series.span_ns = max(series.span_ns, int(spans_ns[index]))
            if is_measured[index]:
                slowest = slowests[index]
                last = lasts[index]
                series.slowest = max(series.slowest or slowest, slowest)
                series.last = max(series.last or last, last)
            if info.kind == "gauge":
                start, end = edges[index : index + 2]
                own = start + np.flatnonzero(has_samples[start:end])
                levels = rows[own, MIN], rows[own, MAX], mean[own], rows[own, LAST]
                series.levels += np.array(levels).T.tolist()


def _joined_gauge(info: SeriesInfo, series: _AcrossRanks, nonfinite: int) -> Aggregate:
    """Each figure, joined by the gauge's rule. Extremes may not coincide, so those are bounds."""
    rule = MERGE_RULES[info.merge or "sum"]
    low, high, mean, last = (rule(list(figure)) for figure in zip(*series.levels, strict=True))
    seconds = max(series.span_ns / 1e9, INSTANT)
    joined = summarise([(low, INSTANT), (high, INSTANT), (mean, seconds), (last, INSTANT)])
    joined.summary._nonfinite += nonfinite
    return joined
