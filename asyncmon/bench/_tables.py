"""Benchmark results in words and tables, which the terminal and the page share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon._text.tables import (
    NOTHING,
    Cell,
    Grid,
    Marked,
    counted,
    exact,
    number,
    setting,
    short_name,
)
from asyncmon.bench._results import Capacity, Comparison, Repeats, Sweep
from asyncmon.bench._stats import ExecutionStats

Result = ExecutionStats | Sweep | Repeats | Capacity | Comparison
Runs = Sequence[ExecutionStats]

_TIMES = ("mean", "min", *QUANTILES, "max")
_STREAM_COLUMNS = [(part, name) for part in ("ttft", "tpot") for name in ("p50", "p99")]
_SPARE = ("min", "p90", "max", "memory", "runs", "mean", "tpot p50", "ttft p50", "p50")


@dataclass(frozen=True)
class Description:
    verdict: Cell
    facts: list[str]
    machine: str
    grid: Grid
    warnings: list[str]
    groups: dict[str, Runs] = field(default_factory=dict)
    """The runs that stand for the result, under words that say which they are."""


def describe(result: Result) -> Description:
    match result:
        case ExecutionStats():
            return _run(result)
        case Sweep():
            return _sweep(result)
        case Repeats():
            return _repeats(result)
        case Capacity():
            return _capacity(result)
        case Comparison():
            return _comparison(result)


def overview(results: Mapping[str, Result]) -> Grid:
    """Several results side by side."""
    groups = labelled_groups(results)
    return _runs_grid("result", list(groups), list(groups.values()), [""] * len(groups))


def labelled_groups(results: Mapping[str, Result]) -> dict[str, Runs]:
    return {
        f"{name} {which}".strip(): runs
        for name, result in results.items()
        for which, runs in describe(result).groups.items()
    }


def pooled(runs: Runs, part: str = "latency") -> Summary:
    return Summary.merge(getattr(run, part) for run in runs)


def runs_by_rate(capacity: Capacity) -> Runs:
    """A rate's runs stop at its first failure, so the last one has the verdict."""
    lasts = {run.benchmark_config.rate or 0: run for run in capacity.runs}
    return [lasts[rate] for rate in sorted(lasts)]


def memory(size: float | None) -> str:
    if not size:
        return NOTHING
    return f"{number(size / 1e9)} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _run(run: ExecutionStats) -> Description:
    verdict = f"{run.name}: {number(run.iters_per_second)} calls a second"
    if run.items_per_second:
        verdict += f", {number(run.items_per_second)} items a second"
    if run.num_tokens:
        verdict += f", {number(run.tokens_per_second)} tokens a second"
    length = f"{counted(run.num_iters, 'call')} in {number(run.total_time_seconds, 's')}"
    facts = [f"{length}, {_callers(run)}, {_arrivals(run)}"]
    if run.objectives:
        facts.append(f"Goodput: {number(run.goodput)} calls a second {_within(run)}")
    if run.peak_memory:
        facts.append(f"Peak memory {memory(run.peak_memory)}, CPU {run.cpu_use or 0:.0%} of a core")
    parts = {"latency": run.latency}
    if run.queue_time.count:
        parts |= {"queue time": run.queue_time, "service time": run.service_time}
    streams = {"ttft": run.ttft, "tpot": run.tpot, "itl": run.itl}
    parts |= {name: times for name, times in streams.items() if times.count}
    rows = [[name, *_times(summary)] for name, summary in parts.items()]
    grid = Grid("", ["", *_TIMES], rows, spare=["min", "p90"])
    return Description(verdict, facts, _machine(run), grid, _warnings([run]), {"": [run]})


def _sweep(sweep: Sweep) -> Description:
    best, runs = sweep.best, sweep.runs
    choice = setting(sweep.parameter, getattr(best.benchmark_config, sweep.parameter))
    speed = f"{number(best.iters_per_second)} calls"
    if best.items_per_second:
        speed = f"{number(best.items_per_second)} items"
    verdict = f"{best.name}: best with {choice}, {speed} a second"
    marks = [_overload(run) or (Marked("best", "good") if run is best else "") for run in runs]
    grid = _grid_by(sweep.parameter, runs, marks)
    warnings = _warnings(runs, sweep.parameter)
    return Description(verdict, [], _machine(best), grid, warnings, {f"with {choice}": [best]})


def _repeats(repeats: Repeats) -> Description:
    runs = repeats.runs
    rates = [run.iters_per_second for run in runs]
    speed = f"{number(min(rates))} to {number(max(rates))} calls a second"
    verdict = f"{runs[0].name}: {speed} in {len(runs)} runs"
    grid = _grid_by("seed", runs, list(map(_overload, runs)))
    return Description(verdict, [], _machine(runs[0]), grid, _warnings(runs), {"in all runs": runs})


def _capacity(capacity: Capacity) -> Description:
    first, shown = capacity.runs[0], runs_by_rate(capacity)
    goal = f"the p{capacity.quantile * 100:g} {_within(first)}"
    verdict = f"{first.name}: no rate kept {goal}"
    if capacity.rate:
        verdict = f"{first.name}: {number(capacity.rate)} calls a second keep {goal}"
        verdict += f"; {number(capacity.failed_rate)} did not" * bool(capacity.failed_rate)
    marks = [
        Marked("passed", "good")
        if (run.benchmark_config.rate or 0) <= capacity.rate
        else Marked("failed", "bad")
        for run in shown
    ]
    # The other runs are meant to end in overload, and each is too short for some quantile.
    passing = [run for run in capacity.runs if run.benchmark_config.rate == capacity.rate]
    warnings = _warnings(passing, but=("few_samples", *capacity.warnings))
    return Description(
        verdict,
        [f"With {_callers(first)}"],
        _machine(first),
        _grid_by("rate", shown, marks),
        [*capacity.warnings.values(), *warnings],
        {f"at {number(capacity.rate)} a second": passing} if passing else {},
    )


def _comparison(comparison: Comparison) -> Description:
    sides: dict[str, Runs] = {"old": comparison.old.runs, "new": comparison.new.runs}
    labels = [f"{side}: {runs[0].name}" for side, runs in sides.items()]
    ratio, low, high = (
        f"{r - 1:+.1%}" for r in (comparison.ratio, comparison.low, comparison.high)
    )
    metric, word = comparison.metric.replace("_", " "), comparison.verdict
    text = f"{word.capitalize()}: {metric} {ratio} (99% interval {low} to {high})"
    if "more_errors" in comparison.warnings:
        text = "Slower: new fails more of its calls"
    return Description(
        text if word == "inconclusive" else Marked(text, "bad" if word == "slower" else "good"),
        [f"Stalls rarer than 1 call in {comparison.rarest_stall:,} may have gone unseen."],
        _machine(comparison.new.runs[0]),
        _runs_grid("", labels, list(sides.values()), ["", ""]),
        list(comparison.warnings.values()),
        sides,
    )


def _warnings(runs: Runs, parameter: str | None = None, but: Sequence[str] = ()) -> list[str]:
    """The first of each kind, with the value of `parameter` in the run that it is from."""
    first_of_each: dict[str, str] = {}
    for run in runs:
        which = parameter and setting(parameter, getattr(run.benchmark_config, parameter))
        for code, text in run.warnings.items():
            first_of_each.setdefault(code, f"With {which}: {text}" if which else text)
    return [text for code, text in first_of_each.items() if code not in but]


def _times(summary: Summary) -> list[str]:
    values = summary.mean, summary.min, *map(summary.quantile, QUANTILES.values()), summary.max
    return [number(value, "s") for value in values]


def _overload(run: ExecutionStats) -> Cell:
    return Marked("overloaded", "bad") if run.overloaded else ""


def _callers(run: ExecutionStats) -> str:
    config = run.benchmark_config
    if config.num_calling_threads is None:
        return "as many callers as needed"
    return counted(config.num_calling_threads, f"{config.callers} caller")


def _arrivals(run: ExecutionStats) -> str:
    arrivals, rate = run.benchmark_config.arrivals, run.offered_rate
    if isinstance(arrivals, str):
        return f"{number(rate)} {arrivals} arrivals a second" if rate else "back to back"
    return "listed arrivals" + f" at a mean of {number(rate)} a second" * bool(rate)


def _within(run: ExecutionStats) -> str:
    named = run.objectives.keys() != {"latency"}
    limits = (f"{name} " * named + number(limit, "s") for name, limit in run.objectives.items())
    return f"within {', '.join(limits)}"


def _machine(run: ExecutionStats) -> str:
    known = run.environment
    facts = [known["accelerator"] or known["cpu"], counted(known["cores"], "core")]
    facts.append(f"Python {known['python']}" + ("" if known["gil"] else " without the GIL"))
    if known["torch"]:
        facts += [f"torch {known['torch']}", counted(known["intra_op_threads"], "intra-op thread")]
    return ", ".join(facts)


def _grid_by(parameter: str, runs: Runs, marks: Sequence[Cell]) -> Grid:
    labels = [exact(getattr(run.benchmark_config, parameter)) for run in runs]
    return _runs_grid(short_name(parameter), labels, [[run] for run in runs], marks)


def _runs_grid(
    title: str, labels: Sequence[str], groups: Sequence[Runs], marks: Sequence[Cell]
) -> Grid:
    """A row for each group of runs, with the columns that any of them has a figure for."""
    figures = [dict(_figures(runs)) for runs in groups]
    names = [name for name in next(iter(figures), ()) if any(each[name] for each in figures)]
    width = 1 + len(names) + any(marks)
    rows = [
        [label, *(each[name] or NOTHING for name in names), mark][:width]
        for label, each, mark in zip(labels, figures, marks, strict=True)
    ]
    return Grid(title, [title, *names, ""][:width], rows, spare=_SPARE)


def _figures(runs: Runs) -> Iterator[tuple[str, str | None]]:
    seconds = sum(run.total_time_seconds for run in runs) or 1

    def per_second(name: str) -> float:
        return sum((getattr(run, name) or 0.0) * run.total_time_seconds for run in runs) / seconds

    yield "runs", f"{len(runs)}" if len(runs) > 1 else None
    yield "calls/s", number(per_second("iters_per_second"))
    yield "goodput", number(per_second("goodput")) if runs[0].objectives else None
    for name, rate in (("items/s", "items_per_second"), ("tokens/s", "tokens_per_second")):
        yield name, number(per_second(rate)) if per_second(rate) else None
    errors = sum(run.num_errors for run in runs)
    yield "errors", f"{errors:,}" if errors else None
    yield from zip(_TIMES, _times(pooled(runs)), strict=True)
    for part, name in _STREAM_COLUMNS:
        times = pooled(runs, part)
        yield (
            f"{part} {name}",
            number(times.quantile(QUANTILES[name]), "s") if times.count else None,
        )
    peak = max(run.peak_memory or 0 for run in runs)
    yield "memory", memory(peak) if peak else None
