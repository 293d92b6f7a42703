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
from asyncmon._text.tables import SECONDS

Figure = dict[str, Any]

BLUE, ORANGE, RED, GREY = "#2f6fde", "#e08a1e", "#d6403a", "#7d8799"
COLOURS = (BLUE, ORANGE, "#2a9d6f", "#a455c9", "#d6569b", "#19a3b8", "#8f6b3a", "#9aa51f")
SHADE = "rgba(47,111,222,0.22)"
_BINS = 40
_WIDE = 30


def distribution(summary: Summary, unit: str | None) -> Figure:
    edges, weights, logarithmic = histogram(summary, _BINS)
    # An outline, since bars have no true width on a logarithmic axis.
    x = [edge for pair in itertools.pairwise(edges) for edge in pair]
    y = [weight / summary.weight for weight in weights for _ in range(2)]
    area = line("share", [x[0], *x, x[-1]], [0, *y, 0], BLUE)
    area |= {"mode": "lines", "fill": "tozeroy", "fillcolor": SHADE}
    across = log_axis(unit, edges[0], edges[-1]) if logarithmic else value_axis(unit)
    shapes, annotations = [], []
    for name, side in (("p50", "right"), ("p99", "left")):
        at = summary.quantile(QUANTILES[name])
        rule = {"type": "line", "line": {"color": ORANGE, "width": 1, "dash": "dot"}}
        shapes.append(rule | {"x0": at, "x1": at, "y0": 0, "y1": 1, "yref": "paper"})
        place = {"x": math.log10(at) if logarithmic else at, "y": 1, "yref": "paper"}
        label = {"text": name, "showarrow": False, "font": {"color": ORANGE}}
        annotations.append(place | label | {"xanchor": side, "yanchor": "bottom"})
    upward = {"tickformat": ".0%", "rangemode": "tozero"}
    return figure([area], across, upward, shapes=shapes, annotations=annotations)


def line(name: str, x: Sequence[object], y: Sequence[float | None], colour: str) -> Figure:
    return {"name": name, "x": x, "y": y, "line": {"color": colour, "width": 1.6}}


def axis(title: str) -> Figure:
    return {"title": {"text": title, "standoff": 4}}


def value_axis(unit: str | None) -> Figure:
    if unit in SECONDS:
        return {"tickformat": "~s", "hoverformat": ".3~s", "ticksuffix": "s"}
    if unit == "By":
        return {"tickformat": ".3~s", "hoverformat": ".4~s", "ticksuffix": "B"}
    return {"hoverformat": ".4~g", "exponentformat": "e"}


def log_axis(unit: str | None, low: float, high: float) -> Figure:
    """Plotly's own ticks crowd such an axis, and drop the unit from most of them."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    digits = (1, 2, 5) if high < low * 40 else (1, 3) if high < low * 400 else (1,)
    ticks = [digit * 10.0**power for power in powers[:: len(powers) // 7 + 1] for digit in digits]
    return value_axis(unit) | {"type": "log", "tickvals": ticks}


def latency_axis(unit: str | None, summaries: Sequence[Summary]) -> Figure:
    """Logarithmic for times, if one slow call would otherwise flatten all the rest."""
    tails = [each.quantile(q) for each in summaries if each.weight for q in (0.01, 0.99)]
    if unit in SECONDS and tails and max(tails) > _WIDE * min(tails) > 0:
        return log_axis(unit, min(tails), max(tails))
    return value_axis(unit)


def figure(traces: list[Figure], across: Figure, upward: Figure, **more: object) -> Figure:
    common = {"gridcolor": "rgba(125,135,153,0.18)", "zeroline": False, "automargin": True}
    common["ticklabelstandoff"] = 4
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
