"""Making a run's folder where the program knows of none, so that its own `mkdir` still succeeds.

Any process of the job may do either. So the run's folder has a mark, an empty file, for each folder
that stands only because we made it. The first `mkdir` of that folder takes the mark away.

Invariant: while any mark is left, so is that of the run's folder itself.
"""

import contextlib
import os
import shutil
import stat
from pathlib import Path
from typing import Any

from asyncmon._runtime import patching

_MARK = ".unasked-"

_run_folder: Path | None = None  # this process's latest


def make_unasked(folder: Path) -> None:
    """With the missing folders above it. Raises `OSError` if it cannot."""
    folders = _upwards_from(folder)
    for height in reversed(range(len(folders))):
        if not os.path.exists(folders[height]):
            with contextlib.suppress(OSError):  # another may have been first
                _make_marked(folders[0], height)
    if not folder.is_dir():  # not every file system can rename a folder
        folder.mkdir(parents=True, exist_ok=True)


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        entries = list(folder.iterdir())
        if all(entry.name.startswith(_MARK) for entry in entries):
            for entry in entries:
                entry.unlink(missing_ok=True)
            folder.rmdir()


def watch_mkdir(run_folder: Path) -> None:
    """From now on, the program may `mkdir` what we have made for that run."""
    global _run_folder
    if _run_folder is None:
        patching.wrap(os, "mkdir", _mkdir)
    _run_folder = run_folder


def _upwards_from(folder: Path) -> list[Path]:
    real = Path(os.path.realpath(folder))
    return [real, *real.parents]


def _mark(folder: Path, height: int) -> Path:
    return folder / f"{_MARK}{height}"


def _make_marked(folder: Path, height: int) -> None:
    """Make it and so many above it under another name, so that none is seen without its mark."""
    top = _upwards_from(folder)[height]
    draft = top.with_name(f".asyncmon-{os.urandom(8).hex()}")
    inner = draft / folder.relative_to(top)
    try:
        inner.mkdir(parents=True)
        for level in range(height + 1):
            _mark(inner, level).touch()
        if not os.path.lexists(top):  # a rename would replace an empty folder
            draft.rename(top)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _mkdir(original: patching.Function, path: Any, *args: Any, **options: Any) -> None:
    try:
        original(path, *args, **options)
    except FileExistsError:
        if not _hand_over(path, options):
            raise
        mode = args[0] if args else options.get("mode", 0o777)
        os.chmod(path, stat.S_IMODE(os.stat(path).st_mode) & (mode | stat.S_ISGID))
    else:
        _hand_over(path, options)


def _hand_over(path: Any, options: dict[str, Any]) -> bool:
    """From now on that folder and those above it are the program's. Return whether it was ours."""
    folder = _run_folder
    if folder is None or options.get("dir_fd") is not None or not os.path.exists(_mark(folder, 0)):
        return False
    made = Path(os.fsdecode(path))  # with no final slash, which would follow a link
    if made.is_symlink():
        return False
    try:
        programs = _upwards_from(made)
    except FileNotFoundError:  # a relative path, and the current folder is gone
        return False
    was_ours = False
    for height, ours in reversed(list(enumerate(_upwards_from(folder)))):
        if ours in programs:
            with contextlib.suppress(OSError):  # of those who try at once, only one succeeds
                _mark(folder, height).unlink()
                was_ours = ours == programs[0]
    return was_ours
