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


Stack = list[Line]  # outermost first


def snapshot(frames: Iterable[FrameType]) -> Stack:
    """Quick, as it reads no source file."""
    return [
        Line(
            frame.f_code.co_filename,
            frame.f_lineno or 0,
            frame.f_code.co_name,
            str(frame.f_globals.get("__name__")),
        )
        for frame in frames
    ]


def describe(stack: Stack) -> dict[str, Any]:
    """The `file` and `line` that a user wants to see first, and the `stack` as text."""
    plain = [line for line in stack if not line.is_machinery]
    likely = [line for line in plain if not line.is_installed] or plain or stack
    if plain:  # how the loop got to the task, and how it suspends one, says nothing
        stack = stack[stack.index(plain[0]) : len(stack) - stack[::-1].index(plain[-1])]
    shown = [(line.file, line.number, line.function, None) for line in stack[-MAX_FRAMES:]]
    return {
        "file": likely[-1].file if likely else None,
        "line": likely[-1].number if likely else None,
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
