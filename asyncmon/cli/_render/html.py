"""The parts of a page that needs nothing else. It is built as a tree, so text stays text."""

import base64
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import resources
from xml.etree.ElementTree import Element

import msgspec

from asyncmon._text.html import markup, table_element, tag
from asyncmon._text.sections import Paragraph, Section, Sentence, TextTable
from asyncmon._text.values import counted, printable
from asyncmon.cli._render.plots import Figure

_MOST_NAMES = 3  # in a title


def page(title: str, body: Iterable[Element]) -> str:
    from plotly.offline import get_plotlyjs

    files = resources.files(__package__)
    ours = [files.joinpath(name).read_text("utf-8") for name in ("page.js", "flame.js")]
    scripts = [get_plotlyjs(), *ours]
    head = tag(
        "head",
        Element("meta", charset="utf-8"),
        Element("meta", {"http-equiv": "Content-Security-Policy", "content": _policy(scripts)}),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        _verbatim("style", files.joinpath("page.css").read_text("utf-8")),
    )
    script_elements = [_verbatim("script", script) for script in scripts]
    whole = tag("html", head, tag("body", *body, *script_elements))
    whole.set("lang", "en")
    return "<!DOCTYPE html>\n" + markup(whole)


def _policy(scripts: Sequence[str]) -> str:
    """A content security policy that allows these scripts, and no request."""
    allowed = []
    for script in scripts:
        digest = hashlib.sha256(script.encode()).digest()
        allowed.append(f"'sha256-{base64.b64encode(digest).decode()}'")
    sources = " ".join(allowed)
    return f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src {sources}"


def _verbatim(name: str, source: str) -> Element:
    element = Element(name)
    element.text = source
    return element


def title_of(names: Sequence[str], noun: str) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMES else counted(len(names), noun)


def draw(section: Section) -> list[Element]:
    if isinstance(section, Paragraph):
        return [_sentence(sentence) for sentence in section.sentences]
    if section.is_empty:
        return []
    return [tag("div", table_element(section), kind="sheet")]


def _sentence(sentence: Sentence) -> Element:
    if sentence.kind in ("bottleneck", "finding"):
        lead = tag("b", sentence.lead or "")
        return tag("p", lead, tag("span", sentence.text), kind=sentence.kind)
    if sentence.kind == "warning":
        return tag("p", sentence.text, kind="warning")
    if sentence.kind == "fact":
        return tag("p", str(sentence), kind=sentence.tone)
    header = tag("header", tag("p", sentence.text, kind=sentence.tone))
    if sentence.lead is not None:
        header.insert(0, tag("h1", sentence.lead))
    return header


def with_cards(table: TextTable, cards: Iterable[Element]) -> Element:
    """A table under its title, and its charts under that."""
    sheet = draw(replace(table, title="name"))
    return tag("section", tag("h2", table.title), *sheet, tag("div", *cards, kind="cards"))


def card(
    title: str,
    about: str,
    figure: Figure,
    legend: Sequence[tuple[str, str]] = (),
    names: Sequence[str] = (),
) -> Element:
    """A chart under its caption.

    `legend` has pairs of a name and a colour. Pointing at a trace shows its item of `names`.
    """
    plot = tag("div", kind="plot")
    plot.set("data-figure", msgspec.json.encode(figure).decode())  # it writes NaN as null
    caption = tag("figcaption", tag("b", title), tag("span", about))
    if names:
        plot.set("data-names", json.dumps(list(map(printable, names))))
        caption.append(tag("output"))
    element = tag("figure", caption, plot)
    if legend:
        keys = [_legend_key(name, colour) for name, colour in legend]
        element.append(tag("ul", *keys, kind="legend"))
    return element


def _legend_key(name: str, colour: str) -> Element:
    key = tag("li", name)
    key.set("style", f"--key: {colour}")
    return key
