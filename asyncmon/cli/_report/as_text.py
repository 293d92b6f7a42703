"""A report on a terminal."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console, Group, RenderableType

from asyncmon.cli._report import tables
from asyncmon.cli._report.reading import Reader
from asyncmon.cli._terminal import paragraphs, plain, table, warning
from asyncmon.cli._text import Grid

_MOST_EVENTS, _MOST_INCIDENTS = 10, 30
_AROUND_A_TABLE = 4  # lines


def as_text(reader: Reader, console: Console, height: int | None = None) -> RenderableType:
    """With a `height`, the longest tables are shortened so that all of them show."""
    report, stats = reader.report, reader.report.stats()
    blocks = tables.ASCII_BLOCKS if console.options.ascii_only else tables.BLOCKS
    runs = tables.runs_grid(report.runs())
    sections = [
        (tables.series_grid("Stats", stats, blocks), None),
        (tables.series_grid("Fields", report.fields(), blocks), None),
        (tables.events_grid(tables.other_events(report)), _MOST_EVENTS),
        (runs, _MOST_INCIDENTS),
        (tables.stalls_grid(report.stalls()), _MOST_INCIDENTS),
        (tables.losses_grid(report), _MOST_INCIDENTS),
    ]
    grids = [grid for grid, _ in sections if grid.rows]
    lengths = [len(grid.rows[:most]) for grid, most in sections if grid.rows]
    notes = reader.notes()
    if height is not None:
        lengths = _fitted(lengths, height - 1 - 2 * len(notes) - _AROUND_A_TABLE * len(grids))

    facts = ", ".join(tables.overview(report) + tables.ranks_note(stats))
    parts: list[RenderableType] = [plain(facts, "bold")]
    for grid, length in zip(grids, lengths, strict=True):
        shown = grid.rows[-length:] if grid is runs else grid.rows[:length]
        parts.append(_shortened(replace(grid, rows=shown), len(grid.rows), console.width))
    return paragraphs([*parts, Group(*map(warning, notes))] if notes else parts)


def _fitted(lengths: Sequence[int], room: int) -> list[int]:
    most = max(room, 1)
    while most > 1 and sum(min(length, most) for length in lengths) > room:
        most -= 1
    return [min(length, most) for length in lengths]


def _shortened(grid: Grid, total: int, width: int) -> RenderableType:
    if len(grid.rows) == total:
        return table(grid, width)
    rest = f"and {total - len(grid.rows):,} more: see --match, --json or --html"
    return Group(table(grid, width), plain(rest, "dim"))
