"""`--require`: limits on a result's figures, which fail the command if they are not met."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from asyncmon import Summary
from asyncmon._text.values import duration, format_value, memory, setting
from asyncmon.bench import Capacity, ExecutionStats, Repeats, Sweep
from asyncmon.bench._results import runs_that_passed
from asyncmon.bench._starvation import is_starved, lost_share
from asyncmon.cli import _values
from asyncmon.cli._bench.loads import time_with_unit
from asyncmon.cli._errors import CommandError

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*([\w.]+)\s*(<=|>=|<|>)\s*(\S.*?)\s*")
_TIME = re.compile(
    r"(?:(?P<part>latency|ttft|tpot|itl|queue_time|service_time)[_.])?"
    r"(?P<statistic>mean|max|p(?P<percent>\d\d?(?:\.\d+)?))"
)
_BYTES = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_PER_SECOND = {"": 1.0, "/s": 1.0}
_COLD_CACHES = 1.5  # Code that shares a core is also slower while it has it.

BenchResult = ExecutionStats | Sweep | Repeats | Capacity
FigureReader = Callable[[ExecutionStats], float | None]


def _steady(per_second: float | None, run: ExecutionStats) -> float | None:
    """The rate while calls arrived, since waiting for the last to finish is no shortfall."""
    if not per_second:
        return per_second
    return per_second * run.steady_rate / run.iters_per_second


_RATES: dict[str, FigureReader] = {
    "throughput": lambda run: run.steady_rate,
    "goodput": lambda run: run.steady_goodput,
    "tokens_per_second": lambda run: _steady(run.tokens_per_second, run),
    "input_tokens_per_second": lambda run: _steady(run.input_tokens_per_second or None, run),
    "items_per_second": lambda run: _steady(run.items_per_second, run),
}


class Requirement(NamedTuple):
    text: str
    """As it was typed."""
    name: str
    """Of the figure, such as "p99"."""
    read: FigureReader
    compare: Callable[[float, float], bool]
    limit: float
    show: Callable[[float], str]


class Failure(NamedTuple):
    reason: str
    is_certain: bool = True
    """False if the run was so short of cores that it may pass with more."""


def parse_requirement(text: str) -> Requirement:
    form = _FORM.fullmatch(text)
    if not form:
        raise CommandError(
            f"--require {text!r} is no requirement; write 'p99<50ms', 'throughput>=100' or "
            "'errors<1%', in quotes"
        )
    name, sign, given = form.groups()
    name = name.lower()
    option = f"--require {name}"
    read: FigureReader
    show: Callable[[float], str] = format_value
    if time := _TIME.fullmatch(name):
        read = partial(_time_of, time)
        limit = time_with_unit(option, given)
        show = duration
    elif name == "errors" and given.endswith("%"):
        read = _error_share
        limit = _values.percentage(option, given)
        show = "{:.2%}".format
    elif name == "errors":
        read = operator.attrgetter("num_errors")
        limit = _amount(option, given, {"": 1}, "0 or 1%")
    elif name == "peak_memory":
        read = operator.attrgetter("peak_memory")
        limit = _amount(option, given, _BYTES, "500MB or 2GiB")
        show = memory
    elif name in _RATES:
        read = _RATES[name]
        limit = _amount(option, given, _PER_SECOND, "100")
    elif name == "capacity":
        read = operator.attrgetter("offered_rate")  # Only the runs at that rate are judged.
        limit = _amount(option, given, _PER_SECOND, "100")
    else:
        raise CommandError(
            f"--require has no figure {name!r}; use mean, max or a quantile such as p99 or "
            f"ttft_p99, or {', '.join(_RATES)}, errors, peak_memory or capacity"
        )
    return Requirement(text.strip(), name, read, _COMPARISONS[sign], limit, show)


def _amount(option: str, text: str, units: dict[str, float], example: str) -> float:
    found = re.fullmatch(r"(?P<number>\d+(?:\.\d+)?) ?(?P<unit>.*)", text.lower())
    if not found or found["unit"] not in units:
        raise CommandError(f"{option} has no limit {text!r}; write one such as {example}")
    return float(found["number"]) * units[found["unit"]]


def _time_of(name: re.Match[str], run: ExecutionStats) -> float:
    times: Summary = getattr(run, name["part"] or "latency")
    if name["percent"]:
        return times.quantile(float(name["percent"]) / 100)
    return times.mean if name["statistic"] == "mean" else times.max


def _error_share(run: ExecutionStats) -> float | None:
    calls = run.num_iters + run.num_errors
    return run.num_errors / calls if calls else None


def unmet(requirements: Sequence[Requirement], result: BenchResult) -> Iterator[Failure]:
    """Why the result fails. Every run must pass, or of a search those at the rate that it found."""
    if isinstance(result, ExecutionStats):
        yield from _unmet_by(requirements, result)
    elif isinstance(result, Capacity):
        runs = runs_that_passed(result)
        if not runs:
            yield _doubted("no rate passed, so no requirement is met", result.runs[-1])
        for run in runs:
            yield from _unmet_by(requirements, run)
    else:
        parameter = result.parameter if isinstance(result, Sweep) else "seed"
        for run in result.runs:
            which = setting(parameter, getattr(run.benchmark_config, parameter))
            for reason, is_certain in _unmet_by(requirements, run):
                yield Failure(f"with {which}, {reason}", is_certain)


def _unmet_by(requirements: Sequence[Requirement], run: ExecutionStats) -> Iterator[Failure]:
    if run.overloaded:
        yield _doubted("the run was overloaded, so a longer one would not keep its figures", run)
    allows_errors = any(requirement.name == "errors" for requirement in requirements)
    if run.num_errors and not allows_errors:
        yield Failure(
            f"{run.num_errors} of the calls failed; allow some with --require 'errors<1%'"
        )
    for requirement in requirements:
        value = requirement.read(run)
        if value is None or math.isnan(value):
            yield Failure(f"{requirement.text} is not met: the run has no {requirement.name}")
        elif requirement.name.startswith("tpot") and "unknown_tpot" in run.warnings:
            yield Failure(f"{requirement.text} is not met: some calls have no TPOT")
        elif not requirement.compare(value, requirement.limit):
            reason = f"{requirement.text} is not met: it is {requirement.show(value)}"
            if requirement.compare(_at_best(requirement, value, run), requirement.limit):
                yield _doubted(reason, run)
            else:
                yield Failure(reason)


def _at_best(requirement: Requirement, value: float, run: ExecutionStats) -> float:
    """The best that the figure could have been, had the run never waited for a core."""
    kept = 1 - lost_share([run])
    if time := _TIME.fullmatch(requirement.name):
        times: Summary = getattr(run, time["part"] or "latency")
        return times.min * kept
    if requirement.name in ("goodput", "capacity"):
        return math.inf
    if requirement.name in _RATES:
        return value / kept * _COLD_CACHES
    return value


def _doubted(reason: str, run: ExecutionStats) -> Failure:
    """A failure that a lack of cores would explain, if the run had one."""
    if not is_starved([run]):
        return Failure(reason)
    return Failure(
        f"{reason}. But the benchmark got no core for {lost_share([run]):.0%} of its time, so "
        "that may not be the model's doing; measure again on a quieter machine",
        is_certain=False,
    )
