"""One file that takes the crashes of all of a process's children.

A child may crash in its first moment, long before it has a log. A file for each would cost every
fork a creation, and leave one behind for each child that is killed.
"""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from _asyncmon_hook.imports import after_import
from asyncmon._probes import crashes, stacks
from asyncmon._runtime import native, patching
from asyncmon._runtime.descriptors import Descriptor
from asyncmon._state.dumps import Crash, crashes_in
from asyncmon._tracking import kills

_WRITING = 0.02  # seconds in which faulthandler completes what it has begun
_MOST_AT_ONCE = 2**22  # bytes

on_kill: Callable[[], object] | None = None
"""Called for each worker of a pool that has died of SIGKILL."""

_parents: Descriptor | None = None  # in a child, this keeps the file open for faulthandler


class ChildCrashes:
    """The parent's end. Making one raises `OSError` if the file cannot be written."""

    def __init__(self, path: Path) -> None:
        self.descriptor = Descriptor(os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666))
        self._taken = 0  # bytes

    def take(self) -> Iterator[Crash]:
        """Those since the last call."""
        if not self.descriptor.is_open() or os.fstat(self.descriptor.number).st_size <= self._taken:
            return
        native.sleep(_WRITING)
        written = os.pread(self.descriptor.number, _MOST_AT_ONCE, self._taken)
        self._taken += len(written)
        yield from crashes_in(written, stacks.library_folders())


@functools.cache
def watch_pools() -> None:
    """A `Pool` replaces a worker that is killed, and waits for its task for ever."""

    def join_exited(original: patching.Function, workers: list[Any]) -> object:
        before = list(workers)
        has_joined = original(workers)
        for worker in before:
            was_killed = worker not in workers and worker.exitcode == -signal.SIGKILL
            if was_killed and worker.pid not in kills.killed and on_kill:
                on_kill()
        return has_joined

    def watch(module: ModuleType) -> None:
        patching.wrap(module.Pool, "_join_exited_workers", join_exited)

    if sys.platform != "win32":
        after_import("multiprocessing.pool", watch)


def report_to(path: Path) -> None:
    """In a child: have its crash go to that file, if the parent still keeps it."""
    global _parents
    with contextlib.suppress(OSError):
        opened = Descriptor(os.open(path, os.O_WRONLY | os.O_APPEND))
        crashes.catch(opened.number)
        _parents = opened
