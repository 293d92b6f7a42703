"""Users' values, in forms that any parser accepts and no terminal obeys."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from asyncmon._runtime.checks import brief

_MAX_INT_BITS = 14_000  # Python refuses to print or parse an int of over 4,300 digits
_MAX_DEPTH = 40  # deeper than any captured value, so only a cycle gets there

# Controls and line separators that JSON allows, but that terminals and some tools obey.
_CONTROLS = re.compile(rb"\xc2[\x80-\x9f]|\xe2\x80[\xa8\xa9]")

encode_strictly = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":")
).encode


def json_bytes(text: str) -> bytes:
    """JSON text as UTF-8. Raises `ValueError` for a lone surrogate."""
    if text.isascii():
        return text.encode()
    return escape_controls(text.encode())


def escape_controls(utf_8: bytes) -> bytes:
    """The same JSON, with nothing in it that a terminal obeys."""
    return _CONTROLS.sub(_as_escape, utf_8)


def _as_escape(control: re.Match[bytes]) -> bytes:
    return b"\\u%04x" % ord(control[0].decode())


def encodable(text: str) -> str:
    """With each lone surrogate, which UTF-8 cannot hold, spelled as an escape."""
    if text.isascii():
        return text
    return text.encode(errors="backslashreplace").decode()


def simplify(
    value: Any,
    text: Callable[[str], str] = encodable,
    nonfinite: Callable[[float], object] = json.dumps,
    depth: int = 0,
) -> Any:
    """A copy that strict JSON can hold. By default, NaN becomes the text "NaN"."""
    if value is None:
        return None
    if isinstance(value, str):
        return text(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else nonfinite(value)
    if isinstance(value, int):
        return value if value.bit_length() <= _MAX_INT_BITS else hex(value)
    if isinstance(value, list) and depth < _MAX_DEPTH:
        return [simplify(item, text, nonfinite, depth + 1) for item in value]
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {text(str(key)): simplify(value[key], text, nonfinite, depth + 1) for key in value}
    return text(brief(value))  # a handler put it into the event's data
