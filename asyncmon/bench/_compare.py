"""Whether one model is slower than another."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from asyncmon._runtime.checks import check_int
from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._concurrency import run_blocking
from asyncmon.bench._config import as_data, one_of
from asyncmon.bench._environment import MACHINE
from asyncmon.bench._inference import ratio_interval, samples_needed
from asyncmon.bench._results import Comparison, Repeats, load
from asyncmon.bench._run import QUANTILES, latency_fields
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._sweep import Series, series_config

Side = ThroughputBenchmark | Repeats | str | os.PathLike[str]

_METRICS = ("time_per_call", "mean", *QUANTILES)
_DEFAULT_REPEATS = 30
_SOFTWARE = ("python", "gil", "torch", "numpy", "intra_op_threads", "grad_enabled")
_LOAD = ("callers", "num_calling_threads", "rate", "arrivals", "profiler_output_path")


def compare(
    old: Side,
    new: Side,
    /,
    *,
    metric: str | None = None,
    repeats: int | None = None,
    **options: Any,
) -> Comparison:
    """The ratio new ÷ old of a time, with a 99% confidence interval from the repeats.

    Two benchmarks are run in turns, `repeats` times each (30 unless told), with `benchmark`'s
    `options`. Two results of `repeat`, or the paths that they were saved to, run nothing.
    `metric` is "time_per_call" (1 ÷ throughput), or the latency's "mean", "p50", "p90" or "p99".
    It is "mean" for runs with a rate, and otherwise "time_per_call".
    """
    return run_blocking(partial(acompare, old, new, metric=metric, repeats=repeats, **options))


async def acompare(
    old: Side,
    new: Side,
    /,
    *,
    metric: str | None = None,
    repeats: int | None = None,
    **options: Any,
) -> Comparison:
    """`compare`, leaving the event loop free."""
    one_of("metric", metric, (*_METRICS, None))
    if isinstance(old, ThroughputBenchmark) and isinstance(new, ThroughputBenchmark):
        count = _DEFAULT_REPEATS if repeats is None else check_int(repeats, "repeats", 2)
        sides, paired = await _run_in_turns(old, new, count, options), True
    else:
        sides, paired = (_saved(old), _saved(new)), False
        if options or repeats is not None:
            raise TypeError(f"{[*options, 'repeats'][0]} has no effect on saved results: drop it")
    metric = metric or ("mean" if sides[0].runs[0].benchmark_config.rate else "time_per_call")
    before, after = ([_measure(run, metric) for run in side.runs] for side in sides)
    interval = ratio_interval(before, after, paired=paired)
    return Comparison(metric, *interval, dict(_cautions(*sides, metric)), *sides)


async def _run_in_turns(
    old: ThroughputBenchmark, new: ThroughputBenchmark, count: int, options: dict[str, Any]
) -> tuple[Repeats, Repeats]:
    turns = [("old", old, series_config(old, options)), ("new", new, series_config(new, options))]
    runs: dict[str, list[ExecutionStats]] = {"old": [], "new": []}
    series = Series("compare", "side", 2 * count)
    for index in range(count):
        for side, bench, config in turns:
            seeded = replace(config, seed=config.seed + index)
            runs[side].append(await series.run(bench, seeded, side))
        turns.reverse()  # So that a drift of the machine, or going second, favours neither.
    return Repeats(tuple(runs["old"])), Repeats(tuple(runs["new"]))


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


def _measure(run: ExecutionStats, metric: str) -> float:
    if metric == "time_per_call":
        value = 1 / run.iters_per_second if run.iters_per_second else None
    else:
        value = latency_fields(run.latency)[metric]
    if not value:
        raise ValueError(f"a run of {run.name!r} has no {metric} to compare: no call succeeded")
    return value


def _cautions(old: Repeats, new: Repeats, metric: str) -> Iterator[tuple[str, str]]:
    a, b = old.runs[0], new.runs[0]
    configs = as_data(a.benchmark_config), as_data(b.benchmark_config)
    for code, subject, keys, (before, after) in (
        ("machine", "The machines differ", MACHINE, (a.environment, b.environment)),
        ("software", "The software differs", _SOFTWARE, (a.environment, b.environment)),
        ("load", "The load differs", _LOAD, configs),
    ):
        if changed := [key for key in keys if before.get(key) != after.get(key)]:
            changes = (f"{key} {before.get(key)!r} became {after.get(key)!r}" for key in changed)
            yield code, f"{subject}: {'; '.join(changes)}."

    # Interleaving and the interval answer the other warnings of single runs.
    carried = ("overload", "errors", *["few_samples"] * _is_thin(metric, old, new))
    for run in (*old.runs, *new.runs):
        yield from ((code, run.warnings[code]) for code in carried if code in run.warnings)


def _is_thin(metric: str, old: Repeats, new: Repeats) -> bool:
    fewest = min(run.num_iters for run in (*old.runs, *new.runs))
    return metric in QUANTILES and fewest < samples_needed(QUANTILES[metric])
