"""The event of a closed window."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, cast

from asyncmon._events.event import Event
from asyncmon._events.matching import Topic
from asyncmon._metrics.aggregation import Aggregation, Aggregations, aggregate, check_aggregations
from asyncmon._metrics.options import label_key
from asyncmon._metrics.samples import Closed
from asyncmon._metrics.summary import Summary
from asyncmon._runtime.checks import brief, check_name

STAT_EVENT = "torch.monitor.Stat"


class StatEvent(Event):
    """A closed window. `data` maps `<stat>.<aggregation>` to floats.

    `start_ns` and `end_ns` are times since the Unix epoch. A `merged` event holds the samples of
    all ranks, which their own events hold too, so never add the two kinds together.
    """

    __module__ = "asyncmon"

    name = STAT_EVENT
    stat: str
    labels: dict[str, str]
    unit: str | None
    aggregations: Aggregations
    start_ns: int
    end_ns: int
    rank: int | None = None
    merged = False
    slowest_rank: int | None = None

    _samples: Closed
    _by_step = False  # `step()` closed it, so `step` is the step that its samples belong to
    _has_data = False
    _data = cast(dict[str, Any], MappingProxyType({}))  # until someone reads `data`

    def __init__(
        self,
        stat: str,
        summary: Summary,
        aggregations: Iterable[Aggregation],
        *,
        start_ns: int,
        end_ns: int,
        labels: Mapping[str, object] | None = None,
        unit: str | None = None,
        step: int | None = None,
        rank: int | None = None,
        merged: bool = False,
        slowest_rank: int | None = None,
    ) -> None:
        if not isinstance(summary, Summary):
            raise TypeError(f"summary must be a Summary, not {brief(summary)}")
        self.stat, self.labels, self.unit = check_name(stat), dict(label_key(labels)), unit
        self._samples, self.aggregations = Closed(summary), check_aggregations(aggregations)
        self.start_ns = start_ns
        self.end_ns = self._time_ns = end_ns
        self.rank, self.merged, self.slowest_rank = rank, merged, slowest_rank
        self._bus_step, self._origin = step, None

    @property
    def summary(self) -> Summary:
        return self._samples.summary()

    @property
    def data(self) -> dict[str, Any]:
        if not self._has_data:  # computed by the first handler that looks, not by the recorder
            data = {f"{self.stat}.{column}": value for column, value in self._columns().items()}
            self._data, self._has_data = data, True
        return self._data

    @data.setter
    def data(self, data: Mapping[str, Any]) -> None:
        self._data, self._has_data = Event(self.name, data=data).data, True

    def _columns(self) -> dict[str, float]:
        """What `data` starts as, without the stat's name in its keys."""
        summary, span, unit = self.summary, self.end_ns - self.start_ns, self.unit
        columns = {
            each._name_.lower(): aggregate(each, summary, span, unit) for each in self.aggregations
        }
        if summary.nonfinite:
            columns["nonfinite"] = float(summary.nonfinite)
        return columns

    def _read_context(self) -> dict[str, Any]:
        return {}

    def _topic(self) -> Topic:
        return self.name, self.stat

    def __repr__(self) -> str:
        labels = f", labels={self.labels}" if self.labels else ""
        return f"StatEvent({self.stat!r}{labels}, step={self.step}, data={self.data})"
