"""Series as plain data: the rows of a report, and what its charts draw."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from asyncmon._summary.summary import QUANTILES, Summary, merge
from asyncmon._text.values import as_people_count
from asyncmon.runs._diagnose.steps import StepBins
from asyncmon.runs._read import curve as rows
from asyncmon.runs._read.curve import MOST_BINS, Axis, Curve
from asyncmon.runs._read.series import LoggedSeries, grouped, once_each, seconds_spanned

Plain = dict[str, Any]

_TREND_POINTS = 48
_BANDS = {"p1": 0.01, "p10": 0.1, "p90": 0.9, "p99": 0.99}
_MOST_PARTS = 7
_NOTABLE = 0.05  # of a rank's time, for it to be called the slowest
_SHORT_EDGE = 0.1
_AXES: tuple[Axis, ...] = ("step", "time", "line")


def measures(summary: Summary) -> Plain:
    names = ("count", "nonfinite", "weight", "sum", "mean", "stddev", "min", "max")
    plain = {name: getattr(summary, name) for name in names}
    return plain | {name: summary.quantile(q) for name, q in QUANTILES.items()}


def summary_of(series: Sequence[LoggedSeries]) -> Summary:
    """`last` is the latest in time."""
    ordered = sorted(series, key=lambda each: each.recency)
    return merge([each.summary for each in ordered])


def series_rows(
    series: Sequence[LoggedSeries], group_by: Sequence[str] | None, charts: bool, *, fields: bool
) -> list[Plain]:
    """A row for each name and each value of the labels in `group_by`, or of all labels."""
    by_rank = group_by is not None and "rank" in group_by

    def key(each: LoggedSeries) -> tuple[str, tuple[tuple[str, str], ...]]:
        labels = {k: v for k, v in each.labels_and_pass if group_by is None or k in group_by}
        if by_rank and each.rank is not None:
            labels.setdefault("rank", str(each.rank))
        return each.name, tuple(labels.items())

    if by_rank or fields:
        # A window's aggregations do not tell which kind is fuller, so there merged ones go first.
        kinds = grouped(series, lambda each: (each.name, each.labels, each.merged))
        preferred = not by_rank
        chosen = [
            each
            for each in series
            if each.merged is preferred or (each.name, each.labels, preferred) not in kinds
        ]
    else:
        chosen = once_each(series)
    everything, groups = grouped(series, key), grouped(chosen, key)
    # The user's stats come first.
    order = sorted(groups, key=lambda k: (k[0].startswith("asyncmon."), as_people_count(k)))
    return [_row(dict(k[1]), groups[k], everything[k], charts, fields) for k in order]


def _row(
    labels: dict[str, str],
    series: list[LoggedSeries],
    both_kinds: list[LoggedSeries],
    charts: bool,
    is_field: bool,
) -> Plain:
    """All samples count. Only those on the axis that has the most are drawn."""
    first, summary = series[0], summary_of(series)
    shared = set.intersection(*(set(each.labels) for each in series))
    labels = dict(sorted(shared)) | labels
    axis = max(_AXES, key=lambda axis: sum(_size(c) for c in _curves(series, axis)))
    curve = Curve.join(_curves(series, axis), most=MOST_BINS if charts else _TREND_POINTS)
    places = [int(at) for at in curve.table[rows.AT].tolist()]
    seconds = 0 if is_field or first.kind == "gauge" else seconds_spanned(series)
    amount = summary.count if first.is_time else summary.sum
    row = {
        "name": first.name,
        "labels": labels,
        "unit": first.unit,
        "kind": first.kind,
        **measures(summary),
        "last": max(reversed(series), key=lambda each: each.recency).last,
        "rate": amount / seconds if seconds else None,
        "series": len({(each.labels_and_pass, each.rank) for each in series}),
        "merged": first.merged,
        "ranks": sorted({each.rank for each in series if each.rank is not None}),
        "slowest_rank": _slowest_rank(series, both_kinds),
        "axis": axis,
        "trend": _pairs(places, curve.means()),
        "nonfinite_at": [places[i] for i in np.flatnonzero(curve.table[rows.NONFINITE])],
    }
    if first.has_rate:
        row["rate_trend"] = _pairs(places, _rates(series, axis, curve))
    if charts:
        row["summary"] = summary.to_dict()
        local = [each for each in both_kinds if not each.merged]
        row["lines"] = _lines(local if len({s.rank for s in local}) > 1 else series, axis, labels)
        if len(series) == 1 and first.bins is not None:
            bins = [data for (on, _), data in sorted(first.bins.items()) if on == axis]
            row["bands"] = {n: [each.quantile(q) for each in bins] for n, q in _BANDS.items()}
    return row


def _curves(series: Sequence[LoggedSeries], axis: Axis) -> list[Curve]:
    return [each.curves[axis] for each in series if axis in each.curves]


def _size(curve: Curve) -> float:
    return float(curve.table[rows.COUNT].sum() + curve.table[rows.NONFINITE].sum())


def _pairs(places: Any, values: Any) -> list[list[float]]:
    return [[int(at), value] for at, value in zip(places, values.tolist(), strict=True)]


def _rates(series: Sequence[LoggedSeries], axis: Axis, bins: Curve) -> Any:
    """Series that run side by side add up. Attempts and passes follow each other, and do not."""
    totals, attempts = np.zeros((2, len(bins.keys)))
    for together in grouped(series, lambda each: (each.process.attempt, each.pass_name)).values():
        tables = [Curve.join([c], bins.width).on(bins.keys) for c in _curves(together, axis)]
        if tables:
            totals += sum(map(_rate, tables))
            attempts += sum(table[rows.SECONDS] for table in tables) > 0
    return totals / attempts


def _rate(table: Any) -> Any:
    """A run's start or end may cut a window so short that it needs its neighbour for a rate."""
    sums, seconds = table[rows.SUM], table[rows.SECONDS]
    rates, [used] = np.nan_to_num(sums / seconds), np.nonzero(seconds)
    for edge, beside in (used[:2], used[:-3:-1]) if len(used) > 1 else ():
        if seconds[edge] < _SHORT_EDGE * seconds[beside]:
            rates[edge] = (sums[edge] + sums[beside]) / (seconds[edge] + seconds[beside])
    return rates


def _slowest_rank(series: list[LoggedSeries], both_kinds: list[LoggedSeries]) -> int | None:
    """The rank that took the most time beyond what its calls take on average."""
    lost: dict[int, float] = {}
    timed = [each for each in series if each.is_time and each.rank is not None]
    if len({each.rank for each in timed}) > 1:
        for alike in grouped(timed, lambda each: each.labels).values():
            mean = summary_of(alike).mean
            for each in alike:
                own = each.summary
                lost[each.rank or 0] = lost.get(each.rank or 0, 0) + own.sum - own.weight * mean
        usual = summary_of(timed).sum / len(lost)
        lost = {rank: seconds for rank, seconds in lost.items() if seconds > _NOTABLE * usual}
    else:
        for each in both_kinds:
            for rank, seconds in each.lost_by_rank.items():
                lost[rank] = lost.get(rank, 0) + seconds
    return max(lost, key=lost.__getitem__, default=None)


def _lines(series: Sequence[LoggedSeries], axis: Axis, shared: dict[str, str]) -> list[Plain]:
    """A line for each rank and set of labels, if there are several."""
    several_ranks = len({each.rank for each in series}) > 1

    def name(each: LoggedSeries) -> str:
        labels = [*each.labels_and_pass, *[("rank", each.rank)] * several_ranks]
        return ", ".join(f"{key}={value}" for key, value in labels if key not in shared)

    groups, lines = grouped(series, name), []
    # Fewer points for many lines keep the page small, and the noise from hiding one that is apart.
    most = MOST_BINS if len(groups) <= 8 else 64
    for key in sorted(groups, key=as_people_count) if len(groups) > 1 else ():
        # In time, a point without a value keeps the attempts apart.
        pieces = grouped(groups[key], lambda each: each.process.attempt * (axis == "time"))
        trend: list[list[float]] = []
        for _, piece in sorted(pieces.items()):
            curve = Curve.join(_curves(piece, axis), most=most)
            values = _rates(piece, axis, curve) if series[0].has_rate else curve.means()
            trend += [[trend[-1][0], math.nan]] if trend else []
            trend += _pairs(curve.table[rows.AT], values)
        lines.append({"name": key, "trend": trend})
    return lines


def step_chart(stats: Sequence[LoggedSeries]) -> Plain | None:
    """Seconds a step along the run, and the parts that add up to them."""
    steps = StepBins(stats)
    [used] = np.nonzero(steps.counts)
    if len(used) < 2:
        return None

    def total(seconds: Any) -> float:
        return float(seconds[used].sum())

    parts = {name: s for name, s in steps.parts().items() if name != steps.timer}
    if sum(map(total, parts.values())) > 1.02 * total(steps.seconds):
        # They overlap, or ran outside the step. Those that the integrations nest still fit.
        inner = ("data", "forward", "backward", "optimizer")
        parts = {name: s for name, s in parts.items() if name.rpartition("/")[2] in inner}
        if sum(map(total, parts.values())) > 1.02 * total(steps.seconds):
            parts = {}
    largest = sorted(parts, key=lambda name: -total(parts[name]))[:_MOST_PARTS]
    rest = np.maximum(steps.seconds - sum(parts[name] for name in largest), 0)

    def per_step(seconds: Any) -> Any:
        return (seconds[used] / steps.counts[used]).tolist()

    return {
        "timer": steps.timer,
        "axis": steps.axis,
        "at": [int(at) for at in steps.all[rows.AT, used]],
        "total": per_step(steps.seconds),
        "parts": [{"name": name, "seconds": per_step(parts[name])} for name in largest],
        "rest": per_step(rest),
    }
