"""Log calls as events and stats."""

import contextlib
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextvars import Context, copy_context
from datetime import timedelta
from typing import Any, Literal

from structlog.typing import EventDict

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._events.context import learn_secrets_of
from asyncmon._events.event import Event
from asyncmon._events.secrets import KeyTest
from asyncmon._events.values import capture, capture_masked
from asyncmon._metrics.series.labels import Labels
from asyncmon._runtime.checks import brief, check_name
from asyncmon._runtime.warn import logger as own_logger
from asyncmon._runtime.warn import warn_once
from asyncmon._summary.aggregation import FOR_TIMERS
from asyncmon._summary.numbers import as_float
from asyncmon.sinks._structlog.context import bound_in, changed, differences

_LEVELS = {"warn": "warning", "exception": "error", "fatal": "critical", "msg": "info"}
_NOT_FIELDS = frozenset({"event", "exc_info", "stack_info", "_record", "_from_structlog"})
_ERROR_FIELDS = frozenset({"exception", "stack"})
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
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

    Put it after `merge_contextvars` and any processor that masks secrets, and before the renderer.
    An event's context is those context variables that the entry holds, with the entry's values.

    `stats` names numeric fields to record as stats, or maps them to the stats' names. `durations`
    does the same for fields to record as timers, whose numbers are in `duration_unit`: "s", "ms",
    "us" or "ns". `count` names a counter of the log calls. `labels` names the fields that label all
    of these; "event" and "level" are two. `events=False` records the numbers only.
    """

    __module__ = "asyncmon.sinks"

    def __init__(
        self,
        *,
        stats: Iterable[str] | Mapping[str, str] = (),
        durations: Iterable[str] | Mapping[str, str] = (),
        duration_unit: Literal["s", "ms", "us", "ns"] = "s",
        count: str | None = None,
        labels: Iterable[str] = (),
        events: bool = True,
        bus: Bus | None = None,
    ) -> None:
        self._stats = _stat_names(stats, "stats")
        self._durations = _stat_names(durations, "durations")
        if duration_unit not in list(_PER_SECOND):
            raise ValueError(
                f"duration_unit must be 's', 'ms', 'us' or 'ns', not {brief(duration_unit)}"
            )
        self._per_second = _PER_SECOND[duration_unit]
        self._count = None if count is None else check_name(count, "count, a counter's name,")
        names = [*set(self._stats.values()), *set(self._durations.values()), self._count]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"{twice[0]!r} is in two of stats, durations and count; keep one")
        self._labels = _field_names(labels, "labels")
        self._events = events
        self._bus = resolve_bus(bus)
        self._core = core_of(bus)
        self._undeclared = set(self._stats.values())
        self._seen: OrderedDict[int, float] = OrderedDict()  # each recent record's `created`, by id

    def __call__(self, logger: Any, method_name: str, event_dict: EventDict) -> EventDict:
        if bridge.depth:
            return event_dict
        with bridge:
            try:
                if self._is_news(event_dict.get("_record")):
                    level = _LEVELS.get(method_name, method_name)
                    if self._events:
                        self._log(level, event_dict)
                    self._record(level, event_dict)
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

    def _log(self, level: str, event_dict: EventDict) -> None:
        """Log it with the context variables as earlier processors left them, masked or not."""
        context = copy_context()
        event = _event(level, event_dict, context, self._core.is_secret)
        as_in_entry = changed(context, differences(context, event_dict))
        as_in_entry.run(self._bus.log_event, event)

    def _record(self, level: str, event_dict: EventDict) -> None:
        labels = self._labels_of(level, event_dict)
        for fields, add in ((self._stats, self._add_stat), (self._durations, self._add_duration)):
            for field, name in fields.items():
                try:
                    value = event_dict.get(field)
                    if value is not None:
                        add(name, value, labels)
                except (TypeError, ValueError) as error:
                    warn_once((EventProcessor, field), f"log field {field!r} was skipped: {error}")
        if self._count is not None:
            self._bus.counter(self._count, labels=labels).inc()

    def _labels_of(self, level: str, event_dict: EventDict) -> Labels | None:
        labels = {}
        is_secret = self._core.is_secret
        for key in self._labels:
            if key in event_dict or key == "level":
                value = event_dict.get(key, level)
                labels[key] = value[:_MAX_NAME] if isinstance(value, str) else value
        if not labels:
            return None
        if is_secret is not None:
            labels = capture(labels, None, is_secret)
        for key in labels.keys() & bound_in(copy_context()):
            if isinstance(labels[key], str):
                labels |= capture_masked({key: labels[key]}, is_secret)
        return labels

    def _add_stat(self, name: str, value: Any, labels: Labels | None) -> None:
        self._declare(name, labels)
        if isinstance(value, timedelta):
            value = value.total_seconds()
        self._bus.record(name, value, labels=labels)

    def _add_duration(self, name: str, value: Any, labels: Labels | None) -> None:
        if isinstance(value, timedelta):
            seconds = value.total_seconds()
        else:
            seconds = as_float(value, "a duration") / self._per_second
        if seconds < 0:
            raise ValueError(f"a duration cannot be negative, as {brief(value)} is")
        self._bus.timer(name, labels=labels)  # which makes it a timer's series
        self._bus.record(name, seconds, labels=labels)

    def _declare(self, name: str, labels: Labels | None) -> None:
        """Ask for quantiles, unless the user has chosen this stat's aggregations by now."""
        if name in self._undeclared:
            with contextlib.suppress(ValueError):
                self._bus.get_stat(name, labels=labels, aggregations=FOR_TIMERS)
            self._undeclared.discard(name)


def _stat_names(given: Iterable[str] | Mapping[str, str], what: str) -> dict[str, str]:
    """The stats' names, by the field that feeds each."""
    fields = _field_names(given, what)
    names = fields
    if isinstance(given, Mapping):
        names = _field_names(given.values(), what)
    return dict(zip(fields, names, strict=True))


def _field_names(names: Iterable[str], what: str) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"{what} must list field names, such as ['duration'], not {brief(names)}")
    return [check_name(name, f"a name in {what}") for name in names]


def _event(level: str, event_dict: EventDict, context: Context, is_secret: KeyTest | None) -> Event:
    name = str(event_dict.get("event", "log"))
    event = LogEvent(name[:_MAX_NAME])
    data: dict[str, object] = {"level": level}
    record = event_dict.get("_record")
    if isinstance(record, logging.LogRecord):
        data["logger"] = record.name
        event.time_ns = round(record.created * 1e9)
    error = _exception(event_dict.get("exc_info"))
    if error is not None:
        data["exception"] = error
    data |= {key: event_dict[key] for key in event_dict if key not in _NOT_FIELDS}
    if not _ERROR_FIELDS.isdisjoint(data):
        learn_secrets_of(context, is_secret)
    # The caller chose neither the context variables that were merged in, nor an error's text.
    unchosen = data.keys() & {*bound_in(context), *_ERROR_FIELDS}
    if unchosen:
        data |= capture_masked({key: data[key] for key in unchosen}, is_secret)
    # With no warning: any object is at home in a log call.
    event.data.update(capture(data, None, is_secret))
    return event


def _exception(exc_info: object) -> BaseException | None:
    if isinstance(exc_info, tuple):
        exc_info = exc_info[1]
    if isinstance(exc_info, BaseException):
        return exc_info
    return sys.exception() if exc_info else None
