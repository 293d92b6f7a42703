"""structlog's context variables, read from the context in which an event was logged."""

from contextvars import Context
from typing import Any

from asyncmon._events.secrets import KeyTest
from asyncmon._events.values import capture_masked

_PREFIX = "structlog_"  # of its context variables, which hold `...` while they are unbound


def read_context(origin: Context | None, is_secret: KeyTest | None = None) -> dict[str, Any]:
    """What `structlog.contextvars.get_contextvars` gives there, with its secrets masked."""
    bound = {}
    for variable, value in origin.items() if origin else ():
        if variable.name.startswith(_PREFIX) and value is not ...:
            bound[variable.name.removeprefix(_PREFIX)] = value
    return bound and capture_masked(bound, is_secret)


def learn_secrets_of(origin: Context | None, is_secret: KeyTest | None) -> None:
    """Before a text is masked, as it may quote a context variable that nobody has read yet."""
    read_context(origin, is_secret)
