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
_MAX_MERGED = 16


@dataclass
class _AcrossRanks:
    """What a plain merge of one series loses, as it forgets whose samples were whose."""

    span_ns: int = 0
    slowest: tuple[float, int] | None = None  # the greatest mean, and its rank
    last: tuple[int, float] | None = None  # the highest rank, and its last sample
    levels: list[list[float]] = field(default_factory=list)  # a gauge's min, max, mean and last


class RankWindows:
    """With `once_each`, a rank adds one table at most, so tables are merged as they come."""

    def __init__(self, once_each: bool) -> None:
        self._once_each = once_each
        self._by_rank: dict[int, Table] = {}
        self._merged: list[Table] = []
        self._series: dict[Hashable, _AcrossRanks] = {}

    def add(self, rank: int, table: Table) -> None:
        if len(table.rows):
            earlier = self._by_rank.get(rank)
            self._by_rank[rank] = table if earlier is None else merge([earlier, table])
        if self._once_each and len(self._by_rank) >= _GROUP:
            self._merge_ranks()

    def events(self, end_ns: int, step: int | None) -> list[StatEvent]:
        """Each lasts as long as its longest window. Raises `ValueError` for impossible samples."""
        self._merge_ranks()
        tables = self._merged
        entries = from_table(tables[0] if len(tables) == 1 else merge(tables)) if tables else []
        return [self._event(info, samples, end_ns, step) for info, samples in entries]

    def _event(
        self, info: SeriesInfo, samples: Aggregate, end_ns: int, step: int | None
    ) -> StatEvent:
        series = self._series[identity_of(info)]
        if series.levels:
            samples = _joined_gauge(info, series, samples.summary.nonfinite)
        elif series.last:
            samples.summary._last = series.last[1]
        start_ns = end_ns - series.span_ns
        source = WindowSource(info, [samples], by_step=self._once_each)
        event = StatEvent._of_window(source, start_ns, end_ns, step)
        event.merged = True
        if series.slowest and info.unit in SECONDS and info.kind in ("samples", "timer"):
            event.slowest_rank = series.slowest[1]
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
        rows, starts = grouped.rows, grouped.starts
        rank_of_row, has_samples = np.array(ranks)[grouped.table_of_row], rows[:, COUNT] > 0
        with np.errstate(all="ignore"):
            mean = np.where(has_samples, means(rows), -np.inf)
        greatest = np.fmax.reduceat(mean, starts)
        slowest = grouped.last_where(mean == greatest[grouped.series_of_row])
        last, edges = grouped.last_where(has_samples), [*starts.tolist(), len(rows)]
        found = zip(
            grouped.series,
            np.maximum.reduceat(rows[:, SPAN_NS], starts).tolist(),
            has_samples[last].tolist(),
            zip(greatest.tolist(), rank_of_row[slowest].tolist(), strict=True),
            zip(rank_of_row[last].tolist(), rows[last, LAST].tolist(), strict=True),
            strict=True,
        )
        for index, (info, span, is_measured, slow, newest) in enumerate(found):
            series = self._series.get(key := identity_of(info)) or _AcrossRanks()
            self._series[key], series.span_ns = series, max(series.span_ns, int(span))
            if is_measured:
                series.slowest = max(series.slowest or slow, slow)
                series.last = max(series.last or newest, newest)
            if info.kind == "gauge":
                own = edges[index] + np.flatnonzero(has_samples[edges[index] : edges[index + 1]])
                levels = rows[own, MIN], rows[own, MAX], mean[own], rows[own, LAST]
                series.levels += np.array(levels).T.tolist()


def _joined_gauge(info: SeriesInfo, series: _AcrossRanks, nonfinite: int) -> Aggregate:
    """Its rule joins each figure. The ranks' extremes may not coincide, so those are bounds."""
    rule = MERGE_RULES[info.merge or "sum"]
    low, high, mean, last = (rule(list(each)) for each in zip(*series.levels, strict=True))
    seconds = max(series.span_ns / 1e9, INSTANT)
    joined = summarise([(low, INSTANT), (high, INSTANT), (mean, seconds), (last, INSTANT)])
    joined.summary._nonfinite += nonfinite
    return joined
