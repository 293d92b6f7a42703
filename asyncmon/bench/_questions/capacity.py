"""The highest rate at which nearly all calls stay within their objectives."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from asyncmon._summary.inference import ALPHA, binomial_cdf, samples_needed
from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._callers.blocking import run_blocking
from asyncmon.bench._config import DEFAULT_ITERS, limits, positive
from asyncmon.bench._questions.sweep import RunSeries, series_config
from asyncmon.bench._results import Capacity
from asyncmon.bench._stats import ExecutionStats

_REPEATS = 3  # A rate passes if this many runs all do.
_PROBE_SECONDS = 0.5
_PROBE_CALLERS = 16  # Where their number is left open.
_RUN_IN_CALLS = 5  # A run lasts as long as this many calls in a row, so that the model fills up.
_MOST_DOUBLINGS = 20
_MOST_HALVINGS = 3  # Each one doubles the time that a run takes.


def find_capacity(
    bench: ThroughputBenchmark,
    /,
    latency_limit: float | None = None,
    *,
    quantile: float = 0.99,
    start_rate: float | None = None,
    tolerance: float = 0.05,
    **options: Any,
) -> Capacity:
    """The highest rate at which a share `quantile` of the calls succeeds within the limits.

    The limits are `latency_limit`, in seconds, or `objectives`, or both. The other `options` are
    `benchmark`'s, but for `rate`. Give an async model `num_calling_threads=None`, unless its
    callers are part of what you measure.

    The search starts at `start_rate`, or else at half the back-to-back throughput. It doubles the
    rate until one fails, then bisects until the answer is within `tolerance`. A rate passes if
    three runs with different seeds all pass LoadGen's early-stopping test. Queued latencies are
    correlated, so that is a rule and carries no confidence level.
    """
    options |= {"quantile": quantile, "start_rate": start_rate, "tolerance": tolerance}
    return run_blocking(partial(afind_capacity, bench, latency_limit, **options))


async def afind_capacity(
    bench: ThroughputBenchmark,
    /,
    latency_limit: float | None = None,
    *,
    quantile: float = 0.99,
    start_rate: float | None = None,
    tolerance: float = 0.05,
    **options: Any,
) -> Capacity:
    """`find_capacity`, leaving the event loop free."""
    tolerance = positive("tolerance", tolerance)
    options |= {"latency_limit": latency_limit}
    search = _Search(bench, positive("quantile", quantile), options)
    if start_rate is None:
        first = await search.probe()
    else:
        first = positive("start_rate", start_rate)

    passed = 0.0  # the highest rate that did
    failed = math.inf  # the lowest rate that did
    rate = first
    while first / 2**_MOST_HALVINGS <= rate <= first * 2**_MOST_DOUBLINGS:
        if await search.passes(rate):
            passed = rate
        else:
            failed = rate
        rate = (passed + failed) / 2
        if passed:
            rate = min(rate, 2 * passed)
        hopeless = not passed and search.is_hopeless()
        if hopeless or failed <= passed * (1 + tolerance) or rate in (passed, failed):
            break
    lowest_failure = failed if failed < math.inf else None
    limit = search.limits.get("latency")
    return Capacity(passed, lowest_failure, search.quantile, limit, tuple(search.runs))


def meets_limit(stats: ExecutionStats, quantile: float) -> bool:
    """Whether so few calls were late or failed that the quantile must lie within the limit."""
    misses = stats.num_over_limit + stats.num_errors
    calls = stats.num_iters + stats.num_errors
    return not stats.overloaded and binomial_cdf(misses, calls, 1 - quantile) < ALPHA


class _Search:
    """Tries the rates that it is given, and keeps the runs."""

    def __init__(
        self, bench: ThroughputBenchmark, quantile: float, options: dict[str, Any]
    ) -> None:
        if quantile >= 1:
            raise ValueError(f"quantile must be below 1, such as 0.99, not {quantile!r}")
        if options.get("rate") is not None or not isinstance(options.get("arrivals", ""), str):
            raise ValueError("find_capacity chooses the rate itself: use start_rate to guide it")
        self.quantile = quantile
        self._bench = bench
        config = series_config(bench, options | {"rate": 1})
        self._config = config
        self.limits = limits(config)
        if not self.limits:
            raise TypeError("find_capacity needs a latency_limit, or objectives such as ttft")
        if "max_queue_time" not in options:
            # A wait that a limit allows, or that calls beyond the quantile have, is no overload.
            config.max_queue_time = max(config.max_queue_time, 10 * max(self.limits.values()))
        self._series = RunSeries("capacity", "rate", None)
        self.runs = self._series.runs

        # With the fewest calls that can pass, a single late one fails the rate; so take twice that.
        fewest = samples_needed(quantile)
        self._least_calls = 2 * fewest
        self._least_seconds = config.duration or 1.0
        self._length_is_given = "num_iters" in options or config.duration is not None
        if "num_iters" in options and config.duration is None:
            if config.num_iters < fewest:
                raise ValueError(
                    f"no rate can pass with num_iters={config.num_iters}: "
                    f"quantile {quantile} needs at least {fewest}"
                )
            self._least_calls = config.num_iters
            self._least_seconds = 0.0

    async def probe(self) -> float:
        """A rate to start from: half the throughput of a short run back to back."""
        config = replace(self._config, rate=None, num_iters=DEFAULT_ITERS, duration=_PROBE_SECONDS)
        if config.num_calling_threads is None:
            config.num_calling_threads = _PROBE_CALLERS
            config.callers = "task"
            config.num_warmup_iters = min(config.num_warmup_iters, 1)
        stats = await self._bench.abenchmark(config)
        if not stats.num_iters:
            raise RuntimeError(f"no call succeeded: {stats.warnings['errors']}")
        return stats.iters_per_second / 2

    def is_hopeless(self) -> bool:
        """Whether a lower rate cannot help, as even the best call of the last run missed."""
        run = self.runs[-1]
        too_slow = run.service_time.min > self.limits.get("latency", math.inf)
        callers = run.benchmark_config.num_calling_threads
        crowded = callers is None or (run.overloaded and callers > 1)  # Then all calls are slow.
        never_streamed = "no_tokens" in run.warnings and not run.ttft.count
        never_paced = (
            "tpot" in self.limits and "unknown_tpot" in run.warnings and not run.tpot.count
        )
        return (too_slow and not crowded) or never_streamed or never_paced

    async def passes(self, rate: float) -> bool:
        for _ in range(_REPEATS):
            calls = max(self._least_calls, math.ceil(rate * self._run_seconds()))
            seed = self._config.seed + len(self.runs)
            config = replace(self._config, rate=rate, num_iters=calls, duration=None, seed=seed)
            stats = await self._series.run(self._bench, config, rate)
            if not meets_limit(stats, self.quantile):
                return False
        return True

    def _run_seconds(self) -> float:
        times = [run.service_time.mean for run in self.runs if run.num_iters]
        if self._length_is_given or not times:
            return self._least_seconds
        return max(self._least_seconds, _RUN_IN_CALLS * min(times))
