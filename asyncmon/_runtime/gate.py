"""Keeping our threads' work apart from the host's calls that it would spoil.

Invariant: while a thread of the host's keeps the gate shut, none of ours is in a call that went
through it, unless that call is stuck. So a fork inherits no lock that a handler holds.
"""

import contextlib
from collections.abc import Callable, Iterator

from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, after_fork

_PATIENCE = 0.5  # seconds that `shut` waits for our threads' calls
_POLL = 0.001  # seconds

_shut_by: set[int] = set()  # threads
_calls: dict[int, object] = {}  # for each thread that is in a call, a token of that call
_stuck: set[object] = set()  # calls that have once been waited for in vain


def call_through(function: Callable[[], object]) -> None:
    """From a library thread: call something that runs the host's code, or opens files."""
    me = native.get_ident()
    token = object()
    _calls[me] = token  # noted first, so either the host waits or this thread does
    while _shut_by:
        del _calls[me]
        native.sleep(_POLL)
        token = object()  # a new one, as the host may have taken the last for stuck
        _calls[me] = token
    try:
        function()
    finally:
        _calls.pop(me, None)
        _stuck.discard(token)


@contextlib.contextmanager
def outside() -> Iterator[None]:
    """Within `call_through`: this thread only waits, so the host need not wait for it."""
    token = _calls.pop(native.get_ident(), None)
    try:
        yield
    finally:
        if token is not None:
            _calls[native.get_ident()] = token


def callers() -> list[int]:
    """The threads that are in a call."""
    return list(_calls)


def shut() -> None:
    """Wait for the calls that are going on, and let no more begin until `reopen`."""
    me = native.get_ident()
    deadline = Deadline(_PATIENCE)
    _shut_by.add(me)
    while calls := _calls_of_others(me) - _stuck:
        if not deadline.left:
            _stuck.update(calls)
        native.sleep(_POLL)


def reopen() -> None:
    _shut_by.discard(native.get_ident())


def _calls_of_others(me: int) -> set[object]:
    return {call for thread, call in list(_calls.items()) if thread != me}


def _in_child() -> None:
    _shut_by.clear()
    _calls.clear()


after_fork(Layer.RUNTIME, _in_child)
