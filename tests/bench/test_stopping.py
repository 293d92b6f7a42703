import asyncio
import itertools
import sys
import threading

import anyio
import pytest

from asyncmon.bench._callers.threads import ThreadGroup

FOREVER = 10**12
posix = pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")


@pytest.fixture
def stopping(monkeypatch):
    """Set once a group has been told to stop."""
    told, stop = threading.Event(), ThreadGroup._stop
    monkeypatch.setattr(ThreadGroup, "_stop", lambda group: (stop(group), told.set()))
    return told


class Stuck:
    """A model whose calls return only once `release` is set."""

    def __init__(self, release, callers):
        self.release, self.entered, self.left = release, [], []
        self.full = threading.Barrier(callers + 1, timeout=60)

    def __call__(self):
        self.entered.append(1)
        self.full.wait()
        self.release.wait(60)
        self.left.append(1)


@pytest.mark.parametrize("failing_call", [0, 500])
@pytest.mark.parametrize(
    "error",
    [
        KeyError("k"),
        SystemExit(3),
        threading.BrokenBarrierError(),
        ExceptionGroup("g", [OSError()]),
    ],
    ids=repr,
)
def test_a_models_exception_reaches_the_caller_as_it_is(
    bench_of, as_model, logged, error, failing_call
):
    calls, threads = itertools.count(), set()

    def model():
        threads.add(threading.current_thread())
        if next(calls) == failing_call:
            raise error

    with pytest.raises(type(error)) as raised:
        bench_of(as_model(model)).benchmark(4, 10, FOREVER)
    assert raised.value is error
    assert not any(thread.is_alive() for thread in threads)
    [finish] = logged("bench.finish")
    assert finish["status"] == "failed"
    assert finish["error"].startswith(type(error).__name__)


@pytest.mark.anyio
async def test_an_exception_is_not_wrapped_on_any_loop(bench_of, as_model):
    with pytest.raises(ZeroDivisionError):
        await bench_of(as_model(lambda: 1 / 0)).abenchmark(4)


@pytest.mark.anyio
async def test_cancellation_waits_for_the_calls_in_flight(bench_of, logged, stopping):
    model = Stuck(stopping, 3)
    async with anyio.create_task_group() as group:
        group.start_soon(bench_of(model).abenchmark, 3, 0, FOREVER)
        await anyio.to_thread.run_sync(model.full.wait)
        group.cancel_scope.cancel()
    assert len(model.entered) == len(model.left) == 3
    [finish] = logged("bench.finish")
    assert (finish["status"], finish["num_iters"]) == ("cancelled", 3)


@pytest.mark.asyncio
@pytest.mark.parametrize("victims", ["the task", "every task"])
async def test_asyncios_own_cancellation_joins_the_threads_however_often_it_comes(
    bench_of, logged, victims
):
    model, bystanders = Stuck(threading.Event(), 3), asyncio.all_tasks()
    task = asyncio.create_task(bench_of(model).abenchmark(3, 0, FOREVER))
    await asyncio.to_thread(model.full.wait)
    for _ in range(5):
        for victim in {task} if victims == "the task" else asyncio.all_tasks() - bystanders:
            victim.cancel()
        await asyncio.sleep(0.005)
    assert not task.done()
    model.release.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(model.entered) == len(model.left) == 3
    assert logged("bench.finish")[0]["status"] == "cancelled"


@pytest.mark.anyio
async def test_cancellation_wakes_callers_that_wait_for_an_arrival(bench_of, as_model, logged):
    called = threading.Event()
    bench = bench_of(as_model(called.set))
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: bench.abenchmark(2, 0, rate=1e-4, arrivals="constant"))
        await anyio.to_thread.run_sync(called.wait)
        group.cancel_scope.cancel()
    [finish] = logged("bench.finish")
    assert (finish["status"], finish["num_iters"]) == ("cancelled", 1)


@pytest.mark.anyio
async def test_a_run_cancelled_before_it_begins_still_finishes(bench_of, as_model, logged):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await bench_of(as_model(int)).abenchmark(4, 0, FOREVER)
    assert scope.cancelled_caught
    assert logged("bench.finish")[0]["status"] == "cancelled"


@pytest.mark.parametrize("failing_call", [0, 50])
def test_a_cancellation_that_only_the_model_saw_is_a_failure(
    bench_of, as_model, logged, failing_call
):
    calls = itertools.count()

    def model():
        if next(calls) == failing_call:
            raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="not cancelled"):
        bench_of(as_model(model)).benchmark(2)
    assert logged("bench.finish")[0]["status"] == "failed"


@posix
def test_ctrl_c_stops_the_run_after_the_calls_in_flight(run_python):
    done = run_python("""
        import asyncio, itertools, os, signal, time
        import trio
        import asyncmon
        from asyncmon.bench import ThroughputBenchmark

        signal.signal(signal.SIGINT, signal.default_int_handler)
        asyncmon.register_event_handler(lambda e: print(e.data["status"]), match="bench.finish")

        def model():
            inside.append(1)
            if next(calls) == 100:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.001)
            inside.pop()

        bench = ThroughputBenchmark(model)
        bench.add_input()
        for run in (
            lambda: bench.benchmark(4, 1, 10**12),
            lambda: asyncio.run(bench.abenchmark(4, 1, 10**12)),
            lambda: trio.run(bench.abenchmark, 4, 1, 10**12),
        ):
            inside, calls = [], itertools.count()
            try:
                run()
            except KeyboardInterrupt:
                print("in flight", len(inside))
    """)
    assert done.stdout == "cancelled\nin flight 0\n" * 3
    assert not done.stderr


@posix
def test_ctrl_c_while_the_private_loop_starts_does_not_hang(run_python):
    done = run_python("""
        import selectors, signal, threading
        from asyncmon.bench import ThroughputBenchmark

        def interrupt(*_):
            if not heard.is_set():
                heard.set()
                raise KeyboardInterrupt

        def selector_of_a_new_loop():
            while not heard.wait(0.02):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return selectors.SelectSelector()

        heard, selectors.DefaultSelector = threading.Event(), selector_of_a_new_loop
        signal.signal(signal.SIGINT, interrupt)
        bench = ThroughputBenchmark(int)
        bench.add_input()
        try:
            bench.benchmark(1, 1, 10**12)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


@posix
def test_a_second_ctrl_c_waits_for_no_stuck_caller(run_python):
    done = run_python("""
        import signal, threading, time
        from asyncmon.bench import ThroughputBenchmark

        def interrupt_twice(*_):
            if presses:
                raise presses.pop()

        def stuck():
            if together.wait() == 0:
                while presses:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    time.sleep(0.05)
            threading.Event().wait()

        presses, together = [KeyboardInterrupt] * 2, threading.Barrier(128)
        signal.signal(signal.SIGINT, interrupt_twice)
        bench = ThroughputBenchmark(stuck)
        bench.add_input()
        try:
            bench.benchmark(128)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")
