import contextvars
import functools
import gc
import itertools
import threading
import time
import tracemalloc

import anyio
import numpy as np
import pytest
import structlog

from asyncmon import Summary
from asyncmon.bench import BenchmarkConfig, ThroughputBenchmark


def test_sixty_four_threads_are_in_the_model_at_once(bench_of):
    together = threading.Barrier(64, timeout=60)
    assert bench_of(together.wait).benchmark(64, 1, 128).latency.count == 128


@pytest.mark.anyio
async def test_task_callers_are_in_an_async_model_at_once(bench_of):
    inside, full = [], anyio.Event()

    async def model(tag):
        inside.append(tag)
        if len(inside) == 50:
            full.set()
        await full.wait()

    stats = await bench_of(functools.partial(model, "x")).abenchmark(50, 0, 200)
    assert (stats.num_iters, len(inside), stats.benchmark_config.callers) == (200, 200, "task")


def test_many_callers_share_exactly_the_iterations(bench_of, as_model):
    calls = []
    stats = bench_of(as_model(lambda: calls.append(1))).benchmark(8, 2, 20_001, interval=0.002)
    assert (stats.num_iters, len(calls)) == (20_001, 20_017)


def test_latency_is_measured_for_each_call_not_derived(bench_of, virtual_time):
    stats = bench_of(lambda: virtual_time.spend(0.05)).benchmark(8, 0, 1)
    assert stats.latency.mean == 0.05
    assert stats.latency_avg_ms == pytest.approx(400)


def test_warm_up_is_not_measured(bench_of, as_model, virtual_time):
    costs = itertools.chain([5] * 10, itertools.repeat(0.001))
    stats = bench_of(as_model(lambda: virtual_time.spend(next(costs)))).benchmark()
    assert (stats.latency.max, stats.total_time_seconds) == (0.001, 0.1)


def test_making_the_random_generator_is_not_measured(bench_of, as_model, virtual_time, monkeypatch):
    make = np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed: virtual_time.spend(1) or make(seed))
    assert bench_of(as_model(int)).benchmark(4).total_time_seconds == 0


def test_the_seed_fixes_the_inputs_whatever_the_callers(bench_of, as_model):
    def inputs(callers, seed):
        seen = []
        bench_of(as_model(seen.append), *range(1000)).benchmark(callers, 0, 5000, seed=seed)
        return seen

    assert inputs(1, seed=1) == inputs(1, seed=1) != inputs(1, seed=2)
    assert sorted(inputs(5, seed=1)) == sorted(inputs(1, seed=1))


def bytes_kept_for_each_call(bench, short=7_000, **options):
    """How much higher a long run's memory peaks than a short one's, for each further call."""

    def peak(calls):
        gc.collect()
        tracemalloc.start()
        try:
            bench.benchmark(1, 0, calls, interval=10**6, **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    bench.benchmark(**options)  # The first run imports, and fills caches.
    long = short + 50_000  # Both fill the engine's buffers several times.
    short_peak, long_peak = peak(short), peak(long)
    return (long_peak - short_peak) / (long - short)


def test_memory_does_not_grow_with_the_iterations(bench_of, as_model, virtual_time):
    assert bytes_kept_for_each_call(bench_of(as_model(lambda: virtual_time.spend(1e-6)))) < 2


def test_memory_does_not_grow_with_the_queue(bench_of, virtual_time):
    # Waits grow with the queue, and fill new buckets with their logarithm, so this starts later.
    bench = bench_of(lambda: virtual_time.spend(1e-6))
    assert bytes_kept_for_each_call(bench, short=30_000, rate=1e9) < 2


def test_keeping_four_bytes_for_each_call_would_be_noticed(bench_of, virtual_time):
    kept = bytearray()
    bench = bench_of(lambda: (virtual_time.spend(1e-6), kept.extend(b"four")))
    assert bytes_kept_for_each_call(bench) > 2


def test_context_variables_reach_callers_and_events(bench_of, as_model, events):
    variable, seen = contextvars.ContextVar("variable"), set()
    variable.set("mine")
    with structlog.contextvars.bound_contextvars(job=7):
        bench_of(as_model(lambda: seen.add(variable.get()))).benchmark(2)
    assert seen == {"mine"}
    assert {event.context["job"] for event in events} == {7}


@pytest.mark.anyio
async def test_the_blocking_call_works_inside_a_running_loop(bench_of, as_model):
    assert bench_of(as_model(int)).benchmark(2).num_iters == 100


@pytest.mark.anyio
async def test_two_benchmarks_run_at_once_in_one_task_group(bench_of, logged):
    together = threading.Barrier(4, timeout=60)
    async with anyio.create_task_group() as group:
        for _ in range(2):
            group.start_soon(bench_of(together.wait).abenchmark, 2, 0, 6)
    assert len({data["run_id"] for data in logged("bench.finish")}) == 2
    assert [data["num_iters"] for data in logged("bench.finish")] == [6, 6]


@pytest.mark.anyio
async def test_events_reach_the_loop_while_the_run_is_going(bench_of, bus):
    heard = threading.Event()
    bench = bench_of(lambda: heard.wait(60))
    async with bus.subscribe("bench.latency") as intervals, anyio.create_task_group() as group:
        group.start_soon(functools.partial(bench.abenchmark, 1, 0, 5, interval=0.01))
        first = (await intervals.receive()).data
        heard.set()
    assert (first["count"], first["p99"], first["progress"]) == (0, None, 0)


@pytest.mark.anyio
async def test_an_async_model_that_never_suspends_leaves_the_loop_free(bench_of):
    async def model():
        called.set()

    called = anyio.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(bench_of(model).abenchmark, 1, 0, 10**12)
        await called.wait()
        group.cancel_scope.cancel()
    assert called.is_set()


def test_a_runs_events_tell_one_story(bench_of, as_model, events, logged):
    stats = bench_of(as_model(lambda: time.sleep(0.001))).benchmark(3, 1, 60, interval=0.005)
    assert (events[0].name, events[-1].name) == ("bench.start", "bench.finish")
    assert {(e.data["run_id"], e.data["name"]) for e in events} == {(stats.run_id, stats.name)}
    assert sorted(data["caller"] for data in logged("bench.caller.start")) == [0, 1, 2]
    assert sum(data["calls"] for data in logged("bench.caller.finish")) == 60
    assert sum(data["count"] for data in logged("bench.latency")) == 60
    assert logged("bench.latency")[-1]["progress"] == 1
    assert not logged("bench.call")
    [start], [finish] = logged("bench.start"), logged("bench.finish")
    assert (start["num_iters"], start["seed"], start["environment"]) == (60, 0, stats.environment)
    assert (finish["status"], finish["throughput"]) == ("ok", stats.iters_per_second)
    assert finish["p99"] == stats.latency.quantile(0.99)
    assert Summary.from_dict(finish["latency"]) == stats.latency


def test_a_handler_of_each_call_runs_outside_the_timed_span(bench_of, as_model, bus, virtual_time):
    def slow_handler(event):
        latencies.append(event.data["latency"])
        virtual_time.spend(1)

    latencies = []
    bus.register_event_handler(slow_handler, match="bench.call")
    stats = bench_of(as_model(lambda: virtual_time.spend(0.002))).benchmark(1, 5, 20)
    assert latencies == [0.002] * 20
    assert stats.latency.max == 0.002


def test_a_config_is_copied_not_kept(bench_of):
    config = BenchmarkConfig(num_iters=3)
    stats = bench_of(int).benchmark(config)
    config.num_iters = 4
    assert (stats.benchmark_config.num_iters, config.callers) == (3, None)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"num_calling_threads": 0}, ValueError, "num_calling_threads.*0"),
        ({"num_calling_threads": -1}, ValueError, "num_calling_threads.*-1"),
        ({"num_iters": 0}, ValueError, "num_iters.*0"),
        ({"num_iters": -5}, ValueError, "num_iters.*-5"),
        ({"num_iters": 1.5}, TypeError, "num_iters.*1.5"),
        ({"num_warmup_iters": -1}, ValueError, "num_warmup_iters.*-1"),
        ({"duration": 0}, ValueError, "duration.*0"),
        ({"duration": 1, "num_iters": 5}, ValueError, "only one"),
        ({"rate": float("nan")}, ValueError, "rate.*nan"),
        ({"rate": "fast"}, TypeError, "rate.*fast"),
        ({"latency_limit": -1}, ValueError, "latency_limit.*-1"),
        ({"intra_op_threads": 0}, ValueError, "intra_op_threads.*0"),
        ({"seed": -1}, ValueError, "seed.*-1"),
        ({"callers": "fibre"}, ValueError, "'thread'.*'fibre'"),
        ({"arrivals": "bursty"}, ValueError, "'poisson'.*'bursty'"),
        ({"on_error": "ignore"}, ValueError, "'count'.*'ignore'"),
        ({"profiler_output_path": 3}, TypeError, "profiler_output_path.*3"),
        ({"timeout": 0}, ValueError, "timeout.*0"),
        ({"timeout": 1, "profiler_output_path": "t.json"}, ValueError, "not both"),
        ({"order": "sorted"}, ValueError, "'sequential'.*'sorted'"),
        ({"objectives": {"ttfb": 1}}, ValueError, "'ttft'.*'ttfb'"),
        ({"objectives": {"ttft": "1s"}}, TypeError, "ttft.*'1s'"),
        ({"objectives": {"latency": 1}, "latency_limit": 2}, ValueError, "only one"),
        ({"arrivals": []}, ValueError, "empty"),
        ({"arrivals": [0.2, 0.1]}, ValueError, r"arrivals\[1\] is 0.1.*gaps"),
        ({"arrivals": [0, float("nan")]}, ValueError, r"arrivals\[1\] is nan"),
        ({"arrivals": [0, "1"]}, TypeError, r"arrivals\[1\].*'1'"),
        ({"arrivals": [1.8e9]}, ValueError, "subtract the first"),
        ({"arrivals": [0], "rate": 5}, ValueError, "only one"),
        ({"arrivals": [0], "num_iters": 5}, ValueError, "1 arrivals"),
        ({"num_calling_threads": None}, ValueError, "a rate"),
        ({"num_calling_threads": None, "rate": 1, "callers": "thread"}, ValueError, "async"),
        ({"batch_size": 4}, ValueError, "a tensor, an array or a list"),
        ({"threads": 2}, TypeError, "'threads'.*num_calling_threads"),
        ({"num_calling_threads": BenchmarkConfig(), "seed": 1}, TypeError, "on the config"),
    ],
)
def test_a_bad_option_is_named_before_anything_runs(bench_of, events, options, error, words):
    with pytest.raises(error, match=words):
        bench_of(int).benchmark(**options)
    assert not events


def test_a_model_must_be_callable():
    with pytest.raises(TypeError, match="callable, not str"):
        ThroughputBenchmark("model.pt")


async def answer():
    return 42


def stream():
    yield 1


@pytest.mark.parametrize(
    ("model", "callers", "error", "words"),
    [
        (answer, "thread", ValueError, "needs callers='task'"),
        (lambda: answer(), "thread", TypeError, "pass callers='task'"),
        (stream, "task", TypeError, "use callers='thread'"),
        (int, "task", TypeError, "use callers='thread'"),
    ],
)
def test_work_that_would_not_run_is_never_reported_as_fast(bench_of, model, callers, error, words):
    with pytest.raises(error, match=words) as raised:
        bench_of(model).benchmark(1, 0, callers=callers, on_error="count")
    assert raised.type is error


@pytest.mark.parametrize("callers", ["task", None])
def test_a_function_that_returns_an_awaitable_runs_on_tasks(bench_of, logged, callers):
    stats = bench_of(lambda: answer()).benchmark(2, callers=callers, on_error="count")
    assert (stats.num_iters, stats.benchmark_config.callers) == (100, "task")
    [finish] = logged("bench.finish")
    assert (finish["status"], finish["callers"]) == ("ok", "task")


def test_a_plain_callable_needs_no_torch(run_python):
    done = run_python("""
        import sys
        sys.modules["torch"] = None
        from asyncmon.bench import ThroughputBenchmark, profile

        bench = ThroughputBenchmark(int)
        bench.add_input()
        print(bench.benchmark(2).environment["torch"])
        for options in ({"intra_op_threads": 1}, {"profiler_output_path": "trace.json"}, None):
            try:
                bench.benchmark(**options) if options else profile()
            except ImportError as error:
                print(error)
    """)
    assert done.stdout.startswith("None\n")
    assert done.stdout.count("'torch' extra") == 3
