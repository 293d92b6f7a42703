"""A run's config, as the plain nested dict that its start event holds."""

import argparse
import dataclasses
import types
from collections.abc import Mapping
from typing import Any

from asyncmon._events import secrets
from asyncmon._events.secrets import KeyTest
from asyncmon._events.values import MAX_ITEMS, MAX_NESTING, capture_masked
from asyncmon._tracking.omegaconf import SafeCopies, is_omegaconf, plain_omegaconf


def plain_config(config: object, is_secret: KeyTest | None) -> dict[str, Any]:
    """A copy, with a short repr for each value that JSON cannot hold, and no secret."""
    if config is None:
        return {}
    if _fields(config) is None:
        given = type(config).__name__  # its repr may hold a secret
        raise TypeError(f"config must be a dict, a dataclass or an argparse namespace, not {given}")
    return capture_masked(_Unpacking().unpack(config, 0), is_secret, lasting=True)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """Its named parts, or None if it is not the kind of thing that has any."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # a named tuple
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Not `asdict`, which would copy a model or a tensor whole.
        return {field.name: _value_of(field, value) for field in dataclasses.fields(value)}
    return None


def _value_of(field: dataclasses.Field[Any], owner: object) -> object:
    """The field's value, unless its class hides it from `repr`, which marks a secret."""
    value = getattr(owner, field.name, None)
    is_unset = value is None or isinstance(value, bool) or (isinstance(value, str) and not value)
    if field.repr or is_unset or not secrets.is_on():
        return value
    if isinstance(value, str):  # a hidden list or dict is more often bulk data than a secret
        secrets.remember(value, lasting=True)
    return secrets.REDACTED


class _Unpacking:
    """Turns the containers of one config into dicts and lists."""

    def __init__(self) -> None:
        self._room = MAX_ITEMS  # how many more values it may hold
        self._copies: SafeCopies = {}

    def unpack(self, value: Any, depth: int) -> Any:
        if is_omegaconf(value):
            value = plain_omegaconf(value, self._copies)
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
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        return [self.unpack(item, depth + 1) for item in value]
