"""The event of a closed window."""

from collections.abc import Iterable, Mapping
from contextvars import Context
from types import MappingProxyType
from typing import Any, cast, get_args

import msgspec

from asyncmon._events.event import Event
from asyncmon._events.matching import Topic
from asyncmon._events.names import STAT_EVENT
from asyncmon._metrics.series.cell import StepSpan
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.labels import label_key
from asyncmon._metrics.series.samples import Aggregate, Part, summarise
from asyncmon._runtime.checks import brief, check_int, check_name
from asyncmon._summary.aggregation import (
    Aggregation,
    Aggregations,
    Kind,
    check_aggregations,
    column_names,
    compute_columns,
)
from asyncmon._summary.summary import Summary


class WindowSource(msgspec.Struct):
    """What the library knows of the window behind a `StatEvent`."""

    info: SeriesInfo | None  # None if a user built the event
    parts: list[Part]
    by_step: bool = False  # `step()` closed it, so its samples belong to its step
    steps: StepSpan | None = None  # where else it lies among the steps
    clock_shift_ns: int = 0  # how much of its times comes from setting the wall clock

    @property
    def is_scalar(self) -> bool:
        """Whether `record_many` made its series, which viewers then draw as one curve."""
        return self.info is not None and self.info.scalar

    def aggregate(self) -> Aggregate:
        """Its samples, summarised. The first reader pays for that."""
        aggregate = summarise(self.parts)
        self.parts = [aggregate]
        return aggregate


class StatEvent(Event):
    """A closed window. `data` maps `<stat>.<aggregation>` to floats.

    `kind` is "samples", "timer", "counter" or "gauge". `start_ns` and `end_ns` are times since the
    Unix epoch. A `merged` event holds the samples of all ranks, which their own events hold too,
    so never add the two kinds together.
    """

    __module__ = "asyncmon"

    name = STAT_EVENT
    stat: str
    labels: dict[str, str]
    unit: str | None
    kind: Kind
    aggregations: Aggregations
    start_ns: int
    end_ns: int
    rank: int | None = None
    merged = False
    slowest_rank: int | None = None

    _source: WindowSource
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
        kind: Kind = "samples",
        errors: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(summary, Summary):
            raise TypeError(f"summary must be a Summary, not {brief(summary)}")
        if kind not in get_args(Kind):
            raise ValueError(f"kind must be one of {get_args(Kind)}, not {brief(kind)}")
        self.stat = check_name(stat)
        self.labels = dict(label_key(labels))
        self.unit = unit
        self.kind = kind
        self.aggregations = check_aggregations(aggregations)
        counts = {
            check_name(error): check_int(count, "errors", 0)
            for error, count in (errors or {}).items()
        }
        self._source = WindowSource(None, [Aggregate(summary, counts or None)])
        self.start_ns = start_ns
        self.end_ns = end_ns
        self._time_ns = end_ns
        self.rank = rank
        self.merged = merged
        self.slowest_rank = slowest_rank
        self._bus_step = step
        self._origin = None

    @property
    def summary(self) -> Summary:
        """The window's samples. A gauge's are weighted by the seconds that each value lasted."""
        return self._source.aggregate().summary

    @property
    def errors(self) -> dict[str, int]:
        """For a timer, how many of the window's blocks raised, by the exception's type."""
        return dict(self._source.aggregate().errors or {})

    @property
    def data(self) -> dict[str, Any]:
        if not self._has_data:  # computed by the first handler that looks, not by the recorder
            columns = self._columns()
            self._data = {f"{self.stat}.{column}": value for column, value in columns.items()}
            self._has_data = True
        return self._data

    @data.setter
    def data(self, data: Mapping[str, Any]) -> None:
        self._data = Event(self.name, data=data).data
        self._has_data = True

    def _read_context(self) -> dict[str, Any]:
        return {}

    def _topic(self) -> Topic:
        return self.name, self.stat

    def __getstate__(self) -> dict[str, Any]:
        self._source.aggregate()  # as samples that are on a device cannot be pickled
        return super().__getstate__()

    def __repr__(self) -> str:
        labels = f", labels={self.labels}" if self.labels else ""
        return f"StatEvent({self.stat!r}{labels}, step={self.step}, data={self.data})"

    # The rest is for the library.

    @staticmethod
    def _of_window(
        source: WindowSource,
        start_ns: int,
        end_ns: int,
        step: int | None,
        origin: Context | None = None,
        data: dict[str, Any] | None = None,
    ) -> "StatEvent":
        """An event of values that are known to be right. `data` is computed unless it is given."""
        info = source.info
        assert info is not None
        event: StatEvent = StatEvent.__new__(StatEvent)
        event.stat = info.name
        event.labels = dict(info.labels)
        event.unit = info.unit
        event.kind = info.kind
        event.aggregations = info.aggregations
        event.start_ns = start_ns
        event.end_ns = end_ns
        event._time_ns = end_ns
        event._source = source
        event._bus_step = step
        event._origin = origin
        if data is not None:
            event._data = data
            event._has_data = True
        return event

    def _columns(self) -> dict[str, float]:
        """What `data` starts as, without the stat's name in its keys."""
        names = column_names(self.aggregations)
        span_ns = self.end_ns - self.start_ns
        return compute_columns(names, self.summary, span_ns, self.kind, self.unit)

    def _data_if_read(self) -> dict[str, Any] | None:
        """Its `data`, if that has been read, and so may have been changed."""
        return self._data if self._has_data else None
