"""Option values as people type them."""

import math
import re
import time
from collections.abc import Callable
from datetime import datetime

from asyncmon.cli._errors import CommandError

_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_LONGEST_AGE = 1e12  # seconds, which reach back before any log
_NUMBER = r"(\d+\.?\d*(?:e[-+]?\d+)?|\.\d+)"
_DURATION = re.compile(rf"{_NUMBER} ?(?P<unit>{'|'.join(_SECONDS)})?")


def seconds(option: str, text: str) -> float:
    """A length of time, in seconds unless it has a unit."""
    if found := _DURATION.fullmatch(text.strip()):
        amount, unit = found.groups()
        value = float(amount) * _SECONDS[unit or "s"]
        if 0 < value < math.inf:
            return value
    raise CommandError(f"{option} {text!r} is no length of time; write 50ms, 2.5s or 10m")


def moment_ns(option: str, text: str) -> int:
    """An ISO 8601 time, local if it has no zone, or an age such as `10m`."""
    found = _DURATION.fullmatch(text.strip())
    if found and found["unit"]:
        age = min(seconds(option, text), _LONGEST_AGE)
        return time.time_ns() - round(age * 1e9)
    try:
        moment = datetime.fromisoformat(text.strip())
        return round(moment.timestamp() * 1e6) * 1000
    except (OSError, OverflowError, ValueError):
        raise CommandError(
            f"{option} {text!r} is no time; write 2026-03-01T14:30, or an age such as 10m"
        ) from None


def step_range(option: str, text: str) -> tuple[float, float]:
    """The first and the last step."""
    if found := re.fullmatch(r"(-?\d{1,19})?(:)?(-?\d{1,19})?", text.strip()):
        first, colon, last = found.groups()
        low = int(first) if first else -math.inf
        high = int(last) if last else math.inf
        if colon and low <= high:
            return low, high
        if first and not colon and not last:
            return low, low
    raise CommandError(f"{option} {text!r} is no range of steps; write 100:200, 100: or :200")


def percentage(option: str, text: str) -> float:
    """As a share of 1. The sign is required, since a bare 0.5 could mean either of two things."""
    if found := re.fullmatch(rf"{_NUMBER} ?%", text.strip()):
        return float(found[1]) / 100
    raise CommandError(f"{option} {text!r} is no percentage; write it with the sign, such as 5%")


def numbers(option: str, text: str, kind: Callable[[str], float]) -> float | list[float]:
    """One number above zero, or a list if there are commas."""
    try:
        values = [kind(part) for part in text.split(",")]
        are_positive = all(0 < value < math.inf for value in values)
    except ValueError:
        are_positive = False
    # 1,000 is a thousand to its writer, and 1,500 could be: only the first can be told.
    has_thousands = re.search(r",0\d", text)
    if has_thousands or not are_positive:
        wanted = "a whole number" if kind is int else "a number"
        raise CommandError(f"{option} {text!r} must be {wanted} above 0, or a list such as 1,2,4")
    return values if len(values) > 1 else values[0]
