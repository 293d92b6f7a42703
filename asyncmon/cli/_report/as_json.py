"""A report as strict JSON, in the form that docs/command-line.md describes."""

import json
from typing import Any

from asyncmon import Summary
from asyncmon.cli._report.incidents import Run, Stall
from asyncmon.cli._report.reading import Reader
from asyncmon.cli._report.series import Row
from asyncmon.cli._text import QUANTILES
from asyncmon.sinks._text import simplify


def as_json(reader: Reader) -> str:
    report = reader.report
    document = {
        "format": "asyncmon.report",
        "version": 1,
        "logs": [str(log.path) for log in reader.logs],
        "count": report.count,
        "first_ns": report.first_ns,
        "last_ns": report.last_ns,
        "first_step": report.first_step,
        "last_step": report.last_step,
        "stats": list(map(_series, report.stats())),
        "fields": list(map(_series, report.fields())),
        "events": report.events,
        "benchmarks": list(map(_run, report.runs())),
        "stalls": list(map(_stall, report.stalls())),
        "drops": [
            {"handler": handler, "dropped": counts["dropped"], "failed": counts["failed"]}
            for handler, counts in sorted(report.losses.items())
        ],
        "warnings": reader.notes(),
    }
    return json.dumps(simplify(document, nonfinite=lambda _: None), allow_nan=False)


def _measures(summary: Summary) -> dict[str, Any]:
    names = ("count", "nonfinite", "weight", "sum", "mean", "stddev", "min", "max")
    measures = {name: getattr(summary, name) for name in names}
    return measures | {name: summary.quantile(q) for name, q in QUANTILES.items()}


def _series(row: Row) -> dict[str, Any]:
    return {
        "name": row.name,
        "labels": row.labels,
        "unit": row.unit,
        **_measures(row.summary),
        "last": row.last,
        "merged": row.merged,
        "ranks": row.ranks,
        "slowest_rank": row.slowest_rank,
        "axis": row.axis,
        "trend": [[at, summary.mean] for at, summary in row.points],
    }


def _run(run: Run) -> dict[str, Any]:
    return vars(run) | {"latency": _measures(run.latency)}


def _stall(stall: Stall) -> dict[str, Any]:
    names = ("timer", "file", "line", "count", "unended", "longest", "latest")
    return {name: getattr(stall, name) for name in names}
