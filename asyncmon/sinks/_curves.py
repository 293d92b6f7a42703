"""What the sinks that draw curves share: each series' name and step, and a histogram to show."""

import math
import re
from collections.abc import Iterator

from asyncmon._events.event import Event
from asyncmon._log.text import printable
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._metrics.summary import Summary

_SEPARATORS = re.compile(r"[%/=\\]")
_BINS = 30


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
        series = curve_name(event.stat if isinstance(event, StatEvent) else "", event)
        step = self._next.get(series, 0) if event.step is None else event.step
        self._next[series] = step + 1
        return step


def has_spread(summary: Summary) -> bool:
    """Whether a histogram would say more than a scalar does."""
    return summary.count > 1 and summary.weight > 0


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
