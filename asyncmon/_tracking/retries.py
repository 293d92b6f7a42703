"""Telling that a job's shell has started a training again, after that failed. It is a new attempt.

A hidden file stands for the script and its arguments, from its start until it ends well or
without a step.
"""

import contextlib
import hashlib
import os
import sys
from pathlib import Path

from asyncmon._runtime import identity


class Try:
    """This process's go at its script."""

    def __init__(self, folder: Path, launch: str, rank: int | None) -> None:
        words = repr((launch, identity.host(), rank, sys.orig_argv)).encode(
            errors="backslashreplace"
        )
        self._file = folder / f".try-{hashlib.sha256(words).hexdigest()[:16]}"

    def begin(self) -> bool:
        """Return whether an earlier one has failed."""
        has_failed = False
        with contextlib.suppress(OSError, ValueError):
            pid = int(self._file.read_text())
            has_failed = not identity.LocalProcess(pid, self._file.stat().st_mtime).is_alive()
        self._file.write_text(str(os.getpid()))
        return has_failed

    def forget(self) -> None:
        with contextlib.suppress(OSError):
            self._file.unlink()
