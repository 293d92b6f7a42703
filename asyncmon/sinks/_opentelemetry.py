"""A bus's totals, as a metric producer for the OpenTelemetry SDK."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from asyncmon._bus import Bus, resolve_bus
from asyncmon._log.text import encodable
from asyncmon._metrics.aggregation import SECONDS
from asyncmon._metrics.summary import Summary
from asyncmon._metrics.totals import Series
from asyncmon._runtime import clock
from asyncmon.sinks._checks import require
from asyncmon.sinks._naming import LOSSES, Namespace

if TYPE_CHECKING:
    from opentelemetry.sdk.metrics.export import Buckets, DataT, MetricProducer, ScopeMetrics
else:
    MetricProducer = object  # the SDK is optional, and only calls `produce`

_MAX_BUCKETS = 160  # on each side of zero, as in the SDK's own exponential histograms
_MAX_NAME = 200  # the limit of 255, less room for a fingerprint and a suffix
_SUFFIXES = ("", ".sum", ".weight", ".count", ".last", ".nonfinite", ".in_flight")


class OpenTelemetryProducer(MetricProducer):
    """Gives `collect()` to a metric reader, and so to any exporter, as cumulative metrics.

    Use it as `PeriodicExportingMetricReader(exporter, metric_producers=[producer])`.
    """

    __module__ = "asyncmon.sinks"

    def __init__(self, *, bus: Bus | None = None) -> None:
        require("opentelemetry.sdk.metrics", extra="otel")
        self._bus = resolve_bus(bus)
        self._names = Namespace("OpenTelemetry")

    def produce(self, timeout_millis: float = 10_000) -> list["ScopeMetrics"]:
        from opentelemetry.sdk.metrics.export import Metric, ScopeMetrics
        from opentelemetry.sdk.util.instrumentation import InstrumentationScope

        everything, now = self._bus.collect(), clock.wall_ns()
        metrics: dict[str, Metric] = {}
        # A name that needs no change has the first claim.
        for series in sorted(everything, key=lambda each: _valid(each.name) != each.name):
            stem = self._names.claim(series.name, _valid(series.name), _SUFFIXES)
            for suffix, unit, data in _measurements(series, now):
                if (metric := metrics.get(name := stem + suffix)) is None:
                    metrics[name] = Metric(name, description="", unit=unit, data=data)
                else:
                    points: Any = metric.data.data_points
                    points += data.data_points
        scope = InstrumentationScope("asyncmon")
        return [ScopeMetrics(scope, list(metrics.values()), schema_url="")] if metrics else []


def _valid(name: str) -> str:
    name = re.sub("[^-_./a-zA-Z0-9]+", "_", name)[:_MAX_NAME]
    return name if name[:1].isalpha() else f"stat_{name.lstrip('_')}"


def _measurements(series: Series, now: int) -> Iterator[tuple[str, str, "DataT"]]:
    """Each metric's suffix and unit, and its data with this series' one point."""
    from opentelemetry.sdk.metrics import export as sdk

    summary, cumulative = series.summary, sdk.AggregationTemporality.CUMULATIVE
    unit = "s" if series.unit in SECONDS else encodable(series.unit or "")
    where: dict[str, Any] = {
        "attributes": {encodable(key): encodable(text) for key, text in series.labels.items()},
        "start_time_unix_nano": series.start_ns,
        "time_unix_nano": now,
    }

    def total(value: float, is_monotonic: bool = True) -> sdk.Sum:
        return sdk.Sum([sdk.NumberDataPoint(**where, value=value)], cumulative, is_monotonic)

    if series.name in LOSSES and not series.timed:
        yield "", "{event}", total(summary.count)
        return
    if summary.weighted:  # a histogram's buckets hold whole counts
        yield ".sum", unit, total(summary.sum, is_monotonic=False)
        yield ".weight", "1", total(summary.weight)
        yield ".count", "{sample}", total(summary.count)
    elif summary.count:
        point = sdk.ExponentialHistogramDataPoint(**where, **_histogram(summary))
        yield "", unit, sdk.ExponentialHistogram([point], cumulative)
    if summary.nonfinite:
        yield ".nonfinite", "{sample}", total(summary.nonfinite)
    if series.timed:
        yield ".in_flight", "{block}", total(series.in_flight, is_monotonic=False)
    elif summary.count:
        yield ".last", unit, sdk.Gauge([sdk.NumberDataPoint(**where, value=summary.last)])


def _histogram(summary: Summary) -> dict[str, Any]:
    scale, negative, zero, positive = summary.buckets
    shift = max(_halvings(negative), _halvings(positive))
    return {
        "count": summary.count,
        "sum": summary.sum,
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
