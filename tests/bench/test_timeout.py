"""A call that outlives its timeout is an error, and never holds up the run."""

import asyncio
import contextvars
import itertools
import threading
import time

import anyio
import pytest

COUNTED = {"timeout": 0.02, "on_error": "count"}


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


def test_a_stuck_thread_is_left_behind_and_its_call_counted_once(bench_of, release, virtual_time):
    calls, stuck = itertools.count(), []

    def model():
        if (call := next(calls)) in (3, 5):
            stuck.append(threading.current_thread())
            virtual_time.spend(1)
            release.wait(60)
        elif call == 8:  # The stuck calls return after all, while the run goes on.
            release.set()
            for thread in stuck:
                thread.join(60)

    stats = bench_of(model).benchmark(1, 0, 10, **COUNTED)
    assert (stats.num_iters, stats.errors_by_kind, next(calls)) == (8, {"TimeoutError": 2}, 10)
    assert not any(thread.is_alive() for thread in stuck)


@pytest.mark.anyio
async def test_a_stuck_task_is_cancelled(bench_of, virtual_time):
    calls, cancelled = itertools.count(), anyio.Event()

    async def model():
        if next(calls) == 3:
            virtual_time.spend(1)
            try:
                await anyio.sleep_forever()
            finally:
                cancelled.set()

    stats = await bench_of(model).abenchmark(1, 0, 10, **COUNTED)
    assert (stats.num_iters, stats.errors_by_kind) == (9, {"TimeoutError": 1})
    await cancelled.wait()


@pytest.mark.parametrize("how", ["ignores it", "is on a thread", "is on anyio's thread"])
def test_a_task_that_cannot_be_cancelled_does_not_hold_up_the_run(bench_of, release, how):
    async def model():
        while not release.is_set():
            try:
                if how == "ignores it":
                    await asyncio.sleep(0.01)
                else:
                    offload = anyio.to_thread.run_sync if "anyio" in how else asyncio.to_thread
                    await offload(release.wait)
            except asyncio.CancelledError:
                if how != "ignores it":
                    raise

    assert bench_of(model).benchmark(2, 0, 4, **COUNTED).errors_by_kind == {"TimeoutError": 4}


def test_a_call_that_ends_late_is_an_error_too(bench_of, as_model, virtual_time):
    bench = bench_of(as_model(virtual_time.spend), 1, 100)
    stats = bench.benchmark(1, 0, 6, order="sequential", timeout=60, on_error="count")
    assert (stats.num_iters, stats.errors_by_kind) == (3, {"TimeoutError": 3})


def test_an_endless_stream_times_out_and_is_closed(bench_of):
    def endless():
        try:
            while True:
                yield time.sleep(0.001)
        finally:
            closed.set()

    closed = threading.Event()
    assert bench_of(endless).benchmark(1, 0, 1, **COUNTED).num_errors == 1
    assert closed.wait(60)


def test_a_timeout_is_raised_unless_errors_are_counted(bench_of, release):
    for model in (release.wait, anyio.sleep_forever):
        with pytest.raises(TimeoutError, match=r"over 0\.02 s"):
            bench_of(model).benchmark(2, timeout=0.02)


def test_calls_within_the_timeout_run_as_without_one(bench_of, as_model):
    variable, seen = contextvars.ContextVar("variable"), set()
    variable.set("mine")
    model = as_model(lambda: seen.add((variable.get(), threading.current_thread())))
    assert bench_of(model).benchmark(timeout=1000).num_iters == 100
    [(value, thread)] = seen  # The thread that was warmed up is the one that is measured.
    assert (value, thread.is_alive()) == ("mine", False)
    with pytest.raises(ZeroDivisionError):
        bench_of(as_model(lambda: 1 / 0)).benchmark(timeout=1000)


def test_stuck_threads_do_not_pile_up_without_limit(bench_of, release, monkeypatch):
    monkeypatch.setattr("asyncmon.bench._callers.abandonable._MOST_STUCK_THREADS", 3)
    with pytest.raises(RuntimeError, match="3 calls have timed out"):
        bench_of(release.wait).benchmark(**COUNTED)


def test_a_stuck_call_does_not_keep_the_program_or_its_processes_alive(run_python):
    done = run_python("""
        import time
        from asyncmon.bench import ThroughputBenchmark

        if __name__ == "__main__":
            bench = ThroughputBenchmark(time.sleep)
            bench.add_input(1000)
            for callers in ("thread", "process"):
                stats = bench.benchmark(1, 0, 2, callers=callers, timeout=0.02, on_error="count")
                print(stats.errors_by_kind)
    """)
    assert (done.stdout, done.stderr) == ("{'TimeoutError': 2}\n" * 2, "")
