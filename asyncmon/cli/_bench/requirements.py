"""`--require`: limits on a result's figures, which fail the command if they are not met."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from asyncmon import Summary
from asyncmon._text.tables import number, setting
from asyncmon.bench import Capacity, ExecutionStats, Repeats, Sweep
from asyncmon.bench._tables import memory
from asyncmon.cli import _values
from asyncmon.cli._bench.loads import time_with_unit
from asyncmon.cli._errors import CommandError

_COMPARISONS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(r"\s*([\w.]+)\s*(<=|>=|<|>)\s*(\S.*?)\s*")
_TIME = re.compile(
    r"(?:(latency|ttft|tpot|itl|queue_time|service_time)[_.])?(mean|max|p(\d\d?(?:\.\d+)?))"
)
_BYTES = {"kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30}

FigureReader = Callable[[ExecutionStats], float | None]


def _steady(per_second: float | None, run: ExecutionStats) -> float | None:
    """Waiting for the last calls to finish is no shortfall."""
    return per_second and per_second * run.steady_rate / run.iters_per_second


_RATES: dict[str, FigureReader] = {
    "throughput": lambda run: run.steady_rate,
    "goodput": lambda run: run.steady_goodput,
    "tokens_per_second": lambda run: _steady(run.tokens_per_second, run),
    "items_per_second": lambda run: _steady(run.items_per_second, run),
}


class Requirement(NamedTuple):
    text: str
    name: str
    figure: FigureReader
    holds_for: Callable[[float], bool]
    shown: Callable[[float], str]


def parse_requirement(text: str) -> Requirement:
    if not (form := _FORM.fullmatch(text)):
        raise CommandError(
            f"--require {text!r} is no requirement; write 'p99<50ms', 'throughput>=100' or "
            "'errors<1%', in quotes"
        )
    name, compare, given = form[1].lower(), _COMPARISONS[form[2]], form[3]
    option = f"--require {name}"
    figure: FigureReader
    shown: Callable[[float], str] = number
    if time := _TIME.fullmatch(name):
        figure, limit = partial(_time_of, time), time_with_unit(option, given)
        shown = partial(number, unit="s")
    elif name == "errors" and given.endswith("%"):
        figure, limit, shown = _error_share, _values.percentage(option, given), "{:.2%}".format
    elif name == "errors":
        figure, limit = (
            operator.attrgetter("num_errors"),
            _amount(option, given, {"": 1}, "0 or 1%"),
        )
    elif name == "peak_memory":
        figure, limit = operator.attrgetter(name), _amount(option, given, _BYTES, "500MB or 2GiB")
        shown = memory
    elif name in (*_RATES, "capacity"):
        figure = _RATES.get(name, operator.attrgetter("offered_rate"))
        limit = _amount(option, given, {"": 1, "/s": 1}, "100")
    else:
        raise CommandError(
            f"--require has no figure {name!r}; use mean, max or a quantile such as p99 or "
            f"ttft_p99, or {', '.join(_RATES)}, errors, peak_memory or capacity"
        )
    return Requirement(text.strip(), name, figure, lambda value: compare(value, limit), shown)


def _amount(option: str, text: str, units: dict[str, float], example: str) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(.*)", text.lower())
    if not found or found[2] not in units:
        raise CommandError(f"{option} has no limit {text!r}; write one such as {example}")
    return float(found[1]) * units[found[2]]


def _time_of(name: re.Match[str], run: ExecutionStats) -> float:
    times: Summary = getattr(run, name[1] or "latency")
    return times.quantile(float(name[3]) / 100) if name[3] else getattr(times, name[2])


def _error_share(run: ExecutionStats) -> float | None:
    calls = run.num_iters + run.num_errors
    return run.num_errors / calls if calls else None


def unmet(
    requirements: Sequence[Requirement], result: ExecutionStats | Sweep | Repeats | Capacity
) -> Iterator[str]:
    """Why the result fails. Every run must pass, or of a search those at the rate that it found."""
    if isinstance(result, ExecutionStats):
        yield from _unmet_by(requirements, result)
        return
    runs, parameter = result.runs, result.parameter if isinstance(result, Sweep) else "seed"
    if isinstance(result, Capacity):
        runs = tuple(run for run in runs if run.benchmark_config.rate == result.rate)
        if not runs:
            yield "no rate passed, so no requirement is met"
    for run in runs:
        which = setting(parameter, getattr(run.benchmark_config, parameter))
        for reason in _unmet_by(requirements, run):
            yield reason if isinstance(result, Capacity) else f"with {which}, {reason}"


def _unmet_by(requirements: Sequence[Requirement], run: ExecutionStats) -> Iterator[str]:
    if run.overloaded:
        yield "the run was overloaded, so a longer one would not keep its figures"
    if run.num_errors and not any(each.name == "errors" for each in requirements):
        yield f"{run.num_errors} of the calls failed; allow some with --require 'errors<1%'"
    for each in requirements:
        value = each.figure(run)
        if value is None or math.isnan(value):
            yield f"{each.text} is not met: the run has no {each.name}"
        elif not each.holds_for(value):
            yield f"{each.text} is not met: it is {each.shown(value)}"
