"""The charts of a report's page, each as a card."""

import itertools
import math
import re
import statistics
from collections.abc import Sequence
from datetime import datetime
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from asyncmon import Summary
from asyncmon._text.tables import SECONDS, number, short_name
from asyncmon.cli._render import plots as _plots
from asyncmon.cli._render.html import card
from asyncmon.cli._render.plots import BLUE, COLOURS, GREY, ORANGE, RED, SHADE, Figure, line
from asyncmon.runs._report import tables
from asyncmon.runs._report.tables import Plain

_LIMIT = re.compile(r"(process|gpu)/\w+_limit")  # a constant, for which the table is enough
_FEW_POINTS = 30
_MOST_COLOURED = 4  # among many lines
_FAR = 6  # times the usual distance between lines
_REST = "#b4bccb"
_MOST_LINES, _MOST_MARKS = 256, 40
_FAINT = "rgba(125,135,153,0.35)"
_LIGHT_SHADE = "rgba(47,111,222,0.13)"
_MARKS = {"attempt": GREY, "stall": RED, "blocked": ORANGE}
_WIDE = 30


def step_card(report: Plain, reports: Sequence[Plain]) -> Element:
    """Step time, as a stack of its parts. A part has one colour in all the runs."""
    chart, named = report["step_time"], len(reports) > 1
    names = [p["name"] for each in reports if each["step_time"] for p in each["step_time"]["parts"]]
    colours = dict(zip(dict.fromkeys(names), itertools.cycle(COLOURS)))
    # The steadiest lie lowest, so that one part's peaks do not lift the others.
    x, parts = _places(chart["at"], chart["axis"]), sorted(chart["parts"], key=_unrest)
    layers = [(part["name"], part["seconds"], colours[part["name"]]) for part in parts]
    layers.insert(0, ("the rest", chart["rest"], _REST) if parts else ("step", chart["rest"], BLUE))
    traces = [
        line("", x, seconds, colour)
        | {"stackgroup": "step", "fillcolor": colour, "line": {"width": 0}, "hoverinfo": "x+y"}
        for _, seconds, colour in layers
    ]
    upward, about = _plots.value_axis("s"), chart["timer"] or "from step to step"
    totals = sorted(each for each in chart["total"] if each is not None)
    usual = totals[int(len(totals) * 0.97)] if totals else 0
    if totals and totals[-1] > 3 * usual:  # a compiling first step would flatten all the rest
        upward["range"] = [0, 1.3 * usual]
        about += f", cut off below its peak of {number(totals[-1], 's')}"
    marks = _marks(report, chart["axis"], labelled=True)
    figure = _plots.figure(traces, _across(chart["axis"]), upward, hovermode="closest", **marks)
    title = f"Step time in {report['name']}" if named else "Step time"
    legend = [(name, colour) for name, _, colour in layers] if parts else []
    return card(title, about, figure, legend, [name for name, _, _ in layers])


def _unrest(part: Plain) -> float:
    later = np.array(part["seconds"][len(part["seconds"]) // 10 :], float)
    return float(np.nan_to_num(later).std())


def series_cards(rows: Sequence[Plain], reports: Sequence[Plain]) -> list[Element]:
    """A chart for each series, and then the distributions."""
    curves, distributions = [], []
    for alike in tables.alike([row for row in rows if not _LIMIT.fullmatch(row["name"])]):
        row = alike[0]
        title, summary = tables.series_title(row), _summary(row)
        if len(reports) > 1:
            if any(len(each["trend"]) > 1 for each in alike):
                curves.append(_runs_card(title, alike, reports))
            continue
        if len(row["trend"]) > 1:
            draw = _lines_card if row["lines"] else _curve_card
            curves.append(draw(title, row, _marks(reports[0], row["axis"])))
        is_steady = row["unit"] in SECONDS or row["axis"] != "step" or len(row["trend"]) == 1
        has_samples = row["kind"] in ("timer", "samples") and "rate_trend" not in row
        if summary.weight and summary.min < summary.max and is_steady and has_samples:
            figure = _plots.distribution(summary, row["unit"])
            distributions.append(card(title, "distribution", figure))
    return curves + distributions


def _curve_card(title: str, row: Plain, marks: Figure) -> Element:
    """The mean, within bands from p10 to p90 and from p1 to p99."""
    x, y = _columns(tables.trend_of(row), row["axis"])
    bands = row.get("bands") if "rate_trend" not in row else None
    traces: list[Figure] = []
    if bands and bands["p1"] != bands["p99"]:
        for low, high, shade in (("p1", "p99", _LIGHT_SHADE), ("p10", "p90", SHADE)):
            edge = {"mode": "lines", "line": {"width": 0}}
            traces.append(line(low, x, bands[low], BLUE) | edge)
            fill = {"fill": "tonexty", "fillcolor": shade}
            traces.append(line(high, x, bands[high], BLUE) | edge | fill)
    about = "mean, p10–p90, p1–p99" if traces else _about(row)
    traces += [_trace("rate" if "rate_trend" in row else "mean", x, y, BLUE), *_crosses(row)]
    upward = _upward(row, traces)
    figure = _plots.figure(traces, _across(row["axis"]), upward, hovermode="x unified", **marks)
    return card(title, about, figure)


def _lines_card(title: str, row: Plain, marks: Figure) -> Element:
    """A line for each rank or label. Among many, only those that stand out have a colour."""
    lines, coloured = row["lines"], len(row["lines"])
    if coloured > len(COLOURS):
        lines, coloured = _most_unusual_first(lines)
    lines = lines[:_MOST_LINES]
    legend = [
        (x["name"] or "no labels", c) for x, c in zip(lines, COLOURS[:coloured], strict=False)
    ]
    traces: list[Figure] = []
    for index, each in enumerate(lines):
        x, y = _columns(each["trend"], row["axis"])
        faint = {"mode": "lines", "line": {"color": _FAINT, "width": 1}}
        trace = _trace("", x, y, COLOURS[index]) if index < coloured else line("", x, y, "") | faint
        traces.insert(0, trace | {"hoverinfo": "x+y"})  # the coloured ones are drawn on top
    if others := len(lines) - coloured:
        legend.append((f"{others:,} others" if coloured else f"{others:,}, none apart", _FAINT))
    names = [*(each["name"] for each in reversed(lines)), "NaN or inf"]
    traces += _crosses(row)
    upward, about = _upward(row, traces), _about(row)
    if len(lines) < len(row["lines"]):
        about += f", the {len(lines)} most unusual of {len(row['lines']):,}"
    figure = _plots.figure(traces, _across(row["axis"]), upward, hovermode="closest", **marks)
    return card(title, about, figure, legend, names)


def _most_unusual_first(lines: Sequence[Plain]) -> tuple[list[Plain], int]:
    """By the distance of their mean from the middle line's, and how many are far from the rest."""

    def level(each: Plain) -> float:
        values = [value for _, value in each["trend"] if value is not None]
        return float(sum(value / len(values) for value in values))

    levels = list(map(level, lines))
    middle = statistics.median_low(levels)
    distances = [abs(each - middle) for each in levels]
    far = max(_FAR * statistics.median_low(distances), abs(middle) / 50)
    order = sorted(range(len(lines)), key=lambda index: -distances[index])
    return [lines[i] for i in order], min(sum(each > far for each in distances), _MOST_COLOURED)


def _runs_card(title: str, rows: Sequence[Plain], reports: Sequence[Plain]) -> Element:
    """A line for each run. Runs begin at different times, so time counts from each one's start."""
    order, axis = [report["name"] for report in reports], rows[0]["axis"]
    traces, legend = [], []
    for row in (each for each in rows if each["axis"] == axis):
        index, points = order.index(row["run"]), tables.trend_of(row)
        start, colour = reports[index]["first_ns"], COLOURS[index % len(COLOURS)]
        x = [(at - start) / 1e9 if axis == "time" else at for at, _ in points]
        traces.append(_trace("", x, [y for _, y in points], colour) | {"hoverinfo": "x+y"})
        legend.append((row["run"], colour))
    across = _plots.axis("seconds from the start" if axis == "time" else axis)
    figure = _plots.figure(traces, across, _upward(rows[0], traces), hovermode="closest")
    return card(title, _about(rows[0]), figure, legend, [name for name, _ in legend])


def benchmark_cards(runs: Sequence[Plain]) -> list[Element]:
    measured = [run for run in runs if run["latency"]["weight"]]
    sweeps: dict[str, list[Plain]] = {}
    for run in measured:
        if run["sweep_id"] and run["question"] in ("sweep", "capacity"):
            sweeps.setdefault(run["sweep_id"], []).append(run)
    cards = []
    for sweep in sweeps.values():
        about = f"latency against throughput, by {short_name(sweep[0]['parameter'] or '?')}"
        cards.append(card(sweep[0]["name"], about, _load_curve(sweep)))
    for run in measured:
        figure = _plots.distribution(_summary(run), "s")
        cards.append(card(tables.benchmark_title(run), "latency", figure))
    return cards


def _load_curve(runs: Sequence[Plain]) -> Figure:
    """Latency against throughput. Each point is labelled with the value that was swept."""
    runs = sorted(runs, key=lambda run: run["value"] if isinstance(run["value"], float) else 0)
    x = [run["throughput"] for run in runs]
    labels = [number(run["value"]) if isinstance(run["value"], float) else "" for run in runs]
    marker = {"size": 7, "symbol": ["x" if run["overloaded"] else "circle" for run in runs]}
    traces = [
        line(name, x, [run["latency"][name] for run in runs], colour)
        | {"mode": "lines+markers", "marker": marker}
        for name, colour in (("p50", BLUE), ("p99", ORANGE))
    ]
    traces[1] |= {"mode": "lines+markers+text", "text": labels, "textposition": "top center"}
    traces[1]["cliponaxis"] = False
    upward = _plots.latency_axis("s", list(map(_summary, runs))) | {"rangemode": "tozero"}
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    across = _plots.axis("calls a second")
    return _plots.figure(traces, across, upward, showlegend=True, legend=legend)


def _summary(row: Plain) -> Summary:
    """Strict JSON has null for a sum that overflowed, which no chart draws."""
    return Summary.from_dict({k: np.inf if v is None else v for k, v in row["summary"].items()})


def _about(row: Plain) -> str:
    return "a second" if "rate_trend" in row else f"by {row['axis']}"


def _trace(name: str, x: Sequence[Any], y: Sequence[float | None], colour: str) -> Figure:
    mode = "lines" if len(x) > _FEW_POINTS else "lines+markers"
    return line(name, x, y, colour) | {"mode": mode, "marker": {"size": 4}}


def _crosses(row: Plain) -> list[Figure]:
    if not (bad := row["nonfinite_at"]):
        return []
    top = max((y for _, y in tables.trend_of(row) if y is not None), default=0)
    marks = {"mode": "markers", "marker": {"symbol": "x", "size": 7, "color": RED}}
    crosses = line("NaN or inf", _places(bad, row["axis"]), [top] * len(bad), RED)
    return [crosses | marks | {"hoverinfo": "name"}]


def _upward(row: Plain, traces: Sequence[Figure]) -> Figure:
    values = [y for trace in traces for y in trace["y"] if y is not None]
    low, high, axis = min(values, default=0), max(values, default=0), _plots.value_axis(row["unit"])
    if row["unit"] in SECONDS and high > _WIDE * low > 0:  # one slow call would flatten the rest
        return _plots.log_axis(row["unit"], low, high)
    if low == high != 0:  # plotly's ±1 would draw a small constant as zero
        return axis | {"range": sorted([0, 2 * high])}
    if row["unit"] == "By" and low >= 0 and 1024 < high < 2**50:  # plotly counts in thousands
        gap = 2 ** math.ceil(math.log2(high / 5))
        ticks = list(range(0, int(high) + gap, gap))
        texts = [number(tick, "By") for tick in ticks]
        return axis | {"rangemode": "tozero", "tickvals": ticks, "ticktext": texts}
    if "rate_trend" in row:
        return axis | {"rangemode": "tozero", "exponentformat": "SI"}
    return axis


def _columns(points: Sequence[Sequence[Any]], axis: str) -> tuple[list[Any], list[float | None]]:
    return _places([at for at, _ in points], axis), [value for _, value in points]


def _places(places: Sequence[int], axis: str) -> list[Any]:
    def moment(time_ns: int) -> str:
        return datetime.fromtimestamp(max(time_ns, 0) / 1e9).isoformat(" ", "milliseconds")

    return list(map(moment, places) if axis == "time" else places)


def _across(axis: str) -> Figure:
    return {"type": "date"} if axis == "time" else _plots.axis(axis)


def _marks(report: Plain, axis: str, labelled: bool = False) -> Figure:
    """A rule where each later attempt began, and a tick at each stall."""
    key = {"step": "step", "time": "time_ns"}.get(axis)
    shapes, annotations, said = [], [], set()
    for mark in [each for each in report["marks"] if key and each[key] is not None][:_MOST_MARKS]:
        [at], kind = _places([mark[key]], axis), mark["kind"]
        is_rule, colour = labelled or kind == "attempt", _MARKS[kind]
        style = {
            "color": colour,
            "width": 1.2 if is_rule else 2,
            "dash": "dot" if is_rule else None,
        }
        place = {"x0": at, "x1": at, "y0": 0, "y1": 1 if is_rule else 0.08, "yref": "paper"}
        shapes.append({"type": "line", "line": style} | place)
        text = f"attempt {mark['attempt']}" if kind == "attempt" else kind
        if labelled and text not in said:
            said.add(text)
            label = {"text": text, "showarrow": False, "font": {"color": colour}}
            annotations.append(label | {"x": at, "y": 1, "yref": "paper", "yanchor": "bottom"})
    return {"shapes": shapes, "annotations": annotations}
