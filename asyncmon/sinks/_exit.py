"""Delivery at exit to sinks whose destination closes itself in an exit hook of its own."""

import atexit
import weakref

from asyncmon._events import draining
from asyncmon._events.matching import SPAN_EVENT
from asyncmon._metrics.registry import registries
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import EXIT_TIMEOUT

_sinks: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def deliver_early_at_exit(sink: object) -> None:
    """Hooks run newest first, and that of a destination which exists is newer than asyncmon's."""
    _sinks[id(sink)] = sink
    atexit.unregister(_deliver)
    atexit.register(_deliver)


def _deliver() -> None:
    deadline = Deadline(EXIT_TIMEOUT)
    for registry in registries:
        sinks = [x.handler for x in registry.router.routes.targets if id(x.handler) in _sinks]
        of_spans = [sink for sink in sinks if sink.match == SPAN_EVENT]
        if len(of_spans) < len(sinks):
            registry.router.close_windows(in_background=True)
        if sinks:
            draining.flush(registry.router, deadline)
        for sink in of_spans:
            sink.close()  # which ends the spans that others are under, and can be repeated
