"""The rule on memory that keeps growing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from asyncmon._numpy import Array, Floats
from asyncmon._text.values import duration, format_value
from asyncmon.runs._diagnose.event_loop import tasks_growing
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._read.curve import COUNT, END, MAX, MIN, START, STEP, Curve, greatest, least
from asyncmon.runs._read.groups import local_first
from asyncmon.runs._read.series import LoggedSeries, Process

_GAUGES = ("process/memory", "gpu/memory")
_LEAST_SHARE = 0.05
_LEAST_BYTES = 16 * 2**20
_QUARTERS = 4


class _Rise(NamedTuple):
    """In bytes."""

    series: LoggedSeries
    per_second: float
    low: float
    high: float


def memory_growth(run: RunFacts) -> Iterator[Finding]:
    """For each kind of memory, the series that rose most."""
    advice = "Look for a list, a dict or a cache that only grows."
    if run.uses_torch:
        advice = "Look for what each step keeps, such as tensors that still hold their graph."
    if any(tasks_growing(run)):
        advice = "So do the tasks, each of which holds memory."
    for name in _GAUGES:
        gauges = [series for series in local_first(run.stats) if series.name == name]
        rises = list(filter(None, map(_rise_of, gauges)))
        if not rises:
            continue
        rise = max(rises, key=lambda rise: rise.high - rise.low)
        low = format_value(rise.low, "By")
        high = format_value(rise.high, "By")
        per_minute = format_value(rise.per_second * 60, "By")
        message = (
            f"{name}{_whose(rise.series, run)} keeps rising after the warm-up, from {low} to "
            f"{high}, by {per_minute} a minute{_time_left(rise)}. {advice}"
        )
        yield Finding("memory_growth", message, name, rise.series.rank)


RULES: list[Rule] = [memory_growth]


def _rise_of(series: LoggedSeries) -> _Rise | None:
    """None unless the floor of its use rises right to the end."""
    table = _after_warm_up(series)
    if table is None:
        return None
    quarters = np.array_split(table, _QUARTERS, axis=1)
    floors = [least(quarter[MIN]) for quarter in quarters]
    seconds = [quarter[END, quarter[MIN].argmin()] / 1e9 for quarter in quarters]
    rises = np.diff(floors)
    total = floors[-1] - floors[0]
    is_large = total >= max(_LEAST_SHARE * floors[0], _LEAST_BYTES)
    # A cache that fills up rises less and less, and one allocation rises only once.
    still_rises = rises[-1] >= total / 6
    rose_twice = np.sort(rises)[1] >= total / 10
    if not (is_large and still_rises and rose_twice and rises.min() >= 0):
        return None
    return _Rise(series, total / (seconds[-1] - seconds[0]), floors[0], series.last)


def _after_warm_up(series: LoggedSeries) -> Floats | None:
    """Its curve's table, or None if too little of that is left."""
    table = series.curves.get("time", Curve.join([])).table
    # Imports and the loading of a model also raise the memory, and may take most of a short run.
    is_set_up = table[END] < _first_step_end(series.process)
    is_set_up |= ~_has_usual_children(series.process, table[END])
    table = table[:, (table[COUNT] > 0) & ~is_set_up]
    if table.shape[1] <= _QUARTERS:
        return None
    warm_up_end = least(table[START]) * 0.75 + greatest(table[END]) * 0.25
    first = max(np.searchsorted(table[END], warm_up_end), 1)
    table = table[:, first:]
    return table if table.shape[1] >= _QUARTERS else None


def _first_step_end(process: Process) -> float:
    """The end of its first window that has a step, in nanoseconds. NaN if it has no steps."""
    ends = []
    for series in process.series.values():
        for curve in series.curves.values():
            has_step = ~np.isnan(curve.table[STEP])
            ends.append(least(curve.table[END, has_step]))
    return least(ends)


def _has_usual_children(process: Process, moments: Floats) -> Array:
    """For each moment: whether it has as many as it has most often. Only then is memory alike."""
    children = np.zeros(len(moments))
    for series in process.series.values():
        if series.name == "process/children" and "time" in series.curves:
            table = series.curves["time"].table
            table = table[:, table[COUNT] > 0]
            begun = np.searchsorted(table[START], moments)  # how many windows had, by each moment
            children = np.append(0, table[MAX])[begun]
    counts, frequencies = np.unique(children, return_counts=True)
    usual = counts[frequencies == frequencies.max(initial=0)].max(initial=0)
    is_usual: Array = children == usual
    return is_usual


def _whose(series: LoggedSeries, run: RunFacts) -> str:
    words = "".join(f" of {key} {value}" for key, value in series.labels)
    if series.rank is not None:
        words += f" on rank {series.rank}"
    if series.process.attempt < max(other.process.attempt for other in run.stats):
        words += f" in attempt {series.process.attempt}"
    return words


def _time_left(rise: _Rise) -> str:
    used = rise.series
    for limit in used.process.series.values():
        if limit.name != f"{used.name}_limit" or limit.labels != used.labels:
            continue
        room = limit.last - used.last
        if room > 0:
            size = format_value(limit.last, "By")
            return f", which would reach the limit of {size} in {duration(room / rise.per_second)}"
    return ""
