"""Events as structlog entries."""

from collections.abc import Callable
from typing import Any

import structlog
from structlog.dev import ConsoleRenderer
from structlog.processors import JSONRenderer, LogfmtRenderer

from asyncmon._events.event import Event
from asyncmon._events.matching import SPAN_EVENT, STEP_EVENT
from asyncmon._log.text import encodable, printable, simplify
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._runtime.checks import brief
from asyncmon.sinks._chain import Chain
from asyncmon.sinks._processor import LogEvent, bridge

_STALL_EVENT = "asyncmon.stall"
_LEVELS = ("debug", "info", "warning", "error", "critical")
_LEVEL_BY_STATUS = {"failed": "error", "cancelled": "warning"}
_LEVEL_BY_NAME = {
    _STALL_EVENT: "warning",
    SPAN_EVENT: "debug",
    STEP_EVENT: "debug",
    "bench.call": "debug",
    "bench.caller.start": "debug",
    "bench.caller.finish": "debug",
}

Fields = dict[str, Any]


class StructlogSink:
    """Logs each event through structlog, with the event's own time and context.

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
        self._choose = level if callable(level) else lambda event: None
        self._usual = "info" if callable(level) else _check_level(level)

    def __call__(self, event: Event) -> None:
        if isinstance(event, LogEvent):
            return
        level = _check_level(self._choose(event) or _special_level(event) or self._usual)
        chain = Chain(self._logger)  # anew, as structlog may be configured late
        title, fields = _entry(event, level, chain)
        with bridge:
            getattr(chain.logger_at(event.time_ns), level)(title, **fields)


def _check_level(level: object) -> str:
    if not isinstance(level, str) or level.lower() not in _LEVELS:
        raise ValueError(f"level must be one of {', '.join(_LEVELS)}, not {brief(level)}")
    return level.lower()


def _special_level(event: Event) -> str | None:
    if isinstance(event, StatEvent):
        return "warning" if event.summary.nonfinite else None
    level, status = event.data.get("level"), event.data.get("status")
    if isinstance(level, str) and level.lower() in _LEVELS:
        return level
    if isinstance(status, str) and status in _LEVEL_BY_STATUS:
        return _LEVEL_BY_STATUS[status]
    return _LEVEL_BY_NAME.get(event.name)


def _entry(event: Event, level: str, chain: Chain) -> tuple[str, Fields]:
    title, data, attributes = event.name, event.data, _attributes(event)
    if chain.renders_only(ConsoleRenderer):
        if isinstance(event, StatEvent):
            title = attributes.pop("stat")
            data = {key.removeprefix(f"{title}."): _rounded(x) for key, x in data.items()}
        elif title.startswith("bench."):
            data = {key: _rounded(x) for key, x in data.items() if _is_worth_reading(key, x)}

    text = encodable if chain.renders_only(JSONRenderer) else printable
    space = "_" if chain.has(LogfmtRenderer) else " "  # it refuses a key that has one
    taken = chain.taken_keys()
    if data.get("level") == level:
        taken.remove("level")

    fields: Fields = {}
    for source in (data, attributes, event.context):
        for key, value in source.items():
            key = text(str(key)).replace(" ", space)
            value = text(value) if isinstance(value, str) else simplify(value)  # nested is quoted
            while key in taken or (key in fields and fields[key] != value):
                key += "_"
            fields.setdefault(key, value)
    if event.name == _STALL_EVENT and isinstance(stack := data.get("stack"), str):
        del fields["stack_"]  # under structlog's own key, a console prints it line by line
        fields["stack"] = "\n".join(map(text, stack.split("\n")))
    return text(title), fields


def _attributes(event: Event) -> Fields:
    found: Fields = {"step": event.step}
    if isinstance(event, StatEvent):
        found |= {"stat": event.stat, "labels": event.labels or None, "unit": event.unit}
        found |= {"rank": event.rank, "merged": event.merged or None}
        found["slowest_rank"] = event.slowest_rank
    return {key: value for key, value in found.items() if value is not None}


def _rounded(value: object) -> object:
    if type(value) is not float:
        return value
    return int(value) if value.is_integer() and abs(value) < 2**53 else float(f"{value:.6g}")


def _is_worth_reading(key: str, value: object) -> bool:
    is_histogram = key == "latency" and isinstance(value, dict)  # its quantiles are beside it
    return not is_histogram and value not in (None, "", [])
