"""Plotly figures, as plain data.

They hold numbers and our own words only. Plotly reads tags and links in any text that it is given,
so names, labels and units stay in the page around a figure.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from asyncmon import Summary
from asyncmon._summary.histogram import histogram
from asyncmon._summary.summary import QUANTILES
from asyncmon._text.values import SECONDS

Figure = dict[str, Any]

BLUE = "#2f6fde"
ORANGE = "#e08a1e"
RED = "#d6403a"
GREY = "#7d8799"
COLOURS = (BLUE, ORANGE, "#2a9d6f", "#a455c9", "#d6569b", "#19a3b8", "#8f6b3a", "#9aa51f")
SHADE = "rgba(47,111,222,0.22)"
_BINS = 40
_WIDE = 30


def distribution(summary: Summary, unit: str | None) -> Figure:
    edges, weights, logarithmic = histogram(summary, _BINS)
    # An outline, since bars have no true width on a logarithmic axis.
    corners = [edge for pair in itertools.pairwise(edges) for edge in pair]
    shares = [weight / summary.weight for weight in weights for _ in range(2)]
    area = line("share", [corners[0], *corners, corners[-1]], [0, *shares, 0], BLUE)
    area |= {"mode": "lines", "fill": "tozeroy", "fillcolor": SHADE}
    shapes = []
    annotations = []
    for name, side in (("p50", "right"), ("p99", "left")):
        at = summary.quantile(QUANTILES[name])
        shapes.append(rule(at, ORANGE, width=1))
        if logarithmic:  # there plotly places a label by the exponent, unlike a shape
            at = math.log10(at)
        annotations.append(label(at, name, ORANGE) | {"xanchor": side})
    across = log_axis(unit, edges[0], edges[-1]) if logarithmic else value_axis(unit)
    upward = {"tickformat": ".0%", "rangemode": "tozero"}
    return figure([area], across, upward, shapes=shapes, annotations=annotations)


def line(
    name: str, x: Sequence[object], y: Sequence[float | None], colour: str, width: float = 1.6
) -> Figure:
    return {"name": name, "x": x, "y": y, "line": {"color": colour, "width": width}}


def overload_markers(overloaded: Sequence[bool]) -> Figure:
    """What gives a line a cross for each run that was overloaded, and a dot for the others."""
    symbols = ["x" if is_overloaded else "circle" for is_overloaded in overloaded]
    return {"mode": "lines+markers", "marker": {"size": 7, "symbol": symbols}}


def rule(
    at: object, colour: str, *, width: float, dash: str | None = "dot", height: float = 1
) -> Figure:
    """An upright line, from the bottom to this share of the figure's `height`."""
    style = {"color": colour, "width": width, "dash": dash}
    place = {"x0": at, "x1": at, "y0": 0, "y1": height, "yref": "paper"}
    return {"type": "line", "line": style} | place


def label(at: object, text: str, colour: str) -> Figure:
    """Our own words, above the figure."""
    place = {"x": at, "y": 1, "yref": "paper", "yanchor": "bottom"}
    return {"text": text, "showarrow": False, "font": {"color": colour}} | place


def axis(title: str) -> Figure:
    return {"title": {"text": title, "standoff": 4}}


def value_axis(unit: str | None) -> Figure:
    if unit in SECONDS:
        return {"tickformat": "~s", "hoverformat": ".3~s", "ticksuffix": "s"}
    if unit == "By":
        return {"tickformat": ".3~s", "hoverformat": ".4~s", "ticksuffix": "B"}
    return {"hoverformat": ".4~g", "exponentformat": "e"}


def log_axis(unit: str | None, low: float, high: float) -> Figure:
    """A logarithmic axis. Plotly's own ticks would crowd it, and most would lack the unit."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    powers = powers[:: len(powers) // 7 + 1]
    if high < low * 40:
        digits = [1, 2, 5]
    elif high < low * 400:
        digits = [1, 3]
    else:
        digits = [1]
    ticks = [digit * 10.0**power for power in powers for digit in digits]
    return value_axis(unit) | {"type": "log", "tickvals": ticks}


def is_wide(low: float, high: float) -> bool:
    """Whether one slow call would flatten all the rest, unless the axis is logarithmic."""
    return high > _WIDE * low > 0


def latency_axis(summaries: Sequence[Summary]) -> Figure:
    tails = []
    for summary in summaries:
        if summary.weight:
            tails += [summary.quantile(0.01), summary.quantile(0.99)]
    if tails and is_wide(min(tails), max(tails)):
        return log_axis("s", min(tails), max(tails)) | {"rangemode": "tozero"}
    return value_axis("s") | {"rangemode": "tozero"}


def figure(traces: list[Figure], across: Figure, upward: Figure, **more: object) -> Figure:
    common = {
        "gridcolor": "rgba(125,135,153,0.18)",
        "zeroline": False,
        "automargin": True,
        "ticklabelstandoff": 4,
    }
    layout = {
        "xaxis": common | across,
        "yaxis": common | upward,
        "margin": {"l": 8, "r": 8, "t": 16, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": GREY},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hoverlabel": {"bgcolor": "#1d2433", "font": {"color": "#fff"}},
        "showlegend": False,
    }
    return {"data": traces, "layout": layout | more}
