"""Which of the exceptions that end a timed block count as errors."""

import asyncio
import sys


def failure_name(kind: type[BaseException], error: BaseException | None) -> str | None:
    """The name to count it under. Cancellation, and the end of an iteration, are no errors."""
    cancelled = getattr(sys.modules.get("trio"), "Cancelled", ())
    harmless = asyncio.CancelledError, cancelled, GeneratorExit, StopIteration, StopAsyncIteration
    if isinstance(error, BaseExceptionGroup):
        is_harmless = not any(failure_name(type(each), each) for each in error.exceptions)
    elif isinstance(error, SystemExit):
        is_harmless = not error.code
    else:
        is_harmless = issubclass(kind, harmless)
    return None if is_harmless else kind.__name__
