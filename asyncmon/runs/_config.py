"""A run's config, as the plain nested dict that its start event holds."""

import argparse
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from asyncmon._events.values import MAX_ITEMS, MAX_NESTING, KeyTest, capture
from asyncmon._runtime.checks import brief


def plain_config(config: object, is_secret: KeyTest | None) -> dict[str, Any]:
    """A copy, with a short repr for each value that JSON cannot hold, and no secret."""
    if config is None:
        return {}
    if _fields(config) is None:
        raise TypeError(
            f"config must be a dict, a dataclass or an argparse namespace, not {brief(config)}"
        )
    return capture(_Unpacking().unpack(config, 0), None, is_secret)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # a named tuple
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Not `asdict`, which would copy a model or a tensor whole.
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


class _Unpacking:
    def __init__(self) -> None:
        self._room = MAX_ITEMS

    def unpack(self, value: Any, depth: int) -> Any:
        fields = _fields(value)
        if fields is None and not isinstance(value, list | tuple | set | frozenset):
            return value
        self._room -= len(value if fields is None else fields)
        if self._room < 0 or depth >= MAX_NESTING:
            raise ValueError(
                f"config has over {MAX_ITEMS:,} values or {MAX_NESTING} levels, or holds itself; "
                "leave the data out of it"
            )
        if fields is not None:
            return {key: self.unpack(item, depth + 1) for key, item in fields.items()}
        items = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        return [self.unpack(item, depth + 1) for item in items]
