"""Numbers, times and tables in the words that the terminal and the page share."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, NamedTuple

from asyncmon._text.values import format_value

NOTHING = "-"
SECONDS = ("s", "seconds")

number = printable = format_value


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


def exact(value: float) -> str:
    """A setting. Seeds that differ in their last digit must not look alike."""
    return str(int(value)) if value % 1 == 0 and abs(value) < 2**64 else number(value)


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
