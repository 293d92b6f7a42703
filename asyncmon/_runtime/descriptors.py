"""File descriptors that we keep open, in a process that may close them and use the numbers again.

The system hands out the lowest free number. So ours are moved far up, where the host's next files
do not land, and are checked before they are used or closed.
"""

import contextlib
import os
import sys

_USUAL_LIMIT = 1024  # `select` takes no higher number
_ROOM = 64


def moved_up(number: int) -> int:
    """The same open file under a high number, or as it was if none is free."""
    if sys.platform == "win32":
        return number
    import fcntl
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 < limit < _USUAL_LIMIT:
        limit = _USUAL_LIMIT
    try:
        high = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, max(limit - _ROOM, number))
    except OSError:
        return number
    os.close(number)
    return high


class Descriptor:
    """It takes over an open descriptor, which is closed by `close` or when this is dropped."""

    def __init__(self, number: int) -> None:
        self.status = os.fstat(number)
        """As it was at first."""
        self.number = moved_up(number)

    def is_open(self) -> bool:
        """Whether its number still stands for its file."""
        try:
            return os.path.samestat(os.fstat(self.number), self.status)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_open():
            number = self.number
            self.number = -1
            with contextlib.suppress(OSError):
                os.close(number)

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # at exit, `os` may be gone
            self.close()
