"""Timed blocks as OpenTelemetry spans.

A block's event comes when it ends, so after those of the blocks inside it. They need their
parent's id, so the first of them to end starts the spans of all the blocks around it.
"""

import contextlib
import os
from collections import OrderedDict
from contextvars import Context
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncmon._events.event import Event
from asyncmon._events.names import SPAN_EVENT
from asyncmon._log.text import encodable
from asyncmon._metrics.timers.spans import Ancestor, ancestors_of
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, require
from asyncmon.sinks._exit import deliver_early_at_exit, end_with

if TYPE_CHECKING:
    from opentelemetry.trace import Span, SpanContext, TracerProvider

_MAX_RUNNING = 100_000  # reached only if the events of their ends are dropped
_MAX_ENDED = 20_000  # that are remembered, for blocks that outlive their parent


class _Started(NamedTuple):
    span: "Span"
    hosts: "SpanContext"  # the host's current span where the block began


class OpenTelemetrySpanSink:
    """Makes each timed block a span of `tracer_provider`, by default the global one.

    A span's parent is the timer or the host's own span that the block ran inside, whichever is
    the inner one. Its labels, step and context are attributes. The provider is flushed, never
    shut down; its `shutdown()` unregisters the sink first. Make the sink after the provider, so
    that at exit the last spans still reach it.
    """

    __module__ = "asyncmon.sinks"

    threaded = True
    match = SPAN_EVENT

    def __init__(self, tracer_provider: "TracerProvider | None" = None) -> None:
        require("opentelemetry.trace", extra="otel")
        from opentelemetry import trace

        if tracer_provider is not None and not hasattr(tracer_provider, "get_tracer"):
            raise TypeError(
                "tracer_provider must be a TracerProvider, or None for the global one, "
                f"not {brief(tracer_provider)}"
            )
        self._api = trace
        self._provider = tracer_provider
        self._tracer = trace.get_tracer("asyncmon", tracer_provider=tracer_provider)
        self._forget_spans()
        deliver_early_at_exit(self)
        provider = tracer_provider or trace.get_tracer_provider()
        if hasattr(provider, "shutdown"):
            end_with(self, provider, "shutdown")

    def __call__(self, event: Event) -> None:
        if event.name != SPAN_EVENT:
            return
        if self._pid != os.getpid():
            self._forget_spans()
        data = event.data
        attributes = _attributes(event)
        # A span from a log of an earlier release has no ids.
        span_id = data.get("span_id", 0)
        parent_id = data.get("parent_id")
        block = Ancestor(span_id, data["timer"], data["start_ns"], event._origin, parent_id)

        started = self._running.pop(block.id, None)
        if started is not None:
            started.span.set_attributes(attributes)
        else:
            self._start_ancestors(ancestors_of(event))
            started = self._start(block, attributes)
        span = started.span
        if "error.type" in attributes:
            span.set_status(self._api.StatusCode.ERROR, attributes["error.type"])
        span.end(block.start_ns + round(data["duration"] * 1e9))

        bare = self._api.NonRecordingSpan(span.get_span_context())  # all that a late child needs
        self._ended[block.id] = _Started(bare, started.hosts)
        if len(self._ended) > _MAX_ENDED:
            self._ended.popitem(last=False)

    def flush(self) -> None:
        """Have the provider export the spans that have ended."""
        provider = self._provider or self._api.get_tracer_provider()
        if force_flush := getattr(provider, "force_flush", None):
            force_flush()

    def close(self) -> None:
        """End the spans of blocks that are still running, so that no trace lacks its root."""
        with contextlib.suppress(KeyError):  # none is left; at exit, two threads may take them
            while self._pid == os.getpid():
                _, innermost = self._running.popitem()
                _end_unfinished(innermost.span)

    def _forget_spans(self) -> None:
        self._pid = os.getpid()
        self._running: OrderedDict[int, _Started] = OrderedDict()
        self._ended: OrderedDict[int, _Started] = OrderedDict()

    def _known(self, span_id: int | None) -> _Started | None:
        if span_id is None:
            return None
        if span_id in self._ended:
            self._ended.move_to_end(span_id)
        return self._running.get(span_id) or self._ended.get(span_id)

    def _start_ancestors(self, ancestors: list[Ancestor]) -> None:
        for block in reversed(ancestors):
            if self._known(block.id) is None:
                self._running[block.id] = self._start(block, {})
        while len(self._running) > _MAX_RUNNING:
            _, oldest = self._running.popitem(last=False)
            _end_unfinished(oldest.span)

    def _start(self, block: Ancestor, attributes: dict[str, Any]) -> _Started:
        from opentelemetry.context import get_current

        origin = block.origin or Context()
        context = origin.copy().run(get_current)
        hosts = self._api.get_current_span(context).get_span_context()
        parent = self._known(block.parent_id)
        # If the host's span has changed since the parent began, that span is inside the parent.
        if parent is not None and (hosts == parent.hosts or not hosts.is_valid):
            context = self._api.set_span_in_context(parent.span, context)
        span = self._tracer.start_span(
            encodable(block.name), context, attributes=attributes, start_time=block.start_ns
        )
        return _Started(span, hosts)


def _end_unfinished(span: "Span") -> None:
    span.set_attribute("asyncmon.unfinished", True)
    span.end(clock.wall_ns())


def _attributes(event: Event) -> dict[str, Any]:
    data = event.data
    has_failed = data.get("failed", data["error"] != "CancelledError")  # earlier logs lack it
    error_key = "error.type" if has_failed else "asyncmon.ended_by"
    own = {
        "thread.name": data["thread"],
        "asyncmon.task": data["task"],
        "asyncmon.step": event.step,
        error_key: data["error"],
    }
    given = event.context | data["labels"]
    given |= {key: value for key, value in own.items() if value is not None}
    attributes = {}
    for key, value in given.items():
        if key and value is not None:
            attributes[encodable(key)] = _attribute(value)
    return attributes


def _attribute(value: object) -> object:
    """The value, as a type that OTLP holds."""
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64):
        return value
    return encodable(value if isinstance(value, str) else brief(value))
