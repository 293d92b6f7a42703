"""Events, windowed metrics and model benchmarks for async Python."""

import typing as _typing

from asyncmon._bus import Bus
from asyncmon._bus import default_bus as _default
from asyncmon._events.event import Event
from asyncmon._events.handle import EventHandlerHandle
from asyncmon._events.subscription import Subscription
from asyncmon._events.values import data_value_t
from asyncmon._metrics.aggregation import Aggregation
from asyncmon._metrics.stat import Stat
from asyncmon._metrics.stat_event import STAT_EVENT, StatEvent
from asyncmon._metrics.summary import Summary
from asyncmon._metrics.timer import Timer
from asyncmon._metrics.totals import Series
from asyncmon._metrics.wait_counter import WaitCounter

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
timer = _default.timer
get_stat = _default.get_stat
configure = _default.configure
step = _default.step
collect = _default.collect

# torch.monitor's spellings.
VALUE, MEAN, COUNT = Aggregation.VALUE, Aggregation.MEAN, Aggregation.COUNT
SUM, MAX, MIN = Aggregation.SUM, Aggregation.MAX, Aggregation.MIN
_WaitCounter = WaitCounter
_WaitCounterTracker = Timer

if _typing.TYPE_CHECKING:
    from asyncmon.sinks import TensorboardEventHandler
else:

    def __getattr__(name: str) -> object:
        # The sinks import structlog, which imports rich where that extra is installed.
        if name != "TensorboardEventHandler":
            raise AttributeError(f"module 'asyncmon' has no attribute {name!r}")
        from asyncmon.sinks import TensorboardEventHandler

        return TensorboardEventHandler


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
    "Event",
    "EventHandlerHandle",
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
    "data_value_t",
    "emit",
    "flush",
    "get_stat",
    "log_event",
    "record",
    "register_event_handler",
    "running",
    "step",
    "subscribe",
    "timer",
    "unregister_event_handler",
]
