"""The options of `asyncmon report`."""

import enum
import math
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from asyncmon.cli import _values
from asyncmon.cli._errors import CommandError, check_writable
from asyncmon.cli._report.as_html import as_html
from asyncmon.cli._report.as_json import as_json
from asyncmon.cli._report.as_text import as_text
from asyncmon.cli._report.files import logs_of
from asyncmon.cli._report.follow import follow
from asyncmon.cli._report.reading import Reader
from asyncmon.cli._report.report import Report
from asyncmon.cli._report.selection import Selection
from asyncmon.cli._terminal import new_console, plain, progress_bar
from asyncmon.cli._text import counted

_TREND_POINTS, _PAGE_POINTS = 48, 300
_REDRAW = 0.1


class By(enum.StrEnum):
    step = "step"
    time = "time"


def report(
    logs: Annotated[
        list[Path],
        Argument(metavar="LOG", help="From JsonlSink or structlog. Rotated files come along."),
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
    by: Annotated[By, Option(help="The axis of trends. Without steps, it is time.")] = By.step,
    json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write a self-contained page.")
    ] = None,
    live: Annotated[
        bool, Option("--follow", "-f", help="Keep the tables live, until Ctrl-C.")
    ] = False,
) -> None:
    """Summarise logs: each stat and its trend, then benchmarks, stalls and drops."""
    selection = Selection(
        match or [],
        -math.inf if since is None else _values.moment_ns("--since", since),
        math.inf if until is None else _values.moment_ns("--until", until),
        None if steps is None else _values.step_range("--steps", steps),
    )
    if selection.since_ns > selection.until_ns:
        raise CommandError(f"--since {since} is later than --until {until}; swap them")
    if html and find_spec("plotly") is None:
        raise CommandError("--html needs plotly: install asyncmon's 'html' extra")
    check_writable(html, "--html")
    points = _PAGE_POINTS if html else _TREND_POINTS
    reader = Reader(logs_of(logs), Report(selection, most_points=points, by_step=by is By.step))
    console = new_console()
    with ExitStack() as stack:
        for log in reader.logs:
            stack.callback(log.close)
        if live:
            follow(reader, new_console(stderr=json))
        else:
            _read_with_progress(reader)
            reader.check_not_empty()

    if html:
        html.write_text(as_html(reader), encoding="utf-8")
    if json:
        print(as_json(reader))
        return
    console.print(as_text(reader, console))
    if not reader.report.count and (match or selection.is_narrow):
        console.print(plain("No event passes the filters."))
    if html:
        console.print(plain(f"Wrote {html}", "dim"))


def _read_with_progress(reader: Reader) -> None:
    total = None if any(log.is_pipe for log in reader.logs) else sum(x.size for x in reader.logs)
    with progress_bar() as bar:
        task, drawn = bar.add_task("Reading", total=total, detail=""), time.monotonic()
        for _ in reader.read(growing=False):
            if time.monotonic() > drawn + _REDRAW:
                done, drawn = sum(log.position for log in reader.logs), time.monotonic()
                detail = counted(reader.report.count, "event")
                bar.update(task, completed=done, detail=detail, refresh=True)
