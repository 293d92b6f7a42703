"""A report as one page that needs nothing else. It is built as a tree, so text stays text."""

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from asyncmon._metrics.aggregation import SECONDS
from asyncmon.cli._report import figures, tables
from asyncmon.cli._report.incidents import Run, Stall
from asyncmon.cli._report.reading import Reader
from asyncmon.cli._report.series import Row
from asyncmon.cli._text import Cell, Grid, Marked, counted, local_time, short_name, text_of
from asyncmon.sinks._text import printable, simplify

_MOST_NAMES = 3


def as_html(reader: Reader) -> str:
    report = reader.report
    stats, fields, runs, stalls = report.stats(), report.fields(), report.runs(), report.stalls()
    names = [log.path.name for log in reader.logs]
    title = ", ".join(names) if len(names) <= _MOST_NAMES else counted(len(names), "log")
    facts = [_tag("li", fact) for fact in tables.overview(report)]
    sections = [
        (tables.series_grid("Stats", stats), _series_cards(stats)),
        (tables.series_grid("Fields", fields), _series_cards(fields)),
        (tables.runs_grid(runs), _run_cards(runs)),
        (tables.stalls_grid(stalls), map(_stall_card, stalls)),
        (tables.losses_grid(report), iter(())),
        (tables.events_grid(tables.other_events(report)), iter(())),
    ]
    body = [
        _tag("header", _tag("h1", title), _tag("ul", *facts)),
        *(_tag("p", note, kind="warning") for note in reader.notes()),
        *(_section(grid, list(cards)) for grid, cards in sections if grid.rows),
    ]
    return _page(f"{title} · asyncmon report", body)


def _page(title: str, body: list[Element]) -> str:
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    sources = [get_plotlyjs(), files.joinpath("page.js").read_text("utf-8")]
    hashes = [base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in sources]
    allowed = " ".join(f"'sha256-{each}'" for each in hashes)
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}"
    head = _tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": policy}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        _tag("title", title),
        _verbatim("style", files.joinpath("page.css").read_text("utf-8")),
    )
    page = _tag("html", head, _tag("body", *body, *(_verbatim("script", s) for s in sources)))
    page.set("lang", "en")
    return "<!DOCTYPE html>\n" + tostring(page, encoding="unicode", method="html")


def _tag(name: str, *content: str | Element, kind: str | None = None) -> Element:
    element = Element(name, {"class": kind} if kind else {})
    element.text = "\n".join(printable(each) for each in content if isinstance(each, str))
    element.extend([each for each in content if not isinstance(each, str)])
    return element


def _verbatim(name: str, source: str) -> Element:
    element = Element(name)
    element.text = source
    return element


def _section(grid: Grid, cards: list[Element]) -> Element:
    def cell(name: str, column: str, content: Cell) -> Element:
        kinds = ["words"] * (column in (grid.title, *grid.words))
        kinds += [content.tone] if isinstance(content, Marked) else []
        return _tag(name, text_of(content), kind=" ".join(kinds))

    def row(name: str, cells: Sequence[Cell]) -> Element:
        return _tag("tr", *(cell(name, *pair) for pair in zip(grid.columns, cells, strict=True)))

    heading = _tag("thead", row("th", ["name", *grid.columns[1:]]))
    table = _tag("table", heading, _tag("tbody", *(row("td", cells) for cells in grid.rows)))
    parts = [_tag("h2", grid.title), _tag("div", table, kind="sheet")]
    return _tag("section", *parts, _tag("div", *cards, kind="cards"))


def _card(title: str, about: str, figure: figures.Figure) -> Element:
    plot = _tag("div", kind="plot")
    plot.set("data-figure", json.dumps(simplify(figure, nonfinite=lambda _: None)))
    return _tag("figure", _tag("figcaption", _tag("b", title), _tag("span", about)), plot)


def _series_cards(rows: Sequence[Row]) -> Iterator[Element]:
    for row in rows:
        title, spread = tables.series_title(row), row.summary.min < row.summary.max
        if len(row.points) > 1:
            figure = figures.curve(row)
            banded = any("fill" in trace for trace in figure["data"])
            yield _card(title, "mean, p10–p90, p1–p99" if banded else f"by {row.axis}", figure)
        is_steady = row.unit in SECONDS or row.axis != "step" or len(row.points) == 1
        if row.summary.weight and spread and is_steady:
            yield _card(title, "distribution", figures.distribution(row.summary, row.unit))


def _run_cards(runs: Sequence[Run]) -> Iterator[Element]:
    measured = [run for run in runs if run.latency.weight]
    sweeps: dict[str, list[Run]] = {}
    for run in measured:
        if run.sweep_id and run.question in ("sweep", "capacity"):
            sweeps.setdefault(run.sweep_id, []).append(run)
    for sweep in sweeps.values():
        about = f"latency against throughput, by {short_name(sweep[0].parameter or '?')}"
        yield _card(sweep[0].name, about, figures.load_curve(sweep))
    for run in measured:
        yield _card(tables.run_title(run), "latency", figures.distribution(run.latency, "s"))


def _stall_card(stall: Stall) -> Element:
    latest = stall.latest
    facts = {name: latest[name] for name in ("step", "task", "thread")}
    shown = [*facts.items(), *latest["labels"].items(), *latest["context"].items()]
    about = [local_time(latest["time_ns"])] if latest["time_ns"] else []
    about += [f"{name}={value}" for name, value in shown if value is not None]
    caption = _tag(
        "figcaption", _tag("b", tables.stall_title(stall)), _tag("span", ", ".join(about))
    )
    stack = _tag("pre", *(latest["stack"].rstrip() or "No stack was recorded.").split("\n"))
    return _tag("figure", caption, stack, kind="wide")
