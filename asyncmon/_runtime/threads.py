"""Starting the library's threads, and keeping them out of a fork's way.

Invariant: no library thread is inside the host's code when the process forks, unless that call
is stuck. So a child inherits no lock that a handler holds.
"""

import os
import queue
import threading
import time
from collections.abc import Callable

from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import at_fork

_FORK_PATIENCE = 0.5
_FORK_POLL = 0.001

_local = threading.local()
_forking: set[int] = set()  # threads that are about to fork
_calls: dict[int, object] = {}  # for each thread that is in the host's code, a token of its call
_stuck: set[object] = set()  # calls that one fork has waited for in vain


def start_thread(name: str, target: Callable[[], object]) -> RuntimeError | None:
    """Start a daemon thread, or return the error that prevents it."""

    def run() -> None:
        _local.pid = os.getpid()
        target()
        stop_if_inherited()

    try:
        threading.Thread(target=run, name=name, daemon=True).start()
    except RuntimeError as error:
        return error
    return None


def is_exiting() -> bool:
    """Whether the main thread has ended. Python 3.12.0 to 3.12.2 start no thread after that."""
    return not threading.main_thread().is_alive()


def stop_if_inherited() -> None:
    """gevent's threads survive a fork, though the child starts its own. They stop here for good."""
    if (pid := getattr(_local, "pid", None)) is not None and pid != os.getpid():
        queue.SimpleQueue().get()


def call_between_forks(function: Callable[[], object]) -> None:
    """From a library thread: call something that runs the host's code."""
    me = threading.get_ident()
    _calls[me] = token = object()  # noted first, so either the fork waits or this thread does
    while _forking:
        del _calls[me]
        time.sleep(_FORK_POLL)
        stop_if_inherited()
        _calls[me] = token = object()  # a new one, as that fork may have taken the last for stuck
    try:
        function()
    finally:
        _calls.pop(me, None)
        _stuck.discard(token)


def _wait_for_calls() -> None:
    me, deadline = threading.get_ident(), Deadline(_FORK_PATIENCE)
    _forking.add(me)
    while calls := {call for thread, call in list(_calls.items()) if thread != me} - _stuck:
        if not deadline.left:
            _stuck.update(calls)
        time.sleep(_FORK_POLL)


def _in_child() -> None:
    _forking.clear()
    _calls.clear()
    _local.pid = None


at_fork(
    before=_wait_for_calls,
    after_in_parent=lambda: _forking.discard(threading.get_ident()),
    after_in_child=_in_child,
)
