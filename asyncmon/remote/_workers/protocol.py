"""What a worker and its parent say to each other.

A worker connects and sends a `Greeting`, which the parent answers with the stall limits of its
watchdogs. From then on the parent sends requests, each a `NUMBER`. The worker sends frames, each
after the number of the request that it answers.

A child that follows its parent's runs greets in the same way. `followers.py` has the rest.
"""

import _socket
import errno
import os
import selectors
import socket
import struct
import sys
from typing import NamedTuple

import msgspec

from asyncmon._runtime import native
from asyncmon._runtime.descriptors import has_room_beyond, moved_up, stands_for

NUMBER = struct.Struct("<q")
UNASKED = 0  # before a frame that answers no request
GOODBYE = -1  # before a worker's last frame
TERMINATED = -2  # in a request's place: the worker has been sent SIGTERM

PATIENCE = 2.0  # seconds that either side waits for the other, when the worker is ending


class Socket(_socket.socket):  # gevent leaves that one alone, and its own serves one thread only
    """The host may close all descriptors, and use the numbers again. It then raises `OSError`."""

    is_crowded = False
    """Of a listener: whether the process was short of descriptors at the latest `accept`."""

    def __init__(self, family: int = -1, fileno: int | None = None) -> None:
        if fileno is None:
            fileno = _socket.socket(family).detach()
        super().__init__(fileno=moved_up(fileno))
        self._status = os.fstat(self.fileno())

    def check(self) -> None:
        if not stands_for(self.fileno(), self._status):
            raise OSError(errno.EBADF, "the program has closed our socket")

    def accept(self) -> "Socket":
        self.check()
        descriptor, _ = self._accept()  # type: ignore[attr-defined]
        self.is_crowded = not has_room_beyond(descriptor)
        return Socket(fileno=descriptor)

    def read(self, size: int) -> bytes:
        self.check()
        return self.recv(size)

    def write(self, data: bytes) -> None:
        self.check()
        self.sendall(data)

    def close(self) -> None:
        try:
            self.check()
        except OSError:
            self.detach()
        else:
            super().close()


class ParentAddress(NamedTuple):
    """Where a parent listens. Any local process can connect, but it must know the secret."""

    family: int
    name: str | tuple[str, int]
    secret: bytes


class Greeting(msgspec.Struct):
    secret: bytes
    pid: int
    bus_token: bytes | None  # of a worker that sends frames
    follows: bool = False  # it is a child in a run
    has_tally: bool = False  # which is its one message; with none of these, it tells of a SIGTERM


def listen() -> tuple[Socket, ParentAddress]:
    """A new listener. It has no file, so any `TMPDIR` works and a kill leaves nothing."""
    name: str | tuple[str, int]
    if sys.platform == "linux":
        name = f"\0asyncmon-{os.urandom(16).hex()}"
        listener = socket.create_server(name, family=socket.AF_UNIX, backlog=1024)
    else:
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        name = listener.getsockname()
    address = ParentAddress(int(listener.family), name, os.urandom(16))
    return Socket(fileno=listener.detach()), address


def new_selector() -> selectors.BaseSelector:
    """One that polls. A forked child would share the state of epoll or kqueue."""
    if sys.platform == "win32":
        return selectors.SelectSelector()

    class Selector(selectors.PollSelector):
        _selector_cls = native.select.poll

    return Selector()
