"""Reports, as `Run.to_dict` gives them, as tables of text for the terminal and the page alike."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any

from asyncmon._events.names import BENCH_EVENTS, LOSS_EVENTS, RUN_END, RUN_START, WATCHDOG_EVENTS
from asyncmon._summary.summary import QUANTILES
from asyncmon._text.tables import (
    NOTHING,
    SECONDS,
    Cell,
    Grid,
    Marked,
    counted,
    local_time,
    number,
    setting,
)

Plain = dict[str, Any]

BLOCKS, ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.-=+*#"
_TREND_WIDTH = 12
_RESOURCES = ("process/", "gpu/")
_TOLD_ELSEWHERE = {*BENCH_EVENTS, *WATCHDOG_EVENTS, *LOSS_EVENTS, RUN_START, RUN_END}


def gathered(reports: Sequence[Plain], key: str) -> list[Plain]:
    """The rows of all the reports under `key`. If there are several, each names its `run`."""
    if len(reports) == 1:
        return list(reports[0][key])
    return [row | {"run": report["name"]} for report in reports for row in report[key]]


def overview(report: Plain) -> list[str]:
    facts = [counted(report["count"], "event")]
    if report["first_ns"] is not None:
        facts.append(f"from {local_time(report['first_ns'])}")
        if span := report["last_ns"] - report["first_ns"]:
            facts[-1] += f" for {number(span / 1e9, 's')}"
    if report["first_step"] is not None:
        facts.append(f"steps {report['first_step']:,} to {report['last_step']:,}")
    if ranks := {rank for row in report["stats"] for rank in row["ranks"]}:
        facts.append(counted(len(ranks), "rank"))
    if report["abandoned"]:
        facts.append(f"less {counted(report['abandoned'], 'replaced window')}")
    return facts


def config_grid(reports: Sequence[Plain]) -> Grid:
    """One run's settings, or those in which several runs differ."""
    settings = [report["settings"] for report in reports]
    keys = dict.fromkeys(key for each in settings for key in each)
    rows = [[key, *(each.get(key, NOTHING) for each in settings)] for key in keys]
    if len(reports) == 1:
        return Grid("Config", ["Config", "value"], rows, words=["value"])
    names = [report["name"] for report in reports]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return Grid("Config differences", ["Config differences", *names], differing, words=names)


def time_grid(report: Plain, named: bool) -> Grid:
    title = f"Time in {report['name']}" if named else "Time"
    rows = [
        [
            "  " * (len(each["path"]) - 1) + each["path"][-1],
            number(each["total"], "s"),
            NOTHING if each["share"] is None else f"{each['share']:.0%}",
            number(each["self_time"], "s"),
            NOTHING if each["concurrency"] is None else f"{each['concurrency']:.1f}",
            f"{each['count']:,}",
        ]
        for each in report["breakdown"]
    ]
    columns = [title, "total", "share", "self", "at once", "count"]
    return Grid(title, columns, rows, spare=["count"])


def series_sections(reports: Sequence[Plain]) -> dict[str, list[Plain]]:
    """The rows of each table of series. Those of one series in several runs are neighbours."""
    fields = [
        each | {"fields": [row for row in each["fields"] if row["name"] not in each["settings"]]}
        for each in reports
    ]
    stats = gathered(reports, "stats")
    sections = {
        "Stats": [row for row in stats if not row["name"].startswith(_RESOURCES)],
        "Resources": [row for row in stats if row["name"].startswith(_RESOURCES)],
        "Fields": gathered(fields, "fields"),
    }
    return {title: [*itertools.chain(*alike(rows))] for title, rows in sections.items()}


def alike(rows: Sequence[Plain]) -> list[list[Plain]]:
    """Each series' rows, one for each run that has it."""
    groups: dict[object, list[Plain]] = {}
    for row in rows:
        groups.setdefault((row["name"], *row["labels"].items()), []).append(row)
    return list(groups.values())


def series_grid(title: str, rows: Sequence[Plain], blocks: str = BLOCKS) -> Grid:
    def measure(name: str) -> Callable[[Plain], Cell]:
        return lambda row: number(row[name], row["unit"])

    def total(row: Plain) -> Cell:
        adds_up = row["kind"] == "timer" or "rate_trend" in row
        return number(row["sum"], row["unit"]) if adds_up else NOTHING

    def rate(row: Plain) -> Cell:
        has_rate = "rate_trend" in row and row["rate"] is not None
        return f"{number(row['rate'], row['unit'])}/s" if has_rate else NOTHING

    def slowest(row: Plain) -> Cell:
        return NOTHING if row["slowest_rank"] is None else f"rank {row['slowest_rank']}"

    columns: dict[str, Callable[[Plain], Cell]] = {
        title: series_title,
        "run": lambda row: row.get("run", NOTHING),
        "count": lambda row: NOTHING if row["kind"] == "gauge" else f"{row['count']:,}",
        "nan/inf": lambda row: _alarm(row["nonfinite"]),
        **{name: measure(name) for name in ("mean", "min", *QUANTILES, "max", "last")},
        "total": total,
        "rate": rate,
        "slowest": slowest,
        "trend": lambda row: Marked(_sparkline(row, blocks), "trend"),
    }
    for name in ("run", "nan/inf", "total", "rate", "slowest"):
        if all(columns[name](row) == NOTHING for row in rows):
            del columns[name]
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    spare = ("min", "p90", "max", "last", "slowest", "p50", "p99", "trend", "total")
    return Grid(title, list(columns), cells, words=["run"], spare=spare)


def series_title(row: Plain) -> str:
    labels = ", ".join(f"{key}={value}" for key, value in row["labels"].items())
    title = f"{row['name']} {{{labels}}}" if labels else row["name"]
    notes = [row["unit"]] if row["unit"] and row["unit"] not in (*SECONDS, "By") else []
    notes += ["merged"] * row["merged"]
    if row["series"] > max(len(row["ranks"]), 1):  # more than one for each rank
        notes.append(f"{row['series']:,} series")
    return f"{title} ({', '.join(notes)})" if notes else str(title)


def trend_of(row: Plain) -> list[list[Any]]:
    """A counter's rate, and any other series' mean."""
    return list(row["rate_trend" if "rate_trend" in row else "trend"])


def _alarm(count: int) -> Cell:
    return Marked(f"{count:,}", "bad") if count else NOTHING


def _sparkline(row: Plain, blocks: str) -> str:
    """The means of equal runs of points, from the lowest to the highest. `!` marks NaN."""
    points, bad = trend_of(row), set(row["nonfinite_at"])
    # Halves, so that no range overflows.
    halves = [math.nan if value is None or at in bad else value / 2 for at, value in points]
    slots = min(len(points), _TREND_WIDTH)
    edges = [len(points) * slot // slots for slot in range(slots + 1)]
    means = [sum(x / (b - a) for x in halves[a:b]) for a, b in itertools.pairwise(edges)]
    finite = list(filter(math.isfinite, means))
    low, high = min(finite, default=0), max(finite, default=0)

    def block(mean: float) -> str:
        if not math.isfinite(mean):
            return "!"
        share = 0.4 if math.isclose(low, high, rel_tol=1e-6) else (mean - low) / (high - low)
        return blocks[round(share * (len(blocks) - 1))]

    return "".join(map(block, means))


def event_counts(reports: Sequence[Plain]) -> dict[str, int]:
    counts: dict[str, int] = {}
    for name, count in (item for report in reports for item in report["events"].items()):
        counts[name] = counts.get(name, 0) + count
    return counts


def events_grid(reports: Sequence[Plain]) -> Grid:
    """The most frequent first, without those that have a table of their own."""
    counts = [item for item in event_counts(reports).items() if item[0] not in _TOLD_ELSEWHERE]
    counts.sort(key=lambda item: (-item[1], item[0]))
    return Grid("Events", ["Events", "count"], [[name, f"{count:,}"] for name, count in counts])


def benchmarks_grid(runs: Sequence[Plain]) -> Grid:
    columns = ["Benchmarks", "calls", "calls/s", "mean", *QUANTILES, "outcome", "warnings"]
    rows = [
        [
            benchmark_title(run),
            f"{run['latency']['count']:,}",
            number(run["throughput"]),
            *(number(run["latency"][name], "s") for name in ("mean", *QUANTILES)),
            _outcome(run),
            ", ".join(run["warnings"]),
        ]
        for run in runs
    ]
    spare = "p90", "mean", "warnings", "calls"
    return Grid("Benchmarks", columns, rows, words=["outcome", "warnings"], spare=spare)


def benchmark_title(run: Plain) -> str:
    if run["parameter"] is not None and run["value"] is not None:
        return f"{run['name']} {setting(run['parameter'], run['value'])}"
    load = {"callers": run["callers"], "rate": run["offered_rate"]}
    return " ".join([run["name"], *(setting(key, value) for key, value in load.items() if value)])


def _outcome(run: Plain) -> Cell:
    if run["status"] != "ok":
        return Marked(f"{run['status']}: {run['error']}" if run["error"] else run["status"], "bad")
    return Marked("overloaded", "bad") if run["overloaded"] else "ok"


def stalls_grid(stalls: Sequence[Plain]) -> Grid:
    rows = [
        [
            stall_title(stall),
            f"{stall['count']:,}",
            _alarm(stall["unended"]),
            ("over " if stall["unended"] else "") + number(stall["longest"], "s"),
            f"{PurePath(stall['file']).name}:{stall['line']}" if stall["file"] else NOTHING,
        ]
        for stall in stalls
    ]
    return Grid("Stalls", ["Stalls", "count", "not ended", "longest", "at"], rows, words=["at"])


def stall_title(stall: Plain) -> str:
    return _with_run("(event loop blocked)" if stall["timer"] is None else stall["timer"], stall)


def drops_grid(drops: Sequence[Plain]) -> Grid:
    rows = [
        [_with_run(each["handler"], each), _alarm(each["dropped"]), _alarm(each["failed"])]
        for each in drops
    ]
    return Grid("Drops", ["Drops", "dropped", "failed"], rows)


def _with_run(title: str, row: Plain) -> str:
    return f"{title} in {row['run']}" if "run" in row else title
