"""The results of several runs, and loading any result."""

import json
import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from asyncmon._summary.inference import ALPHA
from asyncmon._summary.summary import QUANTILES, Summary
from asyncmon.bench._config import BenchmarkConfig, checked
from asyncmon.bench._saving import FORMAT, VERSION, Saveable
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._text import limits_text, table, time_text, warning_lines

Runs = tuple[ExecutionStats, ...]

# A run that has one of these may have failed through no fault of the model's speed.
_OTHER_LIMITS = ("errors", "busy_client", "few_callers", "late_generator", "no_tokens")
_TOLERABLE_ERRORS = 0.01


@dataclass(frozen=True)
class Sweep(Saveable):
    """One run for each value of a parameter."""

    kind = "sweep"
    _derived = ("values",)

    parameter: str
    runs: Runs

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(getattr(run.benchmark_config, self.parameter) for run in self.runs)

    @property
    def best(self) -> ExecutionStats:
        """The run with the most goodput, or without objectives the most throughput.

        Items count, if there is a batch size. A run that was overloaded, or in which over 1% of
        the calls failed, is the best only if all runs were such.
        """

        def merit(run: ExecutionStats) -> tuple[bool, float]:
            rate = run.steady_rate if run.steady_goodput is None else run.steady_goodput
            # A server that refuses or times out what it cannot serve has no backlog to show.
            failing = run.num_errors > _TOLERABLE_ERRORS * (run.num_iters + run.num_errors)
            return not (run.overloaded or failing), rate * (run.benchmark_config.batch_size or 1)

        return max(self.runs, key=merit)

    def __str__(self) -> str:
        lines = _run_table({self.parameter: [f"{value:g}" for value in self.values]}, self.runs)
        best = getattr(self.best.benchmark_config, self.parameter)
        return "\n".join([*lines, f"Best: {self.parameter}={best:g}"])


@dataclass(frozen=True)
class Repeats(Saveable):
    """Runs that differ only in their seeds: what `compare` needs from a saved result."""

    kind = "repeats"

    runs: Runs

    def __str__(self) -> str:
        seeds = [str(run.benchmark_config.seed) for run in self.runs]
        return "\n".join(_run_table({"seed": seeds}, self.runs))


@dataclass(frozen=True)
class Capacity(Saveable):
    """The highest rate that passed, or 0.0 if none did, and every run of the search."""

    kind = "capacity"

    rate: float
    failed_rate: float | None
    """The lowest rate that failed, or None if none did."""
    quantile: float
    latency_limit: float | None
    """None if the objectives are on tokens only."""
    runs: Runs

    @property
    def warnings(self) -> dict[str, str]:
        """Whether the lowest rate that failed may have failed for errors, callers or the client."""
        failed = [run for run in self.runs if run.benchmark_config.rate == self.failed_rate]
        found = failed[-1].warnings if failed else {}
        codes = [code for code in _OTHER_LIMITS if code in found]
        # For threads and processes, only this one says what was busy.
        if "overload" in found and failed[-1].benchmark_config.callers != "task":
            codes.append("overload")
        return {code: f"At {self.failed_rate:.5g} a second: {found[code]}" for code in codes}

    def __str__(self) -> str:
        goal = f"p{self.quantile * 100:g} {limits_text(self.runs[0].objectives)}"
        verdict = f"Capacity: {self.rate:.5g} calls a second keep {goal}"
        if not self.rate:
            verdict = f"Capacity: no rate that was tried keeps {goal}"
        if self.failed_rate:
            verdict += f" ({self.failed_rate:.5g} failed)"
        rates = [run.benchmark_config.rate or math.inf for run in self.runs]
        labels = {
            "rate": [f"{rate:.5g}" for rate in rates],
            "passed": ["yes" if rate <= self.rate else "no" for rate in rates],
        }
        return "\n".join([verdict, *_run_table(labels, self.runs), *warning_lines(self.warnings)])


@dataclass(frozen=True)
class Comparison(Saveable):
    """new ÷ old for a time, so above 1 is slower; `low` to `high` is its 99% interval."""

    kind = "comparison"
    _derived = ("verdict",)

    metric: str
    ratio: float
    low: float
    high: float
    warnings: dict[str, str]
    old: Repeats
    new: Repeats

    @property
    def verdict(self) -> str:
        """Whether new is "slower" or "faster"; "inconclusive" if the interval holds 1.

        A new side that fails more of its calls is "slower", whatever its times.
        """
        if "more_errors" in self.warnings:
            return "slower"
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "inconclusive"

    @property
    def rarest_stall(self) -> int:
        """A stall in fewer than one call in this many may have gone unseen by the interval."""
        calls = min(sum(run.num_iters for run in side.runs) for side in (self.old, self.new))
        return max(int(calls / -math.log(ALPHA)), 1)

    def __str__(self) -> str:
        line = (
            f"{self.verdict.capitalize()}: new / old = {self.ratio:.3f} for {self.metric} "
            f"(99% interval {self.low:.4g} to {self.high:.4g}, "
            f"from {len(self.old.runs)} old and {len(self.new.runs)} new repeats)"
        )
        reach = f"Stalls rarer than 1 call in {self.rarest_stall:,} may have gone unseen."
        return "\n".join([line, reach, *warning_lines(self.warnings)])


Result = ExecutionStats | Sweep | Repeats | Capacity | Comparison


def load(path: str | os.PathLike[str]) -> Result:
    """Read what a result's `save` wrote. Any other file is a `ValueError`."""
    where = repr(os.fspath(path))
    try:
        data = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} is not a saved benchmark result: it is not JSON") from error
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError(f"{where} is not a saved benchmark result: its format is not {FORMAT!r}")
    version = data.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(
            f"{where} is a damaged benchmark result: its version is the "
            f"{type(version).__name__} {version!r:.40}, not a whole number from 1 up"
        )
    if version > VERSION:
        raise ValueError(
            f"{where} has format version {version}, and this asyncmon reads up to {VERSION}: "
            "upgrade asyncmon"
        )
    try:
        kinds = {kind.kind: kind for kind in Result.__args__}
        result: Result = _rebuild(kinds[data["kind"]], data)
        str(result)  # Touches what the fields must agree on, such as a sweep's parameter.
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError) as e:
        raise ValueError(f"{where} is a damaged benchmark result: {e!r}") from e
    return result


def _rebuild(kind: Any, data: Any) -> Any:
    """Make a value of a field's type from its stored form. Unknown keys are ignored."""
    if kind is Summary:
        return Summary.from_dict(data)
    if kind is BenchmarkConfig:
        stored = {f.name: data[f.name] for f in fields(kind) if f.name in data}
        if stored.get("num_iters") is None:
            stored.pop("num_iters", None)
        return checked(BenchmarkConfig(**stored))
    if kind == Runs:
        if not data:
            raise ValueError("it holds no runs")
        return tuple(_rebuild(ExecutionStats, run) for run in data)
    if kind in Result.__args__:
        # A field with a default came with a later version.
        wanted = [f for f in fields(kind) if f.name in data or f.default is f.default_factory]
        return kind(**{f.name: _rebuild(f.type, data[f.name]) for f in wanted})
    if getattr(kind, "__origin__", None) is dict:
        kind = dict
    # JSON writers other than Python's drop the ".0" of a whole float.
    if not isinstance(data, kind) and not (type(data) is int and isinstance(0.0, kind)):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, not {data!r:.40}")
    return data


def _run_table(labels: dict[str, list[str]], runs: Runs) -> list[str]:
    columns = labels | {"calls/s": [f"{run.iters_per_second:.2f}" for run in runs]}
    if runs[0].objectives:
        columns["goodput"] = [f"{run.goodput:.2f}" for run in runs]
    if runs[0].benchmark_config.batch_size:
        columns["items/s"] = [f"{run.items_per_second:.2f}" for run in runs]
    if any(run.num_tokens for run in runs):
        columns["tokens/s"] = [f"{run.tokens_per_second:.2f}" for run in runs]
    columns["mean"] = [time_text(run.latency.mean) for run in runs]
    for name, q in QUANTILES.items():
        columns[name] = [time_text(run.latency.quantile(q)) for run in runs]
    for part in ("ttft", "tpot") if any(run.ttft.count for run in runs) else ():
        for name in ("p50", "p99"):
            quantiles = (getattr(run, part).quantile(QUANTILES[name]) for run in runs)
            columns[f"{part} {name}"] = list(map(time_text, quantiles))
    columns["warnings"] = [", ".join(run.warnings) for run in runs]
    return table([list(columns), *zip(*columns.values(), strict=True)])
