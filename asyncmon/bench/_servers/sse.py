"""Server-sent events, as the HTML standard defines them."""

from codecs import BOM_UTF8
from typing import NamedTuple


class ServerEvent(NamedTuple):
    name: bytes
    """Empty for an ordinary message."""
    data: bytes


class EventParser:
    """Events from bytes that may be cut anywhere."""

    def __init__(self) -> None:
        self._line = bytearray()  # the start of one whose end has not come
        self._ended_in_cr = False  # Then an LF that comes next is part of the same line end.
        # Both of the event so far.
        self._name = b""
        self._data = bytearray()

    @property
    def held(self) -> int:
        """The bytes of the event that is not yet complete."""
        return len(self._line) + len(self._data)

    def feed(self, received: bytes) -> list[ServerEvent]:
        if self._ended_in_cr:
            received = received.removeprefix(b"\n")
        self._ended_in_cr = received.endswith(b"\r")
        events = []
        for line in received.splitlines(keepends=True):  # Bytes split only at CR, LF and CRLF.
            if not line.endswith((b"\n", b"\r")):
                self._line += line
                continue
            if self._line:
                line = bytes(self._line) + line
                self._line.clear()
            if line := line.rstrip(b"\r\n"):
                self._add_field(line)
            elif self._name or self._data:
                events.append(ServerEvent(self._name, bytes(self._data.strip())))
                self._name = b""
                self._data.clear()
        return events

    def _add_field(self, line: bytes) -> None:
        field, _, value = line.removeprefix(BOM_UTF8).partition(b":")
        if field == b"event":
            self._name = value.strip()
        elif field == b"data":
            self._data += value + b"\n"
        elif field == b"error":  # Not in the standard, but llama.cpp has sent its errors so.
            self._name = b"error"
            self._data += value + b"\n"
