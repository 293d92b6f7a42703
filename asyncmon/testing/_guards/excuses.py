"""Work that is no block, as a running service does not do it: imports, and debug mode's stacks.

Both hooks leave the program's view of its own stack as it was.
"""

import asyncio
import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.patches import Patches
from asyncmon.testing._guards.turns import listeners_here

_WALK_STACK = traceback.walk_stack.__code__


def _install() -> Iterator[Undo]:
    # Python holds a module's lock while it finds and runs that module. A wrapper around the import
    # itself would stay on the stack, and get the blame for the module's warnings.
    module_lock = importlib.import_module("importlib._bootstrap")._ModuleLockManager  # noqa: SLF001
    yield replace(module_lock, "__enter__", _around_import_start)
    yield replace(module_lock, "__exit__", _around_import_end)
    # asyncio's C code and uvloop hold on to the functions that call this one.
    yield replace(traceback.StackSummary, "extract", _around_extract)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """The calling turn is not charged for this block, which must not await."""
    _pause()
    try:
        yield
    finally:
        _resume()


def _pause() -> None:
    for listener in listeners_here():
        listener.pause()


def _resume() -> None:
    for listener in listeners_here():
        listener.resume()


def _around_import_start(acquire: Function) -> Function:
    def start(lock: object) -> None:
        _pause()
        try:
            acquire(lock)
        except BaseException:
            _resume()
            raise

    return start


def _around_import_end(release: Function) -> Function:
    def end(lock: object, *exc_info: object) -> None:
        try:
            release(lock, *exc_info)
        finally:
            _resume()

    return end


def _around_extract(extract: Function) -> Function:
    """In debug mode, a loop takes a stack for each future, task and callback that it makes."""

    def extract_stack(kind: type, frame_gen: Any, **options: Any) -> Any:
        if _counts_its_callers(frame_gen):
            frame_gen = traceback.walk_stack(sys._getframe(1))
        loop = asyncio._get_running_loop()  # noqa: SLF001 (the public one raises for None)
        if loop is None or not loop.get_debug():
            return extract(kind, frame_gen, **options)
        _pause()
        try:
            return extract(kind, frame_gen, **options)
        finally:
            _resume()

    return extract_stack


def _counts_its_callers(frames: object) -> bool:
    """Before Python 3.14, `walk_stack(None)` starts a fixed number of frames above its reader."""
    if not isinstance(frames, GeneratorType) or frames.gi_code is not _WALK_STACK:
        return False
    return frames.gi_frame is not None and frames.gi_frame.f_locals["f"] is None


excuses = Patches(_install)
