"""Checks that several sinks make on their arguments."""

import os
from pathlib import Path

from asyncmon._runtime.checks import brief

StrPath = str | os.PathLike[str]


def check_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, as a str or a Path, not {brief(path)}")
    return Path(path).expanduser()


def missing_extra(user: str, library: str, extra: str) -> ImportError:
    return ImportError(f"{user} needs {library}; install asyncmon's {extra!r} extra")
