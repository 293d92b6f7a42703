"""A report's contents as tables of text, for the terminal and the page alike."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import PurePath

from asyncmon import Summary
from asyncmon._metrics.aggregation import SECONDS
from asyncmon.cli._report.incidents import TABLED_EVENTS, Run, Stall
from asyncmon.cli._report.report import Report
from asyncmon.cli._report.series import Row
from asyncmon.cli._text import (
    NOTHING,
    QUANTILES,
    Cell,
    Grid,
    Marked,
    counted,
    local_time,
    number,
    setting,
)

BLOCKS, ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=+*#"
_TREND_WIDTH = 12


def overview(report: Report) -> list[str]:
    facts = [counted(report.count, "event")]
    if report.first_ns <= report.last_ns:
        facts.append(f"from {local_time(int(report.first_ns))}")
        if 0 < (span := report.last_ns - report.first_ns) < 2**63:
            facts[-1] += f" for {number(span / 1e9, 's')}"
    if report.first_step <= report.last_step:
        facts.append(f"steps {report.first_step:,} to {report.last_step:,}")
    if ranks := report.ranks():
        facts.append(f"windows of {counted(len(ranks), 'rank')}")
    return facts


def series_grid(title: str, rows: Sequence[Row], blocks: str = BLOCKS) -> Grid:
    def measure(read: Callable[[Row], float]) -> Callable[[Row], Cell]:
        return lambda row: number(read(row), row.unit)

    def quantile(q: float) -> Callable[[Row], Cell]:
        return measure(lambda row: row.summary.quantile(q))

    columns: dict[str, Callable[[Row], Cell]] = {
        title: series_title,
        "count": lambda row: f"{row.summary.count:,}",
        "nan/inf": lambda row: _alarm(row.summary.nonfinite),
        "mean": measure(lambda row: row.summary.mean),
        "min": measure(lambda row: row.summary.min),
        **{name: quantile(q) for name, q in QUANTILES.items()},
        "max": measure(lambda row: row.summary.max),
        "last": measure(lambda row: row.last),
        "slowest": lambda row: NOTHING if row.slowest_rank is None else f"rank {row.slowest_rank}",
        "trend": lambda row: Marked(_sparkline(row, blocks), "trend"),
    }
    if not any(row.summary.nonfinite for row in rows):
        del columns["nan/inf"]
    if all(row.slowest_rank is None for row in rows):
        del columns["slowest"]
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    spare = ("min", "p90", "max", "last", "slowest", "p50", "trend")
    return Grid(title, list(columns), cells, spare=spare)


def series_title(row: Row) -> str:
    notes = [row.unit] if row.unit and row.unit not in SECONDS else []
    notes += ["merged"] * row.merged
    return f"{row.title} ({', '.join(notes)})" if notes else row.title


def _alarm(count: int) -> Cell:
    return Marked(f"{count:,}", "bad") if count else NOTHING


def _sparkline(row: Row, blocks: str) -> str:
    """The means of equal runs of points, from the lowest to the highest. `!` marks NaN."""
    slots = min(len(row.points), _TREND_WIDTH)
    edges = [len(row.points) * slot // slots for slot in range(slots + 1)]
    means = [
        _mean([point.summary for point in row.points[start:end]])
        for start, end in itertools.pairwise(edges)
    ]
    finite = [mean / 2 for mean in means if math.isfinite(mean)]  # halves, so no range overflows
    low, high = min(finite, default=0), max(finite, default=0)

    def block(mean: float) -> str:
        if not math.isfinite(mean):
            return "!"
        share = 0.4 if math.isclose(low, high) else (mean / 2 - low) / (high - low)
        return blocks[round(share * (len(blocks) - 1))]

    return "".join(map(block, means))


def _mean(summaries: list[Summary]) -> float:
    weight = sum(each.weight for each in summaries)
    if not weight or any(each.nonfinite for each in summaries):
        return math.nan
    return sum(each.mean * (each.weight / weight) for each in summaries if each.weight)


def events_grid(counts: Sequence[tuple[str, int]]) -> Grid:
    return Grid("Events", ["Events", "count"], [[name, f"{count:,}"] for name, count in counts])


def runs_grid(runs: Sequence[Run]) -> Grid:
    columns = ["Benchmarks", "calls", "calls/s", "mean", *QUANTILES, "outcome", "warnings"]
    rows = [
        [
            run_title(run),
            f"{run.latency.count:,}",
            number(run.throughput),
            number(run.latency.mean, "s"),
            *(number(run.latency.quantile(q), "s") for q in QUANTILES.values()),
            _outcome(run),
            ", ".join(run.warnings),
        ]
        for run in runs
    ]
    spare = "p90", "mean", "warnings", "calls"
    return Grid("Benchmarks", columns, rows, words=["outcome", "warnings"], spare=spare)


def run_title(run: Run) -> str:
    if run.parameter is not None and run.value is not None:
        return f"{run.name} {setting(run.parameter, run.value)}"
    load = {"callers": run.callers, "rate": run.offered_rate}
    return " ".join([run.name, *(setting(key, value) for key, value in load.items() if value)])


def _outcome(run: Run) -> Cell:
    if run.status != "ok":
        return Marked(f"{run.status}: {run.error}" if run.error else run.status, "bad")
    return Marked("overloaded", "bad") if run.overloaded else "ok"


def stalls_grid(stalls: Sequence[Stall]) -> Grid:
    rows = [
        [
            stall_title(stall),
            f"{stall.count:,}",
            _alarm(stall.unended),
            ("over " if stall.unended else "") + number(stall.longest, "s"),
            f"{PurePath(stall.file).name}:{stall.line}" if stall.file else NOTHING,
        ]
        for stall in stalls
    ]
    return Grid("Stalls", ["Stalls", "count", "not ended", "longest", "at"], rows, words=["at"])


def stall_title(stall: Stall) -> str:
    return "(event loop blocked)" if stall.timer is None else stall.timer


def losses_grid(report: Report) -> Grid:
    rows = [
        [handler, _alarm(counts["dropped"]), _alarm(counts["failed"])]
        for handler, counts in sorted(report.losses.items())
    ]
    return Grid("Drops", ["Drops", "dropped", "failed"], rows)


def other_events(report: Report) -> list[tuple[str, int]]:
    """The most frequent first, without those that have a table of their own."""
    counts = [item for item in report.events.items() if item[0] not in TABLED_EVENTS]
    return sorted(counts, key=lambda item: (-item[1], item[0]))
