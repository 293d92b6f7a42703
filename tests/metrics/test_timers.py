import contextlib
import functools
import inspect
import threading

import anyio
import pytest
import structlog

from asyncmon import Stat, WaitCounter
from asyncmon.testing import capture


def outcome(bus):
    """The count, the sum, the maximum and what is in flight, of the only series."""
    (series,) = bus.collect()
    return series.summary.count, series.summary.sum, series.summary.max, series.in_flight


def test_elapsed_runs_and_then_stands(bus, clock):
    with bus.timer("t") as timer:
        clock.advance(0.1)
        assert timer.elapsed == 0.1
    clock.advance(5)
    assert timer.elapsed == 0.1


def test_labels_may_be_set_until_the_end(bus):
    with contextlib.suppress(KeyError), bus.timer("t", labels={"route": "/"}) as timer:
        timer.labels["outcome"] = 500
        raise KeyError
    with bus.timer("t", labels={"route": "/"}) as timer:
        timer.labels = {"outcome": "ok"}
    recorded = [each.labels for each in bus.collect() if each.summary.count]
    assert recorded == [{"outcome": "500", "route": "/"}, {"outcome": "ok"}]


@pytest.mark.anyio
@pytest.mark.parametrize("disguise", [lambda f: f, functools.partial, lambda f: lambda: f()])
async def test_a_decorated_coroutine_is_timed_to_its_end(bus, clock, disguise):
    async def work():
        await anyio.lowlevel.checkpoint()
        clock.advance(2)
        return "done"

    call = bus.timer("t")(disguise(work))()
    clock.advance(100)
    assert await call == "done"
    assert outcome(bus) == (1, 2, 2, 0)


def test_a_decorated_generator_is_timed_from_its_first_resume(bus, clock):
    @bus.timer("t")
    def double():
        return (yield "ready") * 2

    generator = double()
    clock.advance(100)
    assert next(generator) == "ready"
    clock.advance(2)
    with pytest.raises(StopIteration, match="6"):
        generator.send(3)
    assert inspect.isgeneratorfunction(double)
    assert outcome(bus) == (1, 2, 2, 0)


@pytest.mark.anyio
async def test_a_decorated_async_generator_keeps_its_whole_protocol(bus, clock):
    @bus.timer("t")
    async def echo():
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"
        finally:
            clock.advance(1)

    generator = echo()
    clock.advance(100)
    assert [await anext(generator), await generator.asend("x")] == ["ready", "x"]
    assert await generator.athrow(KeyError()) == "caught"
    await generator.aclose()
    assert [item async for item in echo()] == ["ready", None]
    assert outcome(bus) == (2, 2, 1, 0)


def test_a_decorator_keeps_methods_and_errors_as_they_are(bus):
    class Model:
        @bus.timer("t")
        @staticmethod
        def divide(x):
            """Divides."""
            return 1 / x

    with pytest.raises(ZeroDivisionError):
        Model().divide(0)
    assert (Model.divide(2), Model.divide.__doc__, outcome(bus)[0]) == (0.5, "Divides.", 2)


@pytest.mark.anyio
@pytest.mark.parametrize("first_to_end", [0, 1])
async def test_one_timer_may_overlap_itself_in_tasks(bus, clock, first_to_end):
    timer, ends = bus.timer("t"), [anyio.Event(), anyio.Event()]

    async def use(end):
        async with timer:
            await end.wait()

    async with anyio.create_task_group() as tasks:
        for end in ends:
            tasks.start_soon(use, end)
            await anyio.wait_all_tasks_blocked()
            clock.advance(1)
        for end in (ends[first_to_end], ends[1 - first_to_end]):
            end.set()
            await anyio.wait_all_tasks_blocked()
            clock.advance(1)
    assert outcome(bus) == (2, 4, 3 if first_to_end else 2, 0)


def test_one_timer_may_overlap_itself_in_recursion_and_in_an_exit_stack(bus, clock):
    timer = bus.timer("t")

    def recurse(depth):
        with timer:
            clock.advance(1)
            if depth:
                recurse(depth - 1)
                clock.advance(1)

    recurse(1)
    assert outcome(bus) == (2, 4, 3, 0)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(timer)
            clock.advance(1)
    assert outcome(bus) == (4, 7, 3, 0)


def test_one_timer_may_overlap_itself_in_threads(bus):
    timer = bus.timer("t")

    def use():
        for _ in range(5000):
            with timer:
                pass

    threads = [threading.Thread(target=use) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcome(bus)[::3] == (20_000, 0)


@pytest.mark.anyio
async def test_a_block_that_is_cancelled_or_closed_elsewhere_gives_one_sample(bus, clock):
    def held():
        with bus.timer("t"):
            yield

    with anyio.CancelScope() as scope, bus.timer("t"):
        scope.cancel()
        await anyio.sleep_forever()
    generator = held()
    next(generator)
    clock.advance(1)
    await anyio.to_thread.run_sync(generator.close)
    assert outcome(bus) == (2, 1, 1, 0)


def test_a_wait_counter_can_be_read(bus, clock):
    counter = WaitCounter("io", bus=bus)
    with counter.guard():
        clock.advance(30)
    with WaitCounter("io", bus=bus).guard():
        clock.advance(2)
        with counter.guard():
            found = counter.statistics()
    assert vars(found) == {
        "active_count": 2,
        "total_calls": 1,
        "total_time": 30,
        "max_time": 30,
        "oldest_active_age": 2,
    }


@pytest.mark.anyio
async def test_spans_reach_only_those_who_name_them(bus, events, clock):
    with (
        capture("asyncmon.span", bus=bus) as spans,
        structlog.contextvars.bound_contextvars(id=1),
        contextlib.suppress(KeyError),
        bus.timer("t", labels={"a": "b"}),
    ):
        clock.advance(2)
        raise KeyError
    span = spans.assert_logged(
        "asyncmon.span", timer="t", labels={"a": "b"}, duration=2, error="KeyError", id=1
    )
    assert (span.time_ns - span.data["start_ns"], bool(span.data["task"])) == (2 * 10**9, True)
    assert events == []


def test_labels_that_are_set_in_one_use_do_not_reach_the_next(bus):
    timer = bus.timer("t")
    with timer:
        timer.labels["outcome"] = "error"
        with timer:
            pass
    assert timer.labels == {"outcome": "error"}
    with timer:
        assert timer.labels == {}
    assert [(each.labels, each.summary.count) for each in bus.collect()] == [
        ({}, 2),
        ({"outcome": "error"}, 1),
    ]


def test_reading_the_labels_leaves_the_sample_with_its_stat(bus):
    stat = Stat("t", [], 1e6, bus=bus)
    with stat.time() as timer:
        assert timer.labels == {}
    assert stat.count == 1


def test_a_wait_counter_counts_relabelled_waits(bus):
    counter = WaitCounter("io", bus=bus)
    with counter.guard() as timer:
        timer.labels["outcome"] = "ok"
    assert counter.statistics().total_calls == 1


def test_a_generator_behind_another_decorator_is_timed_to_its_end(bus, clock):
    def items():
        clock.advance(2)
        yield 1

    hidden = functools.wraps(items)(lambda: items())
    assert list(bus.timer("t")(hidden)()) == [1]
    assert outcome(bus) == (1, 2, 2, 0)


def test_an_async_generator_that_is_left_open_is_closed_once(bus, caplog):
    @bus.timer("t")
    async def items():
        try:
            yield 1
        finally:
            await anyio.lowlevel.checkpoint()

    async def main():
        await anext(generator := items())
        return generator

    anyio.run(main)
    assert (outcome(bus)[::3], caplog.messages) == ((1, 0), [])
