"""Drawing on a terminal. All text passes through `plain`, so none of it is markup or a control."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Table
from rich.text import Text

from asyncmon._text.sections import Marked, Paragraph, Section, Sentence, TableCell, TextTable
from asyncmon._text.values import printable

_STYLES = {"good": "green", "bad": "bold red", "faint": "dim", "trend": "cyan", None: ""}
_IN_ASCII = str.maketrans("▏▁▂▃▄▅▆▇█", "._.-==+*#")
_GAP = 2
_ENOUGH_FOR_WORDS = 24


def new_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 1000  # so that a pipe gets every column, and each row on one line
    return console


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def draw(sections: Iterable[Section], console: Console) -> Group:
    return spaced(draw_each(sections, console))


def draw_each(sections: Iterable[Section], console: Console) -> list[RenderableType]:
    drawn: list[RenderableType] = []
    for section in sections:
        if section.is_empty:
            continue
        if isinstance(section, Paragraph):
            drawn.append(Group(*map(_sentence, section.sentences)))
        else:
            drawn.append(_table(section, console))
    return drawn


def spaced(parts: Iterable[RenderableType]) -> Group:
    """The parts, with an empty line between each two."""
    lines: list[RenderableType] = []
    for part in parts:
        lines += ["", part]
    return Group(*lines[1:])


def _sentence(sentence: Sentence) -> Text:
    text = plain(str(sentence), _STYLES[sentence.tone])
    if sentence.kind == "heading":
        text.stylize("bold")
    elif sentence.kind == "warning":
        text.stylize("yellow")
    elif sentence.kind == "finding":
        text.stylize(_STYLES["bad"], 0, len(sentence.lead or ""))
    elif sentence.kind == "bottleneck":
        text.stylize("bold", 0, len(sentence.lead or ""))
    return text


def cell_text(cell: TableCell, console: Console) -> Text:
    if not isinstance(cell, Marked):
        return plain(cell)
    text = cell.text
    if cell.tone == "trend" and console.options.ascii_only:
        text = text.translate(_IN_ASCII)
    return plain(text, _STYLES[cell.tone])


def _table(table: TextTable, console: Console) -> Table:
    table = table.without(_crowded_out(table, console.width))
    drawn = Table(
        box=box.SIMPLE_HEAD,
        border_style="dim",
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, _GAP - 1),
    )
    for index, heading in enumerate(table.headings):
        if table.holds_words(index):
            drawn.add_column(plain(heading), overflow="fold")
        else:
            drawn.add_column(plain(heading), justify="right", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*(cell_text(cell, console) for cell in row))
    return drawn


def _crowded_out(table: TextTable, width: int) -> list[str]:
    """The spare columns that have to go, for the rest to fit in `width`."""
    needs = []
    for index, cells in enumerate(zip(table.headings, *table.rows, strict=True)):
        widest = max(cell_len(printable(str(cell))) for cell in cells)
        if table.holds_words(index):
            widest = min(widest, _ENOUGH_FOR_WORDS)
        needs.append(widest + _GAP)
    excess = sum(needs) - _GAP - width
    dropped = []
    for name in table.spare:
        if excess > 0 and name in table.columns:
            dropped.append(name)
            excess -= needs[table.headings.index(name)]
    return dropped


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar that shows only on a terminal, and leaves nothing behind. Tasks have a `detail`."""
    console = new_console(stderr=True)
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        console=console,
        auto_refresh=False,  # a thread of its own would compete with what is being measured
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    if bar.disable:  # older rich ends a disabled bar with a newline
        yield bar
    else:
        with bar:
            yield bar
