"""What the sinks that draw curves share: a window's curves, their step, and a histogram."""

import math
import re
from collections.abc import Iterator

from asyncmon._events.event import Event
from asyncmon._events.matching import Match, check_globs, compile_globs
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._summary.aggregation import DEFAULT_AGGREGATIONS, compute_columns
from asyncmon._summary.summary import Summary
from asyncmon._text.values import printable

_SEPARATORS = re.compile(r"[%/=\\]")
_BINS = 30
_PLAIN_COLUMN = {"samples": "mean", "timer": "mean", "counter": "rate", "gauge": "value"}


class Curves:
    """Chooses what is drawn of each window."""

    def __init__(self, scalars: Match, histograms: bool) -> None:
        self._scalars = compile_globs(check_globs(scalars, "scalars"))
        self._histograms = histograms
        self._has_failed: set[str] = set()  # the series that have had an error

    def values(self, event: Event) -> dict[str, float]:
        """The window's point on each curve, by the key that `curve_name` takes."""
        if not isinstance(event, StatEvent):
            return event.data
        values = _plain_values(event) if self._is_plain(event) else dict(event.data)
        if errors := sum(event.errors.values()):
            self._has_failed.add(series_name(event))
        if self._has_failed and series_name(event) in self._has_failed:  # so it comes back to 0
            values[f"{event.stat}.errors"] = errors
        return values

    def has_histogram(self, event: StatEvent) -> bool:
        """Whether one is wanted, and would say more than a scalar does."""
        if not self._histograms or event.kind in ("counter", "gauge") or self._is_plain(event):
            return False
        return event.summary.count > 1 and event.summary.weight > 0

    def _is_plain(self, event: StatEvent) -> bool:
        """Whether it is drawn as one curve, under the stat's own name."""
        if event._source.is_scalar and event.aggregations == DEFAULT_AGGREGATIONS["samples"]:
            return True  # it is as `record_many` made it
        return bool(self._scalars.match(event.stat))


def _plain_values(event: StatEvent) -> dict[str, float]:
    column = _PLAIN_COLUMN[event.kind]
    length_ns = event.end_ns - event.start_ns
    columns = compute_columns([column], event.summary, length_ns, event.kind, event.unit)
    values = {event.stat: columns.pop(column)}
    for name, value in columns.items():
        values[f"{event.stat}.{name}"] = value
    return values


def series_name(event: Event) -> str:
    stat = event.stat if isinstance(event, StatEvent) else ""
    return curve_name(stat, event)


def curve_name(key: str, event: Event) -> str:
    """`key`, then whatever tells this window's series from others: `loss.mean/split=eval`."""
    parts = [key]
    if isinstance(event, StatEvent):
        for name, text in event.labels.items():
            parts.append(f"{_quoted(name)}={_quoted(text)}")
        if event.merged:
            parts.append("all_ranks")
        elif event.rank is not None:
            parts.append(f"rank{event.rank}")
    return printable("/".join(parts))


def _quoted(text: str) -> str:
    return _SEPARATORS.sub(lambda found: f"%{ord(found[0]):02X}", text)


class StepAxis:
    """Where each window is drawn: at its step or, without one, after its series' last point."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def step_of(self, event: Event) -> int:
        series = series_name(event)
        step = event.step
        if step is None:
            step = self._next.get(series, 0)
        self._next[series] = step + 1
        return step


def histogram(summary: Summary) -> tuple[list[float], list[float]]:
    """The weights in equal bins from `min` to `max`, and the bins' edges, which are one more."""
    low = summary.min
    high = summary.max
    width = high / _BINS - low / _BINS  # `high - low` may overflow
    if not width:
        return [summary.weight], [low, high]
    weights = [0.0] * _BINS
    for middle, weight in _middles(summary):
        value = min(max(middle, low), high)
        index = int(value / width - low / width)
        weights[min(index, _BINS - 1)] += weight
    shares = [edge / _BINS for edge in range(_BINS + 1)]
    edges = [low * (1 - share) + high * share for share in shares]
    return weights, edges


def _middles(summary: Summary) -> Iterator[tuple[float, float]]:
    """The middle of each of its buckets, with that bucket's weight."""
    scale, negative, zero, positive = summary.buckets
    yield 0.0, zero
    for sign, side in ((-1, negative), (1, positive)):
        for index, weight in side.items():
            yield sign * math.exp2((index + 0.5) / 2**scale), weight
