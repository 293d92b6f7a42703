"""How the library reports its own trouble: never by raising, and never in a flood."""

import contextlib
import logging
import os
from collections.abc import Hashable

from asyncmon._runtime import clock

logger = logging.getLogger("asyncmon")

_MAX_TOPICS = 1000
_raised: set[Hashable] = set()
_quiet_until = 0


def complain(message: str, error: BaseException | None = None) -> None:
    with contextlib.suppress(Exception):  # the host's logging handlers may be broken too
        logger.log(logging.WARNING if error is None else logging.ERROR, message, exc_info=error)


def complain_once(topic: Hashable, message: str) -> None:
    """After very many topics, a new one is heard at most once a minute, and may be again."""
    global _quiet_until
    if topic in _raised:
        return
    if len(_raised) < _MAX_TOPICS:
        _raised.add(topic)
    elif clock.real_ns() < _quiet_until:
        return
    else:
        _quiet_until = clock.real_ns() + 60 * 10**9
    complain(message)


def forget_topics() -> None:
    _raised.clear()


def complain_at_exit(message: str) -> None:
    """Write straight to stderr: a stuck handler may hold the locks of logging and `sys.stderr`."""
    with contextlib.suppress(OSError):
        os.write(2, f"asyncmon: {message}\n".encode(errors="backslashreplace"))
