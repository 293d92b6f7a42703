"""Telling that a job's shell has started a script again, after that failed.

A hidden file stands for the script and its arguments, from its start until it ends well.
"""

import contextlib
import hashlib
import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

from asyncmon._runtime import identity


class FailedTry(NamedTuple):
    pid: int
    began: float  # in seconds since the Unix epoch


class Try:
    """This process's go at its script."""

    def __init__(self, folder: Path, launch: str, rank: int | None) -> None:
        words = repr((launch, identity.host(), rank, sys.orig_argv)).encode(
            errors="backslashreplace"
        )
        self._file = folder / f".try-{hashlib.sha256(words).hexdigest()[:16]}"

    def begin(self) -> FailedTry | None:
        """Return the one before it, if that has failed."""
        failed = None
        with contextlib.suppress(OSError, ValueError):
            pid, began = self._file.read_text().split()
            if not identity.LocalProcess(int(pid), float(began)).is_alive():
                failed = FailedTry(int(pid), float(began))
        self._file.write_text(f"{os.getpid()} {time.time()}")
        return failed

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()
