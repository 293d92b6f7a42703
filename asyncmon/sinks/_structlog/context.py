"""structlog's context variables, with masked values in the place of the real ones."""

from collections.abc import Mapping
from contextvars import Context, ContextVar
from typing import Any

from structlog.contextvars import STRUCTLOG_KEY_PREFIX


def bound_in(context: Context) -> dict[str, ContextVar[Any]]:
    """structlog's variables that are bound there, by the names that they have in an entry."""
    return {
        variable.name.removeprefix(STRUCTLOG_KEY_PREFIX): variable
        for variable, value in context.items()
        if variable.name.startswith(STRUCTLOG_KEY_PREFIX) and value is not ...  # `...` is unbound
    }


def differences(context: Context, shown: Mapping[str, Any]) -> dict[ContextVar[Any], object]:
    """What to set, for the variables that are bound in `context` to have only these values."""
    changes = {}
    for name, variable in bound_in(context).items():
        wanted = shown.get(name, ...)
        if wanted is not context[variable]:
            changes[variable] = wanted
    return changes


def changed(context: Context, values: Mapping[ContextVar[Any], object]) -> Context:
    """A copy of `context`, with these variables set."""
    context = context.copy()
    for variable, value in values.items():
        context.run(variable.set, value)
    return context
