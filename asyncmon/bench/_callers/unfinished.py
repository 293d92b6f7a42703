"""Whether unfinished calls pile up, be it before the callers or inside the model."""

import math

import numpy as np

from asyncmon.bench._config import BenchmarkConfig

_BINS = 256
_CHANCE_GROWTH = 4  # A short run's backlog can grow by this many calls by bad luck alone.
_STANDARD_ERRORS = 4
_LEAST_SLOWDOWN = 1.5  # A batching server gets somewhat slower whenever more calls come.


class UnfinishedCalls:
    """Counts arrivals, their latencies, and completions, in equal slices of the schedule."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self._width_ns = max(_schedule_seconds(config) * 1e9 / _BINS, 1.0)
        # A last bin holds all that ends after the schedule.
        self._arrived = np.zeros(_BINS + 1)
        self._ended = np.zeros(_BINS + 1)
        self._sums = np.zeros(_BINS + 1)  # of the latencies of the calls that arrived then
        self._squares = np.zeros(_BINS + 1)  # likewise

    def add(self, due_ns: np.ndarray, end_ns: np.ndarray) -> None:
        """Times count from the run's start."""
        due = self._bins_of(due_ns)
        end = self._bins_of(end_ns)
        latency = (end_ns - due_ns) / 1e9
        self._arrived += np.bincount(due, minlength=_BINS + 1)
        self._ended += np.bincount(end, minlength=_BINS + 1)
        self._sums += np.bincount(due, latency, _BINS + 1)
        self._squares += np.bincount(due, latency**2, _BINS + 1)

    def keeps_growing(self) -> bool:
        """Whether ever more calls were unfinished, and later ones took longer.

        Neither is enough alone. The backlog also grows while slow calls fill an empty model, and
        latency also grows after a stall that the model then works off.
        """
        used = np.flatnonzero(self._arrived[:_BINS])
        if len(used) < 3:
            return False
        marks = np.linspace(used[0], used[-1], 5).astype(int)
        _, quarter, half, three_quarters, end = marks
        unfinished = (self._arrived - self._ended).cumsum()
        growth = min(
            unfinished[end] - unfinished[half], unfinished[three_quarters] - unfinished[quarter]
        )
        # The number of random arrivals strays from its mean by about its square root.
        if growth <= max(_CHANCE_GROWTH, 0.75 * math.sqrt(self._arrived.sum())):
            return False
        early, early_variance = self._mean_latency(slice(0, quarter + 1))
        late, late_variance = self._mean_latency(slice(half + 1, None))
        noise = _STANDARD_ERRORS * math.sqrt(early_variance + late_variance)
        return late > max(early * _LEAST_SLOWDOWN, early + noise)

    def _bins_of(self, times_ns: np.ndarray) -> np.ndarray:
        bins: np.ndarray = np.clip(times_ns / self._width_ns, 0, _BINS)
        return bins.astype(int)

    def _mean_latency(self, bins: slice) -> tuple[float, float]:
        """Of the calls that arrived then, with the variance of that mean."""
        count = float(self._arrived[bins].sum())
        mean = float(self._sums[bins].sum()) / count
        mean_square = float(self._squares[bins].sum()) / count
        variance = max(mean_square - mean**2, 0)
        return mean, variance / count


def _schedule_seconds(config: BenchmarkConfig) -> float:
    """A time before which, all but surely, every call arrives."""
    if not isinstance(config.arrivals, str):
        return min(config.arrivals[-1] * 1.01, config.duration or math.inf)
    if config.duration:
        return config.duration
    calls = config.num_iters + 4 * math.sqrt(config.num_iters)
    return calls / (config.rate or 1)
