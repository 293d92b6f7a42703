"""Argument checks whose errors name the value and the fix."""

import importlib
import math
import numbers
import os
import reprlib
from datetime import timedelta
from pathlib import Path
from typing import Any

Duration = timedelta | float
StrPath = str | os.PathLike[str]

MAX_NAME_LENGTH = 4096
BRIEF_LENGTH = 200


class DefaultText(str):
    """A parameter's default, which `is` tells from the same text that a caller passes."""

    __slots__ = ()


class _Repr(reprlib.Repr):
    def repr_bytes(self, value: bytes | bytearray, level: int) -> str:
        return self.repr_instance(value[: self.maxother], level)  # the rest would be cut anyway

    repr_bytearray = repr_bytes


def brief(value: object, length: int = BRIEF_LENGTH) -> str:
    """A repr that never raises, cut to `length` for an object, and five times that in all."""
    shortener = _Repr()
    shortener.maxstring = length
    shortener.maxother = length
    try:
        return shortener.repr(value)[: 5 * length]
    except Exception:
        return f"<{type(value).__qualname__}>"


def check_name(name: object, what: str = "name") -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {brief(name)}")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(
            f"{what} {brief(name)} is too long; use {MAX_NAME_LENGTH} characters or less"
        )
    return str.__str__(name)  # a StrEnum's member becomes its plain value


def check_int(value: object, what: str, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an int, not {brief(value)}")
    if int(value) < minimum:
        raise ValueError(f"{what} must be {minimum} or more, not {value}")
    return int(value)


def as_whole(value: Any) -> int | None:
    """The whole number that an int, a float, or a one-element array or tensor holds."""
    if type(value) is int:
        return value
    if getattr(value, "shape", None) is not None and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        return None
    return int(value)


def check_step(step: object) -> int:
    whole = as_whole(step)
    return check_int(step if whole is None else whole, "the step", -(2**63))


def as_seconds(value: object, what: str, advice: str) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{what}={brief(value)} is no duration; {advice}")
    return float(seconds)


def check_duration(value: Duration, what: str, alternative: str = "") -> int:
    """The duration in nanoseconds. `alternative` ends the error's advice."""
    advice = f"use a timedelta or seconds, from 1 ms up{alternative}"
    seconds = as_seconds(value, what, advice)
    if not 0.001 <= seconds < math.inf:
        raise ValueError(f"{what}={value!r} is out of range; {advice}")
    return round(seconds * 1e9)


def check_timeout(value: object, what: str = "timeout") -> float | None:
    if value is None:
        return None
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{what} must be seconds, or None for no limit, not {brief(value)}")
    if not float(value) >= 0:
        raise ValueError(f"{what} must be 0 seconds or more, not {value}")
    return float(value)


def check_path(path: StrPath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, as a str or a Path, not {brief(path)}")
    return Path(path).expanduser()


def require(module: str, extra: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{module} is missing; install asyncmon's {extra!r} extra") from error
