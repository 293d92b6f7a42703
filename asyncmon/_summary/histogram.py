"""A summary's buckets, pooled into few enough bins to draw."""

from typing import NamedTuple

import numpy as np

from asyncmon._numpy import Floats
from asyncmon._summary.summary import Summary

_WIDE = 10  # a ratio of max to min beyond which equal bins would hide the bulk
_BUCKETS_IN_A_BIN = 2  # narrower bins would show the buckets' own edges as gaps


class Histogram(NamedTuple):
    edges: list[float]
    weights: list[float]
    logarithmic: bool


def histogram(summary: Summary, most_bins: int) -> Histogram:
    """Pool the buckets of a summary that has weight."""
    low = summary.min
    high = summary.max
    scale, negative, zero, positive = summary.buckets
    logarithmic = low > 0 and high > low * _WIDE
    with np.errstate(all="ignore"):
        indexes = np.array([*negative, *positive], float)
        middles = np.exp2((indexes + 0.5) / 2**scale)
        middles[: len(negative)] *= -1
        if logarithmic:
            edges = np.geomspace(low, high, most_bins + 1)
        else:
            edges = _equal_edges(low, high, scale, most_bins)
    values = np.append(middles, 0).clip(low, high)
    weights = [*negative.values(), *positive.values(), zero]
    bins = np.searchsorted(edges[1:-1], values)
    pooled = np.bincount(bins, weights, len(edges) - 1)
    return Histogram(edges.tolist(), pooled.tolist(), logarithmic)


def _equal_edges(low: float, high: float, scale: int, most_bins: int) -> Floats:
    """It never works out `high - low`, which may overflow."""
    reach = max(abs(low), abs(high)) or 1
    bucket_width = 2 ** (2**-scale) - 1  # of the widest, as a share of the reach
    buckets = (high / reach - low / reach) / bucket_width
    count = min(max(int(buckets / _BUCKETS_IN_A_BIN), 1), most_bins)
    shares = np.linspace(0, 1, count + 1)
    return low * (1 - shares) + high * shares
