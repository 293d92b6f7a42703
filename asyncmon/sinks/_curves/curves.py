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
        self._has_failed: set[str] = set()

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
        is_as_made = (
            event._source.is_scalar and event.aggregations == DEFAULT_AGGREGATIONS["samples"]
        )
        return is_as_made or bool(self._scalars.match(event.stat))


def _plain_values(event: StatEvent) -> dict[str, float]:
    column, span = _PLAIN_COLUMN[event.kind], event.end_ns - event.start_ns
    columns = compute_columns([column], event.summary, span, event.kind, event.unit)
    plain = {event.stat: columns.pop(column)}
    return plain | {f"{event.stat}.{name}": value for name, value in columns.items()}


def series_name(event: Event) -> str:
    return curve_name(event.stat if isinstance(event, StatEvent) else "", event)


def curve_name(key: str, event: Event) -> str:
    """`key`, then whatever tells this window's series from others: `loss.mean/split=eval`."""
    parts = [key]
    if isinstance(event, StatEvent):
        parts += [f"{_quoted(name)}={_quoted(text)}" for name, text in event.labels.items()]
        if event.merged:
            parts.append("all_ranks")
        elif event.rank is not None:
            parts.append(f"rank{event.rank}")
    return printable("/".join(parts))


def _quoted(text: str) -> str:
    return _SEPARATORS.sub(lambda found: f"%{ord(found[0]):02X}", text)


class Steps:
    """Where each window is drawn: at its step or, without one, after its series' last point."""

    def __init__(self) -> None:
        self._next: dict[str, int] = {}

    def of(self, event: Event) -> int:
        series = series_name(event)
        step = self._next.get(series, 0) if event.step is None else event.step
        self._next[series] = step + 1
        return step


def histogram(summary: Summary) -> tuple[list[float], list[float]]:
    """The weights in equal bins from `min` to `max`, and the bins' edges, which are one more."""
    low, high = summary.min, summary.max
    width = high / _BINS - low / _BINS  # `high - low` may overflow
    if not width:
        return [summary.weight], [low, high]
    weights = [0.0] * _BINS
    for middle, weight in _middles(summary):
        value = min(max(middle, low), high)
        weights[min(int(value / width - low / width), _BINS - 1)] += weight
    shares = [each / _BINS for each in range(_BINS + 1)]
    return weights, [low * (1 - share) + high * share for share in shares]


def _middles(summary: Summary) -> Iterator[tuple[float, float]]:
    scale, negative, zero, positive = summary.buckets
    yield 0.0, zero
    for sign, side in ((-1, negative), (1, positive)):
        for index, weight in side.items():
            yield sign * math.exp2((index + 0.5) / 2**scale), weight
