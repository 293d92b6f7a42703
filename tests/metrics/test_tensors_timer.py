"""`device_timer` measures the device's time, and is a timer in every other way."""

import asyncio
import gc
import inspect
import threading

import pytest

from asyncmon import in_flight
from asyncmon._bus import core_of
from asyncmon.training import device_timer

pytest.importorskip("torch")

from asyncmon._torch.samples import HeldInterval
from tests.metrics.stand_in_device import StandIn


@pytest.fixture
def gpu(monkeypatch, bus):
    bus.configure(window_size="step")
    return StandIn(monkeypatch)


@pytest.fixture
def tree(bus):
    """A function that returns the count, total and self time of each path."""
    core_of(bus).watch_blocks("test", "nesting")
    tap = core_of(bus).tap()
    return lambda: {
        "/".join(each.path): pytest.approx((each.count, each.total, each.self_time))
        for _, aggregate in tap.read()
        for each in aggregate.paths or ()
    }


def test_its_events_are_read_later_and_by_another_thread(bus, events, gpu):
    with device_timer("forward", bus=bus):
        gpu.work(0.25)
    bus.step(7)
    assert bus.flush(60)
    assert [(each.step, each.summary.sum, each.unit) for each in events] == [(7, 0.25, "s")]
    assert gpu.waits
    assert threading.get_ident() not in gpu.waits


def test_on_the_cpu_it_is_a_timer(bus, clock):
    with device_timer("forward", "cpu", bus=bus):
        clock.advance(2)
    assert bus.collect()[0].summary.sum == 2
    with pytest.raises(ValueError, match="has no events"), device_timer("x", "meta", bus=bus):
        pass
    assert in_flight(bus=bus) == []


def test_self_time_is_device_time_less_the_childrens(bus, gpu, tree, clock):
    with device_timer("step", bus=bus):
        with bus.timer("data"):
            clock.advance(2)
            gpu.work(2)  # it idles meanwhile
        for _ in range(2):
            with device_timer("forward", bus=bus):
                clock.advance(0.1)
                gpu.work(3)
                with device_timer("attention", bus=bus):
                    gpu.work(1)
        gpu.work(5)
    assert tree() == {
        "step": (1, 15, 5),
        "step/data": (1, 2, 2),
        "step/forward": (2, 8, 6),
        "step/forward/attention": (2, 2, 2),
    }


def test_a_timer_between_two_device_timers_hides_no_device_time(bus, gpu, tree, clock):
    with device_timer("step", bus=bus):
        with bus.timer("model"), device_timer("forward", bus=bus):
            clock.advance(0.5)
            gpu.work(4)
        gpu.work(1)
    assert tree() == {
        "step": (1, 5, 1),
        "step/model": (1, 0.5, 0),
        "step/model/forward": (1, 4, 4),
    }


def test_a_long_block_does_not_keep_its_children(bus, gpu, tree, clock):
    with device_timer("epoch", bus=bus):
        for step in range(1000):
            with device_timer("step", bus=bus):
                gpu.work(1)
            if step % 50 == 0:
                bus.step(step)
                assert bus.flush(60)
        tree()
        assert sum(type(each) is HeldInterval for each in gc.get_objects()) < 600
        gpu.work(7)
    assert tree() == {"epoch": (1, 1007, 7), "epoch/step": (1000, 1000, 1000)}


def test_errors_count_and_cancellation_does_not(bus, gpu):
    for error in (KeyError, asyncio.CancelledError):
        with pytest.raises(error), device_timer("forward", bus=bus):  # noqa: PT012
            gpu.work(1)
            raise error
    [series] = bus.collect()
    assert (series.errors, series.summary.sum) == ({"KeyError": 1}, 2)


def test_an_error_that_breaks_the_device_is_raised_and_counted(bus, gpu):
    with pytest.raises(IndexError), device_timer("forward", bus=bus):  # noqa: PT012
        gpu.is_broken = True
        raise IndexError
    [series] = bus.collect()
    assert (series.errors, series.summary.nonfinite) == ({"IndexError": 1}, 1)


def test_a_device_that_has_failed_already_gives_its_own_error(bus, gpu):
    gpu.is_broken = True
    with pytest.raises(RuntimeError, match="device-side assert"), device_timer("x", bus=bus):
        pass
    assert in_flight(bus=bus) == []


def test_it_shows_in_flight(bus, gpu):
    with device_timer("forward", labels={"model": "a"}, bus=bus):
        [block] = in_flight(bus=bus)
        assert (block.timer, block.labels) == ("forward", {"model": "a"})
    assert in_flight(bus=bus) == []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_it_yields_a_timer_to_label_or_cancel(bus, gpu, clock, device):
    for seconds, outcome in ((1, "dropped"), (2, "kept")):
        with device_timer("forward", device, bus=bus) as timer:
            gpu.work(seconds)
            clock.advance(seconds)
            timer.labels["outcome"] = outcome
            if outcome == "dropped":
                timer.cancel()
    found = [(each.labels, each.summary.sum) for each in bus.collect() if each.summary.count]
    assert (found, in_flight(bus=bus)) == ([({"outcome": "kept"}, 2)], [])


async def run_to_end(function):
    result = function()
    if inspect.iscoroutine(result):
        await result
    elif inspect.isasyncgen(result):
        async for _ in result:
            pass
    else:
        list(result)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["plain", "coroutine", "generator", "async_generator", "hidden"])
def test_as_a_decorator_it_times_the_whole_of_each_kind_of_function(bus, gpu, clock, device, kind):
    def plain():
        gpu.work(2)
        clock.advance(2)
        raise KeyError

    async def coroutine():
        await asyncio.sleep(0)
        plain()

    def generator():
        yield
        plain()

    async def async_generator():
        yield
        await coroutine()

    def hidden():
        return coroutine()

    function = locals()[kind]
    timed = device_timer("work", device, bus=bus)(function)
    for is_kind in (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    ):
        assert is_kind(timed) == is_kind(function)
    for _ in range(2):
        with pytest.raises(KeyError) as raised:
            asyncio.run(run_to_end(timed))
        assert raised.traceback[-1].name == "plain"
    [series] = bus.collect()
    assert (series.summary.count, series.summary.sum, series.errors) == (2, 4, {"KeyError": 2})


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_decorated_generator_is_no_parent_of_its_consumer(bus, gpu, tree, device):
    @device_timer("generate", device, bus=bus)
    def generate():
        with device_timer("decode", device, bus=bus):
            pass
        yield

    for _ in generate():
        with device_timer("score", device, bus=bus):
            pass
    assert set(tree()) == {"generate", "generate/decode", "score"}


def test_under_compile_each_call_is_timed_and_nothing_is_compiled_twice(bus):
    import torch

    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    @device_timer("decorated", "cpu", bus=bus)
    def decorated(x):
        return x + 1

    @torch.compile(backend=backend)
    def step(x):
        with device_timer("block", "cpu", bus=bus):
            return decorated(x * 2)

    step(torch.ones(1))
    at_first = len(graphs)
    assert [step(torch.ones(1)).item() for _ in range(11)] == [3] * 11
    assert len(graphs) == at_first > 0
    assert {s.name: s.summary.count for s in bus.collect()} == {"block": 12, "decorated": 12}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [KeyError, StopIteration, KeyboardInterrupt])
def test_a_blocks_error_passes_through_as_it_was(bus, gpu, device, kind):
    error = kind()
    with pytest.raises(kind) as raised, device_timer("work", device, bus=bus):
        raise error
    assert raised.value is error
    assert len(raised.traceback) == 1
