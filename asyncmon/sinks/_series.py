"""What the sinks that draw curves share: a name for each series, and a histogram to show."""

import math
import re

from asyncmon._events.event import Event
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._metrics.summary import Summary
from asyncmon.sinks._text import printable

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


def weighted_points(summary: Summary) -> list[tuple[float, float]]:
    """The middle and the weight of each bucket, from the lowest values to the highest."""
    scale, negative, zero, positive = summary.buckets

    def middle(index: int) -> float:
        return math.exp2((index + 0.5) / 2**scale)

    points = [(-middle(index), negative[index]) for index in sorted(negative, reverse=True)]
    points += [(0.0, zero)] if zero else []
    points += [(middle(index), positive[index]) for index in sorted(positive)]
    return [(min(max(value, summary.min), summary.max), weight) for value, weight in points]


def histogram(summary: Summary) -> tuple[list[float], list[float]]:
    """The weights in equal bins from `min` to `max`, and the bins' edges, which are one more."""
    low, high = summary.min, summary.max
    width = high / _BINS - low / _BINS  # `high - low` may overflow
    if not width:
        return [summary.weight], [low, high]
    weights = [0.0] * _BINS
    for value, weight in weighted_points(summary):
        weights[min(int(value / width - low / width), _BINS - 1)] += weight
    shares = [each / _BINS for each in range(_BINS + 1)]
    return weights, [low * (1 - share) + high * share for share in shares]
