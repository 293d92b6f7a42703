"""Numbers and names as people read them."""

import math
import re
from collections.abc import Iterable, Sequence

SECONDS = ("s", "seconds")  # the ways to spell that unit

# Controls, line separators, lone surrogates, and the marks that reorder text.
_UNPRINTABLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]"
)
_TIME_UNITS = ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))
_BYTE_UNITS = ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B"))
_DIGITS = re.compile(r"\d+")
_MOST_LISTED = 6


def printable(text: str) -> str:
    """With each newline, escape code or other control spelled as an escape."""
    return _UNPRINTABLE.sub(lambda found: repr(found[0])[1:-1], text)


def format_value(value: float | str | None, unit: str | None = None) -> str:
    """A value as reports show it.

    A number gets about four digits, and seconds ("s") and bytes ("By") the unit that suits them.
    None and NaN are "-". In text, whatever would steer a terminal is spelled as an escape.
    """
    if isinstance(value, str):
        return printable(value)
    if value is None or math.isnan(value):
        return "-"
    if unit in SECONDS and 0 < abs(value) < 1e9:
        return _scaled(value, _TIME_UNITS)
    if unit == "By" and 1024 <= abs(value) < 2**50:
        return _scaled(value, _BYTE_UNITS)
    if 999.95 <= abs(value) < 9_999_999.5:
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    size, name = next((unit for unit in units if abs(value) >= unit[0] * 0.9995), units[-1])
    scaled = value / size
    return f"{scaled:.{2 if abs(scaled) < 9.995 else 1 if abs(scaled) < 99.95 else 0}f} {name}"


def duration(seconds: float) -> str:
    return format_value(seconds, "s")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(items: Iterable[object]) -> str:
    """Such as "1, 2 and 3". A long list is cut."""
    words = list(map(str, items))
    if len(words) > _MOST_LISTED:
        words[_MOST_LISTED - 1 :] = [f"{len(words) - _MOST_LISTED + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def as_people_count(key: object) -> str:
    """A sort key that puts `layer2` before `layer10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), str(key))


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first column holds names and the others figures."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
