"""A summary's buckets, pooled into few enough bins to draw."""

from typing import NamedTuple

import numpy as np

from asyncmon._summary.summary import Summary

_WIDE = 10  # a ratio of max to min beyond which equal bins would hide the bulk
_BUCKETS_IN_A_BIN = 2  # narrower bins would show the buckets' own edges as gaps


class Histogram(NamedTuple):
    edges: list[float]
    weights: list[float]
    logarithmic: bool


def histogram(summary: Summary, most_bins: int) -> Histogram:
    """For a summary that has weight."""
    low, high = summary.min, summary.max
    scale, negative, zero, positive = summary.buckets
    logarithmic = low > 0 and high > low * _WIDE
    with np.errstate(all="ignore"):
        sizes = np.exp2((np.array([*negative, *positive], float) + 0.5) / 2**scale)
        sizes[: len(negative)] *= -1
        if logarithmic:
            edges = np.geomspace(low, high, most_bins + 1)
        else:
            reach = max(abs(low), abs(high)) or 1
            buckets = (high / reach - low / reach) / (2 ** (2**-scale) - 1)
            count = min(max(int(buckets / _BUCKETS_IN_A_BIN), 1), most_bins)
            shares = np.linspace(0, 1, count + 1)
            edges = low * (1 - shares) + high * shares
    bins = np.searchsorted(edges[1:-1], np.append(sizes, 0).clip(low, high))
    weights = np.bincount(bins, [*negative.values(), *positive.values(), zero], len(edges) - 1)
    return Histogram(edges.tolist(), weights.tolist(), logarithmic)
