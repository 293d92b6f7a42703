"""The statistics behind `find_capacity` and `compare`, at 99% throughout."""

import math

import numpy as np

ALPHA = 0.01
_DRAWS = 4000
_Z = 2.33  # A normal value exceeds it with probability ALPHA.


def samples_needed(quantile: float) -> int:
    """How many samples it takes for the largest to lie beyond the quantile, 99 times in 100."""
    return math.floor(math.log(ALPHA) / math.log(quantile)) + 1


def binomial_cdf(successes: int, trials: int, chance: float) -> float:
    """The probability of at most this many successes."""
    k = np.arange(1, successes + 1)
    steps = np.log((trials - k + 1) / k * chance / (1 - chance))
    logs = trials * math.log1p(-chance) + np.concatenate(([0], steps.cumsum()))
    return min(float(np.exp(logs).sum()), 1.0)


def t_critical(freedom: float) -> float:
    """The value that Student's |t| exceeds with probability ALPHA."""
    # With t = sqrt(freedom) * tan(angle), the angle's density is cos(angle) ** (freedom - 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    middles = (angles[:-1] + angles[1:]) / 2
    density = np.cos(middles) ** (freedom - 1)
    mass = np.concatenate(([0], density.cumsum())) / density.sum()
    return math.sqrt(freedom) * math.tan(np.interp(1 - ALPHA, mass, angles))


def ratio_interval(old: np.ndarray, new: np.ndarray, *, paired: bool) -> tuple[float, float, float]:
    """The ratio of two means, new ÷ old, and its confidence interval.

    Each side has a row for each repeat: a sum, and the count that it is over. Nothing is trimmed,
    since a rare stall is part of a mean. Each end of the interval is the wider of two methods'.
    """
    ratio = float(_mean(new) / _mean(old))
    log_margin = _t_margin(_influence(old), _influence(new), paired)
    margin = math.exp(min(log_margin, 300))
    low = np.quantile(_resampled_ratios(old, new, paired, -1), ALPHA / 2)
    high = np.quantile(_resampled_ratios(old, new, paired, +1), 1 - ALPHA / 2)
    return ratio, min(ratio / margin, float(low)), max(ratio * margin, float(high))


def _mean(repeats: np.ndarray) -> np.ndarray:
    return repeats[:, 0].sum() / repeats[:, 1].sum()  # type: ignore[no-any-return]


def _influence(repeats: np.ndarray) -> np.ndarray:
    """How much each repeat moves the logarithm of the mean."""
    shares = repeats / repeats.sum(axis=0)
    return shares[:, 0] - shares[:, 1]  # type: ignore[no-any-return]


def _t_margin(old: np.ndarray, new: np.ndarray, paired: bool) -> float:
    """Student's or Welch's. It is right for few repeats, but too narrow where a few stand out."""
    parts = [new - old] if paired else [old, new]
    variances = np.array([len(part) * part.var(ddof=1) for part in parts])
    variance = variances.sum()
    if variance < 1e-30:
        return 0.0
    freedoms = [len(part) - 1 for part in parts]
    freedom = variance**2 / (variances**2 / freedoms).sum()
    return t_critical(freedom) * math.sqrt(variance)


def _resampled_ratios(old: np.ndarray, new: np.ndarray, paired: bool, side: int) -> np.ndarray:
    """A Bayesian bootstrap, with one more of the repeat that moves the ratio most to `side`.

    If k repeats hold a stall, that gives the exact Poisson bounds on how often stalls come.
    """
    random = np.random.default_rng(0)

    def weights(influence: np.ndarray) -> np.ndarray:
        shapes = np.ones(len(influence))
        shapes[np.argmax(side * influence)] += 1
        return random.standard_gamma(shapes, (_DRAWS, len(shapes)))

    if paired:
        old_weights = weights(_influence(new) - _influence(old))
        new_weights = old_weights
    else:
        old_weights = weights(-_influence(old))
        new_weights = weights(_influence(new))
    old_sum, old_count = (old_weights @ old).T
    new_sum, new_count = (new_weights @ new).T
    return new_sum / new_count / (old_sum / old_count)  # type: ignore[no-any-return]


def drifts(values: np.ndarray) -> bool:
    """Whether neighbours are more alike than chance explains, by von Neumann's test."""
    count = len(values)
    squares = ((values - values.mean()) ** 2).sum()
    if count < 4 or np.ptp(values) <= 1e-9 * values.max():
        return False
    likeness = 1 - (np.diff(values) ** 2).sum() / (2 * squares)
    return bool(likeness > _Z * math.sqrt((count - 2) / (count**2 - 1)))


def fails_more(errors: int, calls: int, other_errors: int, other_calls: int) -> bool:
    """Whether too few of all the errors fell on the other side for both to fail equally often."""
    share = other_calls / (calls + other_calls)
    return binomial_cdf(other_errors, errors + other_errors, share) < ALPHA
