"""Series as plain data: the rows of a report, and what its charts draw."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncmon._events.names import OWN_PREFIX
from asyncmon._summary.summary import QUANTILES, Summary, merge
from asyncmon._text.values import as_people_count
from asyncmon.runs._read.curve import AT, COUNT, MOST_BINS, NONFINITE, SECONDS, SUM, Axis, Curve
from asyncmon.runs._read.groups import grouped, once_each, seconds_spanned
from asyncmon.runs._read.series import LoggedSeries

Plain = dict[str, Any]
Group = Sequence[LoggedSeries]

_TREND_POINTS = 48
_FEW_LINES = 8
_POINTS_OF_MANY_LINES = 64  # keeps the page small, and the noise from hiding a line that is apart
_BANDS = {"p1": 0.01, "p10": 0.1, "p90": 0.9, "p99": 0.99}
_NOTABLE = 0.05  # of a rank's time, for it to be called the slowest
_SHORT_EDGE = 0.1
_AXES: tuple[Axis, ...] = ("step", "time", "line")


class _RowKey(NamedTuple):
    name: str
    labels: tuple[tuple[str, str], ...]


def measures(summary: Summary) -> Plain:
    names = ("count", "nonfinite", "weight", "sum", "mean", "stddev", "min", "max")
    plain = {name: getattr(summary, name) for name in names}
    return plain | {name: summary.quantile(q) for name, q in QUANTILES.items()}


def summary_of(group: Group) -> Summary:
    """All their samples, of which `last` is the latest in time."""
    ordered = sorted(group, key=lambda series: series.recency)
    return merge([series.summary for series in ordered])


def series_rows(
    everything: Group, group_by: Sequence[str] | None, charts: bool, *, fields: bool
) -> list[Plain]:
    """A row for each name and each value of the labels in `group_by`, or of all labels."""
    by_rank = group_by is not None and "rank" in group_by

    def key_of(series: LoggedSeries) -> _RowKey:
        labels = dict(series.labels_and_pass)
        if group_by is not None:
            labels = {label: value for label, value in labels.items() if label in group_by}
        if by_rank and series.rank is not None:
            labels.setdefault("rank", str(series.rank))
        return _RowKey(series.name, tuple(labels.items()))

    if by_rank:
        chosen = _of_one_kind(everything, merged=False)
    elif fields:  # a window's aggregations do not tell which kind is fuller
        chosen = _of_one_kind(everything, merged=True)
    else:
        chosen = once_each(everything)
    groups = grouped(chosen, key_of)
    both_kinds = grouped(everything, key_of)
    return [
        _row(dict(key.labels), groups[key], both_kinds[key], charts, fields)
        for key in sorted(groups, key=_users_first)
    ]


def _users_first(key: _RowKey) -> tuple[bool, str]:
    return key.name.startswith(OWN_PREFIX), as_people_count(tuple(key))


def _of_one_kind(group: Group, *, merged: bool) -> list[LoggedSeries]:
    """The merged series or the ranks' own, and the other kind only where there is no choice."""
    covered = {(series.name, series.labels) for series in group if series.merged is merged}
    return [
        series
        for series in group
        if series.merged is merged or (series.name, series.labels) not in covered
    ]


def _row(
    labels: dict[str, str], group: Group, both_kinds: Group, charts: bool, is_field: bool
) -> Plain:
    """All samples count in the figures. Only those on the axis that has the most are drawn."""
    first = group[0]
    summary = summary_of(group)
    shared = set.intersection(*(set(series.labels) for series in group))
    labels = dict(sorted(shared)) | labels
    axis = max(_AXES, key=lambda axis: sum(map(_size, _curves(group, axis))))
    curve = Curve.join(_curves(group, axis), most=MOST_BINS if charts else _TREND_POINTS)
    places = [int(at) for at in curve.table[AT].tolist()]
    row = {
        "name": first.name,
        "labels": labels,
        "unit": first.unit,
        "kind": first.kind,
        **measures(summary),
        "last": max(reversed(group), key=lambda series: series.recency).last,
        "rate": None if is_field else _overall_rate(group, summary),
        "series": len({(series.labels_and_pass, series.rank) for series in group}),
        "merged": first.merged,
        "ranks": sorted({series.rank for series in group if series.rank is not None}),
        "slowest_rank": _slowest_rank(group, both_kinds),
        "axis": axis,
        "trend": _pairs(places, curve.means()),
        "nonfinite_at": [places[index] for index in np.flatnonzero(curve.table[NONFINITE])],
    }
    if first.has_rate:
        row["rate_trend"] = _pairs(places, _rates(group, axis, curve))
    if charts:
        row["summary"] = summary.to_dict()
        local = [series for series in both_kinds if not series.merged]
        row["lines"] = _lines(local if _has_several_ranks(local) else group, axis, labels)
        if len(group) == 1 and first.bins is not None:
            bins = [samples for (on, _), samples in sorted(first.bins.items()) if on == axis]
            row["bands"] = _bands(bins)
    return row


def _has_several_ranks(group: Group) -> bool:
    return len({series.rank for series in group}) > 1


def _curves(group: Group, axis: Axis) -> list[Curve]:
    return [series.curves[axis] for series in group if axis in series.curves]


def _size(curve: Curve) -> float:
    return float(curve.table[COUNT].sum() + curve.table[NONFINITE].sum())


def _pairs(places: Any, values: Any) -> list[list[float]]:
    return [[int(at), value] for at, value in zip(places, values.tolist(), strict=True)]


def _bands(bins: Sequence[Summary]) -> dict[str, list[float]]:
    return {name: [samples.quantile(q) for samples in bins] for name, q in _BANDS.items()}


def _overall_rate(group: Group, summary: Summary) -> float | None:
    """The sum a second or, for a timer, the count a second."""
    if group[0].kind == "gauge":
        return None
    seconds = seconds_spanned(group)
    amount = summary.count if group[0].is_time else summary.sum
    return amount / seconds if seconds else None


def _rates(group: Group, axis: Axis, bins: Curve) -> Any:
    """The rate in each bin. Series that run side by side add up, unlike attempts and passes."""
    totals = np.zeros(len(bins.keys))
    attempts = np.zeros(len(bins.keys))
    side_by_side = grouped(group, lambda series: (series.process.attempt, series.pass_name))
    for together in side_by_side.values():
        curves = _curves(together, axis)
        tables = [Curve.join([curve], bins.width).on(bins.keys) for curve in curves]
        if tables:
            totals += sum(map(_rates_of_one, tables))
            attempts += sum(table[SECONDS] for table in tables) > 0
    return totals / attempts


def _rates_of_one(table: Any) -> Any:
    sums = table[SUM]
    seconds = table[SECONDS]
    rates = np.nan_to_num(sums / seconds)
    [used] = np.nonzero(seconds)
    if len(used) < 2:
        return rates
    # A run's start or end may cut a window so short that it needs its neighbour for a rate.
    for inwards in (used, used[::-1]):
        edge, beside = inwards[:2]
        if seconds[edge] < _SHORT_EDGE * seconds[beside]:
            rates[edge] = (sums[edge] + sums[beside]) / (seconds[edge] + seconds[beside])
    return rates


def _slowest_rank(group: Group, both_kinds: Group) -> int | None:
    """The rank that took the most time beyond what its calls take on average."""
    timed = [series for series in group if series.is_time and series.rank is not None]
    lost = _lost_in_own_windows(timed) if _has_several_ranks(timed) else _lost_as_merged(both_kinds)
    return max(lost, key=lost.__getitem__, default=None)


def _lost_in_own_windows(timed: Group) -> dict[int, float]:
    lost: dict[int, float] = defaultdict(float)
    for alike in grouped(timed, lambda series: series.labels).values():
        mean = summary_of(alike).mean
        for series in alike:
            rank = series.rank or 0
            lost[rank] = lost[rank] + series.summary.sum - series.summary.weight * mean
    usual = summary_of(timed).sum / len(lost)
    return {rank: seconds for rank, seconds in lost.items() if seconds > _NOTABLE * usual}


def _lost_as_merged(group: Group) -> dict[int, float]:
    lost: dict[int, float] = defaultdict(float)
    for series in group:
        for rank, seconds in series.lost_by_rank.items():
            lost[rank] += seconds
    return lost


def _lines(group: Group, axis: Axis, shared: dict[str, str]) -> list[Plain]:
    """A line for each rank and set of labels, if there are several."""
    several_ranks = _has_several_ranks(group)

    def name_of(series: LoggedSeries) -> str:
        labels: list[tuple[str, object]] = list(series.labels_and_pass)
        if several_ranks:
            labels.append(("rank", series.rank))
        return ", ".join(f"{key}={value}" for key, value in labels if key not in shared)

    lines = grouped(group, name_of)
    if len(lines) < 2:
        return []
    most = MOST_BINS if len(lines) <= _FEW_LINES else _POINTS_OF_MANY_LINES
    return [
        {"name": name, "trend": _trend(lines[name], axis, most, group[0].has_rate)}
        for name in sorted(lines, key=as_people_count)
    ]


def _trend(group: Group, axis: Axis, most: int, has_rate: bool) -> list[list[float]]:
    """One line's points. In time, a point without a value keeps the attempts apart."""
    pieces = [group]
    if axis == "time":
        attempts = grouped(group, lambda series: series.process.attempt)
        pieces = [attempts[attempt] for attempt in sorted(attempts)]
    trend: list[list[float]] = []
    for piece in pieces:
        curve = Curve.join(_curves(piece, axis), most=most)
        values = _rates(piece, axis, curve) if has_rate else curve.means()
        if trend:
            last_place, _ = trend[-1]
            trend.append([last_place, math.nan])
        trend += _pairs(curve.table[AT], values)
    return trend
