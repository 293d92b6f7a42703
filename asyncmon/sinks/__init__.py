"""Where events go: structlog, a durable log, and the monitoring tools that people already run."""

from asyncmon._log.reader import read_events
from asyncmon.sinks._chrome_trace import ChromeTraceSink
from asyncmon.sinks._jsonl import JsonlSink
from asyncmon.sinks._opentelemetry import OpenTelemetryProducer
from asyncmon.sinks._opentelemetry_spans import OpenTelemetrySpanSink
from asyncmon.sinks._processor import EventProcessor
from asyncmon.sinks._prometheus import PrometheusCollector
from asyncmon.sinks._structlog import StructlogSink
from asyncmon.sinks._tensorboard import TensorboardEventHandler
from asyncmon.sinks._wandb import WandbSink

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
