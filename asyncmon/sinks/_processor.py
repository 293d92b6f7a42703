"""Log calls as events and stats."""

import contextlib
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

from structlog.typing import EventDict

from asyncmon._bus import Bus, resolve_bus
from asyncmon._events.event import Event
from asyncmon._events.values import capture
from asyncmon._metrics.aggregation import FOR_TIMERS
from asyncmon._runtime.checks import brief, check_name
from asyncmon._runtime.warn import logger as own_logger
from asyncmon._runtime.warn import warn_once

_LEVELS = {"warn": "warning", "exception": "error", "fatal": "critical", "msg": "info"}
_NOT_FIELDS = frozenset({"event", "exc_info", "stack_info", "_record", "_from_structlog"})
_MAX_NAME = 1000
_MAX_RECORDS = 10_000  # how far one handler of `logging` may lag behind another


class _Bridge(threading.local):
    """Entered while an event is written to the log, or a log call is handed to a bus.

    It is no context variable, which a task or thread that a handler starts would inherit for good.
    """

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exc_info: object) -> None:
        self.depth -= 1


bridge = _Bridge()


class LogEvent(Event):
    """An event that began as a log call, and so is in the log already."""


class EventProcessor:
    """A structlog processor that logs each call as an event, and passes it on unchanged.

    `stats` names numeric fields to record as stats, or maps them to the stats' names. `labels`
    names the fields that label those stats; "event" is one. `events=False` records stats only.
    """

    __module__ = "asyncmon.sinks"

    def __init__(
        self,
        *,
        stats: Iterable[str] | Mapping[str, str] = (),
        labels: Iterable[str] = (),
        events: bool = True,
        bus: Bus | None = None,
    ) -> None:
        fields = _field_names(stats, "stats")
        names = stats.values() if isinstance(stats, Mapping) else fields
        self._stats = dict(zip(fields, _field_names(names, "stats"), strict=True))
        self._labels = _field_names(labels, "labels")
        self._events, self._bus = events, resolve_bus(bus)
        self._undeclared = set(self._stats.values())
        self._seen: OrderedDict[int, float] = OrderedDict()

    def __call__(self, logger: Any, method_name: str, event_dict: EventDict) -> EventDict:
        if bridge.depth:
            return event_dict
        with bridge:
            try:
                if self._is_news(event_dict.get("_record")):
                    if self._events:
                        self._bus.log_event(_event(method_name, event_dict))
                    self._record(event_dict)
            except Exception as error:
                problem = f"EventProcessor could not take in a log call: {brief(error)}"
                warn_once((EventProcessor, type(error).__name__), problem)
        return event_dict

    def _is_news(self, record: object) -> bool:
        if not isinstance(record, logging.LogRecord):
            return True
        # Each handler's formatter passes its own copy of a record, and the copies share the very
        # object `created`. Keeping it stops its id from being reused.
        if record.name == own_logger.name or id(record.created) in self._seen:
            return False
        self._seen[id(record.created)] = record.created
        if len(self._seen) > _MAX_RECORDS:
            self._seen.popitem(last=False)
        return True

    def _record(self, event_dict: EventDict) -> None:
        for field, name in self._stats.items():
            if (value := event_dict.get(field)) is None:
                continue
            if isinstance(value, timedelta):
                value = value.total_seconds()
            labels = {key: event_dict[key] for key in self._labels if key in event_dict}
            try:
                self._declare(name, labels)
                self._bus.record(name, value, labels=labels or None)
            except (TypeError, ValueError) as error:
                warn_once((EventProcessor, field), f"log field {field!r} was skipped: {error}")

    def _declare(self, name: str, labels: dict[str, object]) -> None:
        """Ask for quantiles, unless the user has chosen this stat's aggregations by now."""
        if name in self._undeclared:
            with contextlib.suppress(ValueError):
                self._bus.get_stat(name, labels=labels, aggregations=FOR_TIMERS)
            self._undeclared.discard(name)


def _field_names(names: Iterable[str], what: str) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{what} must list field names, such as ['duration'], not {brief(names)}")
    return [check_name(name, f"a name in {what}") for name in names]


def _event(method_name: str, event_dict: EventDict) -> Event:
    event = LogEvent(str(event_dict.get("event", "log"))[:_MAX_NAME])
    data: dict[str, object] = {"level": _LEVELS.get(method_name, method_name)}
    if isinstance(record := event_dict.get("_record"), logging.LogRecord):
        data["logger"], event.time_ns = record.name, round(record.created * 1e9)
    if (error := _exception(event_dict.get("exc_info"))) is not None:
        data["exception"] = error
    data |= {key: event_dict[key] for key in event_dict if key not in _NOT_FIELDS}
    event.data.update(capture(data, None))  # with no warning: any object is at home in a log call
    return event


def _exception(exc_info: object) -> BaseException | None:
    if isinstance(exc_info, tuple):
        exc_info = exc_info[1]
    if isinstance(exc_info, BaseException):
        return exc_info
    return sys.exception() if exc_info else None
