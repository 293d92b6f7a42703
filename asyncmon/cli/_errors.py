"""Failures that the user can mend. Each becomes one line and exit code 2."""

import os
from pathlib import Path


class CommandError(Exception):
    pass


def reason(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def check_writable(path: Path | None, option: str) -> None:
    """Fail before the long work whose result would have nowhere to go."""
    if path is None:
        return
    if path.is_dir():
        raise CommandError(f"{option} {path}: that is a folder; name a file")
    if not path.parent.is_dir():
        raise CommandError(f"{option} {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CommandError(f"{option} {path}: you may not write there")
