"""Benchmark results as one page, with all of them overlaid in each figure."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from xml.etree.ElementTree import Element

from asyncmon import Summary
from asyncmon._text.html import tag
from asyncmon._text.values import short_name
from asyncmon.bench import Capacity, ExecutionStats, Sweep
from asyncmon.bench._results import Result, runs_by_rate, sections_of
from asyncmon.bench._runs_table import pooled
from asyncmon.bench._tables import Groups, labelled_groups, overview
from asyncmon.cli._errors import CommandError, check_writable
from asyncmon.cli._render import plots
from asyncmon.cli._render.html import card, draw, page, title_of

Runs = Sequence[ExecutionStats]
Measure = Callable[[ExecutionStats], float | None]

_PARTS = {"latency": "Latency", "ttft": "TTFT", "tpot": "TPOT", "itl": "ITL"}
# Quantiles are placed by their nines, so that p90, p99 and p99.9 are equally far apart.
_NINES = [step / 20 for step in range(81)]
_TICKS = {0: "min", 0.30103: "p50", 1: "p90", 2: "p99", 3: "p99.9", 4: "p99.99"}


def check_page(path: Path | None) -> None:
    """Fail before the work if a page is asked for, and could not be written."""
    if path and find_spec("plotly") is None:
        raise CommandError("--html needs plotly: install asyncmon's 'html' extra")
    check_writable(path, "--html")


def write_page(path: Path, results: Mapping[str, Result]) -> None:
    is_several = len(results) > 1
    colours, group_colours = _colours(results)
    cards = [
        *_series_cards(results, colours),
        *_quantile_cards(labelled_groups(results), group_colours),
    ]
    table = draw(overview(results)) if is_several else []
    title = title_of(list(results), "benchmark")
    body = [
        tag("header", tag("h1", title)),
        tag("section", *table, tag("div", *cards, kind="cards")),
    ]
    for name, result in results.items():
        if is_several:
            body.append(tag("h2", name))
        for section in sections_of(result):
            body += draw(section)
    path.write_text(page(f"{title} · asyncmon", body), encoding="utf-8")


def _colours(results: Mapping[str, Result]) -> tuple[dict[str, str], dict[str, str]]:
    """One for each result, and one for each group of runs, by their names."""
    palette = itertools.cycle(plots.COLOURS)
    colours = {name: next(palette) for name in results}
    group_colours = {}
    for name, result in results.items():  # a comparison's second side needs one of its own
        for index, label in enumerate(labelled_groups({name: result})):
            group_colours[label] = next(palette) if index else colours[name]
    return colours, group_colours


def _quantile_cards(groups: Groups, colours: Mapping[str, str]) -> Iterator[Element]:
    for part, title in _PARTS.items():
        pools = {label: pooled(runs, part) for label, runs in groups.items()}
        pools = {label: times for label, times in pools.items() if times.count}
        if not pools:
            continue
        traces = [_quantile_curve(times, colours[label]) for label, times in pools.items()]
        across = {"tickvals": list(_TICKS), "ticktext": list(_TICKS.values())}
        figure = plots.figure(traces, across, plots.latency_axis(list(pools.values())))
        legend = [(label, colours[label]) for label in pools]
        yield card(title, "by quantile", figure, legend, list(pools))


def _quantile_curve(times: Summary, colour: str) -> plots.Figure:
    """A time against its quantile, as far as there are samples for."""
    places = [nines for nines in _NINES if 10**nines <= max(times.count, 2)]
    values = [times.quantile(1 - 10**-nines) for nines in places]
    return plots.line("", places, values, colour) | {"mode": "lines", "hoverinfo": "y"}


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
        has_crosses = any(run.overloaded for run in every_run)
        about = "crosses are overloaded" if has_crosses else ""
        for title, measure, upward in _measures(every_run):
            traces = [
                _curve(runs, parameter, measure, colours[name]) for name, runs in members.items()
            ]
            figure = plots.figure(traces, plots.axis(short_name(parameter)), upward)
            yield card(title, about, figure, legend, list(members))


def _measures(runs: Runs) -> Iterator[tuple[str, Measure, plots.Figure]]:
    """A title, a figure of a run and its axis, for each chart that these runs can fill."""
    rates: dict[str, Measure] = {
        "Calls a second": lambda run: run.iters_per_second,
        "Goodput": lambda run: run.goodput,
        "Items a second": lambda run: run.items_per_second,
        "Tokens a second": lambda run: run.tokens_per_second,
        "Input tokens a second": lambda run: run.input_tokens_per_second,
    }
    for title, measure in rates.items():
        if any(map(measure, runs)):
            yield title, measure, plots.value_axis(None) | {"rangemode": "tozero"}
    for part in ("latency", "ttft", "tpot"):
        summaries = [getattr(run, part) for run in runs]
        if any(times.count for times in summaries):
            yield f"{_PARTS[part]}, p99", _p99_of(part), plots.latency_axis(summaries)


def _p99_of(part: str) -> Measure:
    return lambda run: getattr(run, part).quantile(0.99)


def _curve(runs: Runs, parameter: str, measure: Measure, colour: str) -> plots.Figure:
    runs = sorted(runs, key=lambda run: getattr(run.benchmark_config, parameter))
    settings = [getattr(run.benchmark_config, parameter) for run in runs]
    trace = plots.line("", settings, list(map(measure, runs)), colour)
    markers = plots.overload_markers([run.overloaded for run in runs])
    return trace | markers | {"hoverinfo": "x+y"}
