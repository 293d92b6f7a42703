"""Whether one model is slower than another."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from asyncmon._runtime.checks import brief, check_int
from asyncmon._summary.inference import drifts, fails_more, ratio_interval, samples_needed
from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._callers.concurrency import run_blocking
from asyncmon.bench._config import as_data, has_arrivals, one_of
from asyncmon.bench._engine.environment import MACHINE
from asyncmon.bench._questions.sweep import RunSeries, series_config
from asyncmon.bench._results import Comparison, Repeats, load
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._text import time_text

Contender = ThroughputBenchmark | Repeats | str | os.PathLike[str]

_STREAM_TIMES = ("ttft", "tpot", "itl")
# For each metric: the summary that it describes, and its quantile or None for the mean.
_METRICS: dict[str, tuple[str, float | None]] = {
    "time_per_call": ("latency", None),
    "time_per_token": ("latency", None),
    "mean": ("latency", None),
    **{name: ("latency", q) for name, q in QUANTILES.items()},
    **{part: (part, None) for part in _STREAM_TIMES},
    **{f"{part}_{name}": (part, q) for part in _STREAM_TIMES for name, q in QUANTILES.items()},
}
_USUAL_REPEATS = (30, 60, 120)
_SLOWDOWN_WORTH_FINDING = 1.02
_QUANTILE_ERROR = 1.011  # Each side's quantiles are within 0.55%.
_STALL_IN_MEDIANS, _STALL_SHARE = 10, 0.01
_CARRIED = (
    *("overload", "errors", "busy_client", "few_callers"),
    *("too_short", "no_tokens", "guessed_tokens"),
)
_SOFTWARE = ("python", "gil", "torch", "numpy", "intra_op_threads", "grad_enabled")
_LOAD = ("callers", "num_calling_threads", "rate", "arrivals", "batch_size", "profiler_output_path")


def compare(
    old: Contender,
    new: Contender,
    /,
    *,
    metric: str | None = None,
    repeats: int | None = None,
    **options: Any,
) -> Comparison:
    """The ratio new ÷ old of a time, with a 99% confidence interval from the repeats.

    Two benchmarks are run in turns, `repeats` times each, with `benchmark`'s `options`. Unless
    told, that is 30 times, and up to 120 while a slowdown of 2% is neither shown nor ruled out.
    Two results of `repeat`, or the paths that they were saved to, run nothing.

    `metric` is "time_per_call" or "time_per_token" (1 ÷ throughput); the latency's "mean", "p50",
    "p90" or "p99"; the mean "ttft", "tpot" or "itl"; or one of their quantiles, as in "ttft_p99".
    It is "mean" for runs with a rate, and otherwise "time_per_call".

    Raises `ValueError` if a side has nothing to measure, as when all its calls fail.
    """
    return run_blocking(partial(acompare, old, new, metric=metric, repeats=repeats, **options))


async def acompare(
    old: Contender,
    new: Contender,
    /,
    *,
    metric: str | None = None,
    repeats: int | None = None,
    **options: Any,
) -> Comparison:
    """`compare`, leaving the event loop free."""
    one_of("metric", metric, (*_METRICS, None))
    if isinstance(old, ThroughputBenchmark) and isinstance(new, ThroughputBenchmark):
        return await _run_in_turns(old, new, metric, repeats, options)
    sides = _saved(old), _saved(new)
    if options or repeats is not None:
        raise TypeError(f"{[*options, 'repeats'][0]} has no effect on saved results: drop it")
    return _judge(*sides, metric, paired=False)


async def _run_in_turns(
    old: ThroughputBenchmark,
    new: ThroughputBenchmark,
    metric: str | None,
    repeats: int | None,
    options: dict[str, Any],
) -> Comparison:
    counts = _USUAL_REPEATS if repeats is None else [check_int(repeats, "repeats", 2)]
    config, turns = series_config(old, options), [("old", old), ("new", new)]
    runs: dict[str, list[ExecutionStats]] = {"old": [], "new": []}
    series = RunSeries("compare", "side", None)
    for count in counts:
        series.run_count = 2 * count
        for index in range(len(runs["old"]), count):
            for side, bench in turns:
                seeded = replace(config, seed=config.seed + index)
                runs[side].append(await series.run(bench, seeded, side))
            turns.reverse()  # So that a drift of the machine, or going second, favours neither.
        before, after = (Repeats(tuple(each)) for each in runs.values())
        result = _judge(before, after, metric, paired=True)
        if result.verdict != "inconclusive" or result.high <= _SLOWDOWN_WORTH_FINDING:
            break
    return result


def _saved(side: object) -> Repeats:
    result = load(side) if isinstance(side, str | os.PathLike) else side
    if isinstance(result, Repeats) and len(result.runs) > 1:
        return result
    if result is not side or isinstance(result, Repeats | ExecutionStats):
        where = "the result" if result is side else repr(str(side))
        raise ValueError(
            f"{where} does not hold two or more repeats, and the confidence interval comes from "
            "how repeats differ: save the result of repeat()"
        )
    raise TypeError(
        "compare takes two ThroughputBenchmarks, or two results of repeat() or their paths; "
        f"got a {type(side).__name__} beside something else"
    )


def _judge(old: Repeats, new: Repeats, metric: str | None, *, paired: bool) -> Comparison:
    metric = metric or ("mean" if has_arrivals(old.runs[0].benchmark_config) else "time_per_call")
    tables = _table(old, metric), _table(new, metric)
    ratio, low, high = ratio_interval(*tables, paired=paired)
    warnings = dict([*_failures(old, new), *_differences(old, new), *_doubts(old, new, metric)])
    slack = 1.0 if _METRICS[metric][1] is None else _QUANTILE_ERROR
    # Taking turns cancels a drift. Without turns, it may have gone on between the two sets.
    if not paired and (drift := max(map(_drift, tables))) > 1:
        slack *= drift
        warnings["drift"] = (
            f"The speed drifted by {drift - 1:.1%} from repeat to repeat, and may have done so "
            "between the two sets, so the interval is wider by as much. Run the models in turns."
        )
    return Comparison(metric, ratio, low / slack, high * slack, warnings, old, new)


def _table(side: Repeats, metric: str) -> np.ndarray:
    """For each run, a sum and its count. The metric is the total of one over that of the other."""
    table = np.array([_sum_and_count(run, metric) for run in side.runs], float)
    if not table.sum(axis=0).all():
        run = side.runs[0]
        why = "its calls gave no stream of tokens, or took no time"
        if not any(each.num_iters for each in side.runs):
            why = f"no call succeeded. {run.warnings.get('errors', '')}".strip()
        raise ValueError(f"{run.name!r} has no {metric} to compare: {why}")
    return table


def _sum_and_count(run: ExecutionStats, metric: str) -> tuple[float, int]:
    if metric.startswith("time_per"):
        count = run.num_iters if metric == "time_per_call" else run.num_tokens
        return run.total_time_seconds, count
    part, quantile = _METRICS[metric]
    times: Summary = getattr(run, part)
    if quantile is None or not times.count:
        return times.sum, times.count
    return times.quantile(quantile), 1


def _drift(table: np.ndarray) -> float:
    """The factor by which the metric drifted, or 1."""
    sums, counts = table[table.all(axis=1)].T
    values = sums / counts
    return float(values.max() / values.min()) if drifts(values) else 1.0


def _failures(old: Repeats, new: Repeats) -> Iterator[tuple[str, str]]:
    def errors_and_calls(side: Repeats) -> tuple[int, int]:
        errors = sum(run.num_errors for run in side.runs)
        return errors, errors + sum(run.num_iters for run in side.runs)

    before, after = errors_and_calls(old), errors_and_calls(new)
    if fails_more(*after, *before):
        text = (
            f"New fails more often: {after[0]} of its {after[1]} calls, against {before[0]} of "
            f"{before[1]}. That counts as slower, however fast the calls were that succeeded."
        )
        yield "more_errors", text


def _differences(old: Repeats, new: Repeats) -> Iterator[tuple[str, str]]:
    a, b = old.runs[0], new.runs[0]
    configs = as_data(a.benchmark_config), as_data(b.benchmark_config)
    for code, subject, keys, (before, after) in (
        ("machine", "The machines differ", MACHINE, (a.environment, b.environment)),
        ("software", "The software differs", _SOFTWARE, (a.environment, b.environment)),
        ("load", "The load differs", _LOAD, configs),
    ):
        if changed := [key for key in keys if before.get(key) != after.get(key)]:
            changes = (
                f"{key} {brief(before.get(key))} became {brief(after.get(key))}" for key in changed
            )
            yield code, f"{subject}: {'; '.join(changes)}."


def _doubts(old: Repeats, new: Repeats, metric: str) -> Iterator[tuple[str, str]]:
    sides, (part, quantile) = {"old": old, "new": new}, _METRICS[metric]
    runs = (*old.runs, *new.runs)
    # Taking turns and the interval answer the other warnings of single runs.
    for name, side in sides.items():
        for code, run in itertools.product(_CARRIED, side.runs):
            if code in run.warnings:
                yield code, f"In a run of {name}: {run.warnings[code]}"
    if metric.startswith("time_per") and has_arrivals(runs[0].benchmark_config):
        yield "metric", f"With arrivals, {metric} follows them and not the model: use the mean."
    if quantile is not None:
        fewest, needed = min(getattr(run, part).count for run in runs), samples_needed(quantile)
        if fewest < needed:
            yield "few_samples", f"A repeat had {fewest} samples, and its {metric} needs {needed}."
        return
    pooled = {name: Summary.merge(getattr(r, part) for r in s.runs) for name, s in sides.items()}
    if (fewest := min(times.count for times in pooled.values())) < samples_needed(0.99):
        text = (
            f"A side had only {fewest} samples, which can miss a stall that hits one in 100, and "
            "then the interval misses it too. Use longer runs, or more repeats."
        )
        yield "few_samples", text
    for name, times in pooled.items():
        median, share = times.quantile(0.5), times.max / (times.sum or 1)
        if times.max > _STALL_IN_MEDIANS * median and share > _STALL_SHARE:
            text = (
                f"Rare stalls weigh on the mean: {name} had one of {time_text(times.max)}, against "
                f"a median of {time_text(median)}, which is {share:.0%} of its whole time. Too few "
                "were seen to tell how often they come, so the interval is wide. Use more repeats."
            )
            yield "rare_stalls", text
