"""The options of `asyncmon report`."""

import enum
import json
import math
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from asyncmon._log.parts import DEFAULT_RUNS, Listing, written_at
from asyncmon.cli import _values
from asyncmon.cli._errors import CommandError, check_writable, reason
from asyncmon.cli._render.bench_page import check_page
from asyncmon.cli._render.run_page import as_html
from asyncmon.cli._render.terminal import draw, new_console, plain, progress_bar
from asyncmon.cli._report.follow import follow
from asyncmon.cli._report.saved import is_saved_result, report_results
from asyncmon.runs import Run, RunReader
from asyncmon.runs._reader import CommandsReader
from asyncmon.runs._report import lines, several, views
from asyncmon.runs._report.rows import Plain

_REDRAW = 0.1


class By(enum.StrEnum):
    step = "step"
    time = "time"


def report(
    logs: Annotated[
        list[Path] | None,
        Argument(
            metavar="[RUN]...",
            help="A run's folder, a log, or a benchmark's result. By default, the newest in runs/.",
        ),
    ] = None,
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
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a self-contained page.")
    ] = None,
    stacks: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the stacks, collapsed for speedscope.")
    ] = None,
    live: Annotated[bool, Option("--follow", "-f", help="Keep it live, until Ctrl-C.")] = False,
) -> None:
    """Tell where a run is or how it ended, what is wrong with it, and where its time goes."""
    logs = logs or [_newest_run()]
    check_page(html)
    check_writable(stacks, "--stacks")
    if saved := [path for path in logs if is_saved_result(path)]:
        if len(saved) < len(logs):
            raise CommandError(f"{saved[0]} is a benchmark's result; report it without the logs")
        if any((match, since, until, steps, attempt, group_by, stacks, live)):
            raise CommandError(f"{saved[0]} is a benchmark's result; use only --json or --html")
        report_results(saved, as_json=as_json, html=html)
        return
    since_ns = -math.inf if since is None else _values.moment_ns("--since", since)
    until_ns = math.inf if until is None else _values.moment_ns("--until", until)
    if since_ns > until_ns:
        raise CommandError(f"--since {since} is later than --until {until}; swap them")
    keys = [key.strip() for option in group_by or () for key in option.split(",")]
    with CommandsReader(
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
                names = ", ".join(map(str, logs))
                screen = new_console(stderr=as_json)
                follow(reader, lambda: _reports(reader.runs(), keys), names, screen)
            else:
                _read_with_progress(reader)
        except ValueError as error:
            raise CommandError(str(error)) from None
        runs = reader.runs()

    if stacks:
        _write_stacks(runs, stacks)
    if html:
        html.write_text(as_html(_reports(runs, keys, charts=True)), encoding="utf-8")
    if as_json:
        print(json.dumps(several.as_one(_reports(runs, keys or None)), allow_nan=False))
        return
    console = new_console()
    reports = _reports(runs, keys)
    console.print(draw(views.on_a_terminal(views.whole(reports)), console))
    is_filtered = any((match, since, until, steps))
    if is_filtered and not any(report["count"] for report in reports):
        console.print(plain("No event passes the filters."))
    for written in filter(None, (html, stacks)):
        console.print(plain(f"Wrote {written}", "dim"))


def _newest_run() -> Path:
    """The one that was written to last."""
    written = {}
    errors = []
    for folder in (DEFAULT_RUNS, *DEFAULT_RUNS.glob("*/")):
        listing = Listing(folder)
        if listing.error is not None:
            errors.append(listing.error)
        for log in listing.logs():
            written[written_at(log) or 0] = folder
    if errors and not written:
        raise errors[0]
    for error in errors:
        new_console(stderr=True).print(plain(f"A newer run may be in {reason(error)}"))
    if not written:
        raise CommandError(f"there is no run in {DEFAULT_RUNS}/; name a run's folder or a log")
    return written[max(written)]


def _write_stacks(runs: list[Run], file: Path) -> None:
    text = ""
    for run in runs:
        text += "".join(lines.collapsed(run._facts, run.name if len(runs) > 1 else None))
    if not text:
        raise CommandError(f"there are no stacks to write to {file}; track and run sample them")
    file.write_text(text, encoding="utf-8")


def _reports(runs: list[Run], keys: list[str] | None, charts: bool = False) -> list[Plain]:
    reports = [run.to_dict(group_by=keys, charts=charts) for run in runs]
    several.tell_apart(reports)
    labels: set[str] = set()
    for report in reports:
        for row in report["stats"] + report["fields"]:
            labels.update(row["labels"])
    for key in keys or ():
        if key not in labels:
            warning = f"--group-by {key} splits nothing, as no stat has that label."
            reports[0]["warnings"].append(warning)
    return reports


def _read_with_progress(reader: RunReader) -> None:
    with progress_bar() as bar:
        task = bar.add_task("Reading", total=1, detail="")
        drawn = time.monotonic()
        for share in reader.read():
            if time.monotonic() > drawn + _REDRAW:
                bar.update(task, completed=share, refresh=True)
                drawn = time.monotonic()
