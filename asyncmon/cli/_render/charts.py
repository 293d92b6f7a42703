"""The charts of a report's page, each as a card."""

import itertools
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from asyncmon import Summary
from asyncmon._text.html import tag
from asyncmon._text.values import SECONDS, duration, format_value, local_time, short_name
from asyncmon.cli._render import plots
from asyncmon.cli._render.html import card
from asyncmon.cli._render.plots import BLUE, COLOURS, GREY, ORANGE, RED, SHADE, Figure, line
from asyncmon.runs._report.rows import Plain
from asyncmon.runs._report.sections import (
    Reports,
    benchmark_title,
    field_rows,
    resource_rows,
    stall_title,
    stat_rows,
)
from asyncmon.runs._report.series_table import by_series, has_rate, series_title, trend_of
from asyncmon.runs._report.several import gathered

_LIMIT = re.compile(r"(process|gpu)/\w+_limit")  # a constant, for which the table is enough
_FEW_POINTS = 30
_MOST_COLOURED = 4  # among many lines
_FAR = 6  # times the usual distance between lines
_MOST_LINES = 256
_MOST_MARKS = 40
_REST = "#b4bccb"
_FAINT = "rgba(125,135,153,0.35)"
_LIGHT_SHADE = "rgba(47,111,222,0.13)"
_MARKS = {"attempt": GREY, "stall": RED, "blocked": ORANGE}


class _StepPart(NamedTuple):
    name: str
    seconds: list[float | None]
    colour: str


def step_card(report: Plain, reports: Reports) -> Element:
    """Step time, as a stack of its parts."""
    chart = report["step_time"]
    parts = _step_parts(chart, reports)
    places = _places(chart["at"], chart["axis"])
    traces = []
    for part in parts:
        filled = {"stackgroup": "step", "fillcolor": part.colour, "line": {"width": 0}}
        traces.append(line("", places, part.seconds, part.colour) | filled | {"hoverinfo": "x+y"})

    about = chart["timer"] or "from step to step"
    upward = plots.value_axis("s")
    if totals := sorted(total for total in chart["total"] if total is not None):
        usual = totals[int(len(totals) * 0.97)]
        if totals[-1] > 3 * usual:  # a compiling first step would flatten all the rest
            upward["range"] = [0, 1.3 * usual]
            about += f", cut off below its peak of {duration(totals[-1])}"

    marks = _marks(report, chart["axis"], labelled=True)
    figure = plots.figure(traces, _across(chart["axis"]), upward, hovermode="closest", **marks)
    title = f"Step time in {report['name']}" if len(reports) > 1 else "Step time"
    legend = [(part.name, part.colour) for part in parts] if chart["parts"] else []
    return card(title, about, figure, legend, [part.name for part in parts])


def _step_parts(chart: Plain, reports: Reports) -> list[_StepPart]:
    """From the bottom of the stack up. A part has one colour in all the runs."""
    if not chart["parts"]:
        return [_StepPart("step", chart["rest"], BLUE)]
    names = []
    for report in reports:
        if report["step_time"]:
            names += [part["name"] for part in report["step_time"]["parts"]]
    colours = dict(zip(dict.fromkeys(names), itertools.cycle(COLOURS)))
    stack = [_StepPart("the rest", chart["rest"], _REST)]
    # The steadiest lie lowest, so that one part's peaks do not lift the others.
    for part in sorted(chart["parts"], key=_unrest):
        stack.append(_StepPart(part["name"], part["seconds"], colours[part["name"]]))
    return stack


def _unrest(part: Plain) -> float:
    warm_up = len(part["seconds"]) // 10
    later = np.array(part["seconds"][warm_up:], float)
    return float(np.nan_to_num(later).std())


def stat_cards(reports: Reports) -> list[Element]:
    return _series_cards(stat_rows(reports), reports)


def resource_cards(reports: Reports) -> list[Element]:
    rows = [row for row in resource_rows(reports) if not _LIMIT.fullmatch(row["name"])]
    return _series_cards(rows, reports)


def field_cards(reports: Reports) -> list[Element]:
    return _series_cards(field_rows(reports), reports)


def _series_cards(rows: Sequence[Plain], reports: Reports) -> list[Element]:
    """A chart for each series, and then, for one run, the distributions."""
    groups = by_series(rows)
    if len(reports) > 1:
        return [_runs_card(group, reports) for group in groups if any(map(_has_curve, group))]
    curves = []
    distributions = []
    for row, *_ in groups:
        if _has_curve(row):
            curve_card = _lines_card if row["lines"] else _bands_card
            curves.append(curve_card(row, _marks(reports[0], row["axis"])))
        summary = _summary(row)
        if _has_distribution(row, summary):
            figure = plots.distribution(summary, row["unit"])
            distributions.append(card(series_title(row), "distribution", figure))
    return curves + distributions


def _has_curve(row: Plain) -> bool:
    return len(row["trend"]) > 1


def _has_distribution(row: Plain, summary: Summary) -> bool:
    if row["kind"] not in ("timer", "samples") or has_rate(row):
        return False
    is_steady = row["unit"] in SECONDS or row["axis"] != "step" or len(row["trend"]) == 1
    return is_steady and bool(summary.weight) and summary.min < summary.max


def _bands_card(row: Plain, marks: Figure) -> Element:
    """The mean, within bands from p10 to p90 and from p1 to p99."""
    places, values = _columns(trend_of(row), row["axis"])
    traces = list(_bands(row, places))
    about = "mean, p10–p90, p1–p99" if traces else _about(row)
    traces.append(_trace("rate" if has_rate(row) else "mean", places, values, BLUE))
    traces += _crosses(row)
    upward = _upward(row, traces)
    figure = plots.figure(traces, _across(row["axis"]), upward, hovermode="x unified", **marks)
    return card(series_title(row), about, figure)


def _bands(row: Plain, places: Sequence[Any]) -> Iterator[Figure]:
    bands = row.get("bands")
    if has_rate(row) or not bands or bands["p1"] == bands["p99"]:
        return
    edge = {"mode": "lines", "line": {"width": 0}}
    for low, high, shade in (("p1", "p99", _LIGHT_SHADE), ("p10", "p90", SHADE)):
        yield line(low, places, bands[low], BLUE) | edge
        yield line(high, places, bands[high], BLUE) | edge | {"fill": "tonexty", "fillcolor": shade}


def _lines_card(row: Plain, marks: Figure) -> Element:
    """A line for each rank or label. Among many, only those that stand out have a colour."""
    lines = row["lines"]
    coloured = len(lines)
    if coloured > len(COLOURS):
        lines, coloured = _most_unusual_first(lines)
    lines = lines[:_MOST_LINES]

    traces = []
    legend = []
    for index, member in enumerate(lines):
        places, values = _columns(member["trend"], row["axis"])
        if index < coloured:
            trace = _trace("", places, values, COLOURS[index])
            legend.append((member["name"] or "no labels", COLOURS[index]))
        else:
            trace = line("", places, values, _FAINT, width=1) | {"mode": "lines"}
        traces.append(trace | {"hoverinfo": "x+y"})
    if others := len(lines) - coloured:
        name = f"{others:,} others" if coloured else f"{others:,}, none apart"
        legend.append((name, _FAINT))

    traces.reverse()  # so that the coloured ones are drawn on top
    traces += _crosses(row)
    names = [*(member["name"] for member in reversed(lines)), "NaN or inf"]
    about = _about(row)
    if len(lines) < len(row["lines"]):
        about += f", the {len(lines)} most unusual of {len(row['lines']):,}"
    upward = _upward(row, traces)
    figure = plots.figure(traces, _across(row["axis"]), upward, hovermode="closest", **marks)
    return card(series_title(row), about, figure, legend, names)


def _most_unusual_first(lines: Sequence[Plain]) -> tuple[list[Plain], int]:
    """The lines by the distance of their mean from the middle one's, and how many are far off."""
    levels = [_level(member["trend"]) for member in lines]
    middle = statistics.median_low(levels)
    distances = [abs(level - middle) for level in levels]
    far = max(_FAR * statistics.median_low(distances), abs(middle) / 50)
    apart = sum(distance > far for distance in distances)
    order = sorted(range(len(lines)), key=lambda index: -distances[index])
    return [lines[index] for index in order], min(apart, _MOST_COLOURED)


def _level(points: Sequence[Sequence[Any]]) -> float:
    values = [value for _, value in points if value is not None]
    return float(sum(value / len(values) for value in values))


def _runs_card(rows: Sequence[Plain], reports: Reports) -> Element:
    """A line for each run that has this series on the same axis as the first."""
    first = rows[0]
    axis = first["axis"]
    run_names = [report["name"] for report in reports]
    traces = []
    legend = []
    for row in rows:
        if row["axis"] != axis:
            continue
        index = run_names.index(row["run"])
        colour = COLOURS[index % len(COLOURS)]
        points = trend_of(row)
        places = [at for at, _ in points]
        values = [value for _, value in points]
        if axis == "time":  # runs begin at different times
            places = [(at - reports[index]["first_ns"]) / 1e9 for at in places]
        traces.append(_trace("", places, values, colour) | {"hoverinfo": "x+y"})
        legend.append((row["run"], colour))
    across = plots.axis("seconds from the start" if axis == "time" else axis)
    figure = plots.figure(traces, across, _upward(first, traces), hovermode="closest")
    return card(series_title(first), _about(first), figure, legend, [name for name, _ in legend])


def benchmark_cards(reports: Reports) -> list[Element]:
    """A curve for each sweep or search, and then each run's distribution."""
    measured = [run for run in gathered(reports, "benchmarks") if run["latency"]["weight"]]
    sweeps: dict[str, list[Plain]] = {}
    for run in measured:
        if run["sweep_id"] and run["question"] in ("sweep", "capacity"):
            sweeps.setdefault(run["sweep_id"], []).append(run)
    cards = []
    for sweep in sweeps.values():
        about = f"latency against throughput, by {short_name(sweep[0]['parameter'] or '?')}"
        cards.append(card(sweep[0]["name"], about, _load_curve(sweep)))
    for run in measured:
        figure = plots.distribution(_summary(run), "s")
        cards.append(card(benchmark_title(run), "latency", figure))
    return cards


def _load_curve(runs: Sequence[Plain]) -> Figure:
    """Latency against throughput. Each point is labelled with the value that was swept."""
    runs = sorted(runs, key=lambda run: _swept_number(run) or 0)
    throughputs = [run["throughput"] for run in runs]
    markers = plots.overload_markers([run["overloaded"] for run in runs])

    def curve(name: str, colour: str) -> Figure:
        latencies = [run["latency"][name] for run in runs]
        return line(name, throughputs, latencies, colour) | markers

    values = map(_swept_number, runs)
    labels = {
        "mode": "lines+markers+text",
        "text": ["" if value is None else format_value(value) for value in values],
        "textposition": "top center",
        "cliponaxis": False,
    }
    traces = [curve("p50", BLUE), curve("p99", ORANGE) | labels]
    across = plots.axis("calls a second")
    upward = plots.latency_axis(list(map(_summary, runs)))
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    return plots.figure(traces, across, upward, showlegend=True, legend=legend)


def _swept_number(run: Plain) -> float | None:
    return run["value"] if isinstance(run["value"], float) else None


def stall_cards(reports: Reports) -> list[Element]:
    return [_stall_card(stall) for stall in gathered(reports, "stalls")]


def _stall_card(stall: Plain) -> Element:
    """The context and the stack of the latest stall at one place."""
    latest = stall["latest"]
    facts = [(name, latest[name]) for name in ("step", "rank", "task", "thread")]
    facts += latest["labels"].items()
    facts += latest["context"].items()
    about = [f"{name}={value}" for name, value in facts if value is not None]
    if latest["time_ns"]:
        about.insert(0, local_time(latest["time_ns"]))
    caption = tag("figcaption", tag("b", stall_title(stall)), tag("span", ", ".join(about)))
    stack = latest["stack"].rstrip() or "No stack was recorded."
    return tag("figure", caption, tag("pre", *stack.split("\n")), kind="wide")


def _summary(row: Plain) -> Summary:
    # Strict JSON has null for a sum that overflowed, which no chart draws.
    stored = {key: np.inf if value is None else value for key, value in row["summary"].items()}
    return Summary.from_dict(stored)


def _about(row: Plain) -> str:
    return "a second" if has_rate(row) else f"by {row['axis']}"


def _trace(name: str, places: Sequence[Any], values: Sequence[float | None], colour: str) -> Figure:
    mode = "lines" if len(places) > _FEW_POINTS else "lines+markers"
    return line(name, places, values, colour) | {"mode": mode, "marker": {"size": 4}}


def _crosses(row: Plain) -> Iterator[Figure]:
    """A trace with a cross at each NaN or infinity, if there is one."""
    if not row["nonfinite_at"]:
        return
    places = _places(row["nonfinite_at"], row["axis"])
    top = max((value for _, value in trend_of(row) if value is not None), default=0)
    yield line("NaN or inf", places, [top] * len(places), RED) | {
        "mode": "markers",
        "marker": {"symbol": "x", "size": 7, "color": RED},
        "hoverinfo": "name",
    }


def _upward(row: Plain, traces: Sequence[Figure]) -> Figure:
    """The axis for these traces' values."""
    values = [value for trace in traces for value in trace["y"] if value is not None]
    low = min(values, default=0)
    high = max(values, default=0)
    unit = row["unit"]
    if unit in SECONDS and plots.is_wide(low, high):
        return plots.log_axis(unit, low, high)
    axis = plots.value_axis(unit)
    if low == high != 0:  # plotly's ±1 would draw a small constant as zero
        return axis | {"range": sorted([0, 2 * high])}
    if unit == "By" and low >= 0 and 1024 < high < 2**50:  # plotly counts in thousands
        gap = 2 ** math.ceil(math.log2(high / 5))
        ticks = list(range(0, int(high) + gap, gap))
        texts = [format_value(tick, "By") for tick in ticks]
        return axis | {"rangemode": "tozero", "tickvals": ticks, "ticktext": texts}
    if has_rate(row):
        return axis | {"rangemode": "tozero", "exponentformat": "SI"}
    return axis


def _columns(points: Sequence[Sequence[Any]], axis: str) -> tuple[list[Any], list[float | None]]:
    places = _places([at for at, _ in points], axis)
    return places, [value for _, value in points]


def _places(places: Sequence[int], axis: str) -> list[Any]:
    """Places on an axis, in the form that plotly takes."""
    if axis != "time":
        return list(places)
    moments = [datetime.fromtimestamp(max(time_ns, 0) / 1e9) for time_ns in places]
    return [moment.isoformat(" ", "milliseconds") for moment in moments]


def _across(axis: str) -> Figure:
    return {"type": "date"} if axis == "time" else plots.axis(axis)


def _marks(report: Plain, axis: str, labelled: bool = False) -> Figure:
    """A rule where each later attempt began, and a tick at each stall, or a rule if `labelled`."""
    key = {"step": "step", "time": "time_ns"}.get(axis)
    placed = [mark for mark in report["marks"] if key and mark[key] is not None]
    shapes = []
    labels: dict[str, Figure] = {}  # by their text, so that each is written once
    for mark in placed[:_MOST_MARKS]:
        [at] = _places([mark[key]], axis)
        text = mark["kind"]
        colour = _MARKS[text]
        is_attempt = text == "attempt"
        if is_attempt:
            text += f" {mark['attempt']}"
        if labelled or is_attempt:
            shapes.append(plots.rule(at, colour, width=1.2))
        else:
            shapes.append(plots.rule(at, colour, width=2, dash=None, height=0.08))
        if labelled:
            labels.setdefault(text, plots.label(at, text, colour))
    return {"shapes": shapes, "annotations": list(labels.values())}
