"""Benchmark results as one page, with all of them overlaid in each figure."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from xml.etree.ElementTree import Element

from asyncmon import Summary
from asyncmon._text.tables import counted, short_name, text_of
from asyncmon.bench import Capacity, ExecutionStats, Sweep
from asyncmon.bench._tables import (
    Result,
    Runs,
    describe,
    labelled_groups,
    overview,
    pooled,
    runs_by_rate,
)
from asyncmon.cli._errors import CommandError, check_writable
from asyncmon.cli._render import plots
from asyncmon.cli._render.html import card, page, sheet, tag

_PARTS = {"latency": "Latency", "ttft": "TTFT", "tpot": "TPOT", "itl": "ITL"}
# Quantiles are placed by their nines, so that p90, p99 and p99.9 are equally far apart.
_NINES = [step / 20 for step in range(81)]
_TICKS = {0: "min", 0.30103: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99"}


def check_page(path: Path | None) -> None:
    check_writable(path, "--html")
    if path and find_spec("plotly") is None:
        raise CommandError("--html needs plotly: install asyncmon's 'html' extra")


def write_page(path: Path, results: Mapping[str, Result]) -> None:
    title = ", ".join(results) if len(results) <= 3 else counted(len(results), "benchmark")
    palette = itertools.cycle(plots.COLOURS)
    colours = dict(zip(results, palette, strict=False))
    group_colours: dict[str, str] = {}
    for name, result in results.items():  # A comparison's second side needs one of its own.
        for index, label in enumerate(labelled_groups({name: result})):
            group_colours[label] = next(palette) if index else colours[name]
    groups = labelled_groups(results)
    cards = [*_series_cards(results, colours), *_quantile_cards(groups, group_colours)]
    table = [sheet(overview(results))] if len(results) > 1 else []
    body = [
        tag("header", tag("h1", title)),
        tag("section", *table, tag("div", *cards, kind="cards")),
        *(_section(name, result, len(results) > 1) for name, result in results.items()),
    ]
    path.write_text(page(f"{title} · asyncmon", body), encoding="utf-8")


def _section(name: str, result: Result, named: bool) -> Element:
    about = describe(result)
    return tag(
        "section",
        tag("h2", f"{name} · " * named + text_of(about.verdict)),
        tag("p", " · ".join([*about.facts, about.machine])),
        sheet(about.grid),
        *(tag("p", text, kind="warning") for text in about.warnings),
    )


def _quantile_cards(groups: Mapping[str, Runs], palette: Mapping[str, str]) -> Iterator[Element]:
    for part, title in _PARTS.items():
        pools = {label: pooled(runs, part) for label, runs in groups.items()}
        if not (pools := {label: times for label, times in pools.items() if times.count}):
            continue
        traces = [_quantile_curve(times, palette[label]) for label, times in pools.items()]
        across = {"tickvals": list(_TICKS), "ticktext": list(_TICKS.values())}
        figure = plots.figure(traces, across, _time_axis(list(pools.values())))
        yield card(title, "by quantile", figure, [(n, palette[n]) for n in pools], list(pools))


def _quantile_curve(times: Summary, colour: str) -> plots.Figure:
    """As far as there are samples for."""
    nines = [each for each in _NINES if 10**each <= max(times.count, 2)]
    values = [times.quantile(1 - 10**-each) for each in nines]
    return plots.line("", nines, values, colour) | {"mode": "lines", "hoverinfo": "y"}


def _series_cards(results: Mapping[str, Result], colours: Mapping[str, str]) -> Iterator[Element]:
    """Sweeps and searches, overlaid where they vary the same option."""
    series: dict[str, dict[str, Runs]] = {}
    for name, result in results.items():
        if isinstance(result, Sweep):
            series.setdefault(result.parameter, {})[name] = result.runs
        elif isinstance(result, Capacity):
            series.setdefault("rate", {})[name] = runs_by_rate(result)
    for parameter, members in series.items():
        every_run = [run for runs in members.values() for run in runs]
        legend = [(name, colours[name]) for name in members]
        about = "crosses are overloaded" * any(run.overloaded for run in every_run)
        for title, measure, upward in _measures(every_run):
            traces = [_curve(runs, parameter, measure, colours[n]) for n, runs in members.items()]
            figure = plots.figure(traces, plots.axis(short_name(parameter)), upward)
            yield card(title, about, figure, legend, list(members))


Measure = Callable[[ExecutionStats], float | None]


def _measures(runs: Runs) -> Iterator[tuple[str, Measure, plots.Figure]]:
    rates: dict[str, Measure] = {
        "Calls a second": lambda run: run.iters_per_second,
        "Goodput": lambda run: run.goodput,
        "Items a second": lambda run: run.items_per_second,
        "Tokens a second": lambda run: run.tokens_per_second,
    }
    for title, measure in rates.items():
        if any(map(measure, runs)):
            yield title, measure, plots.value_axis(None) | {"rangemode": "tozero"}
    for part in ("latency", "ttft", "tpot"):
        summaries = [getattr(run, part) for run in runs]
        if any(times.count for times in summaries):
            yield f"{_PARTS[part]}, p99", _p99_of(part), _time_axis(summaries)


def _p99_of(part: str) -> Measure:
    return lambda run: getattr(run, part).quantile(0.99)


def _curve(runs: Runs, parameter: str, measure: Measure, colour: str) -> plots.Figure:
    runs = sorted(runs, key=lambda run: getattr(run.benchmark_config, parameter))
    x = [getattr(run.benchmark_config, parameter) for run in runs]
    marker = {"size": 7, "symbol": ["x" if run.overloaded else "circle" for run in runs]}
    trace = plots.line("", x, list(map(measure, runs)), colour)
    return trace | {"mode": "lines+markers", "marker": marker, "hoverinfo": "x+y"}


def _time_axis(summaries: list[Summary]) -> plots.Figure:
    return plots.latency_axis("s", summaries) | {"rangemode": "tozero"}
