"""Checks that several sinks make when they are built."""

import importlib
import os
from pathlib import Path

from asyncmon._runtime.checks import brief

StrPath = str | os.PathLike[str]


def check_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, as a str or a Path, not {brief(path)}")
    return Path(path).expanduser()


def require(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{module} is missing; install asyncmon's {extra!r} extra") from error
