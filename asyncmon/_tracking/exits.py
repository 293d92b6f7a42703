"""The calls that end a process without Python's exit: `os._exit`, and the family of `os.exec`."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from asyncmon._runtime import endings, patching, signals
from asyncmon._runtime.endings import Outcome


class SuddenExits:
    """From `start` to `stop`, it has the log completed before each of those calls.

    `os._exit` runs the shutdown first. An exec may fail, so it runs inside `as_if_ended(outcome)`.
    """

    def __init__(self, as_if_ended: Callable[[Outcome], AbstractContextManager[None]]) -> None:
        self._as_if_ended = as_if_ended
        self._pid: int | None = None  # of the process that it watches
        self._patches = patching.Patches()
        self._statuses: list[int] = []  # the first counts, as it would have ended the process
        self.may_delay: Callable[[], bool] = lambda: True
        """Whether the log is worth it that other threads run on for a moment."""

    def start(self) -> None:
        if self._pid is not None:
            return
        self._pid = os.getpid()
        self._patches.wrap(os, "_exit", self._exit)
        for name in ("execv", "execve"):  # the others call these
            self._patches.wrap(os, name, self._exec)

    def stop(self) -> None:
        self._pid = None
        self._patches.undo()

    def _exit(self, original: patching.Function, status: int) -> None:
        if self._pid == os.getpid() and isinstance(status, int) and self.may_delay():
            self._statuses.append(status)
            status = self._statuses[0]
            with contextlib.suppress(BaseException):  # nothing may keep it from exiting
                signals.shut_down_aside(endings.outcome_of(SystemExit(status)))
        original(status)

    def _exec(self, original: patching.Function, path: Any, *args: Any, **options: Any) -> None:
        is_descriptor = isinstance(path, int)
        # `execvp` tries each folder of the PATH, so most calls cannot succeed.
        is_watched = self._pid == os.getpid() and self.may_delay()
        if not (is_watched and (is_descriptor or os.access(path, os.X_OK))):
            original(path, *args, **options)
            return
        program = str(path) if is_descriptor else os.path.basename(os.fsdecode(path))
        with self._as_if_ended(Outcome("terminated", program=program)):
            original(path, *args, **options)
