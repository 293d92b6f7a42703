"""The event of a closed window."""

# ruff: noqa: SLF001 (the functions below are the library's side of `StatEvent`)

from collections.abc import Iterable, Mapping
from contextvars import Context
from types import MappingProxyType
from typing import Any, cast, get_args

from asyncmon._events.event import Event
from asyncmon._events.matching import STAT_EVENT, Topic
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
from asyncmon._summary.summary import Summary, unwrap, wrap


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

    _parts: list[Part]
    _summary: Summary | None = None
    _info: SeriesInfo | None = None
    _scalar = _by_step = False
    _steps: StepSpan | None = None
    _clock_shift_ns = 0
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
        self.stat, self.labels, self.unit = check_name(stat), dict(label_key(labels)), unit
        self.kind, self.aggregations = kind, check_aggregations(aggregations)
        counts = {check_name(key): check_int(n, "errors", 0) for key, n in (errors or {}).items()}
        self._parts = [Aggregate(unwrap(summary), counts or None)]
        self.start_ns = start_ns
        self.end_ns = self._time_ns = end_ns
        self.rank, self.merged, self.slowest_rank = rank, merged, slowest_rank
        self._bus_step, self._origin = step, None

    @property
    def summary(self) -> Summary:
        """The window's samples. A gauge's are weighted by the seconds that each value lasted."""
        if self._summary is None:
            self._summary = wrap(aggregate_of(self).summary)
        return self._summary

    @property
    def errors(self) -> dict[str, int]:
        """For a timer, how many of the window's blocks raised, by the exception's type."""
        return dict(aggregate_of(self).errors or {})

    @property
    def data(self) -> dict[str, Any]:
        if not self._has_data:  # computed by the first handler that looks, not by the recorder
            data = {f"{self.stat}.{column}": value for column, value in columns_of(self).items()}
            self._data, self._has_data = data, True
        return self._data

    @data.setter
    def data(self, data: Mapping[str, Any]) -> None:
        self._data, self._has_data = Event(self.name, data=data).data, True

    def _read_context(self) -> dict[str, Any]:
        return {}

    def _topic(self) -> Topic:
        return self.name, self.stat

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_parts": [aggregate_of(self)]}

    def __repr__(self) -> str:
        labels = f", labels={self.labels}" if self.labels else ""
        return f"StatEvent({self.stat!r}{labels}, step={self.step}, data={self.data})"


def window_event(
    info: SeriesInfo,
    parts: list[Part],
    start_ns: int,
    end_ns: int,
    step: int | None,
    origin: Context | None = None,
    data: dict[str, Any] | None = None,
    by_step: bool = False,
) -> StatEvent:
    """An event of values that are known to be right. `data` is computed unless it is given."""
    event = StatEvent.__new__(StatEvent)
    event.stat, event.labels, event.unit = info.name, dict(info.labels), info.unit
    event.kind, event.aggregations, event._scalar = info.kind, info.aggregations, info.scalar
    event.start_ns = start_ns
    event.end_ns = event._time_ns = end_ns
    event._parts, event._bus_step, event._origin = parts, step, origin
    event._info, event._by_step = info, by_step
    if data is not None:
        event._data, event._has_data = data, True
    return event


def place(event: StatEvent, steps: StepSpan | None, clock_shift_ns: int) -> None:
    """Note what a log needs to place it among the steps, and on a clock that nobody set."""
    event._steps = steps
    event._clock_shift_ns = clock_shift_ns


def place_of(event: StatEvent) -> tuple[StepSpan | None, int]:
    return event._steps, event._clock_shift_ns


def aggregate_of(event: StatEvent) -> Aggregate:
    """Its first reader pays for the summary."""
    event._parts = [aggregate := summarise(event._parts)]
    return aggregate


def columns_of(event: StatEvent) -> dict[str, float]:
    """What `data` starts as, without the stat's name in its keys."""
    names, span = column_names(event.aggregations), event.end_ns - event.start_ns
    return compute_columns(names, aggregate_of(event).summary, span, event.kind, event.unit)


def known_data(event: StatEvent) -> dict[str, Any] | None:
    """Its `data`, if that has been read, and so may have been changed."""
    return event._data if event._has_data else None


def info_of(event: StatEvent) -> SeriesInfo | None:
    """Its series, unless a user built the event."""
    return event._info


def is_scalar(event: StatEvent) -> bool:
    """Whether `record_many` made its series, which viewers then draw as one curve."""
    return event._scalar


def closed_by_step(event: StatEvent) -> bool:
    """Whether `step()` closed it, so that its samples belong to its step."""
    return event._by_step
