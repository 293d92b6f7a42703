"""Messages in a stream of bytes, which may be cut anywhere on its way."""

import struct

_LENGTH = struct.Struct("<Q")


def with_length(message: bytes) -> bytes:
    return _LENGTH.pack(len(message)) + message


class MessageReader:
    """Gives back the messages of `with_length`, from the pieces in which they arrive."""

    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self.held = 0  # bytes of a message that is not whole yet
        self._needed = _LENGTH.size  # bytes to hold before it is worth looking again

    def feed(self, data: bytes | memoryview) -> list[memoryview]:
        """The messages that `data` completes. They are views of it where they can be."""
        self._pieces.append(data)
        self.held += len(data)
        if self.held < self._needed:
            return []
        if len(self._pieces) > 1:
            data = b"".join(self._pieces)
        rest = memoryview(data)
        messages = []
        while len(rest) >= (needed := _size_of_first(rest)):
            messages.append(rest[_LENGTH.size : needed])
            rest = rest[needed:]
        self._pieces = [bytes(rest)] if rest else []
        self.held = len(rest)
        self._needed = needed
        return messages


def _size_of_first(data: memoryview) -> int:
    """The bytes that its first message takes with its length, as far as that is known."""
    if len(data) < _LENGTH.size:
        return _LENGTH.size
    length: int = _LENGTH.unpack_from(data)[0]
    return _LENGTH.size + length
