"""Where events go: structlog, a durable log, and the monitoring tools that people already run."""

from asyncmon.sinks._jsonl import JsonlSink
from asyncmon.sinks._processor import EventProcessor
from asyncmon.sinks._reader import read_events
from asyncmon.sinks._structlog import StructlogSink
from asyncmon.sinks._tensorboard import TensorboardEventHandler

__all__ = [
    "EventProcessor",
    "JsonlSink",
    "StructlogSink",
    "TensorboardEventHandler",
    "read_events",
]
