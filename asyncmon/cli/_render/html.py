"""The parts of a page that needs nothing else. It is built as a tree, so text stays text."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

import msgspec

from asyncmon._text.tables import Cell, Grid, Marked, printable, text_of
from asyncmon.cli._render.plots import Figure


def page(title: str, body: Iterable[Element]) -> str:
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    sources = [get_plotlyjs(), files.joinpath("page.js").read_text("utf-8")]
    hashes = [base64.b64encode(hashlib.sha256(each.encode()).digest()).decode() for each in sources]
    allowed = " ".join(f"'sha256-{each}'" for each in hashes)
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {allowed}"
    head = tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": policy}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        _verbatim("style", files.joinpath("page.css").read_text("utf-8")),
    )
    whole = tag("html", head, tag("body", *body, *(_verbatim("script", s) for s in sources)))
    whole.set("lang", "en")
    return "<!DOCTYPE html>\n" + tostring(whole, encoding="unicode", method="html")


def tag(name: str, *content: str | Element, kind: str | None = None) -> Element:
    """Its texts come first, a line each, and then its elements. `kind` is its class."""
    element = Element(name, {"class": kind} if kind else {})
    element.text = "\n".join(printable(each) for each in content if isinstance(each, str))
    element.extend([each for each in content if not isinstance(each, str)])
    return element


def sheet(grid: Grid) -> Element:
    def cell(name: str, column: str, content: Cell) -> Element:
        kinds = ["words"] * (column in (grid.columns[0], *grid.words))
        kinds += [content.tone] if isinstance(content, Marked) else []
        return tag(name, text_of(content), kind=" ".join(kinds))

    def row(name: str, cells: Sequence[Cell]) -> Element:
        return tag("tr", *(cell(name, *pair) for pair in zip(grid.columns, cells, strict=True)))

    heading = tag("thead", row("th", ["name", *grid.columns[1:]]))
    table = tag("table", heading, tag("tbody", *(row("td", cells) for cells in grid.rows)))
    return tag("div", table, kind="sheet")


def section(grid: Grid, cards: Iterable[Element] = ()) -> Element:
    return tag("section", tag("h2", grid.title), sheet(grid), tag("div", *cards, kind="cards"))


def card(
    title: str,
    about: str,
    figure: Figure,
    legend: Sequence[tuple[str, str]] = (),
    names: Sequence[str] = (),
) -> Element:
    """`legend` has pairs of a name and a colour. Pointing at a trace shows its item of `names`."""
    plot = tag("div", kind="plot")
    plot.set("data-figure", msgspec.json.encode(figure).decode())  # it writes NaN as null
    caption = tag("figcaption", tag("b", title), tag("span", about))
    if names:
        plot.set("data-names", json.dumps(list(map(printable, names))))
        caption.append(tag("output"))
    keys = [tag("li", name) for name, _ in legend]
    for key, (_, colour) in zip(keys, legend, strict=True):
        key.set("style", f"--key: {colour}")
    return tag("figure", caption, plot, *([tag("ul", *keys, kind="legend")] if keys else []))


def _verbatim(name: str, source: str) -> Element:
    element = Element(name)
    element.text = source
    return element
