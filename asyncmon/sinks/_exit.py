"""Delivery to a sink before its destination closes: at the script's call, or in an exit hook."""

import weakref
from typing import Any

from asyncmon._core import all_cores, all_targets, unregister
from asyncmon._events.delivery.target import Target
from asyncmon._events.names import SPAN_EVENT
from asyncmon._runtime import patching
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import EXIT_TIMEOUT, ahead_of_exit_hooks

_FEEDERS = "_asyncmon_feeders"  # kept on the destination, so that they go when it does

_sinks: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class Feeders:
    """The sinks that write to one destination. They are unregistered just before it closes."""

    def __init__(self, destination: object, closing_method: str) -> None:
        self.sinks: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        patching.wrap(destination, closing_method, self._close)

    def targets(self) -> list[Target]:
        return [target for target in all_targets() if id(target.handler) in self.sinks]

    def _close(self, close: patching.Function, /, *args: Any, **kwargs: Any) -> Any:
        for target in self.targets():
            unregister(target)
        return close(*args, **kwargs)


def end_with(sink: object, destination: object, closing_method: str) -> Feeders:
    """Have `sink` hand over all that it is owed, before this method of its destination runs."""
    attributes = vars(destination)
    if _FEEDERS not in attributes:
        attributes[_FEEDERS] = Feeders(destination, closing_method)
    feeders: Feeders = attributes[_FEEDERS]
    feeders.sinks[id(sink)] = sink
    return feeders


def deliver_early_at_exit(sink: object) -> None:
    """Have `sink` get its last events ahead of its destination's exit hook.

    Hooks run newest first, and that of a destination which exists is newer than asyncmon's.
    """
    _sinks[id(sink)] = sink
    ahead_of_exit_hooks(_deliver)


def _deliver() -> None:
    deadline = Deadline(EXIT_TIMEOUT)
    for core in all_cores():
        sinks = [target.handler for target in core.targets if id(target.handler) in _sinks]
        if not sinks:
            continue
        span_sinks = [sink for sink in sinks if sink.match == SPAN_EVENT]
        if len(span_sinks) < len(sinks):  # the others draw windows
            core.close_windows(in_background=True)
        core.flush(deadline)
        for sink in span_sinks:
            sink.close()  # which ends the spans that others are under, and can be repeated
