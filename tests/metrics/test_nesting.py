"""Timers inside timers, their errors, and the ways to start and stop one."""

import asyncio
import contextlib
import gc
import json
import sys

import anyio
import pytest

from asyncmon import WaitCounter
from asyncmon._bus import core_of
from asyncmon._metrics.timers.blocks import MAX_DEPTH, Block
from asyncmon.sinks import JsonlSink, read_events
from asyncmon.testing import capture


@pytest.fixture
def tree(bus):
    """A function that gives the count, total and self time of each path so far."""
    core_of(bus).watch_blocks("test", "nesting")
    tap = core_of(bus).tap()
    return lambda: {
        "/".join(each.path): (each.count, each.total, each.self_time)
        for _, samples in tap.read()
        for each in samples.paths or ()
    }


def test_self_time_is_what_the_children_leave(bus, clock, tree):
    for _ in range(300):
        with bus.timer("step"):
            clock._passed += 10**9
            for name in ("a", "b"):
                with bus.timer(name), bus.timer("io"):
                    clock._passed += 2 * 10**9
    assert tree() == {
        "step": (300, 1500, 300),
        **dict.fromkeys(["step/a", "step/b"], (300, 600, 0)),
        **dict.fromkeys(["step/a/io", "step/b/io"], (300, 600, 600)),
    }


@pytest.mark.anyio
async def test_children_that_overlap_take_their_parents_time_once(bus, clock, tree):
    async def child(*, task_status):
        with bus.timer("child"):
            task_status.started()
            await finish.wait()

    finish = anyio.Event()
    with bus.timer("parent"):
        async with anyio.create_task_group() as group:
            for _ in range(3):
                clock.advance(1)
                await group.start(child)
            clock.advance(1)
            finish.set()
        clock.advance(5)
    assert tree() == {"parent": (1, 9, 6), "parent/child": (3, 6, 6)}


@pytest.mark.asyncio
async def test_a_timer_in_a_thread_is_inside_the_one_that_waits_for_it(bus, clock, tree):
    with bus.timer("parent"):
        await asyncio.to_thread(bus.timer("child")(clock.advance), 2)
    assert tree() == {"parent": (1, 2, 0), "parent/child": (1, 2, 2)}


@pytest.mark.asyncio
async def test_a_child_may_outlive_its_parent_and_later_blocks_are_outside_it(bus, clock, tree):
    async def worker():
        for _ in range(2):
            with bus.timer("child"):
                await asyncio.sleep(0)
                clock.advance(4)

    with bus.timer("parent"):
        clock.advance(1)
        task = asyncio.create_task(worker())
        await asyncio.sleep(0)
        clock.advance(2)
    await task
    assert tree() == {"parent": (1, 3, 1), "parent/child": (1, 6, 6), "child": (1, 4, 4)}


@pytest.mark.parametrize("decorated", [False, True])
def test_what_a_generators_caller_does_is_not_inside_the_generator(bus, tree, decorated):
    def items():
        with contextlib.nullcontext() if decorated else bus.timer("generate"):
            for _ in range(2):
                with bus.timer("item"):
                    pass
                yield

    with bus.timer("loop"):
        for _ in bus.timer("generate")(items)() if decorated else items():
            with bus.timer("use"):
                pass
    counts = {path: totals[0] for path, totals in tree().items()}
    assert counts == {"loop": 1, "loop/generate": 1, "loop/generate/item": 2, "loop/use": 2}


@pytest.mark.anyio
async def test_the_same_holds_for_an_async_generator_but_not_for_a_context_manager(bus, tree):
    async def items(name):
        async with bus.timer(name):
            yield

    async for _ in items("generate"):
        async with contextlib.asynccontextmanager(items)("managed"), bus.timer("use"):
            pass
    assert set(tree()) == {"generate", "managed", "managed/use"}


def test_deep_recursion_and_many_blocks_take_bounded_memory(bus, tree):
    @bus.timer("f")
    def descend(depth):
        if depth:
            descend(depth - 1)

    def live_blocks():
        return sum(type(each) is Block for each in gc.get_referents(*gc.get_objects()))

    before = live_blocks()
    for _ in range(20):
        descend(99)
    assert len(tree()) == MAX_DEPTH
    assert sum(totals[0] for totals in tree().values()) == 2000
    assert live_blocks() < before + 10


def test_a_finalizer_may_time_a_block_while_the_host_sets_a_context_variable(run_python):
    done = run_python("""
        import asyncmon as mon, contextvars, gc
        mon.register_event_handler(lambda event: None, match="asyncmon.span")
        def interrupt(phase, info):
            with mon.timer("gc"):
                pass
        gc.callbacks.append(interrupt)
        gc.set_threshold(2, 0)
        variables = [contextvars.ContextVar(f"v{n}") for n in range(40)]
        for number in range(3000):
            with mon.timer("t"):
                variables[number % 40].set([number])
        gc.callbacks.remove(interrupt)
        print({each.name: each.summary.count for each in mon.collect()}["t"])
    """)
    assert done.stdout == "3000\n"


def test_a_span_names_its_parent(bus):
    with capture("asyncmon.span", bus=bus) as spans, bus.timer("parent"), bus.timer("child"):
        pass
    child, parent = (each.data for each in spans)
    assert (child["parent_id"], parent["parent_id"]) == (parent["span_id"], None)
    assert child["span_id"] != parent["span_id"]


def test_kinds_errors_and_paths_reach_the_log_on_one_line_a_window(bus, clock, tree, tmp_path):
    bus.configure(window_size="step")
    with bus.register_event_handler(JsonlSink(first := tmp_path / "a.jsonl")):
        bus.gauge("gauge").set(3)
        with bus.timer("step"):
            for _ in range(1000):
                with contextlib.suppress(KeyError), bus.timer("get"):
                    raise KeyError
            clock.advance(2)
        bus.counter("counter").inc(4)
        bus.step(0)
    lines = {each["stat"]: each for each in map(json.loads, first.read_text().splitlines())}
    assert lines["step"]["paths"] == [{"path": ["step"], "count": 1, "total": 2, "self_time": 2}]
    assert (lines["get"]["errors"], lines["get"]["paths"][0]["count"]) == ({"KeyError": 1000}, 1000)
    events = list(read_events(first))
    assert [each.kind for each in events] == ["gauge", "timer", "timer", "counter"]
    assert (events[0].summary.weight, events[1].errors) == (2, {"KeyError": 1000})
    (sink := JsonlSink(second := tmp_path / "b.jsonl")).handle_batch(events)
    sink.close()
    assert list(map(json.loads, second.read_text().splitlines())) == list(lines.values())


@pytest.mark.anyio
async def test_errors_are_counted_by_type_and_cancellation_is_none(bus, events):
    for error in (KeyError, KeyError, OSError, StopIteration, SystemExit):
        with contextlib.suppress(error), bus.timer("t"):
            raise error
    with anyio.move_on_after(0), bus.timer("t"):
        await anyio.sleep_forever()
    bus.get_stat("t").close_window()
    assert events[0].errors == bus.collect()[0].errors == {"KeyError": 2, "OSError": 1}
    assert (events[0].summary.count, events[0].kind) == (6, "timer")


def test_start_and_stop_pair_up_across_callbacks(bus, clock, tree):
    timer = bus.timer("t")
    for seconds in (1, 2):
        (lambda: timer.start())()
        with bus.timer("inner"):
            clock.advance(seconds)
        assert (lambda: timer.stop())() == timer.elapsed == seconds
    timer.start().cancel()
    assert tree() == {"t": (2, 3, 0), "t/inner": (2, 3, 3)}


def test_a_guard_can_be_left_with_no_arguments_as_in_torch(bus):
    counter = WaitCounter("w", bus=bus)
    guard = counter.guard()
    guard.__enter__()
    guard.__exit__()
    assert counter.statistics().total_calls == 1


def test_a_label_that_is_set_late_leaves_no_ghost(bus):
    def state():
        return [(each.labels, each.summary.count, each.in_flight) for each in bus.collect()]

    with bus.timer("request") as timer:
        assert state() == [({}, 0, 1)]
        timer.labels["route"] = "/a"
        assert state() == [({"route": "/a"}, 0, 1)]
    assert state() == [({"route": "/a"}, 1, 0)]


@pytest.mark.asyncio
async def test_overlapping_uses_of_one_timer_cost_the_same_each(bus):
    async def lines_run_for(tasks):
        timer, lines = bus.timer("t"), []

        async def use():
            with timer:
                await asyncio.sleep(0)

        def trace(frame, event, argument):
            lines.append(1)
            return trace

        sys.settrace(trace)
        try:
            await asyncio.gather(*(use() for _ in range(tasks)))
        finally:
            sys.settrace(None)
        return len(lines) / tasks

    assert await lines_run_for(500) < 1.2 * await lines_run_for(50)
    assert bus.collect()[0].summary.count == 550


def test_pairs_of_start_and_stop_nest(bus, clock):
    timer = bus.timer("t").start()
    clock.advance(100)
    timer.start()
    clock.advance(1)
    assert [timer.stop(), timer.stop()] == [1, 101]
    assert bus.collect()[0].in_flight == 0


def test_cancelling_one_use_leaves_an_overlapping_one_and_the_next_alone(bus, clock):
    timer = bus.timer("t")

    def use(cancel):
        with timer as mine:
            yield
            if cancel:
                mine.labels["cancelled"] = True
                mine.cancel()

    first, second = use(cancel=True), use(cancel=False)
    next(first), next(second)
    for each, seconds in ((first, 1), (second, 9), (use(cancel=False), 0)):
        clock.advance(seconds)
        list(each)
    [found] = bus.collect()
    assert (found.labels, found.summary.count, found.summary.sum) == ({}, 2, 10)


def test_a_paused_generator_is_not_blamed_for_what_its_caller_times(bus, clock, tree):
    @bus.timer("generate")
    def items():
        clock.advance(2)
        yield

    for _ in items():
        with bus.timer("use"):
            clock.advance(5)
    assert tree() == {"generate": (1, 7, 2), "use": (1, 5, 5)}


@pytest.mark.parametrize("callback", ["pass", "gc.callbacks.append(lambda phase, info: None)"])
def test_a_collection_on_another_thread_costs_no_timer_its_parent(run_python, callback):
    done = run_python(f"""
        import asyncmon as mon, gc, threading
        from asyncmon.testing import capture
        entered, may_end = threading.Event(), threading.Event()
        class Slow:
            def __del__(self):
                entered.set()
                may_end.wait()
        def collect():
            cycle = Slow()
            cycle.me = cycle
            del cycle
            gc.collect()
        gc.disable()
        with capture("asyncmon.span") as spans:
            {callback}
            threading.Thread(target=collect).start()
            entered.wait()
            with mon.timer("parent"), mon.timer("child"):
                may_end.set()
        child, parent = spans
        print(child.data["parent_id"] == parent.data["span_id"])
    """)
    assert done.stdout == "True\n"


def test_a_context_manager_in_a_paused_generator_is_no_parent_of_the_consumer(bus, tree):
    @contextlib.contextmanager
    def loading():
        with bus.timer("load"):
            yield

    def batches():
        with loading():
            with bus.timer("decode"):
                pass
            yield

    for _ in batches():
        with bus.timer("train"):
            pass
    assert set(tree()) == {"load", "load/decode", "train"}
