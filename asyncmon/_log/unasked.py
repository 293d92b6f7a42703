"""Making a run's folder where the program knows of none, so that its own `mkdir` still succeeds.

Any process of the job may do either. So the run's folder has a mark, an empty file, for each folder
that stands only because we made it. The first `mkdir` of that folder takes the mark away, and
succeeds if it holds nothing of the program's. The folders above get no file, as programs list them.

A folder's height is how far above the run's it is.
"""

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from asyncmon._log.parts import is_tracked, logs_with
from asyncmon._runtime import patching

_MARK = ".unasked-"
_DRAFT = ".asyncmon-"

_watched: list[Path] = []  # this process's latest run and the folders above it, by height


def make_unasked(folder: Path) -> None:
    """With the missing folders above it. Raises `OSError` if it cannot."""
    if folder.is_dir():  # as for nearly every child that opens a log
        return
    folders = _upwards_from(folder)
    for height in reversed(range(len(folders))):
        if not os.path.lexists(folders[height]):
            with contextlib.suppress(OSError):  # another may have been first
                _make_marked(folders[: height + 1])
    if not folder.is_dir():  # not every file system can rename a folder
        folder.mkdir(parents=True, exist_ok=True)


def remove_if_empty(folder: Path, with_those_above: bool) -> None:
    """Those above it go only if they are marked, and empty too."""
    with contextlib.suppress(OSError):
        marks = list(folder.iterdir())
        if not all(mark.name.startswith(_MARK) for mark in marks):
            return
        for mark in marks:
            mark.unlink(missing_ok=True)
        folders = _upwards_from(folder)
        folder.rmdir()
        if not with_those_above:
            return
        for height in range(1, len(folders)):
            if _mark(folder, height) in marks:
                folders[height].rmdir()


def watch_mkdir(run_folder: Path) -> None:
    """From now on, the program may `mkdir` what we have made for that run."""
    global _watched
    if not _watched:
        patching.wrap(os, "mkdir", _mkdir)
    _watched = _upwards_from(run_folder)


def _upwards_from(folder: Path) -> list[Path]:
    real = Path(os.path.realpath(folder))
    return [real, *real.parents]


def _mark(run_folder: Path, height: int) -> Path:
    return run_folder / f"{_MARK}{height}"


def _make_marked(folders: list[Path]) -> None:
    """Under another name first, so that none is ever seen without its mark."""
    top = folders[-1]
    draft = top.with_name(_DRAFT + os.urandom(8).hex())
    inner = draft / folders[0].relative_to(top)
    try:
        inner.mkdir(parents=True)
        for height in range(len(folders)):
            _mark(inner, height).touch()
        if not os.path.lexists(top):  # a rename would replace an empty folder
            draft.rename(top)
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
    folder = Path(os.fsdecode(path))
    folders = _watched
    if dir_fd is not None or all(folder.name != ours.name for ours in folders):
        return False
    try:
        height = folders.index(folder.parent.resolve() / folder.name)  # not a link to it
        _mark(folders[0], height).unlink()  # of those who try at once, only one succeeds
        if not _holds_only_ours(folders, height):
            return False
    except (OSError, ValueError):
        return False
    with contextlib.suppress(OSError):  # not every file system has modes
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) & (mode | stat.S_ISGID))
    return True


def _holds_only_ours(folders: list[Path], height: int) -> bool:
    entries = [path for path in folders[height].iterdir() if not path.name.startswith(_DRAFT)]
    if height == 0:
        return all(map(_is_file_of_run, entries))
    below = height - 1
    is_marked = _mark(folders[0], below).exists()
    return entries == [folders[below]] and is_marked and _holds_only_ours(folders, below)


def _is_file_of_run(path: Path) -> bool:
    if path.name.startswith("."):
        return not path.is_dir()
    return any(map(is_tracked, [path, *logs_with(path)]))
