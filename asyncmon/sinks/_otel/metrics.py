"""A bus's totals, as a metric producer for the OpenTelemetry SDK."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._events.names import LOSS_EVENTS
from asyncmon._log.text import encodable
from asyncmon._metrics.series.info import Key
from asyncmon._metrics.series.labels import label_key
from asyncmon._metrics.series.samples import Aggregate
from asyncmon._metrics.series.totals import Series
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, require
from asyncmon._summary.summary import EMPTY, Summary
from asyncmon._text.values import SECONDS
from asyncmon.sinks._naming import Namespace
from asyncmon.sinks._rising import RisingSums

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import Buckets, DataT, MetricProducer, ScopeMetrics
else:
    MetricProducer = object  # the SDK is optional, and only calls `produce`

_MAX_BUCKETS = 160  # on each side of zero, as in the SDK's own exponential histograms
_MAX_NAME = 200  # the limit of 255, less room for a fingerprint and a suffix
_OF_SAMPLES = ("", ".sum", ".weight", ".count", ".last", ".nonfinite", ".in_flight")
_SUFFIXES = {"counter": ("", ".nonfinite"), "gauge": ("",)}
_PREFERENCE = "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE"


class OpenTelemetryProducer(MetricProducer):
    """Gives a bus's totals to a metric reader, and so to any exporter.

    Use it as `PeriodicExportingMetricReader(exporter, metric_producers=[producer])`.

    With `temporality="delta"`, each export has only what is new, so give each reader a producer
    of its own. The default is "cumulative", unless the environment variable
    `OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE` asks for deltas.
    """

    __module__ = "asyncmon.sinks"

    def __init__(
        self, *, temporality: Literal["cumulative", "delta"] | None = None, bus: Bus | None = None
    ) -> None:
        require("opentelemetry.sdk.metrics", extra="otel")
        if temporality not in (None, "cumulative", "delta"):
            raise ValueError(
                f"temporality must be 'cumulative' or 'delta', not {brief(temporality)}"
            )
        chosen = temporality or os.environ.get(_PREFERENCE, "").strip().lower()
        self._bus = resolve_bus(bus)
        is_delta = chosen in ("delta", "lowmemory")
        self._increments = core_of(self._bus).increments() if is_delta else None
        self._exported_ns = 0  # when the last export was
        self._names = Namespace("OpenTelemetry")
        self._sums = RisingSums()

    def produce(self, timeout_millis: float = 10_000) -> list["ScopeMetrics"]:
        """The metrics of one export. The reader calls it."""
        from opentelemetry.sdk.metrics.export import Metric, ScopeMetrics
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        metrics: dict[str, Metric] = {}
        for name, unit, data in self._measurements():
            metric = metrics.get(name)
            if metric is None:
                metrics[name] = Metric(name, description="", unit=unit, data=data)
            else:
                points: Any = metric.data.data_points
                points += data.data_points
        if not metrics:
            return []
        scope = InstrumentationScope("asyncmon")
        return [ScopeMetrics(scope, list(metrics.values()), schema_url="")]

    def _measurements(self) -> Iterator[tuple[str, str, "DataT"]]:
        """Each metric's name and unit, and its data with one point."""
        exports = self._exports()
        for export in exports:
            name = export.series.name
            suffixes = _SUFFIXES.get(export.series.kind, _OF_SAMPLES)
            stem = self._names.claim(name, _valid(name), suffixes)
            for suffix, unit, data in export.measurements():
                yield stem + suffix, unit, data
        for export in exports:  # last, so that a stat called "db.errors" keeps its name
            name = export.series.name
            for data in export.errors():
                yield self._names.claim(name, f"{_valid(name)}.errors"), "{error}", data

    def _exports(self) -> list["_SeriesExport"]:
        # Increments come first, so that `collect()` has every series that they have.
        new: dict[Key, Aggregate] | None = None
        if self._increments is not None:
            new = {info.key: aggregate for info, aggregate in self._increments.take()}
        everything = core_of(self._bus).collect_for_export()
        now = clock.wall_ns()
        since = self._exported_ns
        self._exported_ns = now
        # A name that needs no change has the first claim.
        everything.sort(key=lambda series: _valid(series.name) != series.name)
        return [_SeriesExport(series, now, self._sums, new, since) for series in everything]


class _SeriesExport:
    """One series' data at one export. With `new`, what adds up is a delta from `since_ns`."""

    def __init__(
        self,
        series: Series,
        now: int,
        sums: RisingSums,
        new: dict[Key, Aggregate] | None,
        since_ns: int,
    ) -> None:
        from opentelemetry.sdk.metrics import export

        self.series = series
        self._sdk = export
        self._now = now
        self._sums = sums
        self._key = (series.name, label_key(series.labels))
        self._attributes = {encodable(key): encodable(text) for key, text in series.labels.items()}
        self._is_delta = new is not None
        if new is None:
            self._summary = series.summary
            self._errors = series.errors
            self._start_ns = series.start_ns
            self._temporality = export.AggregationTemporality.CUMULATIVE
        else:
            aggregate = new.get(self._key, Aggregate(EMPTY))
            self._summary = aggregate.summary
            self._errors = aggregate.errors or {}
            self._start_ns = since_ns or series.start_ns
            self._temporality = export.AggregationTemporality.DELTA

    def measurements(self) -> Iterator[tuple[str, str, "DataT"]]:
        """Each metric's suffix and unit, and its data."""
        series = self.series
        summary = self._summary
        unit = "s" if series.unit in SECONDS else encodable(series.unit or "")
        if series.kind == "gauge":
            yield "", unit, self._gauge(series.value or 0.0)
            return
        if series.kind == "counter":
            yield "", unit, self._sum(self._steady("sum", summary.sum))
        elif series.name in LOSS_EVENTS and not series.timed:
            yield "", "{event}", self._sum(summary.count)
        else:
            yield from self._samples(unit)
        if series.summary.nonfinite:
            yield ".nonfinite", "{sample}", self._sum(summary.nonfinite)

    def errors(self) -> Iterator["DataT"]:
        for error, count in self._errors.items():
            yield self._sum(count, attributes={"error.type": encodable(error)})

    def _samples(self, unit: str) -> Iterator[tuple[str, str, "DataT"]]:
        """The metrics are chosen by all samples so far, so that each delta has the same ones."""
        series = self.series
        summary = self._summary
        sdk = self._sdk
        can_fall = series.summary.min < 0  # a histogram's sum must not
        if series.summary.weighted or can_fall:
            yield ".sum", unit, self._sum(summary.sum, is_monotonic=False)
        if series.summary.weighted:  # a histogram's buckets hold whole counts
            yield ".weight", "1", self._sum(self._steady("weight", summary.weight))
            yield ".count", "{sample}", self._sum(summary.count)
        elif summary.count:
            total: Any = None if can_fall else self._steady("sum", summary.sum)
            point = sdk.ExponentialHistogramDataPoint(
                self._attributes, self._start_ns, self._now, sum=total, **_histogram(summary)
            )
            yield "", unit, sdk.ExponentialHistogram([point], self._temporality)
        if series.timed:  # a level, which the SDK too never makes a delta
            level = [self._point(series.in_flight, series.start_ns)]
            cumulative = sdk.AggregationTemporality.CUMULATIVE
            yield ".in_flight", "{block}", sdk.Sum(level, cumulative, is_monotonic=False)
        elif series.summary.count:
            yield ".last", unit, self._gauge(series.summary.last)

    def _sum(
        self, value: float, is_monotonic: bool = True, attributes: dict[str, str] | None = None
    ) -> "DataT":
        point = self._point(value, self._start_ns, attributes)
        return self._sdk.Sum([point], self._temporality, is_monotonic)

    def _gauge(self, value: float) -> "DataT":
        return self._sdk.Gauge([self._point(value, self.series.start_ns)])

    def _point(self, value: float, start_ns: int, more: dict[str, str] | None = None) -> Any:
        attributes = self._attributes | (more or {})
        return self._sdk.NumberDataPoint(attributes, start_ns, self._now, value)

    def _steady(self, what: str, total: float) -> float:
        """The total, kept from falling by rounding."""
        if self._is_delta:
            return total
        return self._sums.steady((self._key, what), total)


def _valid(name: str) -> str:
    name = re.sub("[^-_./a-zA-Z0-9]+", "_", name)[:_MAX_NAME]
    if name[:1].isalpha():
        return name
    return "stat_" + name.lstrip("_")


def _histogram(summary: Summary) -> dict[str, Any]:
    scale, negative, zero, positive = summary.buckets
    shift = max(_halvings(negative), _halvings(positive))
    return {
        "count": summary.count,
        "min": summary.min,
        "max": summary.max,
        "scale": scale - shift,
        "zero_count": round(zero),
        "negative": _dense(negative, shift),
        "positive": _dense(positive, shift),
        "flags": 0,
    }


def _halvings(side: Mapping[int, float]) -> int:
    """How often neighbouring buckets must be joined for the side to fit."""
    low = min(side, default=0)
    high = max(side, default=0)
    shift = 0
    while (high >> shift) - (low >> shift) >= _MAX_BUCKETS:
        shift += 1
    return shift


def _dense(side: Mapping[int, float], shift: int) -> "Buckets":
    from opentelemetry.sdk.metrics.export import Buckets

    if not side:
        return Buckets(0, [])
    offset = min(side) >> shift
    last = max(side) >> shift
    counts = [0] * (last - offset + 1)
    for index, count in side.items():
        counts[(index >> shift) - offset] += round(count)
    return Buckets(offset, counts)
