import http.server
import math
import re
import threading

import numpy as np
import pytest

from asyncmon.sinks import OpenTelemetryProducer

otlp = pytest.importorskip("opentelemetry.exporter.otlp.proto.http.metric_exporter")
service = pytest.importorskip("opentelemetry.proto.collector.metrics.v1.metrics_service_pb2")
sdk = pytest.importorskip("opentelemetry.sdk.metrics")

CUMULATIVE = 2


@pytest.fixture
def provider_and_export(bus, monkeypatch):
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
        reader = sdk.export.PeriodicExportingMetricReader(
            exporter, math.inf, metric_producers=[OpenTelemetryProducer(bus=bus)]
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
    random = np.random.default_rng(0)
    values = random.lognormal(0, sigma, 500).tolist() + [0.0] * 3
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
