"""The statistics behind `find_capacity` and `compare`, at 99% throughout."""

import math
from collections.abc import Sequence

import numpy as np

ALPHA = 0.01
_TRIM = 0.2


def samples_needed(quantile: float) -> int:
    """How many samples it takes for the largest to lie beyond the quantile, 99 times in 100."""
    return math.floor(math.log(ALPHA) / math.log(quantile)) + 1


def binomial_cdf(successes: int, trials: int, chance: float) -> float:
    k = np.arange(1, successes + 1)
    steps = np.log((trials - k + 1) / k * chance / (1 - chance))
    logs = trials * math.log1p(-chance) + np.concatenate(([0], steps.cumsum()))
    return min(float(np.exp(logs).sum()), 1.0)


def t_critical(freedom: float) -> float:
    """The value that Student's |t| exceeds with probability ALPHA."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1)
    mass = np.concatenate(([0], density.cumsum())) / density.sum()
    return math.sqrt(freedom) * math.tan(np.interp(1 - ALPHA, mass, angles))


def ratio_interval(
    old: Sequence[float], new: Sequence[float], *, paired: bool
) -> tuple[float, float, float]:
    """new / old, and its confidence interval, by Yuen's t-test on the logarithms.

    That test trims the extremes, so a repeat that the machine disturbed does not blind it.
    """
    before, after = np.log(old), np.log(new)
    if paired:
        shift, variance, freedom = _trimmed(after - before)
    else:
        (mean_a, var_a, free_a), (mean_b, var_b, free_b) = _trimmed(before), _trimmed(after)
        shift, variance = mean_b - mean_a, var_a + var_b
        freedom = variance**2 / (var_a**2 / free_a + var_b**2 / free_b) if variance else 1
    margin = t_critical(freedom) * math.sqrt(variance)
    return math.exp(shift), math.exp(shift - margin), math.exp(min(shift + margin, 700))


def _trimmed(values: np.ndarray) -> tuple[float, float, float]:
    """The trimmed mean, its variance and its degrees of freedom."""
    values, count = np.sort(values), len(values)
    cut = int(_TRIM * count) if count >= 10 else 0  # Trimming fewer makes the interval too narrow.
    kept = values[cut : count - cut]
    squares = values.clip(kept[0], kept[-1]).var() * count
    return float(kept.mean()), float(squares / (len(kept) * (len(kept) - 1))), len(kept) - 1
