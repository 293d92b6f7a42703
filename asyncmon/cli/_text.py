"""Numbers, times and tables in the words that the terminal and the page share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from asyncmon._metrics.aggregation import SECONDS

QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}
NOTHING = "-"

_TIME_UNITS = ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"), (1e-6, "us"), (1e-9, "ns"))


class Marked(NamedTuple):
    """A cell that stands out."""

    text: str
    tone: Literal["good", "bad", "trend"]


Cell = str | Marked


@dataclass(frozen=True)
class Grid:
    """A table of plain text. The first column names each row."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    words: Sequence[str] = ()
    """Further columns that hold words, which may wrap. A number never does."""
    spare: Sequence[str] = ()
    """The columns to leave out, in this order, where there is no room."""


def text_of(cell: Cell) -> str:
    return cell if isinstance(cell, str) else cell.text


def number(value: float | None, unit: str | None = None) -> str:
    """About four digits. Seconds get the unit of time that suits them."""
    if value is None or math.isnan(value):
        return NOTHING
    if unit in SECONDS and 0 < abs(value) < 1e9:
        return _duration(value)
    if 999.95 <= abs(value) < 9_999_999.5:
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def exact(value: float) -> str:
    """A setting. Seeds that differ in their last digit must not look alike."""
    return str(int(value)) if value % 1 == 0 and abs(value) < 2**64 else number(value)


def _duration(seconds: float) -> str:
    size, name = next(
        (unit for unit in _TIME_UNITS if abs(seconds) >= unit[0] * 0.9995), _TIME_UNITS[-1]
    )
    scaled = seconds / size
    return f"{scaled:.{2 if abs(scaled) < 9.995 else 1 if abs(scaled) < 99.95 else 0}f} {name}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def short_name(parameter: str) -> str:
    return "callers" if parameter == "num_calling_threads" else parameter


def setting(parameter: str, value: float | str) -> str:
    """What tells one run of a series from the others."""
    return f"{short_name(parameter)}={value if isinstance(value, str) else exact(value)}"


def local_time(time_ns: int) -> str:
    try:
        return datetime.fromtimestamp(time_ns // 10**9).isoformat(" ")
    except (OSError, OverflowError, ValueError):
        return NOTHING
