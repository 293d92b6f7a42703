"""The `asyncmon_bench` fixture's object."""

from collections.abc import Callable
from typing import Any

from asyncmon._runtime.callables import name_of
from asyncmon.bench import ExecutionStats, ThroughputBenchmark


class BenchFixture:
    """Call it, or await its `abenchmark`, with a model, its arguments and benchmark options."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def __call__(self, model: Callable[..., Any], /, *args: Any, **options: Any) -> ExecutionStats:
        return self._note(model, _prepare(model, args).benchmark(**options))

    async def abenchmark(
        self, model: Callable[..., Any], /, *args: Any, **options: Any
    ) -> ExecutionStats:
        """Run on the test's own loop, which a model needs if it uses that loop's objects."""
        return self._note(model, await _prepare(model, args).abenchmark(**options))

    def _note(self, model: object, stats: ExecutionStats) -> ExecutionStats:
        median, tail = (stats.latency.quantile(q) * 1000 for q in (0.5, 0.99))
        self._report(
            f"{name_of(model).rpartition('<locals>.')[2]}: {stats.iters_per_second:,.1f} calls/s, "
            f"p50 {median:.3g} ms, p99 {tail:.3g} ms, {stats.num_iters} calls"
        )
        return stats


def _prepare(model: Callable[..., Any], args: tuple[Any, ...]) -> ThroughputBenchmark:
    benchmark = ThroughputBenchmark(model)
    benchmark.add_input(*args)
    return benchmark
