"""Choosing among a run's series, and measuring several together."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from asyncmon._metrics.series.stat_names import is_training_step
from asyncmon.runs._read import curve
from asyncmon.runs._read.curve import greatest, least
from asyncmon.runs._read.series import LoggedSeries

T = TypeVar("T")


def seconds_spanned(group: Sequence[LoggedSeries]) -> float:
    """From the start of their first window to the end of their last, in each attempt."""
    total = 0.0
    for of_attempt in grouped(group, lambda series: series.process.attempt).values():
        tables = [one.table for series in of_attempt for one in series.curves.values()]
        end = greatest([greatest(table[curve.END]) for table in tables])
        spanned = max(end - first_start_ns(of_attempt), 0) / 1e9
        total += max(_at_least_its_steps(spanned, series) for series in of_attempt)
    return total


def _at_least_its_steps(spanned: float, series: LoggedSeries) -> float:
    """Steps run in turn, and the first may have begun before the window that it ended in."""
    if series.kind != "timer" or series.merged or not is_training_step(series.name):
        return spanned
    overhang = series.summary.sum - spanned
    return series.summary.sum if 0 < overhang < series.summary.max else spanned


def first_start_ns(group: Sequence[LoggedSeries]) -> float:
    starts = []
    for series in group:
        earliest = _earliest_ns(series)
        for along_axis in series.curves.values():
            table = along_axis.table
            starts.append(max(least(table[curve.START]), earliest))
            if series.kind == "timer":  # a long block began before the window that it ended in
                began = least(table[curve.END] - table[curve.MAX] * 1e9)
                starts.append(max(began, earliest))
    return least(starts)


def _earliest_ns(series: LoggedSeries) -> float:
    """A timer's first window may open during the start-up, but none of its blocks begins there."""
    process = series.process
    if series.kind != "timer" or series.merged or process.start_up is None:
        return -math.inf
    return process.start_ns + process.start_up * 1e9


def grouped(items: Sequence[T], key: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def once_each(group: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    """The ranks' own series or the merged ones that repeat them, whichever have more samples."""
    chosen = []
    for alike in grouped(group, lambda series: (series.name, series.labels)).values():
        local = [series for series in alike if not series.merged]
        merged = [series for series in alike if series.merged]
        if not local or size_of(merged) > size_of(local):
            chosen += merged
        else:
            chosen += local
    return chosen


def local_first(group: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    """The processes' own series, and the merged ones of names that have no other."""
    local = {series.name for series in group if not series.merged}
    return [series for series in group if not series.merged or series.name not in local]


def size_of(group: Sequence[LoggedSeries]) -> int:
    """How many samples they have, finite or not."""
    return sum(series.summary.count + series.summary.nonfinite for series in group)
