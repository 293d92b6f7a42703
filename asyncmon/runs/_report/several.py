"""The reports of several runs, side by side."""

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Any

from asyncmon.runs._report.rows import Plain

_SHORT_ID = 8
_MOST_LOGS = 8


def gathered(reports: Sequence[Plain], key: str) -> list[Plain]:
    """The rows of all the reports under `key`. If there are several, each names its `run`."""
    if len(reports) == 1:
        return list(reports[0][key])
    return [row | {"run": report["name"]} for report in reports for row in report[key]]


def event_counts(reports: Sequence[Plain]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update(report["events"])
    return dict(counts)


def as_one(reports: Sequence[Plain]) -> Plain:
    """One JSON object. The keys that describe logs cover all runs, and `runs` has the rest."""
    if len(reports) == 1:
        return reports[0]

    def known(key: str) -> list[int]:
        return [report[key] for report in reports if report[key] is not None]

    def once_each(key: str) -> list[str]:
        return list(dict.fromkeys(item for report in reports for item in report[key]))

    whole: dict[str, Any] = {
        "format": reports[0]["format"],
        "version": reports[0]["version"],
        "logs": once_each("logs"),
        "count": sum(known("count")),
        "first_ns": min(known("first_ns"), default=None),
        "first_step": min(known("first_step"), default=None),
        "last_ns": max(known("last_ns"), default=None),
        "last_step": max(known("last_step"), default=None),
    }
    for key in ("stats", "fields", "benchmarks", "stalls", "drops"):
        whole[key] = gathered(reports, key)
    whole["events"] = event_counts(reports)
    whole["warnings"] = once_each("warnings")
    shared = whole.keys() - {"logs"}
    whole["runs"] = [{key: run[key] for key in run if key not in shared} for run in reports]
    return whole


def tell_apart(reports: Sequence[Plain]) -> None:
    """Add its id to the name of each run that has a namesake, and say where its logs are."""
    names = Counter(report["name"] for report in reports)
    ids = [report["id"] or "" for report in reports]
    for report in reports:
        if names[report["name"]] > 1:
            report["name"] += f" ({_short_id(report['id'], ids)})"
            report["warnings"].append(_whereabouts(report))


def _short_id(run_id: str | None, all_ids: list[str]) -> str:
    if run_id is None:
        return "no id"
    short = run_id[:_SHORT_ID]
    is_enough = sum(other.startswith(short) for other in all_ids) == 1
    return short if is_enough else run_id


def _whereabouts(report: Plain) -> str:
    """The command that shows this run alone. Runs of one name may share a folder."""
    logs = report["logs"]
    command = f"asyncmon report {shlex.join(logs[:_MOST_LOGS])}"
    if len(logs) > _MOST_LOGS:
        command += " ... (--json lists all, under runs)"
    return f"{report['name']} is a run of its own. To see it alone: {command}"
