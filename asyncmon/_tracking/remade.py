"""Making a deleted folder again, so that the program's own later `mkdir` of it still succeeds."""

import contextlib
import functools
import os
import stat
from pathlib import Path
from typing import Any

from asyncmon._runtime import patching
from asyncmon._runtime.threads import is_ours

_remade: set[str] = set()  # real paths that, for all the program knows, do not exist
_patches = patching.Patches()


def make_again(folder: Path) -> None:
    """With the missing folders above it. If that fails, so does the next write, which tells."""
    missing = [path for path in (folder, *folder.parents) if not os.path.exists(path)]
    if not missing:
        return
    _remade.update(map(os.path.realpath, missing))
    if not _patches:
        _watch_mkdir()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)


def _watch_mkdir() -> None:
    takes_dir_fd = os.mkdir in os.supports_dir_fd
    _patches.wrap(os, "mkdir", _mkdir)
    if takes_dir_fd:
        os.supports_dir_fd.add(os.mkdir)
        _patches.on_undo(functools.partial(os.supports_dir_fd.discard, os.mkdir))


def _mkdir(original: patching.Function, path: Any, mode: int = 0o777, **options: Any) -> None:
    if is_ours() or options.get("dir_fd") is not None:
        original(path, mode, **options)
        return
    try:
        original(path, mode, **options)
    except FileExistsError:
        found = Path(os.fsdecode(path))  # with no final slash, which would follow a link
        if found.is_symlink() or not (found.is_dir() and _hand_over(found)):
            raise
        found.chmod(stat.S_IMODE(found.stat().st_mode) & (mode | stat.S_ISGID))
    else:
        _hand_over(path)


def _hand_over(path: Any) -> bool:
    """From now on that folder and those above it are the program's. Return whether it was ours."""
    folder = Path(os.path.realpath(os.fsdecode(path)))
    was_ours = str(folder) in _remade
    _remade.difference_update(map(str, (folder, *folder.parents)))
    if not _remade:
        _patches.undo()
    return was_ours
