"""Drawing sections as plain text, for `print`."""

from collections.abc import Iterable

from asyncmon._text.sections import Paragraph, Section, TextTable
from asyncmon._text.values import printable


def as_text(sections: Iterable[Section]) -> str:
    drawn = ["\n".join(_lines(section)) for section in sections if not section.is_empty]
    return "\n\n".join(drawn)


def _lines(section: Section) -> list[str]:
    if isinstance(section, Paragraph):
        return [printable(str(sentence)) for sentence in section.sentences]
    return _table_lines(section)


def _table_lines(table: TextTable) -> list[str]:
    columns = []
    for index, cells in enumerate(zip(table.headings, *table.rows, strict=True)):
        texts = [printable(str(cell)) for cell in cells]
        width = max(map(len, texts))
        pad = str.ljust if table.holds_words(index) else str.rjust
        columns.append([pad(text, width) for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]
