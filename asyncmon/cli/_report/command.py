"""The options of `asyncmon report`."""

import enum
import math
import shlex
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from asyncmon.cli import _values
from asyncmon.cli._errors import CommandError, check_writable
from asyncmon.cli._render.run_page import as_html
from asyncmon.cli._render.run_terminal import as_text
from asyncmon.cli._render.terminal import new_console, plain, progress_bar
from asyncmon.cli._report.as_json import as_json
from asyncmon.cli._report.follow import follow
from asyncmon.cli._report.saved import is_saved_result, report_results
from asyncmon.runs import Run, RunReader
from asyncmon.runs._report.tables import Plain

_REDRAW = 0.1
_SHORT_ID = 8
_MOST_LOGS = 8


class By(enum.StrEnum):
    step = "step"
    time = "time"


def report(
    logs: Annotated[
        list[Path],
        Argument(metavar="RUN", help="A run's folder, a log, or a benchmark's saved result."),
    ],
    match: Annotated[
        list[str] | None,
        Option("--match", "-m", metavar="GLOB", help="Only these names, such as 'train/*'."),
    ] = None,
    since: Annotated[
        str | None, Option(metavar="TIME", help="Such as 2026-03-01T14:30, or an age: 10m.")
    ] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Up to this time.")] = None,
    steps: Annotated[
        str | None, Option(metavar="A:B", help="Only these steps, both included.")
    ] = None,
    attempt: Annotated[
        int | None, Option(metavar="N", min=1, help="Only this attempt, with what was replaced.")
    ] = None,
    group_by: Annotated[
        list[str] | None,
        Option("--group-by", "-g", metavar="LABEL", help="A row for each value of it, or 'rank'."),
    ] = None,
    by: Annotated[By, Option(help="The axis of trends. Without steps, it is time.")] = By.step,
    json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a self-contained page.")
    ] = None,
    live: Annotated[
        bool, Option("--follow", "-f", help="Keep the tables live, until Ctrl-C.")
    ] = False,
) -> None:
    """Tell how a run ended, what is wrong with it, and where its time goes."""
    if html and find_spec("plotly") is None:
        raise CommandError("--html needs plotly: install asyncmon's 'html' extra")
    check_writable(html, "--html")
    if saved := [path for path in logs if is_saved_result(path)]:
        if len(saved) < len(logs):
            raise CommandError(f"{saved[0]} is a benchmark's result; report it without the logs")
        if any((match, since, until, steps, attempt, group_by, live)):
            raise CommandError(f"{saved[0]} is a benchmark's result; use only --json or --html")
        report_results(saved, as_json=json, html=html)
        return
    since_ns = -math.inf if since is None else _values.moment_ns("--since", since)
    until_ns = math.inf if until is None else _values.moment_ns("--until", until)
    if since_ns > until_ns:
        raise CommandError(f"--since {since} is later than --until {until}; swap them")
    keys = [key.strip() for each in group_by or () for key in each.split(",")]
    with RunReader(
        logs,
        match=match or (),
        since_ns=since_ns,
        until_ns=until_ns,
        steps=None if steps is None else _values.step_range("--steps", steps),
        by="step" if by is By.step else "time",
        bands=html is not None,
        attempt=attempt,
    ) as reader:
        try:
            if live:
                names, screen = ", ".join(map(str, logs)), new_console(stderr=json)
                follow(reader, lambda: _reports(reader.runs(), keys), names, screen)
            else:
                _read_with_progress(reader)
        except ValueError as error:
            raise CommandError(str(error)) from None
        runs = reader.runs()

    if html:
        html.write_text(as_html(_reports(runs, keys, charts=True)), encoding="utf-8")
    if json:
        print(as_json(_reports(runs, keys or None)))
        return
    console, reports = new_console(), _reports(runs, keys)
    console.print(as_text(reports, console))
    if not any(each["count"] for each in reports) and any((match, since, until, steps)):
        console.print(plain("No event passes the filters."))
    if html:
        console.print(plain(f"Wrote {html}", "dim"))


def _reports(runs: list[Run], keys: list[str] | None, charts: bool = False) -> list[Plain]:
    reports = [run.to_dict(group_by=keys, charts=charts) for run in runs]
    names = [each["name"] for each in reports]
    for each in reports:
        if names.count(each["name"]) > 1:
            each["name"] += f" ({_short_id(each['id'], runs)})"
            each["warnings"].append(_whereabouts(each))
    used = {
        key for each in reports for row in each["stats"] + each["fields"] for key in row["labels"]
    }
    reports[0]["warnings"] += [
        f"--group-by {key} splits nothing, as no stat has that label."
        for key in keys or ()
        if key not in used
    ]
    return reports


def _short_id(run_id: str | None, runs: list[Run]) -> str:
    if run_id is None:
        return "no id"
    short = run_id[:_SHORT_ID]
    is_enough = sum((run.id or "").startswith(short) for run in runs) == 1
    return short if is_enough else run_id


def _whereabouts(report: Plain) -> str:
    """Runs of one name may share a folder, and then only their logs tell them apart."""
    logs = report["logs"]
    more = " ... (--json lists all, under runs)" * (len(logs) > _MOST_LOGS)
    named = shlex.join(logs[:_MOST_LOGS])
    return f"{report['name']} is a run of its own. To see it alone: asyncmon report {named}{more}"


def _read_with_progress(reader: RunReader) -> None:
    with progress_bar() as bar:
        task, drawn = bar.add_task("Reading", total=1, detail=""), time.monotonic()
        for share in reader.read():
            if time.monotonic() > drawn + _REDRAW:
                bar.update(task, completed=share, refresh=True)
                drawn = time.monotonic()
