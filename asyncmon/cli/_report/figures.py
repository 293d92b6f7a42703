"""Plotly figures, as plain data.

They hold numbers and our own words only. Plotly reads tags and links in any text that it is given,
so names, labels and units stay in the page around a figure.
"""

import itertools
import math
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from asyncmon import Summary
from asyncmon._metrics.aggregation import SECONDS
from asyncmon.cli._histogram import histogram
from asyncmon.cli._report.incidents import Run
from asyncmon.cli._report.series import Row
from asyncmon.cli._text import QUANTILES, number

Figure = dict[str, Any]

_BLUE, _ORANGE, _RED, _GREY = "#2f6fde", "#e08a1e", "#d6403a", "#7d8799"
_BANDS = ((0.01, 0.99, "rgba(47,111,222,0.13)"), (0.1, 0.9, "rgba(47,111,222,0.22)"))
_FEW_POINTS = 30
_BINS = 40
_WIDE = 30
_LATEST_NS = 2**63


def curve(row: Row) -> Figure:
    """The mean, within bands from p10 to p90 and from p1 to p99. Crosses mark NaN."""
    points = [point for point in row.points if abs(point.at) < _LATEST_NS]
    x = [_moment(at) if row.axis == "time" else at for at, _ in points]
    summaries = [summary for _, summary in points]
    traces: list[Figure] = []
    if any(summary.min < summary.max for summary in summaries):
        for low, high, colour in _BANDS:
            for q in (low, high):
                edge = _line(f"p{q * 100:g}", x, [each.quantile(q) for each in summaries], _BLUE)
                fill = {"fill": "tonexty", "fillcolor": colour} if q == high else {}
                traces.append(edge | fill | {"mode": "lines", "line": {"width": 0}})
    mode = "lines" if len(points) > _FEW_POINTS else "lines+markers"
    traces.append(_line("mean", x, [each.mean for each in summaries], _BLUE) | {"mode": mode})
    if bad := [at for at, each in zip(x, summaries, strict=True) if each.nonfinite]:
        top = row.summary.max if row.summary.count else 0
        marks = {"mode": "markers", "marker": {"symbol": "x", "size": 7, "color": _RED}}
        traces.append(
            _line("NaN or inf", bad, [top] * len(bad), _RED) | marks | {"hoverinfo": "name"}
        )
    across = {"type": "date"} if row.axis == "time" else _axis(row.axis)
    upward = _latency_axis(row.unit, summaries)
    if row.summary.min == row.summary.max != 0:  # plotly's ±1 would draw a small constant as zero
        upward["range"] = sorted([0, 2 * row.summary.max])
    return _figure(traces, across, upward, hovermode="x unified")


def distribution(summary: Summary, unit: str | None) -> Figure:
    edges, weights, logarithmic = histogram(summary, _BINS)
    # An outline, since bars have no true width on a logarithmic axis.
    x = [edge for pair in itertools.pairwise(edges) for edge in pair]
    y = [weight / summary.weight for weight in weights for _ in range(2)]
    area = _line("share", [x[0], *x, x[-1]], [0, *y, 0], _BLUE)
    area |= {"mode": "lines", "fill": "tozeroy", "fillcolor": _BANDS[1][2]}
    across = _log_axis(unit, edges[0], edges[-1]) if logarithmic else _value_axis(unit)
    shapes, annotations = [], []
    for name, side in (("p50", "right"), ("p99", "left")):
        at = summary.quantile(QUANTILES[name])
        line = {"type": "line", "line": {"color": _ORANGE, "width": 1, "dash": "dot"}}
        shapes.append(line | {"x0": at, "x1": at, "y0": 0, "y1": 1, "yref": "paper"})
        place = {"x": math.log10(at) if logarithmic else at, "y": 1, "yref": "paper"}
        label = {"text": name, "showarrow": False, "font": {"color": _ORANGE}}
        annotations.append(place | label | {"xanchor": side, "yanchor": "bottom"})
    upward = {"tickformat": ".0%", "rangemode": "tozero"}
    return _figure([area], across, upward, shapes=shapes, annotations=annotations)


def load_curve(runs: Sequence[Run]) -> Figure:
    """Latency against throughput. Each point is labelled with the value that was swept."""
    runs = sorted(runs, key=lambda run: run.value if isinstance(run.value, float) else 0)
    x = [run.throughput for run in runs]
    labels = [number(run.value) if isinstance(run.value, float) else "" for run in runs]
    marker = {"size": 7, "symbol": ["x" if run.overloaded else "circle" for run in runs]}
    traces = [
        _line(name, x, [run.latency.quantile(QUANTILES[name]) for run in runs], colour)
        | {"mode": "lines+markers", "marker": marker}
        for name, colour in (("p50", _BLUE), ("p99", _ORANGE))
    ]
    traces[1] |= {"mode": "lines+markers+text", "text": labels, "textposition": "top center"}
    traces[1]["cliponaxis"] = False
    upward = _latency_axis("s", [run.latency for run in runs]) | {"rangemode": "tozero"}
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    return _figure(traces, _axis("calls a second"), upward, showlegend=True, legend=legend)


def _moment(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9).isoformat(" ", "milliseconds")


def _line(name: str, x: Sequence[object], y: Sequence[float], colour: str) -> Figure:
    return {"name": name, "x": x, "y": y, "line": {"color": colour, "width": 1.6}}


def _axis(title: str) -> Figure:
    return {"title": {"text": title, "standoff": 4}}


def _value_axis(unit: str | None) -> Figure:
    if unit in SECONDS:
        return {"tickformat": "~s", "hoverformat": ".3~s", "ticksuffix": "s"}
    return {"hoverformat": ".4~g", "exponentformat": "e"}


def _log_axis(unit: str | None, low: float, high: float) -> Figure:
    """Plotly's own ticks crowd such an axis, and drop the unit from most of them."""
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    digits = (1, 2, 5) if high < low * 40 else (1, 3) if high < low * 400 else (1,)
    ticks = [digit * 10.0**power for power in powers[:: len(powers) // 7 + 1] for digit in digits]
    return _value_axis(unit) | {"type": "log", "tickvals": ticks}


def _latency_axis(unit: str | None, summaries: Sequence[Summary]) -> Figure:
    """Logarithmic for times, if one slow call would otherwise flatten all the rest."""
    tails = [each.quantile(q) for each in summaries if each.weight for q in (0.01, 0.99)]
    if unit in SECONDS and tails and max(tails) > _WIDE * min(tails) > 0:
        return _log_axis(unit, min(tails), max(tails))
    return _value_axis(unit)


def _figure(traces: list[Figure], across: Figure, upward: Figure, **more: object) -> Figure:
    common = {"gridcolor": "rgba(125,135,153,0.18)", "zeroline": False, "automargin": True}
    layout = {
        "xaxis": common | across,
        "yaxis": common | upward,
        "margin": {"l": 8, "r": 8, "t": 16, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": _GREY},
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "hoverlabel": {"bgcolor": "#1d2433", "font": {"color": "#fff"}},
        "showlegend": False,
    }
    return {"data": traces, "layout": layout | more}
