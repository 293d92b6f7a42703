"""Whether one model is slower than another: getting the repeats of both."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from asyncmon._runtime.checks import check_int
from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._callers.blocking import run_blocking
from asyncmon.bench._config import one_of
from asyncmon.bench._questions.judging import METRICS, judge
from asyncmon.bench._questions.sweep import RunSeries, series_config
from asyncmon.bench._results import Comparison, Repeats, load
from asyncmon.bench._stats import ExecutionStats

Contender = ThroughputBenchmark | Repeats | str | os.PathLike[str]

_USUAL_REPEATS = (30, 60, 120)  # After each count, it stops if the answer is clear.
_SLOWDOWN_WORTH_FINDING = 1.02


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
    one_of("metric", metric, (*METRICS, None))
    if isinstance(old, ThroughputBenchmark) and isinstance(new, ThroughputBenchmark):
        return await _run_in_turns(old, new, metric, repeats, options)
    before = _saved(old)
    after = _saved(new)
    if options or repeats is not None:
        unused = next(iter(options), "repeats")
        raise TypeError(f"{unused} has no effect on saved results: drop it")
    return judge(before, after, metric, paired=False)


async def _run_in_turns(
    old: ThroughputBenchmark,
    new: ThroughputBenchmark,
    metric: str | None,
    repeats: int | None,
    options: dict[str, Any],
) -> Comparison:
    counts = _USUAL_REPEATS if repeats is None else [check_int(repeats, "repeats", 2)]
    config = series_config(old, options)
    turns = [("old", old), ("new", new)]
    runs: dict[str, list[ExecutionStats]] = {"old": [], "new": []}
    series = RunSeries("compare", "side", None)
    for count in counts:
        series.run_count = 2 * count
        for index in range(len(runs["old"]), count):
            for side, bench in turns:
                seeded = replace(config, seed=config.seed + index)
                runs[side].append(await series.run(bench, seeded, side))
            turns.reverse()  # So that a drift of the machine, or going second, favours neither.
        before = Repeats(tuple(runs["old"]))
        after = Repeats(tuple(runs["new"]))
        result = judge(before, after, metric, paired=True)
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
