"""How the library tells of its own trouble: never by raising, and never in a flood.

Invariant: `warn` runs none of the host's logging code, which may block, or hold a lock that the
caller's own thread has been interrupted in. A background thread passes the warning to the logger.
"""

import contextlib
import functools
import logging
import os
import traceback
from collections import deque
from collections.abc import Callable, Hashable

from asyncmon._runtime import clock, greenlets
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.lifecycle import Layer, Phase, after_fork, at_exit

logger = logging.getLogger("asyncmon")

_MAX_TOPICS = 1000
_PATIENCE = 1.0  # seconds that a flush waits for the host's logging
_TOLD_AT_EXIT = 20

_to_logger = JobQueue(capacity=1000)
_to_stderr = JobQueue()
_unsent: dict[object, str] = {}  # by a token: the warnings on their way to the logger
_unheard: deque[str] = deque(maxlen=_TOLD_AT_EXIT)  # the logger was switched off, or behind
_topics: set[Hashable] = set()  # that `warn_once` has told of
_quiet_until = 0  # for new topics, once there are too many
_stuck_on: object = None  # a warning that has been waited for in vain
_filtered: Callable[[str], str] = str


def warn(message: str, error: BaseException | None = None) -> None:
    """Log a warning soon, from anywhere. With `error`, it is an error, with the traceback."""
    token = object()
    _unsent[token] = _one_line(message, error)
    if not _to_logger.post(functools.partial(_send, token, message, error)):
        _unheard.append(_unsent.pop(token))


def warn_once(topic: Hashable, message: str) -> None:
    """`warn`, once for each topic.

    After very many topics, a new one is heard at most once a minute, and may be again.
    """
    global _quiet_until
    if topic in _topics:
        return
    if len(_topics) < _MAX_TOPICS:
        _topics.add(topic)
    elif clock.real_ns() < _quiet_until:
        return
    else:
        _quiet_until = clock.real_ns() + 60 * 10**9
    warn(message)


def warn_now(message: str, error: BaseException | None = None) -> None:
    """Log on this thread. It is for calls that may block anyway, such as reading a file."""
    if logger.disabled:  # `dictConfig` does that to every logger that it does not name
        _unheard.append(_one_line(message, error))
    with contextlib.suppress(Exception):  # the host's logging handlers may be broken too
        if error is None:
            logger.warning(_filtered(message))
        else:
            _log_error(_filtered(message), error)


def warn_on_stderr(message: str) -> None:
    """Write to descriptor 2. At exit, a stuck handler may hold the locks of logging and stderr."""
    line = f"asyncmon: {_filtered(message)}\n".encode(errors="backslashreplace")
    is_stuck = _to_stderr.is_behind()
    _to_stderr.post(functools.partial(_write, line))
    _to_stderr.wait(0 if is_stuck else _PATIENCE)  # stderr may be a pipe that nobody reads


def wait_for_warnings(deadline: Deadline | None = None) -> None:
    """Give the logger a moment to catch up, unless it is known to be stuck."""
    patience = _patience(deadline)
    if patience and not _to_logger.wait(patience):
        _note_stuck(patience)


async def until_warned(deadline: Deadline) -> None:
    """`wait_for_warnings` for a task."""
    patience = _patience(deadline)
    if patience and not await _to_logger.until_done(patience):
        _note_stuck(patience)


def filter_with(text_filter: Callable[[str], str]) -> None:
    """Pass each warning through this. It may quote a secret, whose rule is in a higher layer."""
    global _filtered
    _filtered = text_filter


def forget_topics() -> None:
    _topics.clear()


def _patience(deadline: Deadline | None) -> float:
    if not _unsent or _stuck_on in _unsent:
        return 0
    left = None if deadline is None else deadline.left
    if left is None:
        return _PATIENCE
    return min(left, _PATIENCE)


def _note_stuck(waited: float) -> None:
    global _stuck_on
    if waited == _PATIENCE:
        _stuck_on = next(iter(list(_unsent)), None)


def _log_error(message: str, error: BaseException) -> None:
    """The host's handlers get the exception itself only if its traceback needs no filtering."""
    whole = "".join(traceback.format_exception(error))
    shown = _filtered(whole)
    if shown == whole:
        logger.error(message, exc_info=error)
    else:
        logger.error(f"{message}\n{shown.rstrip()}")


def _one_line(message: str, error: BaseException | None) -> str:
    if error is None:
        return message
    return f"{message}: {type(error).__qualname__}"


def _send(token: object, message: str, error: BaseException | None) -> None:
    try:
        greenlets.call_host(functools.partial(warn_now, message, error))
    finally:
        _unsent.pop(token, None)


def _write(line: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(2, line)


def _tell_the_rest(deadline: Deadline) -> None:
    wait_for_warnings()
    messages = list(_unheard) + list(_unsent.values())
    for message in messages[-_TOLD_AT_EXIT:]:
        warn_on_stderr(message)


def _reset_in_child() -> None:
    _unsent.clear()
    _unheard.clear()


at_exit(Phase.WARNINGS, _tell_the_rest)
after_fork(Layer.RUNTIME, _reset_in_child)
