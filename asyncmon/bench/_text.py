"""Numbers and tables as text."""

import math
from collections.abc import Mapping, Sequence


def time_text(seconds: float) -> str:
    if math.isnan(seconds):
        return "n/a"
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3f}{unit}"
    return f"{seconds * 1e6:.3f}us"


def limits_text(limits: Mapping[str, float]) -> str:
    if limits.keys() == {"latency"}:
        return f"within {time_text(limits['latency'])}"
    return "within " + ", ".join(f"{name} {time_text(limit)}" for name, limit in limits.items())


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Columns aligned to the right, but for the last, which is prose."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, [*widths[:-1], 0])).rstrip() for row in rows]


def warning_lines(warnings: Mapping[str, str]) -> list[str]:
    # A warning may quote the model's error, which must not steer a terminal.
    return [
        "Warning: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        for text in warnings.values()
    ]
