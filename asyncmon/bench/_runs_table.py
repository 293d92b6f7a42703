"""Several benchmark runs as one table."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon._text.sections import TableCell, TextTable
from asyncmon._text.values import NOTHING, duration, exact, format_value, memory, short_name
from asyncmon.bench._stats import TIMES, ExecutionStats, time_cells

_STREAM_TIMES = ("ttft p50", "ttft p99", "tpot p50", "tpot p99")
_MARK = ""  # the heading of the last column
_COLUMNS = (
    *("runs", "calls/s", "goodput", "items/s", "tokens/s", "input/s", "errors"),
    *TIMES,
    *_STREAM_TIMES,
    *("memory", _MARK),
)
_SPARE = ("min", "p90", "max", "memory", "runs", "mean", "input/s", "tpot p50", "ttft p50", "p50")


class RunsRow(NamedTuple):
    label: str
    runs: Sequence[ExecutionStats]
    """Their figures are pooled."""
    mark: TableCell = ""
    """A last word, such as "best"."""


def runs_table(title: str, rows: Sequence[RunsRow]) -> TextTable:
    """It has the columns that any of its rows has a figure for."""
    all_cells = [_cells(row) for row in rows]
    columns = [name for name in _COLUMNS if any(cells.get(name) for cells in all_cells)]
    lines = []
    for row, cells in zip(rows, all_cells, strict=True):
        lines.append([row.label, *(cells.get(name, NOTHING) for name in columns)])
    return TextTable(title, columns, lines, spare=_SPARE, most_rows=None)


def table_by(
    parameter: str, runs: Sequence[ExecutionStats], marks: Sequence[TableCell]
) -> TextTable:
    """A row for each run, under its value of `parameter`."""
    rows = []
    for run, mark in zip(runs, marks, strict=True):
        value = getattr(run.benchmark_config, parameter)
        rows.append(RunsRow(exact(value), [run], mark))
    return runs_table(short_name(parameter), rows)


def pooled(runs: Sequence[ExecutionStats], part: str = "latency") -> Summary:
    return Summary.merge(getattr(run, part) for run in runs)


def _cells(row: RunsRow) -> dict[str, TableCell]:
    """The cells that these runs have something for, by their columns."""
    runs = row.runs
    cells: dict[str, TableCell] = dict(zip(TIMES, time_cells(pooled(runs)), strict=True))
    cells[_MARK] = row.mark
    cells["calls/s"] = format_value(_mean_rate(runs, "iters_per_second"))
    if len(runs) > 1:
        cells["runs"] = str(len(runs))
    if runs[0].objectives:
        cells["goodput"] = format_value(_mean_rate(runs, "goodput"))
    if items := _mean_rate(runs, "items_per_second"):
        cells["items/s"] = format_value(items)
    if tokens := _mean_rate(runs, "tokens_per_second"):
        cells["tokens/s"] = format_value(tokens)
    if inputs := _mean_rate(runs, "input_tokens_per_second"):
        cells["input/s"] = format_value(inputs)
    if errors := sum(run.num_errors for run in runs):
        cells["errors"] = f"{errors:,}"
    for column in _STREAM_TIMES:
        part, quantile = column.split()
        times = pooled(runs, part)
        if times.count:
            cells[column] = duration(times.quantile(QUANTILES[quantile]))
    if peak := max(run.peak_memory or 0 for run in runs):
        cells["memory"] = memory(peak)
    return cells


def _mean_rate(runs: Sequence[ExecutionStats], name: str) -> float:
    """Each run's rate of that name, weighed by the run's length."""
    amount = sum((getattr(run, name) or 0.0) * run.total_time_seconds for run in runs)
    seconds = sum(run.total_time_seconds for run in runs)
    return amount / (seconds or 1)
