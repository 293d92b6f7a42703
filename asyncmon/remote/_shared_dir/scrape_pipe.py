"""How a scrape has the other workers write their latest samples: by a named pipe for each.

A worker takes a ring out of its pipe only once it has written. So an empty pipe is its answer.
"""

import contextlib
import os
import struct
from collections.abc import Callable

from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.descriptors import Descriptor
from asyncmon._runtime.threads import start_thread
from asyncmon.remote._shared_dir.folder import SharedDir, new_name

_PATIENCE = 1.0  # seconds, for a worker that is stopped or keeps the GIL
_POLL = 0.001  # seconds
_CHECK_MS = 5000  # closing a descriptor does not wake the thread that waits on it
_INT = struct.Struct("i")


class ScrapePipe:
    """Calls `answer` on a thread of its own. Making one raises `OSError` if the folder fails."""

    def __init__(self, folder: SharedDir, answer: Callable[[], object]) -> None:
        self.name = new_name("pipe")
        self._answer = answer
        self._pipe = Descriptor(folder.put_pipe(self.name))
        if start_thread("asyncmon-scrapes", self._listen) is not None:
            self.close()

    def is_in_place(self) -> bool:
        """False if the program has closed it, or the folder was deleted."""
        return self._pipe.is_open() and os.fstat(self._pipe.number).st_nlink > 0

    def close(self) -> None:
        self._pipe.close()

    def _listen(self) -> None:
        pipe = self._pipe
        poll = native.select.poll()
        with contextlib.suppress(OSError, ValueError):  # it has just been closed
            poll.register(pipe.number, native.select.POLLIN)
            while pipe.is_open():
                if poll.poll(_CHECK_MS) and pipe.is_open():
                    rings = _rings_in(pipe.number)
                    self._answer()
                    if pipe.is_open():
                        os.read(pipe.number, rings)


def ring_all(folder: SharedDir, but: ScrapePipe | None) -> None:
    """And wait for their answers."""
    with folder.open_pipes(None if but is None else but.name) as pipes:
        for pipe in pipes:
            with contextlib.suppress(OSError):  # it is full, or its worker has just died
                os.write(pipe, b"!")
        deadline = Deadline(_PATIENCE)
        for pipe in pipes:
            while _rings_in(pipe) and deadline.left:
                native.sleep(_POLL)


def _rings_in(pipe: int) -> int:
    import fcntl
    import termios

    (count,) = _INT.unpack(fcntl.ioctl(pipe, termios.FIONREAD, bytes(_INT.size)))
    return int(count)
