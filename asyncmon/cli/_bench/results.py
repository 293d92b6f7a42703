"""Benchmark results on a terminal."""

import itertools
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType

from asyncmon import Summary
from asyncmon.bench import Capacity, Comparison, ExecutionStats, Repeats, Sweep
from asyncmon.bench._capacity import meets_limit
from asyncmon.bench._results import Result
from asyncmon.cli._histogram import histogram
from asyncmon.cli._terminal import paragraphs, plain, table, warning
from asyncmon.cli._text import (
    QUANTILES,
    Cell,
    Grid,
    Marked,
    counted,
    exact,
    number,
    setting,
    short_name,
)

_BINS, _LONGEST_BAR = 12, 40
_AROUND_A_BAR = 34  # columns

Parts = Iterator[RenderableType]


def as_text(result: Result, console: Console) -> RenderableType:
    match result:
        case ExecutionStats():
            parts, runs = _run(result, console), [result]
        case Sweep():
            parts, runs = _sweep(result, console), list(result.runs)
        case Repeats():
            parts, runs = _repeats(result, console), list(result.runs)
        case Capacity():  # its runs are meant to end in overload
            parts = _capacity(result, console)
            runs = [run for run in result.runs if run.benchmark_config.rate == result.rate]
        case Comparison():
            return paragraphs([*_comparison(result, console), *_warnings(result.warnings)])
    first_of_each = {code: text for run in runs[::-1] for code, text in run.warnings.items()}
    return paragraphs([*parts, *_warnings(first_of_each)])


def _warnings(warnings: dict[str, str]) -> list[RenderableType]:
    return [Group(*map(warning, warnings.values()))] if warnings else []


def _run(run: ExecutionStats, console: Console) -> Parts:
    config = run.benchmark_config
    callers = counted(config.num_calling_threads, f"{config.callers} caller")
    load = f"{number(config.rate)} {config.arrivals} arrivals a second"
    lines = [
        plain(f"{run.name}: {number(run.iters_per_second)} calls a second", "bold"),
        plain(
            f"{counted(run.num_iters, 'call')} in {number(run.total_time_seconds, 's')}, "
            f"{callers}, {load if config.rate else 'back to back'}"
        ),
    ]
    if run.goodput is not None:
        limit = number(config.latency_limit, "s")
        lines.append(plain(f"Goodput: {number(run.goodput)} calls a second within {limit}"))
    yield Group(*lines, _machine(run))
    parts = {"latency": run.latency}
    if config.rate:
        parts |= {"queue time": run.queue_time, "service time": run.service_time}
    rows = [[name, *_times(summary)] for name, summary in parts.items()]
    yield table(Grid("", ["", *_TIMES], rows, spare=["min", "p90"]), console.width)
    yield from _histogram(run.latency, console)


def _sweep(sweep: Sweep, console: Console) -> Parts:
    best = sweep.best
    choice = setting(sweep.parameter, getattr(best.benchmark_config, sweep.parameter))
    verdict = f"{best.name}: best with {choice}, {number(best.iters_per_second)} calls a second"
    yield Group(plain(verdict, "bold"), _machine(best))
    marks = [
        _overload(run) or (Marked("best", "good") if run is best else "") for run in sweep.runs
    ]
    yield _runs_table(sweep.parameter, sweep.runs, marks, console)
    yield from _histogram(best.latency, console, f"Latency with {choice}")


def _repeats(repeats: Repeats, console: Console) -> Parts:
    runs = repeats.runs
    slowest, *_, fastest = sorted(run.iters_per_second for run in runs)
    verdict = f"{runs[0].name}: {number(slowest)} to {number(fastest)} calls a second"
    yield Group(plain(f"{verdict} in {len(runs)} runs", "bold"), _machine(runs[0]))
    yield _runs_table("seed", runs, list(map(_overload, runs)), console)
    yield from _histogram(_pooled(runs), console, "Latency in all runs")


def _capacity(capacity: Capacity, console: Console) -> Parts:
    runs = capacity.runs
    goal = f"the p{capacity.quantile * 100:g} within {number(capacity.latency_limit, 's')}"
    rate = f"{number(capacity.rate)} calls a second keep" if capacity.rate else "no rate kept"
    failed = f"; {number(capacity.failed_rate)} did not" * bool(
        capacity.rate and capacity.failed_rate
    )
    yield Group(plain(f"{runs[0].name}: {rate} {goal}{failed}", "bold"), _machine(runs[0]))
    # A rate's runs stop at its first failure, so the last one has the verdict.
    lasts = {run.benchmark_config.rate or 0: run for run in runs}
    shown = [lasts[rate] for rate in sorted(lasts)]
    marks = [
        Marked("passed", "good") if meets_limit(run, capacity.quantile) else Marked("failed", "bad")
        for run in shown
    ]
    yield _runs_table("rate", shown, marks, console)
    passing = [run for run in runs if run.benchmark_config.rate == capacity.rate]
    yield from _histogram(_pooled(passing), console, f"Latency at {number(capacity.rate)} a second")


def _comparison(comparison: Comparison, console: Console) -> Parts:
    rows = []
    for side, runs in (("old", comparison.old.runs), ("new", comparison.new.runs)):
        rate = sum(run.iters_per_second for run in runs) / len(runs)
        rows.append(
            [f"{side}: {runs[0].name}", f"{len(runs)}", number(rate), *_times(_pooled(runs))]
        )
    columns = ["", "runs", "calls/s", *_TIMES]
    yield table(Grid("", columns, rows, spare=["min", "max", "p90", "runs"]), console.width)
    ratio, low, high = (
        f"{r - 1:+.1%}" for r in (comparison.ratio, comparison.low, comparison.high)
    )
    metric = comparison.metric.replace("_", " ")
    text = f"{comparison.verdict.capitalize()}: {metric} {ratio} (99% interval {low} to {high})"
    if comparison.verdict == "inconclusive":
        yield plain(text, "bold")
    else:
        yield plain(Marked(text, "bad" if comparison.verdict == "slower" else "good"))


_TIMES = ("mean", "min", *QUANTILES, "max")


def _times(summary: Summary) -> list[str]:
    values = summary.mean, summary.min, *map(summary.quantile, QUANTILES.values()), summary.max
    return [number(value, "s") for value in values]


def _pooled(runs: Sequence[ExecutionStats]) -> Summary:
    return Summary.merge(run.latency for run in runs)


def _overload(run: ExecutionStats) -> Cell:
    return Marked("overloaded", "bad") if run.overloaded else ""


def _machine(run: ExecutionStats) -> RenderableType:
    known = run.environment
    facts = [known["accelerator"] or known["cpu"], counted(known["cores"], "core")]
    facts.append(f"Python {known['python']}" + ("" if known["gil"] else " without the GIL"))
    if known["torch"]:
        facts += [f"torch {known['torch']}", counted(known["intra_op_threads"], "intra-op thread")]
    return plain(", ".join(facts), "dim")


def _runs_table(
    parameter: str, runs: Sequence[ExecutionStats], marks: Sequence[Cell], console: Console
) -> RenderableType:
    has_limit = runs[0].goodput is not None
    rows = [
        [
            exact(getattr(run.benchmark_config, parameter)),
            number(run.iters_per_second),
            *[number(run.goodput)] * has_limit,
            *_times(run.latency),
            mark,
        ]
        for run, mark in zip(runs, marks, strict=True)
    ]
    title = short_name(parameter)
    columns = [title, "calls/s", *["goodput"] * has_limit, *_TIMES, ""]
    return table(Grid(title, columns, rows, spare=["min", "p90", "max"]), console.width)


def _histogram(latency: Summary, console: Console, title: str | None = None) -> Parts:
    if not latency.count:
        return
    edges, counts, _ = histogram(latency, _BINS)
    room = max(min(console.width - _AROUND_A_BAR, _LONGEST_BAR), 1)
    full, sliver = "#." if console.options.ascii_only else "█▏"
    lines = [plain(title, "bold")] if title else []
    for (low, high), count in zip(itertools.pairwise(edges), counts, strict=True):
        bar = full * round(count / max(counts) * room) or sliver * bool(count)
        label = f"{number(low, 's'):>8} to {number(high, 's'):>8} {count:>10,.0f} "
        lines.append(plain(label) + plain(Marked(bar, "trend")))
    yield Group(*lines)
