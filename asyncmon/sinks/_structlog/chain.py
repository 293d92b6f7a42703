"""What a structlog logger will do to an entry, as far as its processors tell."""

import logging
from collections.abc import Iterator, Mapping, Sequence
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
_CALLSITE_KEYS = frozenset(each.value for each in CallsiteParameter)
# `logging` refuses these as `extra`.
_RECORD_KEYS = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})
_EPOCH = datetime.fromtimestamp(0, UTC)


class Chain:
    """A logger's processors as they are configured now, with those of `logging`'s formatters."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger.bind()
        self._own: list[Processor] = list(getattr(self._logger, "_processors", ()))
        branches: list[Sequence[Processor]] = []
        if ProcessorFormatter.wrap_for_formatter in self._own:
            formatters = _formatters(self._logger._logger)  # noqa: SLF001 (structlog's)
            branches = [each.processors if each else () for each in formatters]
        self._all = self._own + [each for branch in branches for each in branch]
        self._renderers = [branch[-1] if branch else None for branch in branches or [self._own]]

    def renders_only(self, kind: type) -> bool:
        return all(isinstance(each, kind) for each in self._renderers)

    def has(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self._all)

    def taken_keys(self) -> set[str]:
        """The names under which a field would be overwritten or misread."""
        taken = set(_STRUCTLOG_KEYS)
        for each in self._all:
            if stamper := _stamper_in(each):
                taken.add(stamper.key)
            elif isinstance(each, EventRenamer):
                taken.add(each.to)
            elif isinstance(each, CallsiteParameterAdder):
                taken |= _CALLSITE_KEYS
            elif getattr(each, "__name__", "").startswith("render_to_log_"):
                taken |= _RECORD_KEYS
        return taken

    def logger_at(self, time_ns: int, clashes: Mapping[str, str]) -> Any:
        """A logger that stamps this time, and merges no context variables.

        `clashes` maps each field that was renamed to the field that took its name.
        """
        moment = _EPOCH + timedelta(microseconds=time_ns // 1000)
        is_stamped = any(map(_stamper_in, self._own))
        # A copy, since a caching proxy's `bind` gave the logger that everyone shares.
        logger = self._logger.bind() if is_stamped else self._logger.bind(timestamp=_iso(moment))
        processors = [
            _stamping(stamper, moment) if (stamper := _stamper_in(each)) else each
            for each in self._own
            if each is not merge_contextvars
        ]
        logger._processors = _guarded(processors, clashes)  # noqa: SLF001 (structlog's)
        return logger


def _guarded(processors: list[Processor], clashes: Mapping[str, str]) -> list[Processor]:
    """A processor that masks `token` knows nothing of `token_`, so that one is then left out."""
    if not clashes:
        return processors
    before: dict[str, object] = {}

    def note(logger: object, method_name: str, event_dict: EventDict) -> EventDict:
        before.update({key: repr(event_dict.get(key, ...)) for key in clashes.values()})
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
        stamp = (moment if stamper.utc else moment.astimezone()).strftime(stamper.fmt)
    else:
        stamp = _iso(moment if stamper.utc else moment.astimezone().replace(tzinfo=None))

    def add_stamp(logger: object, method_name: str, event_dict: EventDict) -> EventDict:
        event_dict[stamper.key] = stamp
        return event_dict

    return add_stamp


def _iso(moment: datetime) -> str:
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")
