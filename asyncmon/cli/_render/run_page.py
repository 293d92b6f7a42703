"""Reports as one page: their sections, each with the charts that belong to it."""

from collections.abc import Callable, Iterator
from xml.etree.ElementTree import Element

from asyncmon._text.html import tag
from asyncmon._text.sections import TextTable
from asyncmon.cli._render import charts
from asyncmon.cli._render.flame import flame_card
from asyncmon.cli._render.html import draw, page, title_of, with_cards
from asyncmon.runs._report import sections
from asyncmon.runs._report.sections import Builder, Reports

# What is drawn under a section's table. A section need not have an entry.
_CARDS: dict[Builder, Callable[[Reports], list[Element]]] = {
    sections.stats: charts.stat_cards,
    sections.resources: charts.resource_cards,
    sections.fields: charts.field_cards,
    sections.benchmarks: charts.benchmark_cards,
    sections.stalls: charts.stall_cards,
}


def as_html(reports: Reports) -> str:
    order = list(sections.SECTIONS)
    if len(reports) > 1:  # what tells the runs apart comes before their charts
        order.remove(sections.config)
        order.insert(order.index(sections.hot_lines), sections.config)
    body: list[Element] = []
    for build in order:
        if build is sections.timers:
            body += _where_the_time_goes(reports)
            body.append(_filter())
        elif build is sections.hot_lines:
            body += _lines(reports)
        else:
            body += _drawn(build, reports)
    title = title_of([report["name"] for report in reports], "run")
    return page(f"{title} · asyncmon report", body)


def _drawn(build: Builder, reports: Reports) -> Iterator[Element]:
    for section in build(reports):
        if not isinstance(section, TextTable):
            yield from draw(section)
        elif not section.is_empty:
            cards = _CARDS[build](reports) if build in _CARDS else []
            yield with_cards(section, cards)


def _lines(reports: Reports) -> Iterator[Element]:
    """Each run's hot lines, above its flame graph."""
    for report, table in zip(reports, sections.hot_lines(reports), strict=True):
        if report["stacks"]:
            yield with_cards(table, [flame_card(report["stacks"])])


def _where_the_time_goes(reports: Reports) -> Iterator[Element]:
    """Each run's chart of step time, beside its tree of timers."""
    pairs = []
    for report, timers in zip(reports, sections.timers(reports), strict=True):
        pair = draw(timers)
        if report["step_time"]:
            pair.insert(0, charts.step_card(report, reports))
        if pair:
            pairs.append(tag("div", *pair, kind="pair"))
    if pairs:
        yield tag("section", tag("h2", "Where the time goes"), *pairs)


def _filter() -> Element:
    """A search box, which page.js applies to the sections after it."""
    attributes = {"type": "search", "placeholder": "Filter by name", "aria-label": "Filter"}
    return Element("input", attributes)
