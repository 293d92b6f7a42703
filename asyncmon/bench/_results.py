"""The results of several runs, the sections of any result's report, and loading one."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from asyncmon._summary.inference import ALPHA
from asyncmon._summary.summary import Summary
from asyncmon._text.plain import as_text
from asyncmon._text.sections import Marked, Paragraph, Section, TableCell, Tone, as_warnings
from asyncmon._text.values import format_value, setting
from asyncmon.bench._config import BenchmarkConfig, checked
from asyncmon.bench._runs_table import RunsRow, runs_table, table_by
from asyncmon.bench._saving import FORMAT, VERSION, Saveable
from asyncmon.bench._stats import (
    ExecutionStats,
    callers_text,
    lengths_facts,
    objectives_text,
    opening,
    run_sections,
)

Runs = tuple[ExecutionStats, ...]

# A run that has one of these may have failed through no fault of the model's speed.
_OTHER_LIMITS = (
    *("errors", "cpu_starved", "busy_client", "few_callers", "late_generator"),
    *("no_tokens", "unknown_tpot"),
)
_TOLERABLE_ERRORS = 0.01
_TONES: dict[str, Tone] = {"slower": "bad", "faster": "good"}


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
        return as_text(sections_of(self))


@dataclass(frozen=True)
class Repeats(Saveable):
    """Runs that differ only in their seeds: what `compare` needs from a saved result."""

    kind = "repeats"

    runs: Runs

    def __str__(self) -> str:
        return as_text(sections_of(self))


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
        if not failed:
            return {}
        found = failed[-1].warnings
        codes = [code for code in _OTHER_LIMITS if code in found]
        # For threads and processes, only this one says what was busy.
        if "overload" in found and failed[-1].benchmark_config.callers != "task":
            codes.append("overload")
        return {code: f"At {self.failed_rate:.5g} a second: {found[code]}" for code in codes}

    def __str__(self) -> str:
        return as_text(sections_of(self))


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
        if "more_errors" in self.warnings or self.low > 1:
            return "slower"
        if self.high < 1:
            return "faster"
        return "inconclusive"

    @property
    def rarest_stall(self) -> int:
        """A stall in fewer than one call in this many may have gone unseen by the interval."""
        calls = min(sum(run.num_iters for run in side.runs) for side in (self.old, self.new))
        return max(int(calls / -math.log(ALPHA)), 1)

    def __str__(self) -> str:
        return as_text(sections_of(self))


Result = ExecutionStats | Sweep | Repeats | Capacity | Comparison


def sections_of(result: Result) -> list[Section]:
    """A result's report, which `print`, the terminal and the page all draw."""
    match result:
        case ExecutionStats():
            return run_sections(result)
        case Sweep():
            return _sweep_sections(result)
        case Repeats():
            return _repeats_sections(result)
        case Capacity():
            return _capacity_sections(result)
        case Comparison():
            return _comparison_sections(result)


def _sweep_sections(sweep: Sweep) -> list[Section]:
    best = sweep.best
    if best.items_per_second:
        speed = f"{format_value(best.items_per_second)} items a second"
    else:
        speed = f"{format_value(best.iters_per_second)} calls a second"
    verdict = f"{best.name}: best with {setting_of(best, sweep.parameter)}, {speed}"
    marks = [_mark(run, is_best=run is best) for run in sweep.runs]
    return [
        opening(verdict, lengths_facts(sweep.runs), best),
        table_by(sweep.parameter, sweep.runs, marks),
        Paragraph(as_warnings(_first_warnings(sweep.runs, sweep.parameter).values())),
    ]


def _repeats_sections(repeats: Repeats) -> list[Section]:
    runs = repeats.runs
    rates = [run.iters_per_second for run in runs]
    speed = f"{format_value(min(rates))} to {format_value(max(rates))} calls a second"
    return [
        opening(f"{runs[0].name}: {speed} in {len(runs)} runs", lengths_facts(runs), runs[0]),
        table_by("seed", runs, [_mark(run) for run in runs]),
        Paragraph(as_warnings(_first_warnings(runs).values())),
    ]


def _capacity_sections(capacity: Capacity) -> list[Section]:
    first = capacity.runs[0]
    goal = f"the p{capacity.quantile * 100:g} {objectives_text(first)}"
    if capacity.rate:
        verdict = f"{first.name}: {format_value(capacity.rate)} calls a second keep {goal}"
        if capacity.failed_rate:
            verdict += f"; {format_value(capacity.failed_rate)} did not"
    else:
        verdict = f"{first.name}: no rate kept {goal}"

    shown = runs_by_rate(capacity)
    marks = []
    for run in shown:
        has_passed = (run.benchmark_config.rate or 0) <= capacity.rate
        marks.append(Marked("passed", "good") if has_passed else Marked("failed", "bad"))

    # The runs that failed are meant to end in overload, and each is too short for some quantile.
    warnings = dict(capacity.warnings)
    for code, text in _first_warnings(runs_that_passed(capacity)).items():
        if code != "few_samples":
            warnings.setdefault(code, text)
    return [
        opening(verdict, [f"With {callers_text(first)}", *lengths_facts(capacity.runs)], first),
        table_by("rate", shown, marks),
        Paragraph(as_warnings(warnings.values())),
    ]


def _comparison_sections(comparison: Comparison) -> list[Section]:
    if "more_errors" in comparison.warnings:
        verdict = "Slower: new fails more of its calls"
    else:
        metric = comparison.metric.replace("_", " ")
        interval = f"99% interval {comparison.low - 1:+.1%} to {comparison.high - 1:+.1%}"
        change = f"{comparison.ratio - 1:+.1%} ({interval})"
        verdict = f"{comparison.verdict.capitalize()}: {metric} {change}"
    reach = f"Stalls rarer than 1 call in {comparison.rarest_stall:,} may have gone unseen."
    old = comparison.old.runs
    new = comparison.new.runs
    rows = [RunsRow(f"old: {old[0].name}", old), RunsRow(f"new: {new[0].name}", new)]
    return [
        opening(verdict, [reach], new[0], _TONES.get(comparison.verdict)),
        runs_table("", rows),
        Paragraph(as_warnings(comparison.warnings.values())),
    ]


def setting_of(run: ExecutionStats, parameter: str) -> str:
    return setting(parameter, getattr(run.benchmark_config, parameter))


def runs_by_rate(capacity: Capacity) -> list[ExecutionStats]:
    """The last run at each rate. It has the verdict, as a rate's runs stop at its first failure."""
    lasts = {run.benchmark_config.rate or 0: run for run in capacity.runs}
    return [lasts[rate] for rate in sorted(lasts)]


def runs_that_passed(capacity: Capacity) -> list[ExecutionStats]:
    """Those at the rate that was found."""
    return [run for run in capacity.runs if run.benchmark_config.rate == capacity.rate]


def _mark(run: ExecutionStats, *, is_best: bool = False) -> TableCell:
    if run.overloaded:
        return Marked("overloaded", "bad")
    return Marked("best", "good") if is_best else ""


def _first_warnings(runs: Sequence[ExecutionStats], parameter: str | None = None) -> dict[str, str]:
    """The first of each code, with the value of `parameter` in the run that it is from."""
    warnings: dict[str, str] = {}
    for run in runs:
        for code, text in run.warnings.items():
            if parameter:
                text = f"With {setting_of(run, parameter)}: {text}"
            warnings.setdefault(code, text)
    return warnings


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
        stored = {field.name: data[field.name] for field in fields(kind) if field.name in data}
        if stored.get("num_iters") is None:
            stored.pop("num_iters", None)
        return checked(BenchmarkConfig(**stored))
    if kind == Runs:
        if not data:
            raise ValueError("it holds no runs")
        return tuple(_rebuild(ExecutionStats, run) for run in data)
    if kind in Result.__args__:
        values = {}
        for field in fields(kind):
            # A field with a default came with a later version.
            is_required = field.default is MISSING and field.default_factory is MISSING
            if is_required or field.name in data:
                values[field.name] = _rebuild(field.type, data[field.name])
        return kind(**values)
    if getattr(kind, "__origin__", None) is dict:
        kind = dict
    # JSON writers other than Python's drop the ".0" of a whole float.
    is_whole_float = type(data) is int and isinstance(0.0, kind)
    if not (is_whole_float or isinstance(data, kind)):
        raise TypeError(f"expected {getattr(kind, '__name__', kind)}, not {data!r:.40}")
    return data
