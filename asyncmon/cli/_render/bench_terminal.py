"""A benchmark result on a terminal: its sections, and a histogram."""

import itertools

from rich.console import Console, Group, RenderableType

from asyncmon import Summary
from asyncmon._summary.histogram import histogram
from asyncmon._text.sections import Marked
from asyncmon._text.values import duration
from asyncmon.bench._results import Result, sections_of
from asyncmon.bench._runs_table import pooled
from asyncmon.bench._tables import groups_of
from asyncmon.cli._render.terminal import cell_text, draw_each, plain, spaced

_BINS = 12
_LONGEST_BAR = 40
_AROUND_A_BAR = 34  # columns


def as_text(result: Result, console: Console) -> RenderableType:
    *figures, warnings = sections_of(result)  # the histogram goes between them
    parts = draw_each(figures, console)
    groups = groups_of(result)
    if len(groups) == 1:
        [(which, runs)] = groups.items()
        latency = pooled(runs)
        if latency.count:
            parts.append(_histogram(latency, which, console))
    parts += draw_each([warnings], console)
    return spaced(parts)


def _histogram(latency: Summary, which: str, console: Console) -> RenderableType:
    edges, counts, _ = histogram(latency, _BINS)
    room = max(min(console.width - _AROUND_A_BAR, _LONGEST_BAR), 1)
    lines = [plain(f"Latency {which}", "bold")] if which else []
    for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True):
        bar = "█" * round(count / max(counts) * room)
        if count and not bar:
            bar = "▏"
        label = f"{duration(low):>8} to {duration(high):>8} {count:>10,.0f} "
        lines.append(plain(label) + cell_text(Marked(bar, "trend"), console))
    return Group(*lines)
