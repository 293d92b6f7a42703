"""What a structlog logger will do to an entry, as far as its processors tell."""

import logging
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from structlog.contextvars import merge_contextvars
from structlog.processors import (
    CallsiteParameter,
    CallsiteParameterAdder,
    EventRenamer,
    MaybeTimeStamper,
    TimeStamper,
)
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict, Processor

# Keys that structlog's methods, processors or renderers overwrite, or take as orders.
_STRUCTLOG_KEYS = frozenset(
    {"event", "level", "log_level", "level_number", "timestamp", "logger", "logger_name"}
    | {"exc_info", "exception", "stack", "stack_info", "stacklevel", "positional_args"}
    | {"self", "method_name", "_record", "_from_structlog"}
)
_CALLSITE_KEYS = frozenset(parameter.value for parameter in CallsiteParameter)
# `logging` refuses these as `extra`.
_RECORD_KEYS = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})
_EPOCH = datetime.fromtimestamp(0, UTC)


class Chain:
    """A logger's processors as they are configured now, with those of `logging`'s formatters."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger.bind()
        self._own: list[Processor] = list(getattr(self._logger, "_processors", ()))
        self._all = self._own.copy()
        self._renderers: list[Processor | None] = []  # of each output; None if it is unknown
        if ProcessorFormatter.wrap_for_formatter in self._own:
            for formatter in _formatters(self._logger._logger):  # noqa: SLF001 (structlog's)
                processors = formatter.processors if formatter else ()
                self._all += processors
                self._renderers.append(processors[-1] if processors else None)
        if not self._renderers:
            self._renderers = [self._own[-1] if self._own else None]

    def renders_only(self, kind: type) -> bool:
        return all(isinstance(renderer, kind) for renderer in self._renderers)

    def has(self, kind: type) -> bool:
        return any(isinstance(processor, kind) for processor in self._all)

    def taken_keys(self) -> set[str]:
        """The names under which a field would be overwritten or misread."""
        taken = set(_STRUCTLOG_KEYS)
        for processor in self._all:
            if stamper := _stamper_in(processor):
                taken.add(stamper.key)
            elif isinstance(processor, EventRenamer):
                taken.add(processor.to)
            elif isinstance(processor, CallsiteParameterAdder):
                taken |= _CALLSITE_KEYS
            elif getattr(processor, "__name__", "").startswith("render_to_log_"):
                taken |= _RECORD_KEYS
        return taken

    def logger_at(self, time_ns: int, clashes: Mapping[str, str]) -> Any:
        """A logger that stamps this time, and merges no context variables.

        `clashes` maps each field that was renamed to the field that took its name.
        """
        moment = _EPOCH + timedelta(microseconds=time_ns // 1000)
        is_stamped = False
        processors = []
        for processor in self._own:
            if stamper := _stamper_in(processor):
                is_stamped = True
                processors.append(_stamping(stamper, moment))
            elif processor is not merge_contextvars:
                processors.append(processor)
        # A copy, since a caching proxy's `bind` gave the logger that everyone shares.
        logger = self._logger.bind() if is_stamped else self._logger.bind(timestamp=_iso(moment))
        logger._processors = _guarded(processors, clashes)  # noqa: SLF001 (structlog's)
        return logger


def _guarded(processors: list[Processor], clashes: Mapping[str, str]) -> list[Processor]:
    """The processors, made to leave a renamed field out if they change the one that has its name.

    A processor that masks `token` knows nothing of `token_`.
    """
    if not clashes:
        return processors
    before: dict[str, object] = {}

    def note(logger: object, method_name: str, event_dict: EventDict) -> EventDict:
        for key in clashes.values():
            before[key] = repr(event_dict.get(key, ...))
        return event_dict

    def check(logger: object, method_name: str, event_dict: EventDict) -> EventDict:
        for renamed, key in clashes.items():
            if repr(event_dict.get(key, ...)) != before[key]:
                event_dict.pop(renamed, None)
        return event_dict

    return [note, *processors[:-1], check, *processors[-1:]]


def _formatters(logger: object) -> Iterator[ProcessorFormatter | None]:
    """The formatter of each handler that a record reaches, or None for one of another kind."""
    while isinstance(logger, logging.Logger):
        for handler in logger.handlers:
            if isinstance(handler.formatter, ProcessorFormatter):
                yield handler.formatter
            elif not isinstance(handler, logging.NullHandler):
                yield None
        logger = logger.parent if logger.propagate else None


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
        shown = moment if stamper.utc else moment.astimezone()
        stamp = shown.strftime(stamper.fmt)
    elif stamper.utc:
        stamp = _iso(moment)
    else:
        stamp = _iso(moment.astimezone().replace(tzinfo=None))

    def add_stamp(logger: object, method_name: str, event_dict: EventDict) -> EventDict:
        event_dict[stamper.key] = stamp
        return event_dict

    return add_stamp


def _iso(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
