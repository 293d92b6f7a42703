"""The file in which a process keeps its state.

It is rewritten in place. So a beat makes no file while the program copies or clears its folder,
and gives a shared file system's metadata server nothing to do. Its lock tells a reader on another
host that the process is alive, also when it cannot write.
"""

import contextlib
import os
import sys
from pathlib import Path

import msgspec

from asyncmon._runtime.descriptors import Descriptor
from asyncmon._state.format import ProcessState, encode


class StateFile:
    """Making one raises `OSError` if it cannot be written."""

    def __init__(self, path: Path) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_TRUNC | getattr(os, "O_BINARY", 0)
        self.descriptor = Descriptor(os.open(path, flags, 0o666))
        self._length = 0
        self._is_locked = False

    def write(self, state: ProcessState) -> None:
        """It leaves the descriptor at the file's end, where a crash is to go."""
        number = self.descriptor.number
        self._is_locked = self._is_locked or _try_to_lock(number, is_shared=False) is True
        line = encode(msgspec.structs.replace(state, is_locked=self._is_locked)).ljust(self._length)
        self._length = len(line)
        os.lseek(number, 0, os.SEEK_SET)
        os.write(number, line + b"\n")
        os.close(os.dup(number))  # NFS sends a file's data to its server at each close


def is_locked(descriptor: int) -> bool:
    """Whether a live process keeps its state in this file. False also if the system cannot tell."""
    return _try_to_lock(descriptor, is_shared=True) is False


def _try_to_lock(descriptor: int, is_shared: bool) -> bool | None:
    """None where there are no locks. Unlike `lockf`, it outlasts the close of a duplicate."""
    if sys.platform == "win32":
        return None
    import fcntl

    with contextlib.suppress(OSError):
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True
    return None
