"""A report on a terminal."""

import bisect
from dataclasses import replace

from rich.console import Console, Group, RenderableType

from asyncmon.cli._report import tables
from asyncmon.cli._report.reading import Reader
from asyncmon.cli._terminal import paragraphs, plain, table, warning

_MOST_EVENTS, _MOST_INCIDENTS = 10, 30


def as_text(reader: Reader, console: Console, height: int | None = None) -> RenderableType:
    """With a `height`, the longest tables are shortened so that all of them show."""
    report = reader.report
    blocks = tables.ASCII_BLOCKS if console.options.ascii_only else tables.BLOCKS
    runs = tables.runs_grid(report.runs())
    sections = [
        (tables.series_grid("Stats", report.stats(), blocks), None),
        (tables.series_grid("Fields", report.fields(), blocks), None),
        (tables.events_grid(tables.other_events(report)), _MOST_EVENTS),
        (runs, _MOST_INCIDENTS),
        (tables.stalls_grid(report.stalls()), _MOST_INCIDENTS),
        (tables.losses_grid(report), _MOST_INCIDENTS),
    ]
    facts = plain(", ".join(tables.overview(report)), "bold")
    warnings = list(map(warning, reader.notes()))

    def draw(most_rows: int | None) -> RenderableType:
        parts: list[RenderableType] = [facts]
        for grid, most in sections:
            if length := len(grid.rows[:most][:most_rows]):
                shown = grid.rows[-length:] if grid is runs else grid.rows[:length]
                cut = f" ({length:,} of {len(grid.rows):,})" * (length < len(grid.rows))
                parts.append(
                    table(replace(grid, title=grid.title + cut, rows=shown), console.width)
                )
        return paragraphs([*parts, Group(*warnings)] if warnings else parts)

    if height is None:
        return draw(None)
    # Only drawing tells, since names wrap.
    fitting = bisect.bisect(
        range(1, height), height, key=lambda rows: len(console.render_lines(draw(rows)))
    )
    return draw(max(fitting, 1))
