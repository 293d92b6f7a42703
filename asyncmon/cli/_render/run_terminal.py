"""Reports on a terminal."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rich.console import Console, Group, RenderableType
from rich.text import Text

from asyncmon._text.tables import Grid, counted
from asyncmon.cli._render.terminal import paragraphs, plain, table, warning
from asyncmon.runs._report import tables
from asyncmon.runs._report.tables import Plain

_MOST_EVENTS, _MOST_ROWS = 10, 30
_MOST_OF_A_CODE = 3


def as_text(
    reports: Sequence[Plain], console: Console, height: int | None = None
) -> RenderableType:
    """With a `height`, the longest tables are shortened so that all of them show."""
    blocks = tables.ASCII_BLOCKS if console.options.ascii_only else tables.BLOCKS
    several, series = len(reports) > 1, tables.series_sections(reports).items()
    benchmarks = tables.benchmarks_grid(tables.gathered(reports, "benchmarks"))
    sections: list[tuple[Grid, int | None]] = [
        *((tables.time_grid(report, several), _MOST_ROWS) for report in reports),
        *((tables.series_grid(title, rows, blocks), None) for title, rows in series),
        (tables.config_grid(reports), _MOST_ROWS),
        (tables.events_grid(reports), _MOST_EVENTS),
        (benchmarks, _MOST_ROWS),
        (tables.stalls_grid(tables.gathered(reports, "stalls")), _MOST_ROWS),
        (tables.drops_grid(tables.gathered(reports, "drops")), _MOST_ROWS),
    ]
    warnings = [warning(note) for report in reports for note in report["warnings"]]

    def draw(most_rows: int | None) -> RenderableType:
        parts = [part for report in reports for part in _opening(report, several, most_rows)]
        for grid, most in sections:
            if length := len(grid.rows[:most][:most_rows]):
                shown = grid.rows[-length:] if grid is benchmarks else grid.rows[:length]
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


def _opening(report: Plain, named: bool, most: int | None) -> list[RenderableType]:
    """How the run ended, and then its findings."""
    facts = ", ".join(tables.overview(report))
    lines = [plain(facts, "bold")]
    if named or report["status"] != "unknown":
        colour = {"ok": "green", "unknown": ""}.get(report["status"], "red")
        lines = [plain(f"{report['name']}: {report['ending']}", f"bold {colour}"), plain(facts)]
    findings: list[Text] = []
    seen: Counter[str] = Counter()
    for each in report["findings"]:
        seen[each["code"]] += 1
        if seen[each["code"]] <= _MOST_OF_A_CODE:
            findings.append(plain(f"{each['code']}: {each['message']}"))
            findings[-1].stylize("bold red", 0, len(each["code"]))
    findings = findings[:most]
    if hidden := seen.total() - len(findings):
        findings.append(plain(f"And {counted(hidden, 'more finding')}; --json has all.", "dim"))
    if not findings and (report["status"] != "unknown" or report["breakdown"]):
        findings.append(plain("No findings.", "green"))
    return [Group(*lines), Group(*findings)] if findings else [Group(*lines)]
