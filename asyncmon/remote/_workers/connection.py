"""A child's side of a connection to its parent."""

import os
import selectors
from collections import deque

import msgspec

from asyncmon._runtime.clock import Deadline
from asyncmon.remote._messages import MessageReader, with_length
from asyncmon.remote._workers import protocol
from asyncmon.remote._workers.protocol import Greeting, ParentAddress

_READ_SIZE = 2**16


class ParentConnection:
    """Messages to and from the parent. Making one waits a while until the parent knows of it."""

    def __init__(
        self, address: ParentAddress, bus_token: bytes | None = None, follows: bool = False
    ) -> None:
        self.socket = protocol.Socket(address.family)
        self._selector = protocol.new_selector()
        self._selector.register(self.socket, selectors.EVENT_READ)
        self._reader = MessageReader()
        self._messages = deque[memoryview]()
        try:
            self.socket.settimeout(None)
            self.socket.connect(address.name)
            greeting = Greeting(address.secret, os.getpid(), bus_token, follows)
            self.send(msgspec.msgpack.encode(greeting))
            if bus_token is None:
                self._wait_for(1, protocol.PATIENCE / 2)
            else:  # the stall limits, and the bus's first request
                self._wait_for(2, protocol.PATIENCE * 5)
        except OSError:
            self.socket.close()
            raise

    def send(self, message: bytes) -> None:
        self.socket.write(with_length(message))

    def receive(self, timeout: float | None) -> bytes | None:
        """The next message, if one comes in time. Raises `OSError` once the parent has hung up."""
        self._wait_for(1, timeout)
        return bytes(self._messages.popleft()) if self._messages else None

    def has_message(self) -> bool:
        return bool(self._messages)

    def _wait_for(self, count: int, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        while len(self._messages) < count and self._selector.select(deadline.left):
            data = self.socket.read(_READ_SIZE)
            if not data:
                raise ConnectionResetError("the parent hung up")
            self._messages += self._reader.feed(data)
