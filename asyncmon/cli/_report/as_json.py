"""Reports as strict JSON, in the form that docs/command-line.md describes."""

import json
from collections.abc import Sequence

from asyncmon.runs._report import tables
from asyncmon.runs._report.tables import Plain


def as_json(reports: Sequence[Plain]) -> str:
    return json.dumps(reports[0] if len(reports) == 1 else _together(reports), allow_nan=False)


def _together(reports: Sequence[Plain]) -> Plain:
    """The keys that describe logs cover all runs, and `runs` has the rest for each."""

    def known(key: str) -> list[int]:
        return [report[key] for report in reports if report[key] is not None]

    def listed(key: str) -> list[str]:
        return list(dict.fromkeys(item for report in reports for item in report[key]))

    whole = {
        "format": reports[0]["format"],
        "version": reports[0]["version"],
        "logs": listed("logs"),
        "count": sum(known("count")),
        **{key: min(known(key), default=None) for key in ("first_ns", "first_step")},
        **{key: max(known(key), default=None) for key in ("last_ns", "last_step")},
        **{
            key: tables.gathered(reports, key)
            for key in ("stats", "fields", "benchmarks", "stalls", "drops")
        },
        "events": tables.event_counts(reports),
        "warnings": listed("warnings"),
    }
    shared = whole.keys() - {"logs"}
    runs = [{key: each[key] for key in each if key not in shared} for each in reports]
    return whole | {"runs": runs}
