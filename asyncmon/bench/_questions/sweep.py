"""Several runs of one benchmark: over a parameter's values, or over seeds."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from asyncmon._runtime.checks import check_int
from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._callers.blocking import run_blocking
from asyncmon.bench._config import BenchmarkConfig, TaggedConfig, checked, make_config, options_of
from asyncmon.bench._engine.events import new_id
from asyncmon.bench._results import Repeats, Sweep
from asyncmon.bench._stats import ExecutionStats

_SWEEPABLE = ("num_calling_threads", "rate", "intra_op_threads", "batch_size")


class RunSeries:
    """Runs whose events share a `sweep_id`, and say how far the series has come."""

    def __init__(self, question: str, parameter: str, run_count: int | None) -> None:
        self._tags = {"question": question, "sweep_id": new_id(), "parameter": parameter}
        self.run_count = run_count
        self.runs: list[ExecutionStats] = []

    async def run(
        self, bench: ThroughputBenchmark, config: BenchmarkConfig, value: object
    ) -> ExecutionStats:
        place = {"value": value, "run_index": len(self.runs), "run_count": self.run_count}
        tagged = TaggedConfig(**options_of(config), tags=self._tags | place)
        self.runs.append(await bench.abenchmark(tagged))
        return self.runs[-1]


def series_config(bench: object, options: dict[str, Any]) -> BenchmarkConfig:
    """The checked config of a run in a series."""
    if not isinstance(bench, ThroughputBenchmark):
        raise TypeError(
            f"expected a ThroughputBenchmark, not {type(bench).__name__}: "
            "wrap the model in one, and call its add_input()"
        )
    config = checked(make_config(options))
    if config.profiler_output_path:
        raise ValueError(
            "each run would overwrite the trace at profiler_output_path: "
            "profile a single benchmark() instead"
        )
    return config


def sweep(bench: ThroughputBenchmark, /, **options: Any) -> Sweep:
    """Run once for each value of the one option that is given as a list.

    That option is `num_calling_threads`, `rate`, `intra_op_threads` or `batch_size`. The others
    are `benchmark`'s: `sweep(bench, rate=[50, 100, 200], duration=5)`.
    """
    return run_blocking(partial(asweep, bench, **options))


async def asweep(bench: ThroughputBenchmark, /, **options: Any) -> Sweep:
    """`sweep`, leaving the event loop free."""
    swept = [name for name in _SWEEPABLE if _is_list(options.get(name))]
    if len(swept) != 1:
        raise ValueError(
            f"give a list of values for exactly one of {', '.join(_SWEEPABLE)}; "
            f"got one for {' and '.join(swept) or 'none'}"
        )
    [parameter] = swept
    values = list(options[parameter])
    if not values or any(value is None for value in values):
        raise ValueError(f"{parameter} must list one or more numbers, not {values!r}")
    configs = [series_config(bench, options | {parameter: value}) for value in values]
    series = RunSeries("sweep", parameter, len(configs))
    for config in configs:
        await series.run(bench, config, getattr(config, parameter))
    return Sweep(parameter, tuple(series.runs))


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def repeat(bench: ThroughputBenchmark, /, repeats: int = 10, **options: Any) -> Repeats:
    """Run `benchmark(**options)` several times, with rising seeds, to save for `compare`."""
    return run_blocking(partial(arepeat, bench, repeats, **options))


async def arepeat(bench: ThroughputBenchmark, /, repeats: int = 10, **options: Any) -> Repeats:
    """`repeat`, leaving the event loop free."""
    config = series_config(bench, options)
    repeats = check_int(repeats, "repeats", 2)
    series = RunSeries("repeat", "seed", repeats)
    for seed in range(config.seed, config.seed + repeats):
        await series.run(bench, replace(config, seed=seed), seed)
    return Repeats(tuple(series.runs))
