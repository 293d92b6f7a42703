"""Where a subprocess computes, noted with no import of asyncmon and sent to the tracked process.

That import would make time-outs fire, or meet the program's threads and mocks, whenever it came.
"""

import _socket
import os
import sys
from _socket import socket
from marshal import dumps, loads

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Iterable
    from types import CodeType, FrameType

    Stack = list[tuple[CodeType, int, str]]  # innermost first, each with its offset and module

if sys.platform != "win32":
    from time import CLOCK_MONOTONIC, clock_gettime_ns  # out of the reach of mocks

_DEEPEST = 400
_WORTH_SENDING_NS = 100_000_000  # of CPU time
_SHORTEST_NS = 250_000_000  # between two messages; later it is a quarter of the process's age
_LONGEST_NS = 10**10
_PATIENCE = 0.1  # seconds, for a parent that is busy or frozen


def mailbox_for(address: "str | tuple[str, int]", greeting: bytes) -> str:
    """What a tracked process tells its subprocesses."""
    return dumps((sys.implementation.cache_tag, address, greeting)).hex()


def unpack(message: bytes) -> "tuple[int, int, list[tuple[Stack, int]]]":
    """Its first and last moment on CLOCK_MONOTONIC, and each stack with its nanoseconds."""
    first_ns, last_ns, stacks = loads(message)
    return first_ns, last_ns, stacks


class Tally:
    def __init__(self, mailbox: str) -> None:
        python, self._address, self._greeting = loads(bytes.fromhex(mailbox))
        self.is_understood = python == sys.implementation.cache_tag
        """Whether the parent can read this Python's code."""
        self._user = os.geteuid()
        self.begin()

    def begin(self) -> None:
        self._began_ns = clock_gettime_ns(CLOCK_MONOTONIC)
        self._first_ns = self._began_ns  # of the samples that have not been sent
        self._last_ns = self._began_ns
        self._total_ns = 0
        self._stacks: dict[tuple[int, ...], tuple[Stack, int]] = {}

    def add(self, frame: "FrameType | None", nanoseconds: int) -> None:
        now = clock_gettime_ns(CLOCK_MONOTONIC)
        length_ns = min(max((now - self._began_ns) // 4, _SHORTEST_NS), _LONGEST_NS)
        if now - nanoseconds - self._first_ns >= length_ns:  # it may have slept for long
            self.send()
        stack: Stack = []
        key: list[int] = []
        while frame is not None and len(stack) < _DEEPEST:
            stack.append((frame.f_code, frame.f_lasti, str(frame.f_globals.get("__name__"))))
            key += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if not self._stacks:
            self._first_ns = now - nanoseconds
        _, before_ns = self._stacks.get(tuple(key), (stack, 0))
        self._stacks[tuple(key)] = stack, before_ns + nanoseconds
        self._last_ns = now
        self._total_ns += nanoseconds
        if now - self._first_ns >= length_ns:  # after a long call, there may be no next sample
            self.send()

    def send(self, is_last: bool = False) -> None:
        """The last, even if empty, waits for the parent, whose run may end with this process."""
        if not (self._stacks or is_last) or self._total_ns < _WORTH_SENDING_NS:
            return
        stacks = _without_constants(self._stacks.values())
        self._stacks = {}
        connection = None
        try:
            message = dumps((self._first_ns, self._last_ns, stacks))
            connection = socket(_socket.AF_UNIX)
            connection.settimeout(_PATIENCE)
            connection.connect(self._address)
            if _user_at(connection) != self._user:
                return
            length = len(message).to_bytes(8, "little")
            connection.sendall(self._greeting + length + message, _socket.MSG_NOSIGNAL)
            if is_last:
                connection.recv(1)
        except OSError as error:  # the parent is gone
            if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
                raise  # it comes from one of the program's signal handlers
        finally:
            if connection is not None:
                connection.close()


def _without_constants(stacks: "Iterable[tuple[Stack, int]]") -> "list[tuple[Stack, int]]":
    """Only their types matter. A module's hold all its functions, and a text may be a secret."""
    bare: dict[int, CodeType] = {}
    stripped = []
    for stack, nanoseconds in stacks:
        for code, _, _ in stack:
            if id(code) not in bare:
                bare[id(code)] = code.replace(co_consts=tuple(map(_blank, code.co_consts)))
        stripped.append(([(bare[id(code)], *rest) for code, *rest in stack], nanoseconds))
    return stripped  # type: ignore[return-value]


def _blank(constant: object) -> object:
    if type(constant) is slice:
        return slice(None)
    return type(constant)() if type(constant) in (int, float) else None


def _user_at(connection: socket) -> int:
    """Anybody can take the address of a parent that is gone."""
    credentials = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    return int.from_bytes(credentials[4:8], sys.byteorder)
