"""Which programs of a job keep ending so soon that their stacks are not worth a slower start.

One small file in the run's folder has a count for each: how many of its runs in a row were brief.
Processes change it with no lock, as a count that is off by one does no harm.
"""

import os
import sys
import time

_FILE = ".brief"
_PROGRAMS = 4093  # a prime; two that get the same place share their count
_BRIEF = 0.25  # seconds
_STREAK = 4


class Streak:
    """Of the program that this process runs."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, _FILE)
        before_arguments = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
        self._place = int.from_bytes(os.fsencode(" ".join(before_arguments))) % _PROGRAMS
        self._pid = os.getpid()
        self._count = self._read()
        self.begin()

    @property
    def is_long(self) -> bool:
        return self._count >= _STREAK

    def begin(self) -> None:
        """The program begins now."""
        self._began = time.monotonic()

    def end(self) -> None:
        is_brief = time.monotonic() - self._began < _BRIEF
        if os.getpid() != self._pid or (is_brief and self.is_long):
            return
        try:
            self._write(min(self._read() + 1, _STREAK) if is_brief else 0)
        except OSError:  # the folder has moved
            return

    def _read(self) -> int:
        try:
            with open(self._path, "rb") as file:
                file.seek(self._place)
                return int.from_bytes(file.read(1))
        except OSError:
            return 0

    def _write(self, count: int) -> None:
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(self._place)
            file.write(bytes([count]))
