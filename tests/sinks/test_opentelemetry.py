import http.server
import math
import random
import re
import threading

import numpy as np
import pytest

from asyncmon.sinks import OpenTelemetryProducer

otlp = pytest.importorskip("opentelemetry.exporter.otlp.proto.http.metric_exporter")
service = pytest.importorskip("opentelemetry.proto.collector.metrics.v1.metrics_service_pb2")
sdk = pytest.importorskip("opentelemetry.sdk.metrics")

DELTA, CUMULATIVE = 1, 2


@pytest.fixture
def temporality():
    return None


@pytest.fixture
def provider_and_export(bus, monkeypatch, temporality):
    """`export()` sends over OTLP/HTTP, and returns the metrics that arrived, by name."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bodies = []

    class Receiver(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    def export():
        reader.collect(timeout_millis=100_000)
        [resource] = service.ExportMetricsServiceRequest.FromString(bodies.pop()).resource_metrics
        return {each.name: each for scope in resource.scope_metrics for each in scope.metrics}

    with http.server.HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1/metrics"
        exporter = otlp.OTLPMetricExporter(url, timeout=100)
        producer = OpenTelemetryProducer(temporality=temporality, bus=bus)
        reader = sdk.export.PeriodicExportingMetricReader(
            exporter, math.inf, metric_producers=[producer]
        )
        view = sdk.view.View(
            instrument_name="own", aggregation=sdk.view.ExponentialBucketHistogramAggregation()
        )
        provider = sdk.MeterProvider([reader], views=[view])
        yield provider, export
        provider.shutdown()
        server.shutdown()


@pytest.fixture
def export(provider_and_export):
    return provider_and_export[1]


def filled(side):
    return {side.offset + at: count for at, count in enumerate(side.bucket_counts) if count}


@pytest.mark.parametrize("sigma", [1, 30])
def test_a_histogram_is_the_one_that_the_sdk_makes_of_the_samples(bus, provider_and_export, sigma):
    provider, export = provider_and_export
    values = np.random.default_rng(0).lognormal(0, sigma, 500).tolist() + [0.0] * 3
    own = provider.get_meter("test").create_histogram("own")
    for value in values:
        own.record(value)
    bus.get_stat("ours").add_many(values)
    bus.get_stat("mirror").add_many([-value for value in values])
    metrics = export()
    own, ours, mirror = (
        metrics[name].exponential_histogram.data_points[0] for name in ("own", "ours", "mirror")
    )
    for field in ("count", "scale", "zero_count", "min", "max"):
        assert getattr(ours, field) == getattr(own, field)
    assert ours.sum == pytest.approx(own.sum)
    assert filled(ours.positive) == filled(mirror.negative) == filled(own.positive)
    assert len(ours.positive.bucket_counts) <= 160


def test_each_labelled_series_is_cumulative_across_windows(bus, export):
    text, starts = 'a\n"損"', set()
    bus.record("s", 9, labels={"key": "\udc80"})
    for count in (1, 2):
        bus.record("s", 2, labels={"key": text})
        bus.get_stat("s", labels={"key": text}).close_window()
        histogram = export()["s"].exponential_histogram
        points = {each.attributes[0].value.string_value: each for each in histogram.data_points}
        assert {key: points[key].sum for key in points} == {text: 2 * count, "\\udc80": 9}
        assert histogram.aggregation_temporality == CUMULATIVE
        starts.add(points[text].start_time_unix_nano)
    assert len(starts) == 1


def test_weights_nans_work_in_flight_and_failures_are_sums(bus, export):
    bus.record("w", 3, weight=0.5)
    bus.record("w", math.nan)
    with bus.register_event_handler(lambda event: 1 / 0), bus.timer("t"):
        bus.emit("e")
        metrics = export()
    points = {
        name: each.sum.data_points[0] for name, each in metrics.items() if each.sum.data_points
    }
    assert {name: each.as_double or each.as_int for name, each in points.items()} == {
        "w.sum": 1.5,
        "w.weight": 0.5,
        "w.count": 1,
        "w.nonfinite": 1,
        "t.in_flight": 1,
        "asyncmon.failed": 1,
    }
    assert "w" not in metrics


def test_every_name_is_valid_and_differs_in_more_than_case(bus, export):
    names = ["train/loss.ema", "Train/Loss.ema", "a b", "a_b", "損失", "精度", "9", "", "x" * 999]
    for name in names:
        bus.record(name, 1)
    metrics = export()
    assert len({name.lower() for name in metrics}) == 2 * len(names)
    assert all(re.fullmatch("[a-zA-Z][-_./a-zA-Z0-9]{0,254}", name) for name in metrics)
    assert {"train/loss.ema", "a_b"} <= metrics.keys()


def number(metric):
    [point] = (metric.sum if metric.HasField("sum") else metric.gauge).data_points
    return point.as_double or point.as_int


def test_a_counter_is_a_monotonic_sum_from_zero_and_a_gauge_is_a_gauge(bus, export):
    tokens = bus.counter("tokens", unit="{token}")
    bus.gauge("queue").set(-3)
    bus.gauge("unset")
    metrics = export()
    assert {name: number(each) for name, each in metrics.items()} == {"tokens": 0, "queue": -3}
    assert metrics["queue"].HasField("gauge")
    tokens.inc(2.5)
    total = export()["tokens"]
    assert (number(total), total.unit, total.sum.is_monotonic) == (2.5, "{token}", True)


def test_a_timers_errors_are_a_sum_by_type_that_takes_no_stats_name(bus, export):
    for name in ("db", "api"):
        with pytest.raises(KeyError), bus.timer(name):
            raise KeyError
    bus.record("api.errors", 5)
    metrics = export()
    [attribute] = metrics["db.errors"].sum.data_points[0].attributes
    assert (attribute.key, attribute.value.string_value) == ("error.type", "KeyError")
    assert number(metrics["db.errors"]) == 1
    assert metrics["api.errors"].HasField("exponential_histogram")


def test_a_sum_that_can_fall_leaves_the_histogram_for_a_sum_that_may(bus, export):
    bus.get_stat("reward").add_many([2, -5])
    metrics = export()
    [point] = metrics["reward"].exponential_histogram.data_points
    assert (point.count, point.HasField("sum")) == (2, False)
    assert (number(metrics["reward.sum"]), metrics["reward.sum"].sum.is_monotonic) == (-3, False)


@pytest.mark.parametrize("temporality", ["delta"])
def test_deltas_hold_each_sample_once_and_follow_on_in_time_while_levels_stay(bus, export):
    bus.gauge("queue").set(4)
    exports = []
    with bus.timer("open"), bus.register_event_handler(lambda event: 1 / 0, match="e"):
        for values in ([1, 9], [3], []):
            for value in values:
                bus.record("size", value)
                bus.counter("tokens").inc(value)
                bus.emit("e")
            exports.append(export())
    assert [number(each["tokens"]) for each in exports] == [10, 3, 0]
    assert [number(each["asyncmon.failed"]) for each in exports] == [2, 1, 0]
    assert {(number(each["queue"]), number(each["open.in_flight"])) for each in exports} == {(4, 1)}
    assert exports[1]["open.in_flight"].sum.aggregation_temporality == CUMULATIVE
    histograms = [each["size"].exponential_histogram for each in exports if "size" in each]
    first, second = (each.data_points[0] for each in histograms)
    assert [(x.count, x.sum, x.min, x.max) for x in (first, second)] == [
        (2, 10, 1, 9),
        (1, 3, 3, 3),
    ]
    assert second.start_time_unix_nano == first.time_unix_nano
    assert {each.aggregation_temporality for each in [*histograms, exports[0]["tokens"].sum]} == {
        DELTA
    }


def test_the_exporters_environment_variable_asks_for_deltas_too(bus, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE", "Delta")
    bus.counter("c")
    for temporality, expected in (None, DELTA), ("cumulative", CUMULATIVE):
        [scope] = OpenTelemetryProducer(temporality=temporality, bus=bus).produce()
        assert scope.metrics[0].data.aggregation_temporality == expected
    with pytest.raises(ValueError, match="'cumulative' or 'delta', not 'diff'"):
        OpenTelemetryProducer(temporality="diff")


@pytest.mark.parametrize("temporality", ["cumulative", "delta"])
def test_any_signs_and_weights_give_valid_otlp(bus, export):
    pick = random.Random(0).choice
    values = [0, 1, -1, 0.25, 5e-324, 1e308, -1e308, math.nan, math.inf]
    for _ in range(3):
        for _ in range(300):
            name = pick(["a", "A", "損", "9", ""]) + pick(["", ".sum", ".last", ".errors", " "])
            labels = {"key": pick([*range(8), "\udc80"])}
            bus.record(name, pick(values), labels=labels, weight=pick([1] * 8 + [0, 3, 0.3]))
        for metric in export().values():
            kind = metric.WhichOneof("data")
            points = getattr(metric, kind).data_points
            assert len({str(point.attributes) for point in points}) == len(points)
            for point in points:
                assert kind == "gauge" or 0 < point.start_time_unix_nano <= point.time_unix_nano
                if kind == "exponential_histogram":
                    counts = [*point.negative.bucket_counts, *point.positive.bucket_counts]
                    assert point.count == point.zero_count + sum(counts)
                    assert point.scale >= -10
                    assert not point.HasField("sum") or point.min >= 0
                elif kind == "sum" and metric.sum.is_monotonic:
                    assert (point.as_double or point.as_int) >= 0
