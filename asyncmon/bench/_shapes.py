"""Lists of arrival times, for `arrivals=`."""

import math

import numpy as np

from asyncmon._runtime.checks import check_int
from asyncmon.bench._config import positive

_MOST_ARRIVALS = 10_000_000


def ramp(start_rate: float, end_rate: float, duration: float, *, seed: int = 0) -> list[float]:
    """Poisson arrivals whose rate moves evenly from `start_rate` to `end_rate` a second.

    One of the two may be 0. Raises `ValueError` for over ten million arrivals.
    """
    start = _checked_rate("start_rate", start_rate)
    end = _checked_rate("end_rate", end_rate)
    duration = positive("duration", duration)
    expected = positive("the mean of start_rate and end_rate", (start + end) / 2) * duration
    _check_size(expected)
    random = np.random.default_rng(check_int(seed, "seed", 0))
    # Draw each arrival's place among the expected ones, then find when the ramp gets there.
    count = random.poisson(expected)
    places = np.sort(expected * (1 - random.random(count)))
    slope = (end - start) / duration
    rates = np.sqrt(np.maximum(start**2 + 2 * slope * places, 0))
    times: list[float] = (2 * places / (start + rates)).tolist()
    return times


def bursts(size: int, every: float, duration: float) -> list[float]:
    """`size` arrivals at once, `every` so many seconds, from 0 until `duration`.

    Raises `ValueError` for over ten million arrivals.
    """
    size = check_int(size, "size", 1)
    every = positive("every", every)
    periods = positive("duration", duration) / every
    _check_size(size * max(periods, 1))
    count = max(math.ceil(round(periods, 6)), 1)  # 2.1 / 0.3 is a little over 7.
    return [index * every for index in range(count) for _ in range(size)]


def _checked_rate(name: str, rate: float) -> float:
    return 0.0 if rate == 0 else positive(name, rate)


def _check_size(count: float) -> None:
    if count > _MOST_ARRIVALS:
        raise ValueError(
            f"that would be {count:.3g} arrivals, and a list may have {_MOST_ARRIVALS:,}: "
            "shorten it, or use rate="
        )
