"""Structs as text that a process can hand to another, as in a variable of the environment.

The JSON is the standard library's, which unlike msgspec's keeps the lone surrogates of file names.
"""

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")


def to_text(struct: msgspec.Struct) -> str:
    return json.dumps(msgspec.to_builtins(struct))


def from_text(text: str, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)
