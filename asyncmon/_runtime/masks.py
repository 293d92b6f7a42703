"""Which threads take signals. Ours take none, so a signal that the host blocks stays pending.

A mask is inherited, by threads and by processes, and it outlasts exec. A handler of the host's
may start a process from one of our threads, and that process must not be deaf.
"""

import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from asyncmon._runtime import patching
from asyncmon._runtime.lifecycle import Layer, after_fork

T = TypeVar("T")

_builtin: Any = sys.modules["_signal"]

# A thread's own fault cannot wait, and the last two cannot be blocked.
_NEVER_BLOCKED = ("SEGV", "BUS", "FPE", "ILL", "ABRT", "TRAP", "SYS", "KILL", "STOP")
_DEAF = signal.valid_signals() - {getattr(signal, f"SIG{name}", 0) for name in _NEVER_BLOCKED}


def current() -> set[int]:
    """The signals that this thread blocks."""
    if sys.platform == "win32":
        return set()
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, ()))


def set_to(blocked: Iterable[int]) -> None:
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def call_blocking(numbers: Iterable[int], function: Callable[[], T]) -> T:
    """Block these meanwhile on this thread, and so in the threads and processes that it starts.

    It is no context manager: see `backlog.py` on Ctrl-C.
    """
    if sys.platform == "win32":
        return function()
    before = current()
    try:
        set_to(before.union(numbers))
        return function()
    finally:
        _builtin.pthread_sigmask(signal.SIG_SETMASK, before)  # with no Python call before it


def call_deaf(function: Callable[[], T]) -> T:
    """`call_blocking`, with every signal that can wait."""
    return call_blocking(_DEAF, function)


@functools.cache
def spare_subprocesses() -> None:
    """From now on, a process that is started from a deaf thread hears all signals."""
    if sys.platform == "win32":
        return
    patching.wrap(subprocess, "_fork_exec", _start_process)
    patching.wrap(sys.modules["_posixsubprocess"], "fork_exec", _start_process)
    for name in vars(os).keys() & {"posix_spawn", "posix_spawnp"}:
        patching.wrap(os, name, _start_process)


def _is_deaf() -> bool:
    # Starting multiprocessing's resource tracker unblocks these two.
    return current() | {signal.SIGINT, signal.SIGTERM} == _DEAF


def _start_process(original: patching.Function, *args: Any, **options: Any) -> Any:
    if not _is_deaf():
        return original(*args, **options)
    try:
        set_to(signal.sigpending())  # or this thread would take those
        return original(*args, **options)
    finally:
        set_to(_DEAF)


def _hear_again() -> None:
    if _is_deaf():
        set_to(())


after_fork(Layer.RUNTIME, _hear_again)
