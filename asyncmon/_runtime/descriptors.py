"""File descriptors that we keep open, in a process that may close them and use the numbers again.

The system hands out the lowest free number. So ours are moved far up, where the host's next files
do not land, and are checked before they are used or closed.
"""

import contextlib
import functools
import os
import sys

from asyncmon._runtime.finalizers import Finalizer

_USUAL_LIMIT = 1024  # `select` takes no higher number
_ROOM = 64

# For each number, the status of the `Descriptor` that took it last. Once the host has closed one,
# its successor may well get the same number for the same file.
_holders: dict[int, os.stat_result] = {}


def moved_up(number: int) -> int:
    """The same open file under a high number, or as it was if none is free."""
    if sys.platform == "win32":
        return number
    import fcntl

    limit = os.sysconf("SC_OPEN_MAX")  # not by `resource`, a name that programs give their modules
    if not 0 < limit < _USUAL_LIMIT:
        limit = _USUAL_LIMIT
    try:
        high = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, max(limit - _ROOM, number))
    except OSError:
        return number
    os.close(number)
    return high


def has_room_beyond(lowest_free: int) -> bool:
    """Whether a quarter of the numbers that the process may use are still free."""
    if sys.platform == "win32":
        return True
    limit = os.sysconf("SC_OPEN_MAX")
    return limit < 0 or lowest_free < limit * 3 / 4


class Descriptor:
    """It takes over an open descriptor, which is closed by `close` or when this is dropped."""

    def __init__(self, number: int) -> None:
        self.status = os.fstat(number)
        """As it was at first."""
        self.number = moved_up(number)
        _holders[self.number] = self.status
        self._closing = Finalizer(self, functools.partial(_close, self.number, self.status))

    def is_open(self) -> bool:
        """Whether its number still stands for its file."""
        return _is_held(self.number, self.status)

    def is_in_place(self) -> bool:
        """False if the program has closed it, or deleted its file."""
        return self.is_open() and os.fstat(self.number).st_nlink > 0

    def close(self) -> None:
        self.number = -1
        self._closing.run()


def stands_for(number: int, status: os.stat_result) -> bool:
    """Whether that number is still the file that had this status."""
    try:
        return os.path.samestat(os.fstat(number), status)
    except OSError:
        return False


def _is_held(number: int, status: os.stat_result) -> bool:
    return _holders.get(number) is status and stands_for(number, status)


def _close(number: int, status: os.stat_result) -> None:
    if _is_held(number, status):
        with contextlib.suppress(OSError):
            os.close(number)
