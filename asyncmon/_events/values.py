"""Turning what users log into plain values that nothing can change later."""

import datetime
import decimal
import enum
import functools
import itertools
import os
import sys
import traceback
import uuid
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from asyncmon._events import secrets
from asyncmon._events.secrets import REDACTED, KeyTest
from asyncmon._numpy import np
from asyncmon._runtime.checks import BRIEF_LENGTH, brief
from asyncmon._runtime.warn import warn_once

# What an event's data can hold, for annotations. torch's name.
data_value_t: TypeAlias = bool | int | float | str | list[Any] | dict[str, Any] | None

MAX_FIELDS = 10_000
MAX_TEXT = 2**20  # characters in one string
MAX_ITEMS = 100_000  # in one field, at every depth together
MAX_NESTING = 32
_LONGEST_SEARCHED_REPR = 20_000

SCALARS = frozenset({bool, int, float, type(None)})
# Their reprs show nothing but their own value.
_WITHOUT_FIELDS = frozenset(
    {*SCALARS, bytes, complex, range, decimal.Decimal, datetime.time, datetime.timedelta}
)
_ALLOWED = "bool, int, float, str, None, or a list or str-keyed dict of them"


def capture_strictly(data: Mapping[str, object]) -> dict[str, Any]:
    """Copy `data`, or raise an error that names the key at fault."""
    if not isinstance(data, Mapping):
        raise TypeError(f"data must be a mapping, such as a dict, not {brief(data)}")
    if len(data) > MAX_FIELDS:
        raise ValueError(f"data has {len(data)} fields; log at most {MAX_FIELDS} in one event")
    captured = {}
    for key, value in data.items():
        if type(key) is str and _is_plain(value):
            captured[key] = value
            continue
        field = _Field(strict=True)
        try:
            captured[field.key(key)] = field.convert(value)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"data[{brief(key)}]: {error}") from None
    return captured


def capture(
    data: Mapping[str, object], event_name: str | None, is_secret: KeyTest | None = None
) -> dict[str, Any]:
    """Copy `data`, with a short repr for what cannot be kept. A named event warns once of that."""
    return _capture(data, event_name, is_secret, _Field)


def capture_masked(
    data: Mapping[str, object], is_secret: KeyTest | None, *, lasting: bool = False
) -> dict[str, Any]:
    """`capture` for what the user did not choose to log, such as context variables."""
    new_field = functools.partial(_MaskedField, lasting=lasting)
    return secrets.mask(_capture(data, None, is_secret, new_field), is_secret, lasting=lasting)


def _capture(
    data: Mapping[str, object],
    event_name: str | None,
    is_secret: KeyTest | None,
    new_field: Callable[..., "_Field"],
) -> dict[str, Any]:
    captured: dict[str, Any] = {}
    for given_key, value in itertools.islice(data.items(), MAX_FIELDS):
        if is_secret is None and type(given_key) is str and _is_plain(value):
            captured[given_key] = value
            continue
        field = new_field(strict=False, is_secret=is_secret)
        key = field.key(given_key)
        try:
            captured[key] = field.entry(given_key, value, 0)
        except Exception as error:  # a limit, or the value's own methods
            captured[key] = field.repr(value)
            field.problem = brief(error)
        if field.problem and event_name is not None:
            warn_once(
                (event_name, key),
                f"field {brief(key)} of event {brief(event_name)} was logged as a repr: "
                f"{field.problem}",
            )
    if len(data) > MAX_FIELDS:
        captured["asyncmon.omitted_fields"] = len(data) - MAX_FIELDS
    return captured


def with_traceback(data: dict[str, Any], is_secret: KeyTest | None) -> dict[str, Any]:
    """Add `exception`, the traceback of `exc_info` as text, so that no frame is kept alive."""
    given = data["exc_info"]
    error = sys.exception() if given is True else given
    if isinstance(given, tuple) and len(given) == 3:
        error = given[1]
    if not isinstance(error, BaseException):
        return data
    if given is not True:
        data = data | capture_masked({"exc_info": error}, is_secret)
    if "exception" in data:
        return data
    text = "".join(traceback.format_exception(error)).removesuffix("\n")
    return data | {"exception": secrets.mask(text, is_secret)[-MAX_TEXT:]}


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is str and len(value) <= MAX_TEXT)


class _Field:
    """The conversion of one field's value."""

    def __init__(self, strict: bool, is_secret: KeyTest | None = None) -> None:
        self._strict = strict  # it raises where it would otherwise keep a repr
        self._is_secret = is_secret
        self._items = 0  # converted so far, at every depth
        self.problem = ""  # why a repr was kept, if one was

    def key(self, key: object) -> str:
        if isinstance(key, str):
            return str.__str__(key)
        shown = self._refuse(key, f"the key {self.repr(key)} is not a str; convert it with str()")
        # Redaction hides most reprs, which would make these keys all one.
        if isinstance(key, enum.Enum | uuid.UUID):
            return brief(key)
        if type(key) is tuple and all(type(part) in (str, int) for part in key):
            return brief(key)
        return shown

    def entry(self, key: object, value: object, depth: int) -> Any:
        return REDACTED if self._hides(key) else self.convert(value, depth)

    def repr(self, value: object) -> str:
        # A repr shows an object's fields, whose names cannot be checked.
        if self._is_secret is None or type(value) in _WITHOUT_FIELDS:
            return brief(value)
        return f"<{type(value).__qualname__}>"

    def convert(self, value: Any, depth: int = 0) -> Any:
        if _is_plain(value):
            return value
        if depth > MAX_NESTING:
            raise ValueError(f"it nests deeper than {MAX_NESTING} levels; flatten it")
        if isinstance(value, enum.Enum):
            return self.convert(value.value, depth + 1)
        if isinstance(value, str):
            if len(value) > MAX_TEXT:
                raise ValueError(f"it has {len(value)} characters; cut it to {MAX_TEXT}")
            return str.__str__(value)
        if isinstance(value, list | tuple):
            self._spend(len(value))
            names = None if self._is_secret is None else _names_of_items(value)
            if names:
                named_items = zip(names, value, strict=True)
                return [self.entry(name, item, depth + 1) for name, item in named_items]
            return [self.convert(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            self._spend(len(value))
            pairs = list(value.items())
            return {self.key(key): self.entry(key, item, depth + 1) for key, item in pairs}
        plain = _stand_in(value)
        if plain is value:
            return self._refuse(value, f"{self.repr(value)} cannot be logged; use {_ALLOWED}")
        return self.convert(plain, depth + 1)

    def _hides(self, key: object) -> bool:
        return self._is_secret is not None and any(map(self._is_secret, _spellings(key)))

    def _spend(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise ValueError(f"it holds more than {MAX_ITEMS} items; log a Summary of them")

    def _refuse(self, value: object, problem: str) -> str:
        if self._strict:
            raise TypeError(problem)
        self.problem = problem
        return self.repr(value)


class _MaskedField(_Field):
    """It sees to what plain data loses: redacted values, a tuple's names, a long repr's middle."""

    def __init__(self, strict: bool, is_secret: KeyTest | None, lasting: bool) -> None:
        super().__init__(strict, is_secret)
        self._lasting = lasting

    def entry(self, key: object, value: object, depth: int) -> Any:
        plain = super().entry(key, value, depth)
        if plain is REDACTED:
            secrets.remember(value, lasting=self._lasting)
        return plain

    def repr(self, value: object) -> str:
        shown = super().repr(value)
        if "..." not in shown:
            return shown
        # The cut may have taken a secret's name, and left its value.
        whole = brief(value, _LONGEST_SEARCHED_REPR)
        masked = secrets.mask(whole, lasting=self._lasting)
        if masked == whole:
            return shown
        if len(masked) <= BRIEF_LENGTH:
            return masked
        return f"{masked[:BRIEF_LENGTH]}..."

    def convert(self, value: Any, depth: int = 0) -> Any:
        plain = super().convert(value, depth)
        if not isinstance(value, tuple):
            return plain
        names = getattr(value, "_fields", None)
        if not isinstance(names, tuple) or len(names) != len(plain):
            return plain
        fields = dict(zip(names, plain, strict=True))
        return list(secrets.mask(fields, lasting=self._lasting).values())


def _spellings(key: object) -> list[str]:
    """The names in a key. ASGI's headers have bytes for keys."""
    if isinstance(key, enum.Enum):
        return [key.name, *_spellings(key.value)]
    if isinstance(key, tuple):
        return [name for part in key for name in _spellings(part)]
    if isinstance(key, bytes):
        return [key.decode(errors="replace")]
    return [key] if isinstance(key, str) else []


def _names_of_items(items: list[Any] | tuple[Any, ...]) -> tuple[object, ...] | None:
    """What stands for keys in a named tuple, or in a pair such as one of a list of headers."""
    names: Any = getattr(items, "_fields", None)
    is_named = isinstance(names, tuple) and len(names) == len(items)
    is_pair = len(items) == 2 and isinstance(items[0], str | bytes)
    if is_pair and is_named:  # its value goes by two names: the field's, and the first item
        key_field, value_field = names
        return key_field, (value_field, items[0])
    if is_pair:
        return None, items[0]
    return names if is_named else None


def _stand_in(value: Any) -> object:
    """The built-in value that stands for `value`, or else `value` itself."""
    if isinstance(value, float | np.floating):
        return float(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, bytes | bytearray):
        # Escaping is slow, so first see whether the text could fit.
        if len(value[: 4 * MAX_TEXT + 1].decode(errors="replace")) > MAX_TEXT:
            raise ValueError(f"it has {len(value)} bytes; cut it to {MAX_TEXT}")
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, uuid.UUID | np.datetime64):
        return str(value)
    if isinstance(value, BaseException):
        return f"{type(value).__qualname__}: {value}".removesuffix(": ")
    if isinstance(value, np.generic | np.ndarray) and value.size == 1:
        return value.item()
    if is_tensor(value) and value.numel() == 1:
        if hasattr(value, "placements"):  # a DTensor, whose `item` would give this rank's part
            from asyncmon._torch.samples import as_tensor

            value = as_tensor(value)
        return value.item()
    return value


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
