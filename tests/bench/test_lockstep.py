import asyncio
import functools
import threading

import anyio
import pytest

from asyncmon.bench import ProfilerEventHandler, astart_threads, start_threads


class Script(ProfilerEventHandler):
    def __init__(self, act=lambda iteration, thread_id: None):
        self.act, self.log, self.threads = act, [], {}

    def on_iteration_start(self, iteration):
        self.emulate_training(iteration, "hook")

    def emulate_training(self, iteration, thread_id):
        self.threads.setdefault(thread_id, set()).add(threading.current_thread())
        self.act(iteration, thread_id)
        self.log.append((iteration, thread_id))


def test_thread_0_runs_the_hook_alone_between_iterations(bus):
    script = Script()
    start_threads(script, 50, 5, bus=bus)
    for iteration in range(5):
        hook, *training = script.log[iteration * 51 : (iteration + 1) * 51]
        assert hook == (iteration, "hook")
        assert sorted(training) == [(iteration, thread_id) for thread_id in range(50)]
    assert script.threads.pop("hook") == script.threads[0]
    assert len(set.union(*script.threads.values()) - {threading.current_thread()}) == 50


def test_the_first_hook_is_optional(bus):
    class Bare(ProfilerEventHandler):
        def emulate_training(self, iteration, thread_id):
            calls.append(iteration)

    calls = []
    start_threads(Bare(), 2, 2, bus=bus)
    assert calls == [0, 0, 1, 1]


def test_each_iteration_reports_its_slowest_thread_and_the_wait(bus, logged, fake_real_time):
    # Each thread has a clock of its own, which its work moves on.
    local = threading.local()
    fake_real_time("asyncmon.bench", lambda: getattr(local, "ns", 10**9))

    def act(iteration, thread_id):
        local.ns = 10**9 * (1 + {"hook": 0, 0: 1, 1: 5, 2: 2}[thread_id])

    start_threads(Script(act), 3, 1, name="trainer", bus=bus)
    [event] = logged("bench.iteration")
    assert (event["iteration"], event["name"], event["slowest_thread"]) == (0, "trainer", 1)
    assert (event["duration"], event["barrier_wait"]) == (5, 4 + 3)
    [finish] = logged("bench.finish")
    assert (finish["kind"], finish["status"], finish["num_iters"]) == ("lockstep", "ok", 1)


@pytest.mark.parametrize("culprit", ["hook", 0, 3])
def test_an_exception_in_either_hook_frees_every_thread(bus, logged, culprit):
    def act(iteration, thread_id):
        if (iteration, thread_id) == (2, culprit):
            raise KeyError(culprit)

    script = Script(act)
    with pytest.raises(KeyError):
        start_threads(script, 4, 10, bus=bus)
    assert max(iteration for iteration, _ in script.log) <= 2
    assert not set.union(*script.threads.values()) & set(threading.enumerate())
    assert [event["iteration"] for event in logged("bench.iteration")] == [0, 1]
    assert logged("bench.finish")[0]["status"] == "failed"


def test_a_cancellation_that_only_a_hook_saw_is_a_failure(bus, logged):
    def act(iteration, thread_id):
        raise asyncio.CancelledError

    with pytest.raises(RuntimeError, match="not cancelled"):
        start_threads(Script(act), 2, 2, bus=bus)
    assert logged("bench.finish")[0]["status"] == "failed"


@pytest.mark.anyio
async def test_cancellation_frees_every_thread(bus, logged):
    async with bus.subscribe("bench.iteration") as iterations, anyio.create_task_group() as group:
        group.start_soon(functools.partial(astart_threads, Script(), 4, 10**12, bus=bus))
        await iterations.receive()
        group.cancel_scope.cancel()
    assert logged("bench.finish")[0]["status"] == "cancelled"
    assert not any(thread.name.startswith("asyncmon caller") for thread in threading.enumerate())


class Async(Script):
    async def emulate_training(self, iteration, thread_id): ...


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((object(), 1, 1), TypeError, "on_iteration_start"),
        ((Script, 1, 1), TypeError, "an object"),
        ((Async(), 1, 1), TypeError, "not async"),
        ((Script(), 0, 1), ValueError, "thread_count"),
        ((Script(), 1, -1), ValueError, "iteration_count"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, words):
    with pytest.raises(error, match=words):
        start_threads(*arguments)
