"""Where events go: structlog, a durable log, and the monitoring tools that people already run."""

from asyncmon._log.reader import read_events
from asyncmon._log.writer import JsonlSink
from asyncmon.sinks._chrome_trace.sink import ChromeTraceSink
from asyncmon.sinks._curves.tensorboard import TensorboardEventHandler
from asyncmon.sinks._curves.wandb import WandbSink
from asyncmon.sinks._otel.metrics import OpenTelemetryProducer
from asyncmon.sinks._otel.spans import OpenTelemetrySpanSink
from asyncmon.sinks._prometheus.collector import PrometheusCollector
from asyncmon.sinks._structlog.processor import EventProcessor
from asyncmon.sinks._structlog.sink import StructlogSink

__all__ = [
    "ChromeTraceSink",
    "EventProcessor",
    "JsonlSink",
    "OpenTelemetryProducer",
    "OpenTelemetrySpanSink",
    "PrometheusCollector",
    "StructlogSink",
    "TensorboardEventHandler",
    "WandbSink",
    "read_events",
]
