"""The table of a report's stats or fields, with a row for each series."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from asyncmon._summary.summary import QUANTILES
from asyncmon._text.sections import Marked, TableCell, TextTable
from asyncmon._text.values import NOTHING, SECONDS, format_value
from asyncmon.runs._report.rows import Plain

_FIGURES = ("mean", "min", *QUANTILES, "max", "last")
_COLUMNS = ("run", "count", "nan/inf", *_FIGURES, "total", "rate", "slowest", "trend")
_ONLY_IF_USED = ("run", "nan/inf", "total", "rate", "slowest")
_SPARE = ("min", "p90", "max", "last", "slowest", "p50", "p99", "trend", "total")
_BLOCKS = "▁▂▃▄▅▆▇█"
_TREND_WIDTH = 12


def series_table(title: str, rows: Sequence[Plain]) -> TextTable:
    """The rows of one series in several runs become neighbours."""
    rows = list(itertools.chain.from_iterable(by_series(rows)))
    all_cells = [_cells(row) for row in rows]
    used = {name for cells in all_cells for name in cells}
    columns = [name for name in _COLUMNS if name in used or name not in _ONLY_IF_USED]
    lines = []
    for row, cells in zip(rows, all_cells, strict=True):
        lines.append([series_title(row), *(cells.get(name, NOTHING) for name in columns)])
    return TextTable(title, columns, lines, words=["run"], spare=_SPARE, most_rows=None)


def by_series(rows: Sequence[Plain]) -> list[list[Plain]]:
    """Each series' rows, one for each run that has it."""
    groups: dict[object, list[Plain]] = {}
    for row in rows:
        groups.setdefault((row["name"], *row["labels"].items()), []).append(row)
    return list(groups.values())


def series_title(row: Plain) -> str:
    """Such as "loss {split=eval} (merged)"."""
    title: str = row["name"]
    if row["labels"]:
        labels = ", ".join(f"{key}={value}" for key, value in row["labels"].items())
        title += f" {{{labels}}}"
    notes = []
    if row["unit"] and row["unit"] not in (*SECONDS, "By"):  # those show in the figures
        notes.append(row["unit"])
    if row["merged"]:
        notes.append("merged")
    if row["series"] > max(len(row["ranks"]), 1):  # more than one for each rank
        notes.append(f"{row['series']:,} series")
    if notes:
        title += f" ({', '.join(notes)})"
    return title


def has_rate(row: Plain) -> bool:
    return "rate_trend" in row


def trend_of(row: Plain) -> list[list[Any]]:
    """A counter's rate, and any other series' mean."""
    return list(row["rate_trend"] if has_rate(row) else row["trend"])


def alarm(count: int) -> TableCell:
    """A count that ought to be zero."""
    return Marked(f"{count:,}", "bad") if count else NOTHING


def _cells(row: Plain) -> dict[str, TableCell]:
    """The cells that this series has something for, by their columns."""
    unit = row["unit"]
    cells: dict[str, TableCell] = {name: format_value(row[name], unit) for name in _FIGURES}
    cells["trend"] = Marked(_sparkline(row), "trend")
    if "run" in row:
        cells["run"] = row["run"]
    if row["kind"] != "gauge":
        cells["count"] = f"{row['count']:,}"
    if row["nonfinite"]:
        cells["nan/inf"] = alarm(row["nonfinite"])
    adds_up = row["kind"] == "timer" or has_rate(row)
    if adds_up and row["sum"] is not None:
        cells["total"] = format_value(row["sum"], unit)
    if has_rate(row) and row["rate"] is not None:
        cells["rate"] = f"{format_value(row['rate'], unit)}/s"
    if row["slowest_rank"] is not None:
        cells["slowest"] = f"rank {row['slowest_rank']}"
    return cells


def _sparkline(row: Plain) -> str:
    """The means of equal runs of points, from the lowest to the highest. `!` marks NaN."""
    nonfinite_at = set(row["nonfinite_at"])
    halves = []  # so that no range overflows
    for at, value in trend_of(row):
        is_bad = value is None or at in nonfinite_at
        halves.append(math.nan if is_bad else value / 2)
    if not halves:
        return ""
    slots = min(len(halves), _TREND_WIDTH)
    edges = [len(halves) * slot // slots for slot in range(slots + 1)]
    means = []
    for start, end in itertools.pairwise(edges):
        means.append(sum(half / (end - start) for half in halves[start:end]))
    finite = list(filter(math.isfinite, means))
    low = min(finite, default=0)
    high = max(finite, default=0)
    return "".join(_block(mean, low, high) for mean in means)


def _block(mean: float, low: float, high: float) -> str:
    if not math.isfinite(mean):
        return "!"
    is_flat = math.isclose(low, high, rel_tol=1e-6)
    height = 0.4 if is_flat else (mean - low) / (high - low)
    return _BLOCKS[round(height * (len(_BLOCKS) - 1))]
