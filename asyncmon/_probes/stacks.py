"""Where a thread is, seen from any thread, and which line of a stack is the user's."""

import functools
import gc
import itertools
import linecache
import operator
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from types import FrameType
from typing import Any, Literal, NamedTuple

from asyncmon._probes import standstill
from asyncmon._runtime.frames import is_our_frame, module_of
from asyncmon._runtime.native import get_ident, has_gil

MAX_FRAMES = 100
TYPED_ELSEWHERE = "<command-line>"
"""The file of another process's `-c` program. It is among the prompts."""

_MACHINERY = {"_asyncmon_hook", "anyio", "asyncio", "asyncmon", "trio", "uvloop"}
_COMMON_NAMES = {"outcome", "selectors"}  # machinery too, but a user's file may be called so
# The files of code that was typed: at a prompt, in a notebook, or in a doctest.
_PROMPTS = ("<stdin", "<console>", "<python-input-", "<ipython-input-", "<command-", "<doctest ")
_STANDARD = sysconfig.get_path("stdlib") + os.sep, "<frozen "
_SCRIPTS = sysconfig.get_path("scripts") + os.sep  # where pip puts a package's commands
_IMPORT = re.compile(r"\s*from (?P<package>\w+)")
SERVERS = ("daphne", "granian", "gunicorn", "hypercorn", "uvicorn")
_APP = re.compile(r"(?P<package>\w+)[\w.]*:[^\W\d]")
_CYTHON = (".pxd", ".pxi", ".pyx")
_POLLERS = ("selectors", "asyncio.windows_events", "trio._core._io_")  # where idle loops wait
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}  # a process may use several of them

# A runner calls a test, a turn of a loop or a thread's target. Its callers say nothing about that
# code. These are the functions, each with its packages.
_RUNNERS = {
    "_multicall": ("pluggy",),
    "_run": ("asyncio",),
    "run": ("asyncio", "threading"),
    "run_callback": ("asyncmon",),  # the guards' wrapper for uvloop
    "run_until_complete": ("asyncio",),
    "unrolled_run": ("trio",),
}
# A driver is a loop itself, so whatever lies beyond the last of them holds that loop. Not every
# driver is a runner: a thread that idles in `run_forever` is known only by the line that called it.
# These are the functions, each with its modules.
_DRIVERS = {
    "_run_once": ("asyncio.base_events",),
    "run": ("asyncio.runners", "trio._core._run"),
    "run_forever": ("asyncio.base_events",),
    "unrolled_run": ("trio._core._run",),
}

Author = Literal["user", "library", "machinery"]
Origin = tuple[str, int]  # the file and the line at which something began

_authors: dict[str, Author] = {}  # by file, for `origin_of`


class Line(NamedTuple):
    """One frame of a stack, as plain data."""

    file: str
    number: int
    function: str
    module: str

    @property
    def is_users(self) -> bool:
        """The one rule for which code is the user's."""
        return not (self.is_machinery or self.is_generated or self.is_installed)

    @property
    def is_machinery(self) -> bool:
        """Whether it is an event loop's or asyncmon's."""
        package = self.module.partition(".")[0]
        if package in _COMMON_NAMES:
            return self.is_installed
        return package in _MACHINERY

    @property
    def is_generated(self) -> bool:
        """Whether it has no file, as a dataclass's `__init__`, and is no program that was typed."""
        if not self.file.startswith("<") or self.file.startswith(_PROMPTS):
            return False
        script = getattr(sys.modules.get("__main__"), "__file__", None) or "<typed>"
        was_typed = self.module == "__main__" and script.startswith("<")
        return not was_typed

    @property
    def is_installed(self) -> bool:
        """Whether it is the standard library's or an installed package's."""
        if self.file.startswith(_STANDARD) or _is_command(self.file):
            return True
        return not _PACKAGE_FOLDERS.isdisjoint(PurePath(self._whole_path).parts)

    @property
    def _whole_path(self) -> str:
        """For Cython's code, that of its package. Its coroutines do not even name their module."""
        is_nameless = self.module == "None"
        if os.path.isabs(self.file) or not (is_nameless or self.file.endswith(_CYTHON)):
            return self.file
        package = self.file.partition("/")[0] if is_nameless else self.module.partition(".")[0]
        return getattr(sys.modules.get(package), "__file__", None) or self.file

    @property
    def is_started(self) -> bool:
        """Whether it is of the package that was started. That stands in for the user's code."""
        if self.is_machinery or self.is_generated or _is_command(self.file):
            return False
        package = self.module.partition(".")[0].lstrip("_")  # `pytest` has its code in `_pytest`
        return self.module == "__main__" or package in _started_packages()

    @property
    def is_poller(self) -> bool:
        return self.module.startswith(_POLLERS)


def library_folders() -> tuple[str, ...]:
    """Those that `Line` knows only in this process, or only by their modules' names."""
    package = PurePath(__file__).parents[1]
    return *_STANDARD, f"{package}{os.sep}", f"{package.with_name('_asyncmon_hook')}{os.sep}"


def _is_command(file: str) -> bool:
    return file.startswith(_SCRIPTS) and not file.endswith(".py")


def _started_packages() -> set[str]:
    """For a server, that of the app that it was given, as in `uvicorn shop.main:app`."""
    packages = _launched_packages()
    if packages.isdisjoint(SERVERS):
        return packages
    return {found["package"] for found in filter(None, map(_APP.match, sys.argv[1:]))}


def _launched_packages() -> set[str]:
    """The one after `-m`, or those that a command imports from."""
    main = sys.modules.get("__main__")
    spec = getattr(main, "__spec__", None)
    if spec is not None:
        return {spec.name.partition(".")[0].lstrip("_")}
    file = getattr(main, "__file__", None) or ""
    if not _is_command(file):
        return set()
    # By its text, as what it imports may be an object of another package's, such as click's.
    imports = filter(None, map(_IMPORT.match, linecache.getlines(file)))
    return {found["package"].lstrip("_") for found in imports}


Stack = list[Line]  # outermost first


# Taking a stack


def can_look_often() -> bool:
    """Without the GIL each look stops all threads, for as long as one of them is in a C call."""
    return has_gil()


def innermost_frames() -> dict[int, FrameType]:
    """Each other thread's, by its id. Empty unless `can_look_often`."""
    if not can_look_often():
        return {}
    return _innermost_of_others()


def frames_of_other_threads(most: int) -> dict[int, list[FrameType]]:
    """The innermost of each, outermost first, by its id. It works without the GIL too."""
    if can_look_often():
        return {thread: frames_up_from(frame, most) for thread, frame in innermost_frames().items()}
    others = list(_innermost_of_others())
    return {thread: thread_frames(thread)[-most:] for thread in others}


def variables_of(frame: FrameType) -> Mapping[str, Any]:
    """Of a library's frame on any thread. Python may keep them until that call returns."""
    variables: Mapping[str, Any] = _uncollected(functools.partial(getattr, frame, "f_locals"))
    return variables


def _innermost_of_others() -> dict[int, FrameType]:
    frames: dict[int, FrameType] = _uncollected(sys._current_frames)
    # The caller's own would lead back to the result, and that cycle would keep them all alive.
    del frames[get_ident()]
    standstill.disown(frames.values())
    return frames


def _uncollected(read: Callable[[], Any]) -> Any:
    """Call a C function that reads other threads' frames.

    In Python 3.11, a collection that starts inside it can deadlock or crash the process.
    """
    if sys.version_info >= (3, 12):
        return read()
    # No Python code runs between these calls, so no other thread sees the collector paused.
    plans: Any = (tuple, read), (gc.disable, read, gc.enable)
    plan = map(plans.__getitem__, map(operator.call, [gc.isenabled]))
    results: list[Any] = []
    try:
        results.extend(map(operator.call, itertools.chain.from_iterable(plan)))
    finally:
        if len(results) == 1 and results[0] is None:  # it is paused, and the reading has raised
            gc.enable()
    return results.pop(1)  # it may have this very frame, and a cycle would keep the program's alive


def frames_up_from(frame: FrameType | None, most: int = sys.maxsize) -> list[FrameType]:
    """A frame and its callers, outermost first. `most` counts from the innermost."""
    callers = itertools.islice(standstill.callers_from(frame), most)
    frames: list[FrameType] = _uncollected(functools.partial(list, callers))
    return frames[::-1]


def thread_frames(thread_id: int) -> list[FrameType]:
    """A thread's frames, outermost first. Empty if it has ended.

    Without the GIL, those of another thread have only what `standstill.FrameCopy` has.
    """
    if thread_id == get_ident():
        # Without those of ours that ask: each would make a cycle as it stores the result.
        frames = frames_up_from(sys._getframe(1))
        while frames and is_our_frame(frames[-1]):
            frames.pop()
        return frames
    innermost = _innermost_of_others().get(thread_id)
    if has_gil():
        return frames_up_from(innermost)
    return standstill.copies_of(standstill.callers_from(innermost))[::-1]


def snapshot(frames: Iterable[FrameType]) -> Stack:
    """Where these frames are now. It is quick, as it reads no source file."""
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
    """An error's stack, from where it was caught to where it was raised."""
    return [
        Line(frame.f_code.co_filename, number, frame.f_code.co_name, module_of(frame))
        for frame, number in traceback.walk_tb(error.__traceback__)
    ]


# Choosing a line


def users_line(stack: Stack) -> Line | None:
    """The innermost line of the user's code or, without any, of the package that was started."""
    for line in reversed(stack):
        if line.is_users:
            return line
    return next((line for line in reversed(stack) if line.is_started), None)


def line_to_blame(stack: Stack) -> Line | None:
    """The user's, or else the innermost of a library, or else of a loop. None for no stack."""
    if not stack:
        return None
    return users_line(stack) or _without_machinery_at_ends(stack)[-1]


def origin_of(frame: FrameType | None) -> Origin | None:
    """The line to blame among a frame and its callers, up to their runner. None if all machinery.

    A guard asks this for each task that a test makes. So it takes no snapshot, stops at the first
    frame that is the user's, and remembers what `Line` said of each file.
    """
    in_library = None
    while frame is not None:
        code = frame.f_code
        author = _authors.get(code.co_filename) or _find_author(frame)
        if author == "user":
            return code.co_filename, frame.f_lineno
        if code.co_name in _RUNNERS:  # which spares most frames the call
            module = frame.f_globals.get("__name__", "")
            if _is_runner(code.co_name, module):
                break
        if in_library is None and author == "library":
            in_library = frame
        frame = frame.f_back
    if in_library is None:
        return None
    return in_library.f_code.co_filename, in_library.f_lineno


def is_users_frame(frame: FrameType) -> bool:
    return (_authors.get(frame.f_code.co_filename) or _find_author(frame)) == "user"


def _find_author(frame: FrameType) -> Author:
    (line,) = snapshot([frame])
    author: Author
    if line.is_users:
        author = "user"
    elif line.is_machinery:
        author = "machinery"
    else:
        author = "library"
    if not line.file.startswith("<"):  # code of any author may be called "<string>"
        _authors[line.file] = author
    return author


# Cutting a stack


def drives_loop(frame: FrameType) -> bool:
    """Whether this is one of the functions in which an event loop goes round."""
    return names_driver(frame.f_code.co_name, frame.f_globals.get("__name__"))


def names_driver(function: str, module: str | None) -> bool:
    return module in _DRIVERS.get(function, ())


def is_idle_loop(innermost: Line) -> bool:
    """Whether a loop's thread is in the loop itself. uvloop's own code has no frames."""
    return names_driver(innermost.function, innermost.module) or innermost.is_poller


def inside_runner(stack: Stack) -> Stack:
    """The part of a thread's stack that a loop, pytest or `Thread.run` called."""
    start = 0
    for index, line in enumerate(stack):
        if _is_runner(line.function, line.module):
            start = index + 1
    return stack[start:]


def _is_runner(function: str, module: str) -> bool:
    return module.partition(".")[0] in _RUNNERS.get(function, ())


def _without_machinery_at_ends(stack: Stack) -> Stack:
    """Less how the loop got to the task and how it suspends one, unless that is all there is."""
    plain = [index for index, line in enumerate(stack) if not line.is_machinery]
    if not plain:
        return stack
    return stack[plain[0] : plain[-1] + 1]


# Showing a stack


def describe(stack: Stack) -> dict[str, Any]:
    """The `file` and `line` that a user wants to see first, and the `stack` as text."""
    blamed = line_to_blame(stack)
    if blamed is None:
        return {"file": None, "line": None, "stack": ""}
    shown = _without_machinery_at_ends(stack)[-MAX_FRAMES:]
    entries = [(line.file, line.number, line.function, None) for line in shown]
    text = "".join(traceback.StackSummary.from_list(entries).format())
    return {"file": blamed.file, "line": blamed.number, "stack": text.rstrip()}
