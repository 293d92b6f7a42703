"""Reports as one page: the findings, where the time goes, and then each stat."""

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from asyncmon._text.tables import counted, local_time
from asyncmon.cli._render import charts
from asyncmon.cli._render.html import page, section, sheet, tag
from asyncmon.runs._report import tables
from asyncmon.runs._report.tables import Plain

_MOST_NAMES = 3


def as_html(reports: Sequence[Plain]) -> str:
    benchmarks, stalls = (tables.gathered(reports, key) for key in ("benchmarks", "stalls"))
    config = tables.config_grid(reports)
    sections = [
        *(
            (tables.series_grid(title, rows), charts.series_cards(rows, reports))
            for title, rows in tables.series_sections(reports).items()
        ),
        (tables.benchmarks_grid(benchmarks), charts.benchmark_cards(benchmarks)),
        (tables.stalls_grid(stalls), list(map(_stall_card, stalls))),
        (tables.drops_grid(tables.gathered(reports, "drops")), []),
        (tables.events_grid(reports), []),
    ]
    if len(reports) == 1:
        sections.append((config, []))
    body = [
        *(part for report in reports for part in _opening(report)),
        *([section(config)] if len(reports) > 1 and config.rows else []),
        *_time(reports),
        Element(
            "input", {"type": "search", "placeholder": "Filter by name", "aria-label": "Filter"}
        ),
        *(section(grid, cards) for grid, cards in sections if grid.rows),
    ]
    names = [report["name"] for report in reports]
    title = ", ".join(names) if len(names) <= _MOST_NAMES else counted(len(names), "run")
    return page(f"{title} · asyncmon report", body)


def _opening(report: Plain) -> Iterator[Element]:
    facts = [tag("li", fact) for fact in tables.overview(report)]
    yield tag("header", tag("h1", report["name"]), tag("ul", *facts))
    if report["status"] != "unknown":
        ending = report["ending"] + ", with no findings" * (not report["findings"])
        yield tag("p", ending, kind=f"ending {'good' if report['status'] == 'ok' else 'bad'}")
    for each in report["findings"]:
        yield tag("p", tag("b", each["code"]), tag("span", each["message"]), kind="finding")
    for note in report["warnings"]:
        yield tag("p", note, kind="warning")


def _time(reports: Sequence[Plain]) -> Iterator[Element]:
    pairs = []
    for report in reports:
        grid = tables.time_grid(report, len(reports) > 1)
        parts = [charts.step_card(report, reports)] if report["step_time"] else []
        parts += [sheet(grid)] if grid.rows else []
        pairs += [tag("div", *parts, kind="pair")] if parts else []
    if pairs:
        yield tag("section", tag("h2", "Where the time goes"), *pairs)


def _stall_card(stall: Plain) -> Element:
    latest = stall["latest"]
    facts = {name: latest[name] for name in ("step", "rank", "task", "thread")}
    shown = [*facts.items(), *latest["labels"].items(), *latest["context"].items()]
    about = [local_time(latest["time_ns"])] if latest["time_ns"] else []
    about += [f"{name}={value}" for name, value in shown if value is not None]
    caption = tag("figcaption", tag("b", tables.stall_title(stall)), tag("span", ", ".join(about)))
    stack = tag("pre", *(latest["stack"].rstrip() or "No stack was recorded.").split("\n"))
    return tag("figure", caption, stack, kind="wide")
