"""A child's connection to its tracked parent, which tells it of its runs and its steps."""

import contextlib
import functools
import signal
from collections.abc import Callable

import msgspec

from asyncmon._runtime import gate, signals
from asyncmon._runtime.threads import start_thread
from asyncmon.remote._workers.connection import ParentConnection
from asyncmon.remote._workers.followers import ANSWER, Word
from asyncmon.remote._workers.protocol import ParentAddress


class Link:
    """Making one waits briefly for the parent's first word. `obey` gets the others, on a thread."""

    def __init__(self, address: ParentAddress | None, obey: Callable[[Word], None]) -> None:
        self._obey = obey
        self._connection: ParentConnection | None = None
        self.first: Word | None = None
        """None if the parent is gone, frozen or short of descriptors."""
        if address is None:
            return
        with contextlib.suppress(OSError):
            self._connection = ParentConnection(address, follows=True)
            if self._connection.has_message():
                self.first = _receive(self._connection)

    def start(self) -> None:
        if self._connection is not None:
            start_thread("asyncmon-child", functools.partial(self._serve, self._connection))

    def tell_of_sigterm(self) -> None:
        """If we catch it. The parent then kills this process, should a C call keep it alive."""
        if self._connection is not None and signals.catches_sigterm():
            signals.tell_of_sigterm(self._connection.socket.fileno())

    def close(self) -> None:
        if self._connection is not None:
            self._connection.socket.close()

    def _serve(self, connection: ParentConnection) -> None:
        try:
            while True:
                word = _receive(connection)
                if word.kind == "terminated":
                    signals.terminate(signal.SIGTERM)
                    continue
                with contextlib.suppress(Exception):  # the parent may wait for the answer
                    self._act_on(word)
                if word.wants_answer:
                    connection.socket.write(ANSWER)
        except (OSError, msgspec.DecodeError):
            self._connection = None
            signals.tell_of_sigterm(None)
            connection.socket.close()

    def _act_on(self, word: Word) -> None:
        if word.kind == "step":  # which may call the program's handlers
            gate.call_through(functools.partial(self._obey, word))
        else:
            self._obey(word)


def _receive(connection: ParentConnection) -> Word:
    return msgspec.msgpack.decode(connection.receive(None) or b"", type=Word)
