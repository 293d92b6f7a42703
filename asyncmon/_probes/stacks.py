"""Where a task or a thread is, seen from any thread."""

import gc
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from asyncmon._runtime.frames import module_of
from asyncmon._runtime.loops import Task

MAX_FRAMES = 100

_MACHINERY = {"anyio", "asyncio", "asyncmon", "outcome", "selectors", "trio", "uvloop"}
_STANDARD = sysconfig.get_path("stdlib") + os.sep, "<frozen "
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}  # a process may use several of them
# These have no attribute that leads to the generator or coroutine which they drive.
_OPAQUE = {
    "anext_awaitable",
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
}


class Line(NamedTuple):
    file: str
    number: int
    function: str
    module: str

    @property
    def is_machinery(self) -> bool:
        return self.module.partition(".")[0] in _MACHINERY

    @property
    def is_installed(self) -> bool:
        folders = PurePath(self.file).parts
        return self.file.startswith(_STANDARD) or not _PACKAGE_FOLDERS.isdisjoint(folders)

    @property
    def is_generated(self) -> bool:
        """As a dataclass's `__init__` is. A program that was typed has no file either."""
        if not self.file.startswith("<"):
            return False
        script = getattr(sys.modules.get("__main__"), "__file__", "<typed>")
        return not (self.module == "__main__" and script.startswith("<"))

    @property
    def is_users(self) -> bool:
        """The one rule for which code is the user's."""
        return not (self.is_machinery or self.is_installed or self.is_generated)


Stack = list[Line]  # outermost first


def snapshot(frames: Iterable[FrameType]) -> Stack:
    """Quick, as it reads no source file."""
    return [
        Line(
            frame.f_code.co_filename,
            frame.f_lineno or 0,
            frame.f_code.co_name,
            module_of(frame),
        )
        for frame in frames
    ]


def of_error(error: BaseException) -> Stack:
    """From where it was caught to where it was raised."""
    places = list(traceback.walk_tb(error.__traceback__))
    lines = snapshot(frame for frame, _ in places)
    return [line._replace(number=number) for line, (_, number) in zip(lines, places, strict=True)]


def users_line(stack: Stack) -> Line | None:
    """The innermost line of the user's code."""
    return next((line for line in reversed(stack) if line.is_users), None)


def line_to_blame(stack: Stack) -> Line | None:
    """The user's, or else the innermost of a library, or else of a loop. None for no stack."""
    libraries = [line for line in stack if not line.is_machinery]
    return users_line(stack) or next(reversed(libraries or stack), None)


def describe(stack: Stack) -> dict[str, Any]:
    """The `file` and `line` that a user wants to see first, and the `stack` as text."""
    plain = [line for line in stack if not line.is_machinery]
    blamed = line_to_blame(stack)
    if plain:  # how the loop got to the task, and how it suspends one, says nothing
        stack = stack[stack.index(plain[0]) : len(stack) - stack[::-1].index(plain[-1])]
    shown = [(line.file, line.number, line.function, None) for line in stack[-MAX_FRAMES:]]
    return {
        "file": blamed and blamed.file,
        "line": blamed and blamed.number,
        "stack": "".join(traceback.StackSummary.from_list(shown).format()).rstrip(),
    }


def thread_frames(thread_id: int) -> list[FrameType]:
    # In Python 3.11, a collection that starts inside `_current_frames` can deadlock the process.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        frame = sys._current_frames().get(thread_id)
    finally:
        if must_pause:
            gc.enable()
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def task_frames(task: Task, thread_id: int) -> list[FrameType]:
    coroutine = coroutine_of(task)
    if getattr(coroutine, "cr_running", False):
        frames, first = thread_frames(thread_id), coroutine.cr_frame
        if first in frames:
            return frames[frames.index(first) :]
    return [frame for _, frame in awaits(coroutine)]


def coroutine_of(task: Task) -> Any:
    return task.get_coro() if hasattr(task, "get_coro") else task.coro


def awaits(link: Any) -> Iterator[tuple[object, FrameType]]:
    """A suspended coroutine, what it awaits, and so on, each with its frame."""
    while link is not None:
        if type(link).__name__ in _OPAQUE:
            link = next(iter(gc.get_referents(link)), None)
            continue
        for kind, onward in (("cr", "cr_await"), ("ag", "ag_await"), ("gi", "gi_yieldfrom")):
            if (frame := getattr(link, f"{kind}_frame", None)) is not None:
                yield link, frame
                link = getattr(link, onward, None)
                break
        else:
            return
