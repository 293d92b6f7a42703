"""One benchmark run, from its checks to its stats."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import anyio

from asyncmon._events.names import (
    BENCH_CALL,
    BENCH_CALLER_FINISH,
    BENCH_CALLER_START,
    BENCH_LATENCY,
)
from asyncmon._runtime import clock
from asyncmon.bench._callers.caller import SyncCaller
from asyncmon.bench._callers.concurrency import Tasks
from asyncmon.bench._callers.processes import START_LEAD_NS, ProcessCaller, ProcessPool
from asyncmon.bench._callers.records import CallRecord, Recorder
from asyncmon.bench._callers.replies import NeedsTasks, UsageError
from asyncmon.bench._callers.schedule import Schedule
from asyncmon.bench._callers.tasks import TaskCallers
from asyncmon.bench._callers.threads import ThreadGroup, caller_name
from asyncmon.bench._callers.totals import RunRecords
from asyncmon.bench._callers.trace import Trace, check_traceable, write_trace
from asyncmon.bench._callers.usage import Footprint, FootprintMeter, LoopMeter
from asyncmon.bench._callers.workload import Workload, require_torch
from asyncmon.bench._config import BenchmarkConfig, as_data, checked, has_arrivals
from asyncmon.bench._engine.environment import environment
from asyncmon.bench._engine.events import (
    RunEvents,
    call_fields,
    latency_fields,
    registered_run,
    token_fields,
)
from asyncmon.bench._engine.warnings import Evidence, is_overloaded, warnings_for
from asyncmon.bench._servers.http import HttpTarget, prepare, settle
from asyncmon.bench._stats import ExecutionStats


async def run_benchmark(
    workload: Workload, config: BenchmarkConfig, events: RunEvents
) -> ExecutionStats:
    config = checked(config)
    may_change_callers = config.callers is None
    config.callers = _kind_of_callers(workload, config)
    workload = workload.snapshot(config.batch_size)
    async with AsyncExitStack() as stack:
        stack.enter_context(_usage_errors_as_type_errors())
        stack.enter_context(registered_run(_process_wide_option(config)))
        if config.profiler_output_path:
            check_traceable(config.profiler_output_path)
        restore = None
        if config.intra_op_threads:
            require_torch("intra_op_threads")
            from asyncmon._torch.thread_state import intra_op_threads

            restore = stack.enter_context(intra_op_threads(config.intra_op_threads))
        if isinstance(workload.model, HttpTarget):
            await stack.enter_async_context(workload.model)
        facts = environment()
        settings = as_data(config) | {"environment": facts}
        if not isinstance(config.arrivals, str):
            settings["arrivals"] = "replay"  # The list can be too long for an event.
        new_measurement = partial(_Measurement, workload, events, facts, restore)
        with events.reporting(**settings):
            if isinstance(workload.model, HttpTarget):
                await prepare(workload.model, workload.inputs, config.timeout)
            try:
                return await new_measurement(config).run()
            except NeedsTasks:  # Only a call can show that a plain function returns an awaitable.
                if not may_change_callers:
                    raise
            return await new_measurement(replace(config, callers="task")).run()


def _process_wide_option(config: BenchmarkConfig) -> str | None:
    if config.intra_op_threads:
        return "intra_op_threads"
    if config.profiler_output_path:
        return "profiler_output_path"
    return None


@contextmanager
def _usage_errors_as_type_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise TypeError(str(error)) from None


def _kind_of_callers(
    workload: Workload, config: BenchmarkConfig
) -> Literal["thread", "task", "process"]:
    if not workload.inputs:
        raise RuntimeError(
            "the benchmark has no inputs: call add_input() first, "
            "with no arguments if the model takes none"
        )
    if not (workload.is_async or config.num_calling_threads is None):
        return config.callers or "thread"
    if config.callers not in ("task", None):
        raise ValueError(f"an async model needs callers='task', not {config.callers!r}")
    return "task"


class _Measurement:
    """Has one kind of callers make a run's calls, reports each interval, and works out the stats.

    `restore_thread` gives a borrowed thread its own count of intra-op threads back.
    """

    def __init__(
        self,
        workload: Workload,
        events: RunEvents,
        facts: dict[str, Any],
        restore_thread: Callable[[], None] | None,
        config: BenchmarkConfig,
    ) -> None:
        self._restore_thread = restore_thread
        self._workload = workload
        self._config = config
        self._events = events
        self._environment = facts
        self._records = RunRecords(config)
        self._schedule = Schedule(workload.inputs, config)
        self._meter = FootprintMeter()
        self._pool = ProcessPool(workload, config) if config.callers == "process" else None
        self._trace: Trace | None = None  # Processes each take their own.
        if config.profiler_output_path and not self._pool:
            self._trace = Trace()
        self._working: set[int] = set()  # the indexes of the callers
        self._called = anyio.Event()  # Every call has been made.
        self._last_rates: deque[float] = deque(maxlen=3)  # of whole intervals
        self._loop_meter: LoopMeter | None = None  # for task callers

    async def run(self) -> ExecutionStats:
        with self._meter:
            try:
                await Tasks().run(self._call, self._report_intervals)
            finally:
                usage = self._pool.usage() if self._pool else self._meter.read()
                self._close_interval(whole=False)
                stats = self._stats(usage)
                self._set_figures(stats)
        if self._config.profiler_output_path:
            await ThreadGroup(1, self._restore_thread).run(lambda _: self._write_trace())
        return stats

    async def _call(self) -> None:
        if self._config.callers == "task":
            await self._call_from_tasks()
        else:
            await self._call_from_threads()
        self._called.set()

    async def _call_from_threads(self) -> None:
        """Also from processes: each has a thread here that stands in for it."""
        group = ThreadGroup(self._config.num_calling_threads or 1, self._restore_thread)

        def work(index: int) -> None:
            with ExitStack() as stack:
                caller: SyncCaller | ProcessCaller
                if self._pool:
                    caller = stack.enter_context(self._pool.caller(index, group.stopping))
                else:
                    caller = SyncCaller(index, self._workload, self._config, group.stopping)
                    stack.enter_context(closing(caller))
                recorder = stack.enter_context(self._recording(caller_name(index), index))
                caller.warm_up()
                group.meet(index, self._start)
                caller.measure(self._schedule, self._records.start_ns, recorder)

        await group.run(work, last=self._stop_trace)

    async def _call_from_tasks(self) -> None:
        async def start() -> int:
            if isinstance(self._workload.model, HttpTarget):
                await settle(self._workload.model)
            self._start()
            self._loop_meter = LoopMeter()
            return self._records.start_ns

        recording = partial(self._recording, "asyncmon task callers")
        try:
            await TaskCallers(self._workload, self._config, self._schedule, recording, start).run()
        finally:
            self._stop_trace()

    @contextmanager
    def _recording(self, thread_name: str, index: int) -> Iterator[Recorder]:
        """Give a caller its recorder, and report its start and its finish."""
        emit = partial(self._events.emit, caller=index)

        def emit_call(call: CallRecord) -> None:
            emit(BENCH_CALL, **call_fields(call))

        if self._trace:
            self._trace.name_this_thread(thread_name)
        is_heard = self._events.hears(BENCH_CALL)
        recorder = self._records.new_recorder(emit_call if is_heard else None)
        self._working.add(index)
        emit(BENCH_CALLER_START)
        try:
            yield recorder
        finally:
            self._working.discard(index)
            emit(BENCH_CALLER_FINISH, calls=recorder.count())

    def _start(self) -> None:
        if self._trace:
            self._trace.start()
        self._meter.start()
        lead_ns = START_LEAD_NS if self._pool else 0
        self._records.start_ns = clock.real_ns() + lead_ns

    def _elapsed(self) -> float:
        start_ns = self._records.start_ns
        if not start_ns:
            return 0.0
        return (clock.real_ns() - start_ns) / 1e9

    def _stop_trace(self) -> None:
        if self._trace:
            self._trace.stop()

    def _write_trace(self) -> None:
        documents = []
        if self._trace:
            documents.append(self._trace.document())
        if self._pool:
            documents += self._pool.traces()
        write_trace(self._config.profiler_output_path, documents)

    async def _report_intervals(self) -> None:
        # Nothing wakes this at the start, which would take the GIL from the first measured calls.
        interval = self._config.interval
        # Processes send their calls at each edge; leave them time to.
        lag = min(interval / 4, 0.05) if self._pool else 0
        closed = 0
        while not self._called.is_set() and (self._working or not self._records.start_ns):
            age = max(self._elapsed() - lag, 0)
            if age // interval > closed:
                closed = int(age // interval)
                self._close_interval(whole=True)
            with anyio.move_on_after((closed + 1) * interval - age):
                await self._called.wait()

    def _close_interval(self, *, whole: bool) -> None:
        if self._loop_meter:
            self._loop_meter.sample(self._elapsed(), last=not whole)
        since_ns = self._records.total.last_end_ns or self._records.start_ns
        interval = self._records.close_interval()
        if not (whole or interval.calls):
            return
        # From one completion to another, so that slow calls do not make the rate jump about.
        span = (interval.last_end_ns - since_ns) / 1e9
        rate = interval.latency.count / span if span > 0 else 0.0
        if whole and rate:
            self._last_rates.append(rate)
        calls = self._records.total.calls
        elapsed = self._elapsed()
        if self._config.duration:
            progress = elapsed / self._config.duration
        else:
            progress = calls / self._config.num_iters
        self._events.emit(
            BENCH_LATENCY,
            count=interval.latency.count,
            rate=rate,
            **latency_fields(interval.latency),
            **token_fields(interval, span),
            errors=interval.errors,
            errors_by_kind=dict(interval.errors_by_kind),
            elapsed=elapsed,
            completed=calls,
            progress=min(progress, 1.0),
        )

    def _stats(self, usage: Footprint) -> ExecutionStats:
        config = self._config
        records = self._records
        total = records.total
        gave_up = any(recorder.gave_up for recorder in records.recorders)
        overloaded = gave_up or is_overloaded(config, records)
        seconds = self._total_seconds(gave_up)
        arriving_seconds = self._schedule_seconds() or seconds
        stats = ExecutionStats(
            name=self._events.name,
            run_id=self._events.run_id,
            benchmark_config=config,
            total_time_seconds=seconds,
            latency=total.latency,
            queue_time=total.queue_time,
            service_time=total.service_time if has_arrivals(config) else total.latency,
            num_errors=total.errors,
            num_over_limit=total.misses,
            overloaded=overloaded,
            environment=self._environment,
            warnings={},
            ttft=total.ttft,
            itl=total.itl,
            tpot=total.tpot,
            num_tokens=total.tokens,
            errors_by_kind=dict(total.errors_by_kind.most_common()),
            drain_seconds=max(seconds - arriving_seconds, 0.0),
            peak_memory=usage.peak_memory,
            cpu_time=usage.cpu_time,
            core_wait=usage.core_wait,
            num_input_tokens=total.lengths.input.tokens,
            num_cached_tokens=total.lengths.cached.tokens if total.lengths.cached.calls else None,
        )
        stats.warnings.update(warnings_for(stats, self._evidence()))
        return stats

    def _evidence(self) -> Evidence:
        return Evidence(
            self._records.total,
            callers=len(self._records.recorders),
            last_rates=tuple(self._last_rates),
            saturated_seconds=self._loop_meter.saturated_seconds if self._loop_meter else 0.0,
            uses_torch=self._workload.uses_torch,
            calls_a_server=isinstance(self._workload.model, HttpTarget),
        )

    def _total_seconds(self, gave_up: bool) -> float:
        config = self._config
        total = self._records.total
        seconds = max(total.last_end_ns - self._records.start_ns, 0) / 1e9
        if config.duration and self._called.is_set() and not gave_up:
            seconds = max(seconds, config.duration)  # The last arrival comes before the end.
        if config.num_calling_threads == 1 and not has_arrivals(config):
            seconds -= total.check_ns / 1e9  # The model was idle meanwhile.
        return seconds

    def _schedule_seconds(self) -> float:
        """How long calls kept arriving, or 0 if they had no schedule."""
        config = self._config
        total = self._records.total
        if not has_arrivals(config) or total.calls < 2:
            return 0.0
        if config.duration:
            return config.duration
        last = (total.last_due_ns - self._records.start_ns) / 1e9
        if config.arrivals == "poisson":
            return last
        # The first arrival is at 0, and the last one's gap is missing.
        return last * total.calls / (total.calls - 1)

    def _set_figures(self, stats: ExecutionStats) -> None:
        self._events.set_figures(
            stats.latency,
            stats.total_time_seconds,
            callers=self._config.callers,
            num_calling_threads=self._config.num_calling_threads,
            errors=stats.num_errors,
            goodput=stats.goodput,
            overloaded=stats.overloaded,
            profiled=stats.profiled,
            warnings=stats.warnings,
            errors_by_kind=stats.errors_by_kind,
            peak_memory=stats.peak_memory,
            cpu_use=stats.cpu_use,
            items_per_second=stats.items_per_second,
            offered_rate=stats.offered_rate,
            steady_rate=stats.steady_rate,
            **token_fields(self._records.total, stats.total_time_seconds),
        )
