"""Making a run's folder where the program knows of none, so that its own `mkdir` still succeeds.

Any process of the job may do either. So each such folder has a mark, an empty file, which the first
`mkdir` of it takes away. That call succeeds if the folder holds nothing of the program's.
"""

import contextlib
import functools
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from asyncmon._log.parts import is_tracked, logs_with
from asyncmon._runtime import patching

_PREFIX = ".asyncmon-"
_MARK = f"{_PREFIX}unasked"


def make_unasked(folder: Path) -> None:
    """With the missing folders above it. Raises `OSError` if it cannot."""
    for path in reversed([folder, *folder.parents]):
        if not os.path.lexists(path):
            with contextlib.suppress(OSError):  # another may have been first
                _make_marked(path)
    if not folder.is_dir():  # not every file system can rename a folder
        folder.mkdir(parents=True, exist_ok=True)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if os.listdir(folder) == [_MARK]:
            (folder / _MARK).unlink()
        folder.rmdir()


@functools.cache
def watch_mkdir() -> None:
    patching.wrap(os, "mkdir", _mkdir)


def _make_marked(folder: Path) -> None:
    """Under another name first, so that it is never seen without its mark."""
    draft = folder.with_name(_PREFIX + os.urandom(8).hex())
    try:
        draft.mkdir()
        (draft / _MARK).touch()
        if not os.path.lexists(folder):  # a rename would replace an empty one
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _mkdir(original: patching.Function, *args: Any, **options: Any) -> None:
    try:
        original(*args, **options)
    except FileExistsError:
        if not _hand_over(*args, **options):
            raise


def _hand_over(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> bool:
    """Make it the program's. Return whether, but for us, it would not have been there."""
    if dir_fd is not None or not os.access(os.path.join(os.fsdecode(path), _MARK), os.F_OK):
        return False
    folder = Path(os.fsdecode(path))  # with no final slash, which would follow a link
    try:
        if folder.is_symlink():
            return False
        (folder / _MARK).unlink()  # of those who try at once, only one succeeds
        if not all(map(_is_ours, folder.iterdir())):
            return False
    except OSError:
        return False
    with contextlib.suppress(OSError):  # not every file system has modes
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) & (mode | stat.S_ISGID))
    return True


def _is_ours(path: Path) -> bool:
    if path.name.startswith(_PREFIX):
        return True
    if path.is_dir():
        return (path / _MARK).exists() and all(map(_is_ours, path.iterdir()))
    return path.name.startswith(".") or any(map(is_tracked, [path, *logs_with(path)]))
