"""One benchmark run, from its checks to its stats."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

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
from asyncmon.bench._callers.records import CallRecord, CallTotals, Recorder, RunRecords, tpot_of
from asyncmon.bench._callers.replies import NeedsTasks, UsageError
from asyncmon.bench._callers.schedule import Schedule
from asyncmon.bench._callers.tasks import TaskCallers
from asyncmon.bench._callers.threads import ThreadGroup, caller_name
from asyncmon.bench._callers.trace import Trace, check_traceable, write_trace
from asyncmon.bench._callers.usage import Footprint, FootprintMeter, LoopMeter
from asyncmon.bench._callers.workload import Workload, require_torch
from asyncmon.bench._config import BenchmarkConfig, as_data, checked, has_arrivals
from asyncmon.bench._engine.environment import environment
from asyncmon.bench._engine.events import RunEvents, latency_fields, registered_run
from asyncmon.bench._engine.warnings import Evidence, is_overloaded, warnings_for
from asyncmon.bench._servers.http import HttpTarget
from asyncmon.bench._servers.openai import OpenAITarget
from asyncmon.bench._stats import ExecutionStats


async def run_benchmark(
    workload: Workload, config: BenchmarkConfig, events: RunEvents
) -> ExecutionStats:
    config = checked(config)
    may_change_callers = config.callers is None
    config.callers = _kind_of_callers(workload, config)
    workload = workload.snapshot(config.batch_size)
    process_wide = (n for n in ("intra_op_threads", "profiler_output_path") if getattr(config, n))
    async with AsyncExitStack() as stack:
        stack.enter_context(_usage_errors_as_type_errors())
        stack.enter_context(registered_run(next(process_wide, None)))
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
        run = partial(_Measurement, workload, events, facts, restore)
        with events.reporting(**settings):
            try:
                return await run(config).measure()
            except NeedsTasks:  # Only a call can show that a plain function returns an awaitable.
                if not may_change_callers:
                    raise
            return await run(replace(config, callers="task")).measure()


@contextmanager
def _usage_errors_as_type_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise TypeError(str(error)) from None


def _kind_of_callers(workload: Workload, config: BenchmarkConfig) -> Any:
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
        self._trace = Trace() if config.profiler_output_path and not self._pool else None
        self._working: set[int] = set()
        self._called = anyio.Event()
        self._last_rates: deque[float] = deque(maxlen=3)
        self._loop_meter: LoopMeter | None = None

    async def measure(self) -> ExecutionStats:
        with self._meter:
            try:
                await Tasks().run(self._call, self._report_intervals)
            finally:
                usage = self._pool.usage() if self._pool else self._meter.read()
                self._close_interval(whole=False)
                stats = self._stats(usage)
                self._set_outcome(stats)
        if self._config.profiler_output_path:
            await ThreadGroup(1, self._restore_thread).run(lambda _: self._write_trace())
        return stats

    async def _call(self) -> None:
        tasks = self._config.callers == "task"
        await (self._call_from_tasks if tasks else self._call_from_threads)()
        self._called.set()

    async def _call_from_threads(self) -> None:
        """A process caller is a thread caller whose thread hands the calls to a process."""
        workload, config, pool = self._workload, self._config, self._pool
        group = ThreadGroup(config.num_calling_threads or 1, self._restore_thread)

        def work(index: int) -> None:
            with ExitStack() as stack:
                caller: SyncCaller | ProcessCaller
                if pool:
                    caller = stack.enter_context(pool.caller(index, group.stopping))
                else:
                    caller = SyncCaller(index, workload, config, group.stopping)
                    stack.enter_context(closing(caller))
                recorder = stack.enter_context(self._recording(caller_name(index), index))
                caller.warm_up()
                group.meet(index, self._start)
                caller.measure(self._schedule, self._records.start_ns, recorder)

        await group.run(work, last=self._stop_trace)

    async def _call_from_tasks(self) -> None:
        def start() -> int:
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
        emit = partial(self._events.emit, caller=index)
        if self._trace:
            self._trace.name_this_thread(thread_name)
        heard = self._events.hears(BENCH_CALL)
        recorder = self._records.new_recorder(
            (lambda row: emit(BENCH_CALL, **_call_fields(row))) if heard else None
        )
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
        self._records.start_ns = clock.real_ns() + (START_LEAD_NS if self._pool else 0)

    def _elapsed(self) -> float:
        start_ns = self._records.start_ns
        return (clock.real_ns() - start_ns) / 1e9 if start_ns else 0.0

    def _stop_trace(self) -> None:
        if self._trace:
            self._trace.stop()

    def _write_trace(self) -> None:
        documents = [self._trace.document()] if self._trace else []
        documents += self._pool.traces() if self._pool else []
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
        config, calls, elapsed = self._config, self._records.total.calls, self._elapsed()
        progress = elapsed / config.duration if config.duration else calls / config.num_iters
        self._events.emit(
            BENCH_LATENCY,
            count=interval.latency.count,
            rate=rate,
            **latency_fields(interval.latency),
            **_token_fields(interval, span),
            errors=interval.errors,
            errors_by_kind=dict(interval.errors_by_kind),
            elapsed=elapsed,
            completed=calls,
            progress=min(progress, 1.0),
        )

    def _stats(self, usage: Footprint) -> ExecutionStats:
        config, records, total = self._config, self._records, self._records.total
        gave_up = any(recorder.gave_up for recorder in records.recorders)
        overloaded = gave_up or is_overloaded(config, records)
        seconds = max(total.last_end_ns - records.start_ns, 0) / 1e9
        if config.duration and self._called.is_set() and not gave_up:
            seconds = max(seconds, config.duration)  # The last arrival comes before the end.
        if config.num_calling_threads == 1 and not has_arrivals(config):
            seconds -= total.check_ns / 1e9  # The model was idle meanwhile.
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
            drain_seconds=max(seconds - (self._schedule_seconds() or seconds), 0.0),
            peak_memory=usage.peak_memory,
            cpu_time=usage.cpu_time,
        )
        evidence = Evidence(
            total,
            callers=len(records.recorders),
            last_rates=tuple(self._last_rates),
            saturated_seconds=self._loop_meter.saturated_seconds if self._loop_meter else 0.0,
            uses_torch=self._workload.uses_torch,
            calls_a_server=isinstance(self._workload.model, HttpTarget),
            calls_an_llm=isinstance(self._workload.model, OpenAITarget),
        )
        stats.warnings.update(warnings_for(stats, evidence))
        return stats

    def _schedule_seconds(self) -> float:
        """How long calls kept arriving, or 0 if they had no schedule."""
        config, total = self._config, self._records.total
        if not has_arrivals(config) or total.calls < 2:
            return 0.0
        last = (total.last_due_ns - self._records.start_ns) / 1e9
        # Unless they are random, the first arrival is at 0, and the last one's gap is missing.
        is_random = config.arrivals == "poisson"
        return config.duration or (last if is_random else last * total.calls / (total.calls - 1))

    def _set_outcome(self, stats: ExecutionStats) -> None:
        copied = ["goodput", "overloaded", "profiled", "warnings", "errors_by_kind", "peak_memory"]
        copied += ["cpu_use", "items_per_second", "offered_rate", "steady_rate"]
        self._events.set_outcome(
            stats.latency,
            stats.total_time_seconds,
            callers=self._config.callers,
            num_calling_threads=self._config.num_calling_threads,
            errors=stats.num_errors,
            **{name: getattr(stats, name) for name in copied},
            **_token_fields(self._records.total, stats.total_time_seconds),
        )


def _call_fields(call: CallRecord) -> dict[str, Any]:
    return {
        "latency": (call.end - call.due) / 1e9,
        "queue_time": (call.begin - call.due) / 1e9,
        "ok": not call.failed,
        "tokens": call.tokens,
        "ttft": (call.first_token - call.due) / 1e9 if call.first_token else None,
        "tpot": float(tpot_of(call)) if call.first_token and call.tokens > 1 else None,
    }


def _token_fields(totals: CallTotals, seconds: float) -> dict[str, float | None]:
    fields = {"tokens_per_second": totals.tokens / seconds if totals.tokens and seconds else None}
    for part in ("ttft", "itl", "tpot"):
        figures = latency_fields(getattr(totals, part))
        fields |= {f"{part}_{name}": figures[name] for name in ("mean", "p50", "p99")}
    return fields
