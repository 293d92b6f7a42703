"""Which part of a stack is the user's, and the line at which something began."""

import linecache
import os
from types import FrameType

from asyncmon._probes.stacks import Stack, snapshot

# The functions that run a test, a turn or a thread, and their packages. Their callers say nothing.
_RUNNERS = {
    "_multicall": ("pluggy",),
    "_run": ("asyncio",),
    "run": ("asyncio", "threading"),
    "run_callback": ("asyncmon",),
    "run_until_complete": ("asyncio",),
    "unrolled_run": ("trio",),
}

_authors: dict[str, str] = {}  # by file


Origin = tuple[str, int]  # a file and a line


def describe_origin(origin: Origin) -> str:
    """`file:line`, and under it that line's code."""
    code = linecache.getline(*origin).strip()
    return short_place(*origin) + (f"\n    {code}" if code else "")


def short_place(file: str, line: int) -> str:
    """`file:line`, relative to the working folder if the file is under it."""
    try:
        return f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
    except OSError:  # a test removed the folder
        return f"{file}:{line}"


def inside_runner(stack: Stack) -> Stack:
    """The part of a thread's stack that a loop, pytest or `Thread.run` called."""
    runners = [i for i, line in enumerate(stack) if _is_runner(line.function, line.module)]
    return stack[runners[-1] + 1 :] if runners else stack


def origin_of(frame: FrameType | None) -> Origin | None:
    """The nearest caller in the user's code, or else in a library. None if it is all a loop's."""
    library = None
    while frame is not None:
        code = frame.f_code
        author = _authors.get(code.co_filename) or _find_author(frame)
        if author == "user":
            return code.co_filename, frame.f_lineno
        if code.co_name in _RUNNERS and _is_runner(
            code.co_name, frame.f_globals.get("__name__", "")
        ):
            break
        if library is None and author == "library":
            library = frame
        frame = frame.f_back
    return library and (library.f_code.co_filename, library.f_lineno)


def _is_runner(function: str, module: str) -> bool:
    return module.partition(".")[0] in _RUNNERS.get(function, ())


def _find_author(frame: FrameType) -> str:
    (line,) = snapshot([frame])
    author = "loop" if line.is_machinery else "user" if line.is_users else "library"
    return _authors.setdefault(line.file, author)
