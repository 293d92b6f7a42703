"""A benchmark result on a terminal."""

import itertools

from rich.console import Console, Group, RenderableType

from asyncmon import Summary
from asyncmon._summary.histogram import histogram
from asyncmon._text.tables import Marked, number
from asyncmon.bench._tables import Result, describe, pooled
from asyncmon.cli._render.terminal import paragraphs, plain, table, warning

_BINS, _LONGEST_BAR = 12, 40
_AROUND_A_BAR = 34  # columns


def as_text(result: Result, console: Console) -> RenderableType:
    about = describe(result)
    parts: list[RenderableType] = [
        Group(plain(about.verdict, "bold"), *map(plain, about.facts), plain(about.machine, "dim")),
        table(about.grid, console.width),
    ]
    if len(about.groups) == 1:
        [(which, runs)] = about.groups.items()
        if (latency := pooled(runs)).count:
            parts.append(_histogram(latency, which and f"Latency {which}", console))
    if about.warnings:
        parts.append(Group(*map(warning, about.warnings)))
    return paragraphs(parts)


def _histogram(latency: Summary, title: str, console: Console) -> RenderableType:
    edges, counts, _ = histogram(latency, _BINS)
    room = max(min(console.width - _AROUND_A_BAR, _LONGEST_BAR), 1)
    full, sliver = "#." if console.options.ascii_only else "█▏"
    lines = [plain(title, "bold")] if title else []
    for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True):
        bar = full * round(count / max(counts) * room) or sliver * bool(count)
        label = f"{number(low, 's'):>8} to {number(high, 's'):>8} {count:>10,.0f} "
        lines.append(plain(label) + plain(Marked(bar, "trend")))
    return Group(*lines)
