"""The `asyncmon_bench` fixture's object."""

from collections.abc import Callable
from typing import Any

from asyncmon._text.values import duration
from asyncmon.bench import ExecutionStats, ThroughputBenchmark


class BenchFixture:
    """Call it, or await its `abenchmark`, with a model, its arguments and benchmark options.

    `check` and `tokens`, which are `ThroughputBenchmark`'s, are taken as options too.
    """

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def __call__(self, model: Callable[..., Any], /, *args: Any, **options: Any) -> ExecutionStats:
        benchmark = _prepare(model, args, options)
        return self._note(model, benchmark.benchmark(**options))

    async def abenchmark(
        self, model: Callable[..., Any], /, *args: Any, **options: Any
    ) -> ExecutionStats:
        """Run on the test's own loop, which a model needs if it uses that loop's objects."""
        benchmark = _prepare(model, args, options)
        return self._note(model, await benchmark.abenchmark(**options))

    def _note(self, model: object, stats: ExecutionStats) -> ExecutionStats:
        median = duration(stats.latency.quantile(0.5))
        tail = duration(stats.latency.quantile(0.99))
        function = getattr(model, "func", model)  # it may be a `partial`
        name = getattr(function, "__qualname__", stats.name).rpartition("<locals>.")[2]
        self._report(
            f"{name}: {stats.iters_per_second:,.1f} calls/s, "
            f"p50 {median}, p99 {tail}, {stats.num_iters} calls"
        )
        return stats


def _prepare(
    model: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> ThroughputBenchmark:
    """A benchmark of this one call. The constructor's arguments are taken out of `options`."""
    own = {name: options.pop(name, None) for name in ("check", "tokens")}
    benchmark = ThroughputBenchmark(model, **own)
    benchmark.add_input(*args)
    return benchmark
