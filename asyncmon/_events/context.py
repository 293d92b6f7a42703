"""structlog's context variables, read from the context in which an event was logged."""

from contextvars import Context
from typing import Any

from asyncmon._events.secrets import KeyTest
from asyncmon._events.values import capture_masked

_PREFIX = "structlog_"  # of its context variables, which hold `...` while they are unbound


def read_context(origin: Context | None, is_secret: KeyTest | None = None) -> dict[str, Any]:
    """What `structlog.contextvars.get_contextvars` gives there, with its secrets masked."""
    if not origin:
        return {}
    bound = {}
    for variable, value in origin.items():
        if variable.name.startswith(_PREFIX) and value is not ...:
            bound[variable.name.removeprefix(_PREFIX)] = value
    if not bound:
        return {}
    return capture_masked(bound, is_secret)


def learn_secrets_of(origin: Context | None, is_secret: KeyTest | None) -> None:
    """Make a context's secrets known before a text is masked, as that may quote one of them."""
    read_context(origin, is_secret)
