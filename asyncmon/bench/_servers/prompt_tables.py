"""Prompts in a table: CSV, with any of the usual separators."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from asyncmon._text.values import listed
from asyncmon.bench._servers.prompt_entries import PROMPT_KEYS, TEXT_KEYS, plain_name

_SUFFIXES = (".csv", ".tsv")
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is part of the prompt.
_MOST_TITLE_LINES = 20
_LONGEST_HEADER = 10_000  # characters
_LONGEST_CELL = 2**31 - 1
_TOTAL = re.compile(r"(?:(?:grand )?totals?|sum):?", re.IGNORECASE)
_BARE_NAMES = re.compile(r'"?\w+"?(?:[,;\t|]"?\w+"?)+')


class _Header(NamedTuple):
    line: int
    separator: str
    names: list[str]


def is_table(text: str, where: str) -> bool:
    """By its name, or by a first line that can only be a header."""
    if where.lower().endswith(_SUFFIXES):
        return True
    first_line = text[:_LONGEST_HEADER].partition("\n")[0]
    return bool(_BARE_NAMES.fullmatch(first_line) and _header_in([first_line]))


def table_entries(text: str, where: str) -> list[tuple[str, Any]]:
    """Each row as an object, after the words for its place."""
    if not text.strip():
        return []
    *lines, _ = f"{text}\n".split("\n", _MOST_TITLE_LINES)
    header = _header_in(lines)
    if header is None:
        raise ValueError(
            f"{where} is read as CSV, and no column is named one of {listed(TEXT_KEYS)}: it "
            f"begins with {lines[0]!r:.60}; put such a header first, as a title with a separator "
            "may be taken for it, or name the file .txt if each line is a prompt"
        )
    entries = []
    with _long_cells():
        for line, cells in _rows(text, header, where):
            if any(cells[len(header.names) :]):
                raise ValueError(
                    f"{where}, line {line}: it has more cells than the header; put a prompt "
                    f"that has {header.separator!r} in double quotes"
                )
            if any(cells) and list(map(plain_name, cells)) != header.names:  # as files are joined
                entries.append((f"line {line}", _entry(header.names, cells)))
    if len(entries) > 1 and _is_total(entries[-1][1]):
        raise ValueError(
            f"{where}, {entries[-1][0]}: it looks like a row of totals; delete it, or move it up "
            "if it is a prompt"
        )
    return entries


def _is_total(entry: dict[str, Any]) -> bool:
    """A spreadsheet's last row, whose sums would become the limits of a request."""
    prompts = (entry.get(name, "") for name in TEXT_KEYS)
    return len(entry) > 1 and any(map(_TOTAL.fullmatch, prompts))


def _header_in(lines: list[str]) -> _Header | None:
    """The first line that names a column of prompts. Only a title may be above it."""
    above: dict[str, tuple[str, int]] = {}  # by separator, the first line of cells and how many
    for number, line in enumerate(lines, 1):
        for separator in (_NO_SEPARATOR, *_SEPARATORS):
            reader = csv.reader(
                [line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=True
            )
            header = _Header(number, separator, list(map(plain_name, next(reader))))
            if any(name in PROMPT_KEYS for name in header.names):
                is_sure = separator not in above or _is_title(*above[separator], line, header)
                return header if is_sure else None
            if sum(map(bool, header.names)) > 1:
                above.setdefault(separator, (line, len(header.names)))
    return None


def _is_title(first: str, width: int, line: str, header: _Header) -> bool:
    """Whether `first` is surely no other header, of which `line` would be a row."""
    is_wider = len(header.names) > width
    if "prompt" in header.names:
        spaced = f"{header.separator} "
        return is_wider or (spaced in first and spaced not in line)
    return is_wider and bool(_BARE_NAMES.fullmatch(line)) and not _BARE_NAMES.fullmatch(first)


def _rows(text: str, header: _Header, where: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row below the header, after the line at which it begins."""
    file = io.StringIO(text)
    for _ in range(header.line):
        file.readline()
    reader = csv.reader(file, delimiter=header.separator, skipinitialspace=True, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, [cell.strip() for cell in cells]
            line = header.line + reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f"{where}, line {line}: its quotes are not those of CSV; put the whole cell in "
            'double quotes, and write each " inside it as ""'
        ) from None


def _entry(names: list[str], cells: list[str]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        if cell:
            entry.setdefault(name, cell)
    for name in PROMPT_KEYS:
        if name in entry and name not in TEXT_KEYS:
            with suppress(ValueError, RecursionError):  # Then it is refused as no list of turns.
                entry[name] = json.loads(entry[name])
    return entry


@contextmanager
def _long_cells() -> Iterator[None]:
    """csv's own limit, which is for the whole process, is below a long prompt's size."""
    before = csv.field_size_limit(_LONGEST_CELL)
    try:
        yield
    finally:
        csv.field_size_limit(before)
