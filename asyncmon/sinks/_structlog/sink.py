"""Events as structlog entries."""

from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, NamedTuple

import structlog
from structlog.dev import ConsoleRenderer
from structlog.processors import JSONRenderer, LogfmtRenderer

from asyncmon._events.delivery.target import current_call
from asyncmon._events.event import Event
from asyncmon._events.names import (
    BENCH_CALL,
    BENCH_CALLER_FINISH,
    BENCH_CALLER_START,
    BENCH_EVENTS,
    BLOCKED_EVENT,
    LOSS_EVENTS,
    SLOW_REQUEST,
    SPAN_EVENT,
    STALL_EVENT,
    STEP_EVENT,
)
from asyncmon._log.text import encodable, simplify
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._runtime.checks import brief
from asyncmon._text.values import printable
from asyncmon.sinks._structlog import slow_request
from asyncmon.sinks._structlog.chain import Chain
from asyncmon.sinks._structlog.context import changed, differences
from asyncmon.sinks._structlog.processor import LogEvent, bridge

_WITH_STACK = (STALL_EVENT, BLOCKED_EVENT)
_LEVELS = ("debug", "info", "warning", "error", "critical")
_LEVEL_BY_STATUS = {"failed": "error", "cancelled": "warning"}
_LEVEL_BY_NAME = {
    **dict.fromkeys((*_WITH_STACK, *LOSS_EVENTS, SLOW_REQUEST), "warning"),
    SPAN_EVENT: "debug",
    STEP_EVENT: "debug",
    BENCH_CALL: "debug",
    BENCH_CALLER_START: "debug",
    BENCH_CALLER_FINISH: "debug",
}

Fields = dict[str, Any]


class _LogEntry(NamedTuple):
    title: str
    fields: Fields
    clashes: dict[str, str]  # each field that was renamed, and the field that took its name


class StructlogSink:
    """Logs each event through structlog, with the event's own time and context.

    The chain runs on the sink's thread, in a copy of the context variables that the event had.
    `logger` defaults to `structlog.get_logger("asyncmon")`. `level` is the level of ordinary
    events, or a function that gives an event's level, or None to leave the choice to the sink.
    """

    __module__ = "asyncmon.sinks"

    threaded = True

    def __init__(
        self, logger: Any = None, *, level: str | Callable[[Event], str | None] = "info"
    ) -> None:
        if logger is not None and not hasattr(logger, "bind"):
            raise TypeError(f"logger must come from structlog.get_logger(), not {brief(logger)}")
        self._logger = structlog.get_logger("asyncmon") if logger is None else logger
        self._choose_level = level if callable(level) else None
        self._usual_level = "info" if callable(level) else _check_level(level)

    def __call__(self, event: Event) -> None:
        if isinstance(event, LogEvent):
            return
        chosen = None
        if self._choose_level is not None:
            chosen = self._choose_level(event)
        level = _check_level(chosen or _special_level(event) or self._usual_level)
        chain = Chain(self._logger)  # anew, as structlog may be configured late
        title, fields, clashes = _entry(event, level, chain)
        log = getattr(chain.logger_at(event.time_ns, clashes), level)
        with bridge:
            _context_of(event).run(log, title, **fields)


def _context_of(event: Event) -> Context:
    """The context that it was logged in, for what reads a trace id. What was redacted stays so."""
    origin = event._origin
    if isinstance(event, StatEvent):  # it does not belong to the request that happened to close it
        origin = Context()
    elif origin is None:
        origin = copy_context()
    changes = differences(origin, event.context)
    changes[current_call] = current_call.get()
    return changed(origin, changes)


def _check_level(level: object) -> str:
    if not isinstance(level, str) or level.lower() not in _LEVELS:
        raise ValueError(f"level must be one of {', '.join(_LEVELS)}, not {brief(level)}")
    return level.lower()


def _special_level(event: Event) -> str | None:
    if isinstance(event, StatEvent):
        return "warning" if event.summary.nonfinite else None
    data = event.data
    level = data.get("level")
    status = data.get("status")
    if isinstance(level, str) and level.lower() in _LEVELS:
        return level
    if isinstance(status, str) and status in _LEVEL_BY_STATUS:
        return _LEVEL_BY_STATUS[status]
    return _LEVEL_BY_NAME.get(event.name)


def _entry(event: Event, level: str, chain: Chain) -> _LogEntry:
    title = event.name
    data = event.data
    attributes = _attributes(event)
    blocks = _blocks_of_text(event)
    if chain.renders_only(ConsoleRenderer):  # people read it, so it gets a short form
        if isinstance(event, StatEvent):
            title = attributes.pop("stat")
            prefix = f"{title}."
            data = {key.removeprefix(prefix): _rounded(value) for key, value in data.items()}
        elif title in BENCH_EVENTS:
            data = {
                key: _rounded(value) for key, value in data.items() if _is_worth_reading(key, value)
            }
        elif title == SLOW_REQUEST and (explanation := slow_request.explained(data)):
            blocks["stack"] = explanation
            data = {key: _rounded(data[key]) for key in slow_request.headings_of(data)}

    text = encodable if chain.renders_only(JSONRenderer) else printable
    space = "_" if chain.has(LogfmtRenderer) else " "  # it refuses a key that has one
    taken = chain.taken_keys()
    if data.get("level") == level:
        taken.remove("level")

    left_out = set(blocks)
    if "exception" in blocks:
        left_out.add("exc_info")
    data = {key: value for key, value in data.items() if key not in left_out}

    fields: Fields = {}
    clashes = {}
    for source in (data, attributes, event.context):
        for given, value in source.items():
            wanted = text(str(given)).replace(" ", space)
            key = wanted
            value = text(value) if isinstance(value, str) else simplify(value)  # nested is quoted
            while key in taken or (key in fields and fields[key] != value):
                key += "_"
            if key not in fields and wanted in fields:
                clashes[key] = wanted
            fields.setdefault(key, value)
    for key, block in blocks.items():
        fields[key] = "\n".join(map(text, block.split("\n")))
    return _LogEntry(text(title), fields, clashes)


def _blocks_of_text(event: Event) -> dict[str, str]:
    """What goes under structlog's own keys, which a console prints line by line."""
    data = event.data
    blocks = {}
    stack = data.get("stack")
    if event.name in _WITH_STACK and isinstance(stack, str):
        blocks["stack"] = stack
    exception = data.get("exception")
    if isinstance(exception, str):
        error = data.get("exc_info")
        # It must be the traceback of `exc_info`, and no field of the user's.
        if error is True or (isinstance(error, str) and error in exception):
            blocks["exception"] = exception
    return blocks


def _attributes(event: Event) -> Fields:
    found: Fields = {"step": event.step}
    if isinstance(event, StatEvent):
        found["stat"] = event.stat
        found["labels"] = event.labels or None
        found["unit"] = event.unit
        found["rank"] = event.rank
        found["merged"] = event.merged or None
        found["slowest_rank"] = event.slowest_rank
    return {key: value for key, value in found.items() if value is not None}


def _rounded(value: object) -> object:
    if type(value) is not float:
        return value
    if value.is_integer() and abs(value) < 2**53:
        return int(value)
    return float(f"{value:.6g}")


def _is_worth_reading(key: str, value: object) -> bool:
    is_histogram = key == "latency" and isinstance(value, dict)  # its quantiles are beside it
    return not is_histogram and value not in (None, "", [])
