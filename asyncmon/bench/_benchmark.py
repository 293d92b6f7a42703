"""`ThroughputBenchmark`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from asyncmon._bus import Bus, resolve_bus
from asyncmon.bench._callers.blocking import run_blocking
from asyncmon.bench._callers.workload import Workload
from asyncmon.bench._config import (
    DEFAULT_ITERS,
    DEFAULT_WARMUP,
    BenchmarkConfig,
    TaggedConfig,
    make_config,
)
from asyncmon.bench._engine.events import RunEvents, name_of
from asyncmon.bench._engine.run import run_benchmark
from asyncmon.bench._stats import ExecutionStats


class ThroughputBenchmark:
    """Measures a model under load from threads, tasks or processes.

    The model is an `nn.Module`, a scripted, compiled or exported one, an `HttpTarget`, or any
    callable, async or not. A call is over when its result is: an awaitable or a future is waited
    for, and an iterator, sync or async, is read to its end as a stream.

    Args:
        name: Labels the events and the results.
        bus: Where the events go.
        check: Gets each result, or the list of a stream's chunks. It fails the call by raising or
            by returning False, and is not timed.
        tokens: Counts the tokens in a chunk of a stream (1 by default), or in a whole result.
    """

    def __init__(
        self,
        model: Any = None,
        *,
        name: str | None = None,
        bus: Bus | None = None,
        module: Any = None,  # torch's name for the first argument.
        check: Callable[[Any], object] | None = None,
        tokens: Callable[[Any], int] | None = None,
    ) -> None:
        if model is not None and module is not None:
            raise TypeError("`module` is another name for `model`: give only one")
        if model is None:
            model = module
        self._workload = Workload(model, check=check, tokens=tokens)
        self._bus = resolve_bus(bus)
        self.name = name_of(self._workload.model, name)

    def add_input(self, /, *args: Any, **kwargs: Any) -> None:
        """Keep the arguments of one call. Each measured call gets one of those kept."""
        self._workload.add(args, kwargs)

    def run_once(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the model here, with these arguments. Await the result if the model is async."""
        return self._workload.call(*args, **kwargs)

    def benchmark(
        self,
        num_calling_threads: int | BenchmarkConfig | None = 1,
        num_warmup_iters: int = DEFAULT_WARMUP,
        num_iters: int = DEFAULT_ITERS,
        profiler_output_path: str | os.PathLike[str] = "",
        **options: Any,
    ) -> ExecutionStats:
        """Run the benchmark, and block until it ends, inside an event loop or not.

        Pass any fields of `BenchmarkConfig` as keywords, or one `BenchmarkConfig` alone.
        Raises what a call raises, unless `on_error="count"`.
        """
        given = (num_calling_threads, num_warmup_iters, num_iters, profiler_output_path)
        return run_blocking(partial(self.abenchmark, *given, **options))

    async def abenchmark(
        self,
        num_calling_threads: int | BenchmarkConfig | None = 1,
        num_warmup_iters: int = DEFAULT_WARMUP,
        num_iters: int = DEFAULT_ITERS,
        profiler_output_path: str | os.PathLike[str] = "",
        **options: Any,
    ) -> ExecutionStats:
        """`benchmark`, leaving the event loop free. Cancelling it stops the callers."""
        options |= {
            "num_warmup_iters": num_warmup_iters,
            "num_iters": num_iters,
            "profiler_output_path": profiler_output_path,
        }
        if not isinstance(num_calling_threads, BenchmarkConfig):
            config = make_config(options | {"num_calling_threads": num_calling_threads})
        elif make_config(options) == make_config({}):
            config = num_calling_threads
        else:
            raise TypeError("got a BenchmarkConfig and other options: set them on the config")
        tags = config.tags if isinstance(config, TaggedConfig) else {}
        events = RunEvents(self._bus, self.name, {"kind": "benchmark", **tags})
        return await run_benchmark(self._workload, config, events)
