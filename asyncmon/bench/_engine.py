"""One benchmark run, from its checks to its stats."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import anyio

from asyncmon._runtime import clock
from asyncmon.bench._caller import AsyncCaller, SyncCaller
from asyncmon.bench._cautions import cautions, is_overloaded
from asyncmon.bench._concurrency import gather
from asyncmon.bench._config import BenchmarkConfig, as_data, checked
from asyncmon.bench._crew import Crew, caller_name
from asyncmon.bench._environment import environment
from asyncmon.bench._processes import START_LEAD_NS, ProcessCaller, ProcessPool
from asyncmon.bench._run import Reporter, admitted, latency_fields
from asyncmon.bench._schedule import Schedule
from asyncmon.bench._stats import ExecutionStats
from asyncmon.bench._tally import FAILED, Ledger, Recorder
from asyncmon.bench._trace import Trace, check_traceable, write_trace
from asyncmon.bench._workload import Workload, require_torch


def resolved(workload: Workload, config: BenchmarkConfig) -> BenchmarkConfig:
    """A checked copy of the config that says who calls."""
    config = checked(config)
    if not workload.inputs:
        raise RuntimeError(
            "the benchmark has no inputs: call add_input() first, "
            "with no arguments if the model takes none"
        )
    config.callers = config.callers or ("task" if workload.is_async else "thread")
    if workload.is_async and config.callers != "task":
        raise ValueError(f"an async model needs callers='task', not {config.callers!r}")
    return config


async def run_benchmark(
    workload: Workload, config: BenchmarkConfig, reporter: Reporter
) -> ExecutionStats:
    config = resolved(workload, config)
    process_wide = (n for n in ("intra_op_threads", "profiler_output_path") if getattr(config, n))
    with ExitStack() as stack:
        stack.enter_context(admitted(next(process_wide, None)))
        if config.profiler_output_path:
            check_traceable(config.profiler_output_path)
        restore = None
        if config.intra_op_threads:
            require_torch("intra_op_threads")
            from asyncmon._torch.thread_state import intra_op_threads

            restore = stack.enter_context(intra_op_threads(config.intra_op_threads))
        return await _Benchmark(workload, config, reporter, restore).run()


class _Benchmark:
    def __init__(
        self,
        workload: Workload,
        config: BenchmarkConfig,
        reporter: Reporter,
        restore_thread: Callable[[], None] | None,
    ) -> None:
        self._restore_thread = restore_thread
        self._workload = workload
        self._config = config
        self._reporter = reporter
        self._environment = environment()
        self._ledger = Ledger(config)
        self._schedule = Schedule(workload.inputs, config)
        self._in_processes = config.callers == "process"
        self._trace = Trace() if config.profiler_output_path and not self._in_processes else None
        self._documents: list[dict[str, Any]] = []
        self._start_ns = 0
        self._finished: set[int] = set()
        self._called = anyio.Event()
        self._last_rates: deque[float] = deque(maxlen=3)

    async def run(self) -> ExecutionStats:
        settings = as_data(self._config)
        with self._reporter.reporting(**settings, environment=self._environment):
            try:
                await gather(self._call, self._report_intervals)
            finally:
                self._close_interval(whole=False)
                stats = self._stats()
            if self._config.profiler_output_path:
                await Crew(1, self._restore_thread).run(lambda _: self._write_trace())
            return stats

    async def _call(self) -> None:
        await (self._call_from_tasks if self._config.callers == "task" else self._call_from_crew)()
        self._called.set()

    async def _call_from_crew(self) -> None:
        """A process caller is a thread caller whose thread hands the calls to a process."""
        workload, config = self._workload, self._config
        crew = Crew(config.num_calling_threads, self._restore_thread)
        pool = ProcessPool(workload, config, self._documents) if self._in_processes else None

        def work(index: int) -> None:
            with ExitStack() as stack:
                caller: SyncCaller | ProcessCaller
                if pool:
                    caller = stack.enter_context(pool.caller(index, crew.stopping))
                else:
                    caller = SyncCaller(index, workload, config, crew.stopping)
                log = stack.enter_context(self._recording(index, caller_name(index)))
                caller.warm_up()
                crew.meet(index, self._start)
                caller.measure(self._schedule, self._start_ns, log)

        await crew.run(work, last=self._stop_trace)

    async def _call_from_tasks(self) -> None:
        cold = count = self._config.num_calling_threads
        started, stop = anyio.Event(), threading.Event()

        async def work(index: int) -> None:
            nonlocal cold
            caller = AsyncCaller(index, self._workload, self._config, stop)
            with self._recording(index, "asyncmon task callers") as log:
                await caller.warm_up()
                cold -= 1
                if not cold:
                    self._start()
                    started.set()
                await started.wait()
                await caller.measure(self._schedule, self._start_ns, log)

        try:
            await gather(*(partial(work, index) for index in range(count)))
        finally:
            self._stop_trace()

    @contextmanager
    def _recording(self, index: int, thread_name: str) -> Iterator[Recorder]:
        emit = partial(self._reporter.emit, caller=index)

        def report_call(due: int, begin: int, end: int, flags: int) -> None:
            latency, queued = (end - due) / 1e9, (begin - due) / 1e9
            emit("bench.call", latency=latency, queue_time=queued, ok=not flags & FAILED)

        if self._trace:
            self._trace.name_this_thread(thread_name)
        log = self._ledger.new_recorder(report_call if self._reporter.hears("bench.call") else None)
        emit("bench.caller.start")
        try:
            yield log
        finally:
            self._finished.add(index)
            emit("bench.caller.finish", calls=log.count())

    def _start(self) -> None:
        if self._trace:
            self._trace.start()
        self._start_ns = clock.real_ns() + (START_LEAD_NS if self._in_processes else 0)

    def _stop_trace(self) -> None:
        if self._trace:
            self._trace.stop()

    def _write_trace(self) -> None:
        documents = [self._trace.document()] if self._trace else self._documents
        write_trace(self._config.profiler_output_path, documents)

    async def _report_intervals(self) -> None:
        # Nothing wakes this at the start, which would take the GIL from the first measured calls.
        interval = self._config.interval
        # Processes send their calls at each edge; leave them time to.
        lag = min(interval / 4, 0.05) if self._in_processes else 0
        closed = 0
        while len(self._finished) < self._config.num_calling_threads:
            age = max((clock.real_ns() - self._start_ns) / 1e9 - lag, 0) if self._start_ns else 0
            if age // interval > closed:
                closed = int(age // interval)
                self._close_interval(whole=True)
            with anyio.move_on_after((closed + 1) * interval - age):
                await self._called.wait()

    def _close_interval(self, *, whole: bool) -> None:
        since_ns = self._ledger.total.last_end_ns or self._start_ns
        interval = self._ledger.close_interval()
        if not (whole or interval.calls):
            return
        # From one completion to another, so that slow calls do not make the rate jump about.
        span = (interval.last_end_ns - since_ns) / 1e9
        rate = interval.latency.count / span if span > 0 else 0.0
        if whole and rate:
            self._last_rates.append(rate)
        config, calls = self._config, self._ledger.total.calls
        elapsed = (clock.real_ns() - self._start_ns) / 1e9
        progress = elapsed / config.duration if config.duration else calls / config.num_iters
        self._reporter.emit(
            "bench.latency",
            count=interval.latency.count,
            rate=rate,
            **latency_fields(interval.latency),
            errors=interval.errors,
            elapsed=elapsed,
            completed=calls,
            progress=min(progress, 1.0),
        )

    def _stats(self) -> ExecutionStats:
        config, total, logs = self._config, self._ledger.total, self._ledger.recorders
        gave_up = any(log.gave_up for log in logs)
        seconds = max(total.last_end_ns - self._start_ns, 0) / 1e9
        if config.duration and self._called.is_set() and not gave_up:
            seconds = max(seconds, config.duration)  # The last arrival comes before the end.
        stats = ExecutionStats(
            name=self._reporter.name,
            run_id=self._reporter.run_id,
            benchmark_config=config,
            total_time_seconds=seconds,
            latency=total.latency,
            queue_time=total.queue_time,
            service_time=total.service_time if config.rate else total.latency,
            num_errors=total.errors,
            num_over_limit=total.over_limit,
            overloaded=gave_up or is_overloaded(config, total, self._start_ns),
            environment=self._environment,
            warnings={},
        )
        stats.warnings.update(
            cautions(
                stats,
                uses_torch=self._workload.uses_torch,
                last_rates=self._last_rates,
                lateness=total.lateness,
                first_error=next(filter(None, (log.first_error for log in logs)), None),
            )
        )
        self._reporter.set_outcome(
            stats.latency,
            seconds,
            num_calling_threads=config.num_calling_threads,
            offered_rate=config.rate,
            errors=stats.num_errors,
            goodput=stats.goodput,
            overloaded=stats.overloaded,
            profiled=stats.profiled,
            warnings=stats.warnings,
        )
        return stats
