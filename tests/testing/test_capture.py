import math
import threading
import uuid
from http import HTTPMethod

import anyio
import pytest
import structlog

from asyncmon import SUM, Stat
from asyncmon.testing import capture


def failure_of(check, *args, **fields):
    with pytest.raises(AssertionError) as caught:
        check(*args, **fields)
    return str(caught.value)


def test_a_capture_is_a_sequence_of_what_matched_while_it_lasted(bus):
    bus.emit("a.before")
    with capture("a.*", bus=bus) as events:
        for name in ("a.1", "b", "a.2"):
            bus.emit(name)
    bus.emit("a.after")
    assert [event.name for event in events] == ["a.1", "a.2"]
    assert (len(events), events[-1:], events.index(events[1])) == (2, [events[1]], 1)


@pytest.mark.anyio
async def test_wait_for_matches_what_came_before_and_what_a_thread_logs_later(bus, events):
    bus.emit("job", id=1)
    assert await events.wait_for("job", id=1) is events[0]

    async def log_later():
        await anyio.wait_all_tasks_blocked()
        threading.Thread(target=lambda: [bus.emit("job", id=n) for n in (2, 3)]).start()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(log_later)
        assert (await events.wait_for("job", timeout=60, id=3)).data == {"id": 3}


@pytest.mark.anyio
async def test_wait_for_explains_its_time_out(bus, events):
    bus.emit("job", id=1)
    with pytest.raises(TimeoutError, match="id is 1, expected 2") as caught:
        await events.wait_for("job", timeout=0.001, id=2)
    assert isinstance(caught.value, AssertionError)


def test_fields_come_from_data_labels_step_and_context(bus, events):
    bus.step(3)
    with structlog.contextvars.bound_contextvars(user="a"):
        bus.emit("e", loss=math.nan, shape=(2, 3), rate=0.1 + 0.2, name="n", size=None)
    Stat("x", [SUM], 60, 1, labels={"split": "eval", "code": 500}, bus=bus).add(1)
    events.assert_logged("e", user="a", step=3, loss=math.nan, shape=(2, 3), name="n")
    events.assert_logged("?", rate=pytest.approx(0.3), shape=lambda shape: len(shape) == 2)
    events.assert_logged("x", split="eval", code=500)
    events.assert_logged("torch.monitor.Stat", stat="x")
    events.assert_not_logged("e", size=lambda size: size > 1)


def test_a_field_matches_the_object_that_was_logged(bus, events):
    fields = {"id": uuid.uuid4(), "status": HTTPMethod.GET, "pairs": [(1, 2)]}
    bus.emit("e", **fields)
    assert "found 1" in failure_of(events.assert_not_logged, "e", **fields)


def test_an_event_that_the_capture_cannot_hear_is_refused(events):
    with pytest.raises(ValueError, match=r"use capture\('asyncmon.dropped'\)"):
        events.assert_not_logged("asyncmon.dropped")


def test_a_miss_shows_the_nearest_events_and_how_they_differ(bus, events):
    bus.emit("order.paid", id=7, total=10)
    bus.emit("order.paid", id=8)
    bus.emit("order.payed", id=7, total=12)
    bus.emit("tick")
    assert failure_of(events.assert_logged, "order.paid", id=7, total=12).splitlines() == [
        "Expected 'order.paid' with id=7, total=12.",
        "Nearest of the 4 captured:",
        "  [0] 'order.paid' id=7, total=10",
        "      total is 10, expected 12",
        "  [1] 'order.paid' id=8",
        "      id is 8, expected 7",
        "      total is missing, expected 12",
        "  [2] 'order.payed' id=7, total=12",
        "      its name is 'order.payed'",
    ]
    assert "Captured: 'order.paid', 'order.payed', 'tick'" in failure_of(events.assert_logged, "z")
    assert "found 2:\n  [0] 'order.paid'" in failure_of(events.assert_not_logged, "order.paid")


def test_order_allows_gaps_and_explains_a_swap(bus, events):
    for name, n in (("a", 1), ("x", 0), ("b", 1), ("a", 2)):
        bus.emit(name, n=n)
    events.assert_order("a", "b", ("a", {"n": 2}))
    message = failure_of(events.assert_order, "b", ("a", {"n": 1}))
    assert "'b': found at [2]\n  'a' with n=1: not found\nIt came only earlier, at [0]" in message
    assert "not found" in failure_of(events.assert_order, "b", "b")
    with pytest.raises(TypeError, match=r"\(name, fields\) pair"):
        events.assert_order(["a", "b"])


def test_what_is_shown_cannot_act_on_a_terminal(bus, events):
    bus.emit("a\x1b[2J", **{"k\x1b": "\x1b]0;title\x07\n"})
    assert str(events).isprintable()


def test_summary_holds_exactly_what_was_recorded_during_the_capture(bus, clock):
    bus.record("x", 100)
    with capture("nothing", bus=bus) as outer:
        bus.record("x", 1)
        clock.advance(10)
        with capture(bus=bus) as inner:
            bus.record("x", 2, labels={"db": "a", "op": "get"})
            bus.record("x", 4)
            assert outer.summary("x").sum == 7
    bus.record("x", 100)
    assert (outer.summary("x").max, inner.summary("x").sum) == (4, 6)
    assert (inner.summary("x", labels={"db": "a"}).sum, inner.summary("other").count) == (2, 0)
    assert bus.get_stat("x").count == 2  # no window was closed for it


@pytest.mark.anyio
async def test_as_a_decorator_it_listens_until_a_coroutine_ends(bus):
    @capture("ping", bus=bus)
    async def is_heard():
        return bus._router.hears("ping")

    assert await is_heard()
    assert not bus._router.hears("ping")
