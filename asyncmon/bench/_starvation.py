"""How much of a benchmark's time went by because the machine gave it no core."""

from collections.abc import Sequence

from asyncmon.bench._stats import ExecutionStats

_MUCH = 0.2  # of the time
_SHORTEST = 0.1  # seconds; a briefer wait is one unlucky turn of the scheduler


def is_starved(runs: Sequence[ExecutionStats]) -> bool:
    return sum(run.core_wait for run in runs) >= _SHORTEST and lost_share(runs) >= _MUCH


def lost_share(runs: Sequence[ExecutionStats]) -> float:
    """The share of the calls' time that other programs, or a quota, took from them."""
    waited = sum(run.core_wait for run in runs)
    ran = sum(run.cpu_time or 0 for run in runs)
    calling = sum(map(_calling_seconds, runs))
    offered = sum(run.total_time_seconds * run.environment.get("cores", 0) for run in runs)
    if not (waited and ran and calling and offered):
        return 0.0
    return min(
        waited / (waited + ran),
        waited / calling,  # A call that mostly sleeps loses little.
        max(1 - ran / offered, 0),  # Threads that fill the cores wait for one another.
    )


def _calling_seconds(run: ExecutionStats) -> float:
    """For how long threads were in a call, summed over them."""
    if run.benchmark_config.callers == "task":
        return min(run.service_time.sum, run.total_time_seconds)
    return run.service_time.sum
