"""How the library reports its own trouble: never by raising, and never in a flood."""

import contextlib
import logging
import os
from collections.abc import Hashable

logger = logging.getLogger("asyncmon")

_MAX_TOPICS = 1000
_raised: set[Hashable] = set()


def complain(message: str, error: BaseException | None = None) -> None:
    with contextlib.suppress(Exception):  # the host's logging handlers may be broken too
        logger.log(logging.WARNING if error is None else logging.ERROR, message, exc_info=error)


def complain_once(topic: Hashable, message: str) -> None:
    if topic not in _raised and len(_raised) < _MAX_TOPICS:
        _raised.add(topic)
        complain(message)


def complain_at_exit(message: str) -> None:
    """Write straight to stderr: a stuck handler may hold the locks of logging and `sys.stderr`."""
    with contextlib.suppress(OSError):
        os.write(2, f"asyncmon: {message}\n".encode(errors="backslashreplace"))
