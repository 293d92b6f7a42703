"""The highest rate at which a quantile of the latency stays within a limit."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._concurrency import run_blocking
from asyncmon.bench._config import DEFAULT_ITERS, BenchmarkConfig, positive
from asyncmon.bench._inference import ALPHA, binomial_cdf, samples_needed
from asyncmon.bench._results import Capacity
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._sweep import Series, series_config

_REPEATS = 3
_PROBE_SECONDS = 0.5
_MOST_DOUBLINGS = 20
_MOST_HALVINGS = 3  # Each one doubles the time that a run takes.


def find_capacity(
    bench: ThroughputBenchmark,
    /,
    latency_limit: float,
    *,
    quantile: float = 0.99,
    start_rate: float | None = None,
    tolerance: float = 0.05,
    **options: Any,
) -> Capacity:
    """Double the rate until it fails, then bisect until the answer is within `tolerance`.

    A rate passes if three runs with different seeds all pass LoadGen's early-stopping test.
    Queued latencies are correlated, so that is a rule and carries no confidence level.
    The search starts at `start_rate`, or else at half the back-to-back throughput.
    `options` are `benchmark`'s, other than `rate`.
    """
    options |= {"quantile": quantile, "start_rate": start_rate, "tolerance": tolerance}
    return run_blocking(partial(afind_capacity, bench, latency_limit, **options))


async def afind_capacity(
    bench: ThroughputBenchmark,
    /,
    latency_limit: float,
    *,
    quantile: float = 0.99,
    start_rate: float | None = None,
    tolerance: float = 0.05,
    **options: Any,
) -> Capacity:
    """`find_capacity`, leaving the event loop free."""
    limit, tolerance = positive("latency_limit", latency_limit), positive("tolerance", tolerance)
    # A wait that the limit allows, or that the calls beyond the quantile may have, is no overload.
    patience = max(BenchmarkConfig().max_queue_time, 10 * limit)
    options = {"max_queue_time": patience, **options, "latency_limit": limit}
    search = _Search(bench, positive("quantile", quantile), options)
    first = await search.probe() if start_rate is None else positive("start_rate", start_rate)

    passed, failed, rate = 0.0, math.inf, first
    while first / 2**_MOST_HALVINGS <= rate <= first * 2**_MOST_DOUBLINGS:
        if await search.passes(rate):
            passed = rate
        else:
            failed = rate
        rate = min(passed * 2 or math.inf, (passed + failed) / 2)
        hopeless = not passed and search.runs[-1].service_time.min > limit
        if hopeless or failed <= passed * (1 + tolerance) or rate in (passed, failed):
            break
    lowest_failure = failed if failed < math.inf else None
    return Capacity(passed, lowest_failure, search.quantile, limit, tuple(search.runs))


def meets_limit(stats: ExecutionStats, quantile: float) -> bool:
    """Whether so few calls were late or failed that the quantile must lie within the limit."""
    misses, calls = stats.num_over_limit + stats.num_errors, stats.num_iters + stats.num_errors
    return not stats.overloaded and binomial_cdf(misses, calls, 1 - quantile) < ALPHA


class _Search:
    def __init__(
        self, bench: ThroughputBenchmark, quantile: float, options: dict[str, Any]
    ) -> None:
        if quantile >= 1:
            raise ValueError(f"quantile must be below 1, such as 0.99, not {quantile!r}")
        if options.get("rate") is not None:
            raise ValueError("find_capacity chooses the rate itself: use start_rate to guide it")
        self.quantile = quantile
        self._bench = bench
        self._config = config = series_config(bench, options)
        self._series = Series("capacity", "rate", None)
        self.runs = self._series.runs

        # With the fewest calls that can pass, a single late one fails the rate; so take twice that.
        fewest = samples_needed(quantile)
        self._calls, self._seconds = 2 * fewest, config.duration or 1.0
        if "num_iters" in options and config.duration is None:
            if config.num_iters < fewest:
                raise ValueError(
                    f"no rate can pass with num_iters={config.num_iters}: "
                    f"quantile {quantile} needs at least {fewest}"
                )
            self._calls, self._seconds = config.num_iters, 0.0

    async def probe(self) -> float:
        config = replace(self._config, num_iters=DEFAULT_ITERS, duration=_PROBE_SECONDS)
        stats = await self._bench._run(config)
        if not stats.num_iters:
            raise RuntimeError(f"no call succeeded: {stats.warnings['errors']}")
        return stats.iters_per_second / 2

    async def passes(self, rate: float) -> bool:
        calls = max(self._calls, math.ceil(rate * self._seconds))
        for _ in range(_REPEATS):
            seed = self._config.seed + len(self.runs)
            config = replace(self._config, rate=rate, num_iters=calls, duration=None, seed=seed)
            if not meets_limit(await self._series.run(self._bench, config, rate), self.quantile):
                return False
        return True
