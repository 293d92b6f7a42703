"""Keeping out of a folder that the program is deleting. A new file would make `rmtree` fail."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from types import FrameType

from asyncmon._log.unasked import make_unasked
from asyncmon._probes import stacks
from asyncmon._runtime import gate, native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.frames import module_of

# In seconds
_UNSEEN = 0.5  # for a deletion by another process; all of it passes if that deletes only files
_PATIENCE = 60.0  # for one by this process
_TO_MAKE_AGAIN = 0.1  # for the program to be first, as with a `rename`
_POLL = 0.02

_DEEPEST = 100  # frames above that of `rmtree`


def wait_until_cleared(folder: Path, status: os.stat_result) -> None:
    """Once a file of ours is deleted: wait for the folder with that status to go, and come back."""
    _wait_while(lambda: _stands(folder, status), _UNSEEN)
    _wait_while(lambda: _is_in_rmtree(folder), _PATIENCE)
    _wait_while(lambda: not os.path.exists(folder), _TO_MAKE_AGAIN)
    with contextlib.suppress(OSError):  # the next write fails too, and tells
        make_unasked(folder)


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = Deadline(seconds)
    while deadline.left and condition():
        with gate.outside():
            native.sleep(_POLL)


def _stands(folder: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(folder.stat(), status)
    except OSError:
        return False


def _is_in_rmtree(folder: Path) -> bool:
    """Whether another thread may be deleting it, or a folder above it."""
    return any(_may_delete(rmtree, folder) for rmtree in _frames_of_rmtrees())


def _frames_of_rmtrees() -> Iterator[FrameType]:
    for frames in stacks.frames_of_other_threads(_DEEPEST).values():
        for frame in frames:
            if module_of(frame) == "shutil" and frame.f_code.co_name == "rmtree":
                yield frame


def _may_delete(rmtree: FrameType, folder: Path) -> bool:
    """True in doubt, as it is better to hold the log up than to make the program fail."""
    variables = stacks.variables_of(rmtree)
    path = variables.get("path")
    if not isinstance(path, str | bytes | PurePath | os.DirEntry):
        return True  # reading it would run the program's code
    if variables.get("dir_fd") is not None:
        return True
    try:
        return Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(os.fsdecode(path)))
    except FileNotFoundError:  # a relative path, and the current folder is gone
        return True
