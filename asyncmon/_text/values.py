"""Numbers and names as people read them."""

import math
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import PurePath

NOTHING = "-"  # in the place of a figure that does not exist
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
        return NOTHING
    if unit in SECONDS and 0 < abs(value) < 1e9:
        return _scaled(value, _TIME_UNITS)
    if unit == "By" and 1024 <= abs(value) < 2**50:
        return _scaled(value, _BYTE_UNITS)
    if 999.95 <= abs(value) < 9_999_999.5:
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    """Three digits, in the largest unit of which it makes at least one when it is rounded."""
    fitting = ((size, name) for size, name in units if abs(value) >= size * 0.9995)
    size, name = next(fitting, units[-1])
    scaled = value / size
    if abs(scaled) < 9.995:
        return f"{scaled:.2f} {name}"
    if abs(scaled) < 99.95:
        return f"{scaled:.1f} {name}"
    return f"{scaled:.0f} {name}"


def duration(seconds: float | None) -> str:
    return format_value(seconds, "s")


def signed_duration(seconds: float) -> str:
    """A change, such as "+2.50 ms"."""
    if seconds >= 1e-9:
        return f"+{duration(seconds)}"
    if seconds <= -1e-9:
        return duration(seconds)
    return "0"


def memory(size: float | None) -> str:
    """Bytes in MB or GB, as benchmarks give them."""
    if not size:
        return NOTHING
    if size >= 1e9:
        return f"{format_value(size / 1e9)} GB"
    return f"{size / 1e6:.0f} MB"


def local_time(time_ns: int) -> str:
    try:
        return datetime.fromtimestamp(time_ns // 10**9).isoformat(" ")
    except (OSError, OverflowError, ValueError):
        return NOTHING


def exact(value: float) -> str:
    """A number with all its digits if it is whole, so that two seeds never look alike."""
    if value % 1 == 0 and abs(value) < 2**64:
        return str(int(value))
    return format_value(value)


def short_name(parameter: str) -> str:
    """What a benchmark's parameter is called in a table."""
    return "callers" if parameter == "num_calling_threads" else parameter


def setting(parameter: str, value: float | str) -> str:
    """Such as "callers=4", which tells one benchmark run of a series from the others."""
    if not isinstance(value, str):
        value = exact(value)
    return f"{short_name(parameter)}={value}"


def counted(count: int, noun: str) -> str:
    """Such as "1 rank" or "2 processes"."""
    if count != 1:
        noun += "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}"


def listed(items: Iterable[object]) -> str:
    """Such as "1, 2 and 3". A long list is cut."""
    words = list(map(str, items))
    if len(words) > _MOST_LISTED:
        kept = _MOST_LISTED - 1
        words[kept:] = [f"{len(words) - kept:,} more"]
    all_but_last = ", ".join(words[:-1])
    return " and ".join(filter(None, [all_but_last, *words[-1:]]))


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def file_and_line(file: str, line: int | None) -> str:
    """Such as "train.py:31"."""
    return f"{PurePath(file).name}:{line}"


def cut_to(text: str, longest: int) -> str:
    """Its first characters, with "..." after them if there were more."""
    return text if len(text) <= longest else text[:longest] + "..."


def as_people_count(key: object) -> str:
    """A sort key that puts `layer2` before `layer10`."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), str(key))
