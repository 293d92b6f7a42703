"""Drawing sections as HTML, for a notebook and the page. It builds a tree, so text stays text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

from asyncmon._text.sections import Marked, Section, Sentence, TableCell, TextTable
from asyncmon._text.values import printable


def for_a_notebook(sections: Iterable[Section]) -> str:
    parts: list[Element] = []
    for section in sections:
        if not isinstance(section, TextTable):
            parts += map(_sentence, section.sentences)
        elif not section.is_empty:
            parts.append(table_element(section))
    # The classes keep a notebook from reading `$` in a name as mathematics.
    return markup(tag("div", *parts, kind="tex2jax_ignore mathjax_ignore"))


def markup(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def tag(name: str, *content: str | Element, kind: str | None = None) -> Element:
    """An element of the class `kind`. Its texts come first, a line each, and then its elements."""
    element = Element(name, {"class": kind} if kind else {})
    element.text = "\n".join(printable(part) for part in content if isinstance(part, str))
    element.extend([part for part in content if not isinstance(part, str)])
    return element


def table_element(table: TextTable) -> Element:
    head = tag("thead", _row(table, "th", table.headings))
    body = tag("tbody", *(_row(table, "td", cells) for cells in table.rows))
    return tag("table", head, body)


def _row(table: TextTable, name: str, cells: Sequence[TableCell]) -> Element:
    row = tag("tr")
    for index, cell in enumerate(cells):
        classes: list[str] = []
        element = tag(name, str(cell))
        if table.holds_words(index):
            classes.append("words")
            # Inline, as a notebook has no style sheet of ours.
            element.set("style", "text-align:left;white-space:pre-wrap")
        if isinstance(cell, Marked):
            classes.append(cell.tone)
        if classes:
            element.set("class", " ".join(classes))
        row.append(element)
    return row


def _sentence(sentence: Sentence) -> Element:
    if sentence.kind == "heading":
        return tag("p", tag("b", str(sentence)))
    return tag("p", str(sentence))
