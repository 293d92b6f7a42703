"""Drawing on a terminal. All text passes through `plain`, so none of it is markup or a control."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

from asyncmon._text.tables import Cell, Grid, Marked, printable, text_of

_STYLES = {"good": "green", "bad": "bold red", "trend": "cyan"}
_GAP = 2
_ENOUGH_FOR_WORDS = 24


def new_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 1000  # so that a pipe gets every column, and each row on one line
    return console


def plain(cell: Cell, style: str = "") -> Text:
    return Text(printable(text_of(cell)), _STYLES[cell.tone] if isinstance(cell, Marked) else style)


def warning(text: str) -> Text:
    return plain(f"Warning: {text}", "yellow")


def paragraphs(parts: Sequence[RenderableType]) -> Group:
    return Group(*[each for part in parts for each in ("", part)][1:])


def table(grid: Grid, width: int) -> Table:
    names = [grid.title, *grid.columns[1:]]
    cells = [[plain(cell) for cell in row] for row in grid.rows]
    words = {0, *(index for index, name in enumerate(names) if name in grid.words)}
    needs = {}
    for index, name in enumerate(names):
        widest = max([cell_len(name), *(row[index].cell_len for row in cells)])
        needs[index] = _GAP + (min(widest, _ENOUGH_FOR_WORDS) if index in words else widest)
    for name in grid.spare:
        if sum(needs.values()) - _GAP > width and name in names:
            del needs[names.index(name)]

    columns = [
        Column(plain(names[index]), overflow="fold")
        if index in words
        else Column(plain(names[index]), justify="right", no_wrap=True)
        for index in needs
    ]
    drawn = Table(
        *columns,
        box=box.SIMPLE_HEAD,
        border_style="dim",
        show_edge=False,
        pad_edge=False,
        padding=(0, 0, 0, _GAP - 1),
    )
    for row in cells:
        drawn.add_row(*(row[index] for index in needs))
    return drawn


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
    with nullcontext() if bar.disable else bar:  # older rich ends a disabled bar with a newline
        yield bar
