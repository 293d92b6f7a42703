"""A bus's totals, as a metric producer for the OpenTelemetry SDK."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._events.names import LOSS_EVENTS
from asyncmon._log.text import encodable
from asyncmon._metrics.increments import RisingSums
from asyncmon._metrics.series.info import Key
from asyncmon._metrics.series.labels import label_key
from asyncmon._metrics.series.samples import Aggregate
from asyncmon._metrics.series.totals import Series
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, require
from asyncmon._summary.summary import EMPTY, Summary
from asyncmon._text.values import SECONDS
from asyncmon.sinks._naming import Namespace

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
        self._exported_ns = 0
        self._names = Namespace("OpenTelemetry")
        self._sums = RisingSums()

    def produce(self, timeout_millis: float = 10_000) -> list["ScopeMetrics"]:
        """The metrics of one export. The reader calls it."""
        from opentelemetry.sdk.metrics.export import Metric, ScopeMetrics
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        metrics: dict[str, Metric] = {}
        for name, unit, data in self._measurements():
            if (metric := metrics.get(name)) is None:
                metrics[name] = Metric(name, description="", unit=unit, data=data)
            else:
                points: Any = metric.data.data_points
                points += data.data_points
        scope = InstrumentationScope("asyncmon")
        return [ScopeMetrics(scope, list(metrics.values()), schema_url="")] if metrics else []

    def _measurements(self) -> Iterator[tuple[str, str, "DataT"]]:
        """Each metric's name and unit, and its data with one point."""
        everything = self._points()
        for points in everything:
            series = points.series
            stem = self._names.claim(
                series.name, _valid(series.name), _SUFFIXES.get(series.kind, _OF_SAMPLES)
            )
            for suffix, unit, data in points.measurements():
                yield stem + suffix, unit, data
        for points in everything:  # last, so that a stat called "db.errors" keeps its name
            name = points.series.name
            for data in points.errors():
                yield self._names.claim(name, f"{_valid(name)}.errors"), "{error}", data

    def _points(self) -> list["_Points"]:
        # Increments come first, so that `collect()` has every series that they have.
        new: dict[Key, Aggregate] | None = None
        if self._increments is not None:
            new = {info.key: aggregate for info, aggregate in self._increments.take()}
        everything = core_of(self._bus).collect_for_export()
        now = clock.wall_ns()
        since, self._exported_ns = self._exported_ns, now
        # A name that needs no change has the first claim.
        everything.sort(key=lambda series: _valid(series.name) != series.name)
        return [_Points(series, now, self._sums, new, since) for series in everything]


class _Points:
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

        self.series, self._sdk, self._now, self._sums = series, export, now, sums
        self._key = series.name, label_key(series.labels)
        self._attributes = {encodable(key): encodable(x) for key, x in series.labels.items()}
        self._is_delta = new is not None
        self._summary, self._errors, self._start_ns = series.summary, series.errors, series.start_ns
        self._temporality = export.AggregationTemporality.CUMULATIVE
        if new is not None:
            aggregate = new.get(self._key, Aggregate(EMPTY))
            self._summary, self._errors = aggregate.summary, aggregate.errors or {}
            self._start_ns = since_ns or series.start_ns
            self._temporality = export.AggregationTemporality.DELTA

    def measurements(self) -> Iterator[tuple[str, str, "DataT"]]:
        """Each metric's suffix and unit, and its data."""
        series, summary = self.series, self._summary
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
        series, summary, sdk = self.series, self._summary, self._sdk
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
        return total if self._is_delta else self._sums.steady((self._key, what), total)


def _valid(name: str) -> str:
    name = re.sub("[^-_./a-zA-Z0-9]+", "_", name)[:_MAX_NAME]
    return name if name[:1].isalpha() else f"stat_{name.lstrip('_')}"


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
    low, high, shift = min(side, default=0), max(side, default=0), 0
    while (high >> shift) - (low >> shift) >= _MAX_BUCKETS:
        shift += 1
    return shift


def _dense(side: Mapping[int, float], shift: int) -> "Buckets":
    from opentelemetry.sdk.metrics.export import Buckets

    if not side:
        return Buckets(0, [])
    offset = min(side) >> shift
    counts = [0] * ((max(side) >> shift) - offset + 1)
    for index, count in side.items():
        counts[(index >> shift) - offset] += round(count)
    return Buckets(offset, counts)
