"""Which context variables a log call's processors have masked on the way to `EventProcessor`.

An entry that lacks a variable does not tell whether a processor removed it or none merged it, and
structlog does not tell a processor which chain it is in. So the chain is read from the stack.
"""

import functools
import inspect
from collections.abc import Iterable, Mapping
from contextvars import Context, ContextVar
from itertools import takewhile
from typing import Any, NamedTuple

import structlog
from structlog.contextvars import merge_contextvars
from structlog.stdlib import ProcessorFormatter
from structlog.typing import EventDict, Processor

from asyncmon.sinks._context import bound_in, differences

_RUNS_A_LOGGERS_CHAIN = structlog.BoundLoggerBase._process_event.__code__  # noqa: SLF001
_RUNS_A_FORMATTERS_CHAIN = ProcessorFormatter.format.__code__
_READERS = frozenset({"merge_contextvars", "get_contextvars", "get_merged_contextvars"})


class _LogCall(NamedTuple):
    ahead: list[Processor]  # those that have run
    fields: Mapping[str, Any]  # as they were before that


def masked_before(
    processor: Processor, entry: EventDict, context: Context
) -> dict[ContextVar[Any], object]:
    """What to set in `context`, so that nothing that a processor changed or removed is in it."""
    differing = differences(context, entry)
    if not differing or (call := _current_call(processor)) is None:
        return differing  # with an unknown chain, any of them may be a secret
    if all(map(_is_structlogs, call.ahead)):
        return {}
    bound = bound_in(context)
    has_gained_one = any(name in entry and name not in call.fields for name in bound)
    if has_gained_one or any(map(_reads_context, call.ahead)):
        return differing
    # No processor saw the variables. But if one masked a field, so it would its namesake.
    return {
        variable: entry.get(name, ...)
        for name, variable in bound.items()
        if entry.get(name, ...) is not call.fields.get(name, ...)
    }


def _current_call(processor: Processor) -> _LogCall | None:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _RUNS_A_LOGGERS_CHAIN:
            logger, given = frame.f_locals["self"], frame.f_locals["event_kw"]
            fields = {**structlog.get_context(logger), **given}
            return _LogCall(_ahead_of(processor, logger._processors), fields)  # noqa: SLF001
        if frame.f_code is _RUNS_A_FORMATTERS_CHAIN:
            formatter = frame.f_locals["self"]
            chain = [*(formatter.foreign_pre_chain or ())]
            if processor in formatter.processors:  # where structlog's own entries arrive too
                chain += [*structlog.get_config()["processors"], *formatter.processors]
            return _LogCall(_ahead_of(processor, chain), {})
    return None


def _ahead_of(processor: Processor, chain: Iterable[Processor]) -> list[Processor]:
    """The whole chain, if it holds `processor` only inside another."""
    return list(takewhile(lambda each: each is not processor, chain))


def _is_structlogs(processor: Processor) -> bool:
    """None of those masks anything."""
    return str(getattr(processor, "__module__", "")).startswith("structlog.")


def _reads_context(processor: Processor) -> bool:
    if isinstance(processor, functools.partial):
        return _reads_context(processor.func)
    function = processor if inspect.isroutine(processor) else type(processor).__call__
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return processor is merge_contextvars or not _READERS.isdisjoint(names)
