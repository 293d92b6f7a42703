"""The ranks' windows of one step or interval, on their way to being one event a series."""

from asyncmon._metrics.aggregation import SECONDS
from asyncmon._metrics.series_info import Key
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._metrics.summary import Summary
from asyncmon.training._reports import Window

_MAX_LOOSE = 32


class _Series:
    def __init__(self, window: Window) -> None:
        self.unit, self.aggregations, self.span_ns = window.unit, window.aggregations, 0
        self.top = 0, Summary()  # the highest rank's is merged last, to give the last value
        self.others: list[Summary] = []
        self.seconds: dict[int, tuple[float, float]] = {}  # each rank's sum and weight

    def add(self, rank: int, window: Window) -> None:
        summary = window.summary
        self.unit, self.span_ns = self.unit or window.unit, max(self.span_ns, window.span_ns)
        if window.aggregations != self.aggregations:
            self.aggregations = tuple(dict.fromkeys(self.aggregations + window.aggregations))
        if window.unit in SECONDS and summary.weight:
            total, weight = self.seconds.get(rank, (0.0, 0.0))
            self.seconds[rank] = total + summary.sum, weight + summary.weight
        if rank >= self.top[0] and summary.count:
            summary, self.top = self.top[1], (rank, summary)
        self.others.append(summary)
        if len(self.others) >= _MAX_LOOSE:
            self.others = [Summary.merge(self.others)]

    def slowest_rank(self) -> int | None:
        means = [(total / weight, rank) for rank, (total, weight) in self.seconds.items()]
        return max(means)[1] if means else None


class Pool:
    def __init__(self) -> None:
        self._series: dict[Key, _Series] = {}

    def add(self, rank: int, window: Window) -> None:
        if (series := self._series.get(window.key)) is None:
            series = self._series[window.key] = _Series(window)
        series.add(rank, window)

    def events(self, start_ns: int | None, end_ns: int, step: int | None) -> list[StatEvent]:
        """Without a start, each series lasts as long as its longest window."""
        return [
            StatEvent(
                name,
                Summary.merge([*series.others, series.top[1]]),
                series.aggregations,
                start_ns=end_ns - series.span_ns if start_ns is None else start_ns,
                end_ns=end_ns,
                labels=dict(labels),
                unit=series.unit,
                step=step,
                merged=True,
                slowest_rank=series.slowest_rank(),
            )
            for (name, labels), series in self._series.items()
        ]
