"""structlog's context variables, with masked values in the place of the real ones."""

from collections.abc import Mapping
from contextvars import Context, ContextVar
from typing import Any

from structlog.contextvars import STRUCTLOG_KEY_PREFIX


def differences(context: Context, shown: Mapping[str, Any]) -> dict[ContextVar[Any], object]:
    """What to set, for the variables that are bound in `context` to have only these values."""
    found = {}
    for variable, value in context.items():
        if variable.name.startswith(STRUCTLOG_KEY_PREFIX) and value is not ...:  # `...` is unbound
            wanted = shown.get(variable.name.removeprefix(STRUCTLOG_KEY_PREFIX), ...)
            if wanted is not value:
                found[variable] = wanted
    return found


def changed(context: Context, values: Mapping[ContextVar[Any], object]) -> Context:
    """A copy of `context`, with these variables set."""
    context = context.copy()
    for variable, value in values.items():
        context.run(variable.set, value)
    return context
