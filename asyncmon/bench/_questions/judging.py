"""From two sets of repeats to a ratio, its interval, and the reasons to doubt it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncmon._runtime.checks import brief
from asyncmon._summary.inference import drifts, fails_more, ratio_interval, samples_needed
from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon._text.values import duration
from asyncmon.bench._config import as_data, has_arrivals
from asyncmon.bench._engine.environment import MACHINE
from asyncmon.bench._results import Comparison, Repeats
from asyncmon.bench._runs_table import pooled
from asyncmon.bench._starvation import is_starved, lost_share
from asyncmon.bench._stats import ExecutionStats

_STREAM_TIMES = ("ttft", "tpot", "itl")
_QUANTILE_ERROR = 1.011  # Each side's quantiles are within 0.55%.
_STALL_IN_MEDIANS = 10  # A stall takes this many times as long as the median,
_STALL_SHARE = 0.01  # and this share of a side's whole time.
_UNEQUAL = 1.1  # Sides differ if one has this many times the other's tokens, or loss of time.
# Taking turns and the interval answer the other warnings of single runs.
_CARRIED_WARNINGS = (
    "overload",
    "errors",
    "busy_client",
    "few_callers",
    "too_short",
    "no_tokens",
    "guessed_tokens",
    "unknown_tpot",
    "input_len",
    "output_len",
    "prefix_cache",
)
_SOFTWARE = ("python", "gil", "torch", "numpy", "intra_op_threads", "grad_enabled")
_LOAD = ("callers", "num_calling_threads", "rate", "arrivals", "batch_size", "profiler_output_path")

_Doubts = Iterator[tuple[str, str]]
"""The code and the text of each warning. Of several with one code, the last is kept."""


class _Metric(NamedTuple):
    part: str
    """Which of a run's summaries it describes."""
    quantile: float | None = None
    """None for the mean."""


def _all_metrics() -> dict[str, _Metric]:
    metrics = dict.fromkeys(("time_per_call", "time_per_token", "mean"), _Metric("latency"))
    for name, quantile in QUANTILES.items():
        metrics[name] = _Metric("latency", quantile)
    for part in _STREAM_TIMES:
        metrics[part] = _Metric(part)
    for part in _STREAM_TIMES:
        for name, quantile in QUANTILES.items():
            metrics[f"{part}_{name}"] = _Metric(part, quantile)
    return metrics


METRICS = _all_metrics()


def judge(old: Repeats, new: Repeats, metric: str | None, *, paired: bool) -> Comparison:
    """Compare two sets of repeats. They are `paired` if they were run in turns."""
    if metric is None:
        metric = "mean" if has_arrivals(old.runs[0].benchmark_config) else "time_per_call"
    old_table = _table(old, metric)
    new_table = _table(new, metric)
    ratio, low, high = ratio_interval(old_table, new_table, paired=paired)

    sides = {"old": old, "new": new}
    warnings = dict(_failures(old, new))
    warnings.update(_differences(old.runs[0], new.runs[0]))
    warnings.update(_unequal_lengths(old, new))
    warnings.update(_carried(sides))
    if metric.startswith("time_per") and has_arrivals(old.runs[0].benchmark_config):
        warnings["metric"] = (
            f"With arrivals, {metric} follows them and not the model: use the mean."
        )
    part, quantile = METRICS[metric]
    if quantile is None:
        warnings.update(_doubts_of_mean(sides, part))
    else:
        warnings.update(_doubts_of_quantile([*old.runs, *new.runs], metric, quantile))

    slack = 1.0 if quantile is None else _QUANTILE_ERROR
    # Taking turns cancels a drift. Without turns, it may have gone on between the two sets.
    drift = 1.0 if paired else max(_drift(old_table), _drift(new_table))
    if drift > 1:
        slack *= drift
        warnings["drift"] = (
            f"The speed drifted by {drift - 1:.1%} from repeat to repeat, and may have done so "
            "between the two sets, so the interval is wider by as much. Run the models in turns."
        )
    low /= slack
    high *= slack
    if is_starved(old.runs) or is_starved(new.runs):
        low, high = _without_starvation(low, high, old, new, metric)
        warnings["cpu_starved"] = (
            f"Old got no core for {lost_share(old.runs):.0%} of its time, and new for "
            f"{lost_share(new.runs):.0%}, so the interval is wider by what that may explain. "
            "Other programs share the machine, or a container's CPU quota holds it back."
        )
    return Comparison(metric, ratio, low, high, warnings, old, new)


def _without_starvation(
    low: float, high: float, old: Repeats, new: Repeats, metric: str
) -> tuple[float, float]:
    """The interval, widened to hold the ratio that the sides would have with equal cores."""
    handicap = (1 - lost_share(old.runs)) / (1 - lost_share(new.runs))
    low = min(low, low / handicap)
    high = max(high, high / handicap)
    # A mean grows with the time that is lost. A tail or a queue can grow by any factor.
    if METRICS[metric].quantile or has_arrivals(new.runs[0].benchmark_config):
        if handicap > _UNEQUAL:
            low = min(low, max(_ratio_at_best(old, new, metric), 1.0))
        if handicap < 1 / _UNEQUAL:
            high = max(high, 1.0)
    return low, high


def _ratio_at_best(old: Repeats, new: Repeats, metric: str) -> float:
    """If all of the new calls were as quick as the quickest, and that had never waited."""
    if metric.startswith("time_per"):
        return 0.0
    part = METRICS[metric].part
    quickest: float = min(getattr(run, part).min for run in new.runs)
    slowest: float = max(getattr(run, part).max for run in old.runs)
    return quickest * (1 - lost_share(new.runs)) / slowest if slowest > 0 else 0.0


def _table(side: Repeats, metric: str) -> np.ndarray:
    """For each run, a sum and its count. The metric is the total of one over that of the other."""
    table = np.array([_sum_and_count(run, metric) for run in side.runs], float)
    if table.sum(axis=0).all():
        return table
    first = side.runs[0]
    if any(run.num_iters for run in side.runs):
        why = "its calls gave no stream of tokens, or took no time"
    else:
        why = f"no call succeeded. {first.warnings.get('errors', '')}".strip()
    raise ValueError(f"{first.name!r} has no {metric} to compare: {why}")


def _sum_and_count(run: ExecutionStats, metric: str) -> tuple[float, int]:
    if metric == "time_per_call":
        return run.total_time_seconds, run.num_iters
    if metric == "time_per_token":
        return run.total_time_seconds, run.num_tokens
    part, quantile = METRICS[metric]
    times: Summary = getattr(run, part)
    if quantile is None or not times.count:
        return times.sum, times.count
    return times.quantile(quantile), 1


def _drift(table: np.ndarray) -> float:
    """The factor by which the metric drifted, or 1."""
    sums, counts = table[table.all(axis=1)].T
    values = sums / counts
    if not drifts(values):
        return 1.0
    return float(values.max() / values.min())


def _failures(old: Repeats, new: Repeats) -> _Doubts:
    old_errors, old_calls = _errors_and_calls(old)
    new_errors, new_calls = _errors_and_calls(new)
    if fails_more(new_errors, new_calls, old_errors, old_calls):
        text = (
            f"New fails more often: {new_errors} of its {new_calls} calls, against {old_errors} of "
            f"{old_calls}. That counts as slower, however fast the calls were that succeeded."
        )
        yield "more_errors", text


def _errors_and_calls(side: Repeats) -> tuple[int, int]:
    errors = sum(run.num_errors for run in side.runs)
    successes = sum(run.num_iters for run in side.runs)
    return errors, errors + successes


def _differences(old: ExecutionStats, new: ExecutionStats) -> _Doubts:
    if changes := _changes(MACHINE, old.environment, new.environment):
        yield "machine", f"The machines differ: {changes}."
    if changes := _changes(_SOFTWARE, old.environment, new.environment):
        yield "software", f"The software differs: {changes}."
    if changes := _changes(_LOAD, as_data(old.benchmark_config), as_data(new.benchmark_config)):
        yield "load", f"The load differs: {changes}."


def _unequal_lengths(old: Repeats, new: Repeats) -> _Doubts:
    before = _mean_lengths(old)
    after = _mean_lengths(new)
    for kind in [kind for kind in before if before[kind] and after[kind]]:
        if max(before[kind] / after[kind], after[kind] / before[kind]) > _UNEQUAL:
            counts = f"{before[kind]:,.0f} {kind} in old, and {after[kind]:,.0f} in new"
            yield "lengths", f"The work differs: a call has {counts}."
            return


def _mean_lengths(side: Repeats) -> dict[str, float]:
    """Of a call. 0 is not known."""
    inputs = sum(run.num_input_tokens for run in side.runs)
    cached = sum(run.num_cached_tokens or 0 for run in side.runs)
    outputs = sum(run.num_tokens for run in side.runs)
    calls = sum(run.num_iters for run in side.runs)
    return {
        "input tokens": inputs / calls,
        "input tokens that no cache served": inputs and max(inputs - cached, 1) / calls,
        "output tokens": outputs / calls,
    }


def _changes(keys: Sequence[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    changes = []
    for key in keys:
        before = old.get(key)
        after = new.get(key)
        if before != after:
            changes.append(f"{key} {brief(before)} became {brief(after)}")
    return "; ".join(changes)


def _carried(sides: Mapping[str, Repeats]) -> _Doubts:
    for name, side in sides.items():
        for code in _CARRIED_WARNINGS:
            for run in side.runs:
                if code in run.warnings:
                    yield code, f"In a run of {name}: {run.warnings[code]}"


def _doubts_of_quantile(runs: Sequence[ExecutionStats], metric: str, quantile: float) -> _Doubts:
    part = METRICS[metric].part
    fewest = min(getattr(run, part).count for run in runs)
    needed = samples_needed(quantile)
    if fewest < needed:
        yield "few_samples", f"A repeat had {fewest} samples, and its {metric} needs {needed}."


def _doubts_of_mean(sides: Mapping[str, Repeats], part: str) -> _Doubts:
    by_side = {name: pooled(side.runs, part) for name, side in sides.items()}
    fewest = min(times.count for times in by_side.values())
    if fewest < samples_needed(0.99):
        text = (
            f"A side had only {fewest} samples, which can miss a stall that hits one in 100, and "
            "then the interval misses it too. Use longer runs, or more repeats."
        )
        yield "few_samples", text
    for name, times in by_side.items():
        median = times.quantile(0.5)
        share = times.max / (times.sum or 1)
        if times.max > _STALL_IN_MEDIANS * median and share > _STALL_SHARE:
            text = (
                f"Rare stalls weigh on the mean: {name} had one of {duration(times.max)}, against "
                f"a median of {duration(median)}, which is {share:.0%} of its whole time. Too few "
                "were seen to tell how often they come, so the interval is wide. Use more repeats."
            )
            yield "rare_stalls", text
