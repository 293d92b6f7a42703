"""How a signal handler in C wakes one of our threads: by writing to a socket."""

import _socket
import contextlib
import os
import struct
from collections.abc import Callable

from asyncmon._runtime import native
from asyncmon._runtime.descriptors import Descriptor
from asyncmon._runtime.threads import Thread

_CREDENTIALS = struct.Struct("iII")  # Linux's: a pid, a user and a group


class Bell:
    """A write to `button` calls `on_ring`, on the bell's thread.

    If the host closes our descriptors, the bell gets a new `button`, and calls `on_rewired`.
    """

    def __init__(self, on_ring: Callable[[], None], on_rewired: Callable[[], None]) -> None:
        self._on_ring = on_ring
        self._on_rewired = on_rewired
        self._pid = os.getpid()
        self._is_closed = False
        self._wire()
        Thread("asyncmon-signals", self._listen)

    @property
    def button(self) -> int:
        return self._writing.number

    def is_ringing(self) -> bool:
        """Whether `on_ring` is about to be called, or has not yet returned."""
        poll = native.select.poll()
        poll.register(self._reading.number, native.select.POLLIN)
        return self._reading.is_open() and bool(poll.poll(0))

    def close(self) -> None:
        self._is_closed = True
        self._writing.close()  # which wakes the thread
        if os.getpid() != self._pid:  # the thread is the parent's
            self._reading.close()

    def _wire(self) -> None:
        reading, writing = _socket.socketpair()
        reading.setblocking(True)
        writing.setblocking(False)
        if hasattr(_socket, "SO_PASSCRED"):
            reading.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, True)
        self._reading = Descriptor(reading.detach())
        self._writing = Descriptor(writing.detach())

    def _listen(self) -> None:
        with contextlib.suppress(OSError):  # out of descriptors; the handler in Python remains
            while not self._is_closed:
                writer = self._next_writer(_socket.MSG_PEEK)  # left there, for `is_ringing`
                if writer == self._pid:
                    self._on_ring()
                if writer is not None:
                    self._next_writer()
                elif not self._is_closed:
                    self._wire()
                    self._on_rewired()
        self._reading.close()
        self._writing.close()

    def _next_writer(self, flags: int = 0) -> int | None:
        """Wait for a write, and return the writer's pid, or None once a descriptor is closed.

        It may be a child's, as a fork by C code keeps our handler.
        """
        if not self._reading.is_open():
            return None
        try:
            reading = _socket.socket(fileno=self._reading.number)
        except OSError:
            return None
        try:
            reading.setblocking(True)  # whatever the host's default time-out is
            room = _socket.CMSG_SPACE(_CREDENTIALS.size)
            data, attached, _, _ = reading.recvmsg(2**12, room, flags)
        except OSError:
            return None
        finally:
            reading.detach()
        if not data:
            return None
        if not attached:  # only Linux tells
            return self._pid
        _level, _kind, credentials = attached[0]
        pid, _user, _group = _CREDENTIALS.unpack(credentials)
        return int(pid)
