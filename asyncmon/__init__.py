"""Events, windowed metrics and model benchmarks for async Python."""

import importlib as _importlib
import sys as _sys
import typing as _typing

import _asyncmon_hook
from asyncmon import _numpy
from asyncmon._bus import Bus
from asyncmon._bus import default_bus as _default
from asyncmon._events.event import Event
from asyncmon._events.handle import EventHandlerHandle
from asyncmon._events.names import STAT_EVENT
from asyncmon._events.subscription import Subscription
from asyncmon._events.values import data_value_t
from asyncmon._metrics.instruments.counter import Counter
from asyncmon._metrics.instruments.gauge import Gauge
from asyncmon._metrics.instruments.stat import Stat
from asyncmon._metrics.instruments.wait_counter import WaitCounter
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._metrics.series.totals import Series
from asyncmon._metrics.timers.timer import Timer
from asyncmon._probes.in_flight import in_flight
from asyncmon._probes.resources.watch import watch_resources
from asyncmon._probes.sampling.watch import sample_stacks
from asyncmon._probes.watchdog import watchdog
from asyncmon._runtime import identity as _identity
from asyncmon._runtime.lifecycle import when_worker_starts as _when_worker_starts
from asyncmon._summary.aggregation import Aggregation
from asyncmon._summary.summary import Summary

if not _asyncmon_hook.is_starting:
    _numpy.load()
    _importlib.import_module("anyio")


def _join_parents_run() -> None:
    if _identity.workers_ticket() is not None:
        from asyncmon._tracking import children  # noqa: F401 (importing it does that)


_when_worker_starts(_join_parents_run)

emit = _default.emit
aemit = _default.aemit
log_event = _default.log_event
register_event_handler = _default.register_event_handler
unregister_event_handler = _default.unregister_event_handler
subscribe = _default.subscribe
running = _default.running
flush = _default.flush
aflush = _default.aflush
record = _default.record
record_many = _default.record_many
timer = _default.timer
timed = _default.timed
counter = _default.counter
gauge = _default.gauge
get_stat = _default.get_stat
configure = _default.configure
step = _default.step
collect = _default.collect

# torch.monitor's spellings.
VALUE = Aggregation.VALUE
MEAN = Aggregation.MEAN
COUNT = Aggregation.COUNT
SUM = Aggregation.SUM
MAX = Aggregation.MAX
MIN = Aggregation.MIN
_WaitCounter = WaitCounter
_WaitCounterTracker = Timer

if _typing.TYPE_CHECKING:
    from asyncmon._tracking.track import track
    from asyncmon.sinks import TensorboardEventHandler
else:

    def __getattr__(name: str) -> object:
        # The sinks import structlog, which imports rich where that extra is installed.
        if name == "track":
            from asyncmon._tracking.track import track

            return track
        if name == "TensorboardEventHandler":
            from asyncmon.sinks import TensorboardEventHandler

            return TensorboardEventHandler
        # `asyncmon run` imports some parts before the program imports the package.
        if (part := _sys.modules.get(f"asyncmon.{name}")) is not None:
            return part
        raise AttributeError(f"module 'asyncmon' has no attribute {name!r}")


__all__ = [
    "COUNT",
    "MAX",
    "MEAN",
    "MIN",
    "STAT_EVENT",
    "SUM",
    "VALUE",
    "Aggregation",
    "Bus",
    "Counter",
    "Event",
    "EventHandlerHandle",
    "Gauge",
    "Series",
    "Stat",
    "StatEvent",
    "Subscription",
    "Summary",
    "TensorboardEventHandler",
    "Timer",
    "WaitCounter",
    "aemit",
    "aflush",
    "collect",
    "configure",
    "counter",
    "data_value_t",
    "emit",
    "flush",
    "gauge",
    "get_stat",
    "in_flight",
    "log_event",
    "record",
    "record_many",
    "register_event_handler",
    "running",
    "sample_stacks",
    "step",
    "subscribe",
    "timed",
    "timer",
    "track",
    "unregister_event_handler",
    "watch_resources",
    "watchdog",
]
