"""Events as structlog entries."""

import logging
from collections.abc import Callable, Container
from datetime import UTC, datetime, timedelta
from typing import Any

import structlog
from structlog.processors import EventRenamer, JSONRenderer, MaybeTimeStamper, TimeStamper
from structlog.typing import Processor

from asyncmon._events.event import Event
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._runtime.checks import brief
from asyncmon.sinks._processor import EventDict, LogEvent, bridging
from asyncmon.sinks._text import encodable, free_key, printable, simplify

_STALL_EVENT = "asyncmon.stall"
_LEVELS = ("debug", "info", "warning", "error", "critical")
_LEVEL_BY_STATUS = {"failed": "error", "cancelled": "warning"}
_LEVEL_BY_NAME = {
    _STALL_EVENT: "warning",
    "asyncmon.span": "debug",
    "asyncmon.step": "debug",
    "bench.call": "debug",
    "bench.caller.start": "debug",
    "bench.caller.finish": "debug",
}

# Keys that structlog's methods, processors or renderers overwrite, or take as orders.
_STRUCTLOG_KEYS = frozenset(
    {"event", "level", "log_level", "level_number", "timestamp", "logger", "logger_name"}
    | {"exc_info", "exception", "stack", "stack_info", "stacklevel", "positional_args"}
    | {"self", "method_name", "_record", "_from_structlog"}
)
# `logging` refuses these as `extra`.
_RECORD_KEYS = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})
_EPOCH = datetime.fromtimestamp(0, UTC)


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
        token = bridging.set(True)
        try:
            self._log(level, event)
        finally:
            bridging.reset(token)

    def _log(self, level: str, event: Event) -> None:
        # Bound anew, as structlog may be configured late. A caching proxy's first `bind` gives
        # the logger that everyone shares, and the second a copy whose chain can be changed.
        logger = self._logger.bind().bind()
        chain = list(getattr(logger, "_processors", ()))
        moment = _EPOCH + timedelta(microseconds=event.time_ns // 1000)
        logger._processors = [
            _stamping(stamper, moment) if (stamper := _stamper_in(each)) else each
            for each in chain
            if each is not structlog.contextvars.merge_contextvars
        ]
        # A console prints names and most strings raw, and `logging` hides its renderer from us.
        text = encodable if _has(chain, JSONRenderer) else printable
        rounded = isinstance(event, StatEvent) and _has(chain, structlog.dev.ConsoleRenderer)
        fields = _fields(event, text, _taken_keys(chain), rounded)
        if not any(map(_stamper_in, chain)):
            fields["timestamp"] = _iso(moment)
        if event.name == _STALL_EVENT and isinstance(stack := event.data.get("stack"), str):
            del fields["stack_"]  # under structlog's own key, a console prints it line by line
            fields["stack"] = "\n".join(map(text, stack.split("\n")))
        getattr(logger, level)(text(event.name), **fields)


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


def _fields(
    event: Event, text: Callable[[str], str], taken: Container[str], rounded: bool
) -> dict[str, Any]:
    data = event.data
    if rounded:
        data = {key: float(f"{x:.6g}") if type(x) is float else x for key, x in data.items()}
    fields: dict[str, Any] = {}
    for source in (data, _attributes(event), event.context):
        for key, value in source.items():
            key = text(str(key))
            # Renderers quote whatever is nested, and any string with a newline.
            is_raw = isinstance(value, str) and "\n" not in value
            value = simplify(value, text if is_raw else encodable)
            if key not in fields or fields[key] != value:
                fields[free_key(key, lambda key: key in taken or key in fields)] = value
    return fields


def _attributes(event: Event) -> dict[str, Any]:
    found: dict[str, Any] = {"step": event.step}
    if isinstance(event, StatEvent):
        found |= {"stat": event.stat, "labels": event.labels or None, "unit": event.unit}
        found |= {"rank": event.rank, "merged": event.merged or None}
        found["slowest_rank"] = event.slowest_rank
    return {key: value for key, value in found.items() if value is not None}


def _has(chain: list[Processor], kind: type) -> bool:
    return any(isinstance(each, kind) for each in chain)


def _taken_keys(chain: list[Processor]) -> set[str]:
    taken = set(_STRUCTLOG_KEYS)
    for each in chain:
        if stamper := _stamper_in(each):
            taken.add(stamper.key)
        elif isinstance(each, EventRenamer):
            taken.add(each.to)
        elif getattr(each, "__name__", "").startswith("render_to_log_"):
            taken |= _RECORD_KEYS
    return taken


def _stamper_in(processor: object) -> TimeStamper | None:
    if isinstance(processor, MaybeTimeStamper):
        return processor.stamper
    return processor if isinstance(processor, TimeStamper) else None


def _stamping(stamper: TimeStamper, moment: datetime) -> Processor:
    """What `stamper` would have done at that moment."""
    stamp: float | str
    if stamper.fmt is None:
        stamp = moment.timestamp()
    elif stamper.fmt.upper() != "ISO":
        stamp = (moment if stamper.utc else moment.astimezone()).strftime(stamper.fmt)
    else:
        stamp = _iso(moment if stamper.utc else moment.astimezone().replace(tzinfo=None))

    def add_stamp(logger: object, method_name: str, event_dict: EventDict) -> EventDict:
        event_dict[stamper.key] = stamp
        return event_dict

    return add_stamp


def _iso(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
