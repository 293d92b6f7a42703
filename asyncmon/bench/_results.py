"""The results of several runs, and loading any result."""

import json
import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from asyncmon._metrics.summary import Summary
from asyncmon.bench._config import BenchmarkConfig, checked
from asyncmon.bench._run import QUANTILES
from asyncmon.bench._saving import FORMAT, VERSION, Saveable
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._text import table, time_text, warning_lines

Runs = tuple[ExecutionStats, ...]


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
        """The run with the most goodput, or without a latency limit the most throughput.

        An overloaded run is the best only if all are.
        """
        return max(
            self.runs,
            key=lambda run: (
                not run.overloaded,
                run.iters_per_second if run.goodput is None else run.goodput,
            ),
        )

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
    latency_limit: float
    runs: Runs

    def __str__(self) -> str:
        goal = f"p{self.quantile * 100:g} within {time_text(self.latency_limit)}"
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
        return "\n".join([verdict, *_run_table(labels, self.runs)])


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
        """Whether new is "slower" or "faster"; "inconclusive" if the interval holds 1."""
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "inconclusive"

    def __str__(self) -> str:
        line = (
            f"{self.verdict.capitalize()}: new / old = {self.ratio:.3f} for {self.metric} "
            f"(99% interval {self.low:.4g} to {self.high:.4g}, "
            f"from {len(self.old.runs)} old and {len(self.new.runs)} new repeats)"
        )
        return "\n".join([line, *warning_lines(self.warnings)])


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
    if data.get("version") != VERSION:
        raise ValueError(
            f"{where} has format version {data.get('version')!r}, and this asyncmon reads "
            f"{VERSION}: upgrade asyncmon"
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
        stored = {f.name: data[f.name] for f in fields(kind) if data.get(f.name) is not None}
        return checked(BenchmarkConfig(**stored))
    if kind == Runs:
        if not data:
            raise ValueError("it holds no runs")
        return tuple(_rebuild(ExecutionStats, run) for run in data)
    if kind in Result.__args__:
        return kind(**{f.name: _rebuild(f.type, data[f.name]) for f in fields(kind)})
    if getattr(kind, "__origin__", None) is dict:
        kind = dict
    # JSON writers other than Python's drop the ".0" of a whole float.
    if not isinstance(data, kind) and not (type(data) is int and isinstance(0.0, kind)):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, not {data!r:.40}")
    return data


def _run_table(labels: dict[str, list[str]], runs: Runs) -> list[str]:
    limited = runs[0].goodput is not None
    rows = [[*labels, "calls/s", *["goodput"] * limited, "mean", *QUANTILES, "warnings"]]
    for run, *label in zip(runs, *labels.values(), strict=True):
        rates = [run.iters_per_second, *[run.goodput] * limited]
        times = [run.latency.mean, *map(run.latency.quantile, QUANTILES.values())]
        cells = [*(f"{rate:.2f}" for rate in rates), *map(time_text, times)]
        rows.append([*label, *cells, ", ".join(run.warnings)])
    return table(rows)
