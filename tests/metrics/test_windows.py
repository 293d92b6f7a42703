import copy
import math
import pickle
import queue
import time
from datetime import timedelta

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncmon import COUNT, MEAN, SUM, Aggregation, Bus, Stat, Summary
from asyncmon.testing import capture, manual_clock


def test_a_window_reports_every_aggregation(bus, events, clock):
    stat = Stat("x", Aggregation, 10, labels={"gpu": 0}, unit="tokens", bus=bus)
    stat.add_many(range(1, 1001))
    clock.advance(10)
    exact = {"value": 1000, "mean": 500.5, "count": 1000, "sum": 500_500, "max": 1000, "min": 1}
    close = {"stddev": 288.7, "rate": 50_050, "p50": 500, "p90": 900, "p95": 950, "p99": 990}
    (event,) = events
    assert event.data == pytest.approx(
        {f"x.{key}": value for key, value in (exact | close | {"p999": 999}).items()}, rel=0.0055
    )
    assert {key: event.data[f"x.{key}"] for key in exact} == exact
    assert {type(value) for value in event.data.values()} == {float}
    assert list(stat.get().values()) == list(event.data.values())
    assert (event.stat, event.labels, event.unit) == ("x", {"gpu": "0"}, "tokens")
    assert (event.context, event.rank, event.merged) == ({}, None, False)
    assert event.end_ns - event.start_ns == 10 * 10**9


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([1, 250, 1000, 1001, 5000]),
    st.lists(st.tuples(st.integers(0, 6000), st.sampled_from([1, 3, 40, 4200]), st.booleans())),
)
def test_every_sample_lands_in_exactly_the_window_of_its_time(length_ms, script):
    bus, now, expected = Bus(), 0, {}
    with manual_clock() as clock, capture(bus=bus) as events:
        stat = Stat("x", [COUNT], length_ms / 1000, bus=bus)
        for wait, count, at_once in script:
            clock.advance(wait / 1000)
            now += wait
            if at_once:
                stat.add_many([now] * count)
            else:
                for _ in range(count):
                    stat.add(float(now))
            expected.setdefault(now // length_ms, []).extend([now] * count)
            assert stat.count == len(expected[now // length_ms])
        clock.advance(5)
        found = [(event.summary.count, event.summary.sum) for event in events]
        assert found == [(len(each), sum(each)) for each in expected.values()]
        assert bus.collect()[0].summary.count == sum(map(len, expected.values()))


@pytest.mark.asyncio
@pytest.mark.parametrize("length", [0.02, 1.05])
async def test_a_window_closes_in_real_time_while_the_loop_is_blocked(bus, length):
    closed = queue.SimpleQueue()
    bus.register_event_handler(closed.put)
    stat = Stat("x", [SUM], length, bus=bus)
    stat.add(2.0)
    assert closed.get(timeout=60).data == {"x.sum": 2.0}


def test_a_slow_handler_holds_up_no_window(bus, paused):
    bus.register_event_handler(paused, threaded=False)
    stat = Stat("x", [SUM], 0.01, bus=bus)
    stat.add(1.0)
    assert paused.entered.wait(60)
    stat.add(2.0)
    while stat._cell.end >= 0:  # `get` and `count` would close it themselves
        time.sleep(0.005)
    assert not bus.flush(0)
    paused.resume.set()
    assert bus.flush(60)
    assert [event.data["x.sum"] for event in paused.seen] == [1, 2]


def test_a_sample_appended_just_after_the_close_is_in_the_next_window(bus, events, clock):
    stat = Stat("x", [SUM], 10, bus=bus)
    stat.add(1.0)
    clock.advance(10)
    stat._cell._buffer.append(2.0)  # by a thread that saw room, and was then suspended
    clock.advance(10)
    clock.advance(10)
    assert [event.data["x.sum"] for event in events] == [1, 2]


def test_nonfinite_samples_show_in_the_event(bus, events, clock):
    stat = Stat("x", [SUM], 1, bus=bus)
    for value in (1, math.nan, 5, 10**400):
        stat.add(value)
    assert stat.count == 2
    stat.close_window()
    assert events[0].data == {"x.sum": 6, "x.nonfinite": 2}


def test_weights_mix_with_plain_samples_in_order(bus, events, clock):
    stat = Stat("x", [MEAN], 1, bus=bus)
    values, weights = np.arange(5000.0), np.arange(5000) % 3 + 1
    for value, weight in zip(values.tolist(), weights.tolist(), strict=True):
        stat.add(value, None if weight == 1 else weight)
    stat.add(1e9, weight=False)
    stat.close_window()
    summary = events[0].summary
    assert (summary.count, summary.last) == (5000, 4999)
    assert summary.mean == pytest.approx(np.average(values, weights=weights))


def test_max_samples_also_cuts_add_many(bus, events, clock):
    stat = Stat("x", [SUM], 1, max_samples=3, bus=bus)
    stat.add(1)
    stat.add_many(range(2, 100))
    clock.advance(1)
    stat.add_many([10, 20, 30, 40])
    assert [event.data["x.sum"] for event in events] == [6, 60]


def test_a_window_that_gets_another_length_still_spans_its_samples(bus, events, clock):
    bus.record("x", 1.0)
    clock.advance(5)
    bus.configure(window_size=1)
    clock.advance(1)
    [event] = events
    assert event.end_ns - event.start_ns == 6 * 10**9


def test_an_evaluator_can_lag_behind_a_trainer(bus, events):
    bus.configure(window_size="step")
    bus.record("train/loss", 1.0)
    bus.record("eval/loss", 2.0)
    bus.step(10, match="train/*")
    bus.step(8, match="eval/*")
    bus.step(11)
    assert [(event.stat, event.step) for event in events] == [("train/loss", 10), ("eval/loss", 8)]


def test_the_step_event_follows_the_steps_windows(bus):
    stat = Stat("x", [SUM], "step", bus=bus)
    with capture(["x", "asyncmon.step"], bus=bus) as events:
        stat.add(1)
        bus.step(np.int64(3))
    events.assert_order("x", ("asyncmon.step", {"step": 3, "match": None}))


def test_a_step_window_lasts_from_the_step_before(bus, events, clock):
    tokens = Stat("tokens", [Aggregation.RATE], "step", bus=bus)
    calls = Stat("calls", [Aggregation.RATE], "step", bus=bus)
    for step in range(2):
        with calls.time():
            clock.advance(2)
        tokens.add(100)
        bus.step(step)
    assert [value for event in events for value in event.data.values()] == [0.5, 50] * 2


@pytest.fixture(params=[pickle, cloudpickle, copy], ids=lambda module: module.__name__)
def through(request):
    """A function that clones a value."""
    module = request.param
    if module is copy:
        return copy.deepcopy
    return lambda value: module.loads(module.dumps(value))


def test_stats_and_timers_pickle_and_carry_no_samples(bus, events, through, clock):
    stat = Stat("x", [SUM], timedelta(seconds=5), labels={"a": "b"}, bus=bus)
    stat.add(7)
    twin = through(stat)
    assert (twin.name, twin.labels, twin.count) == ("x", {"a": "b"}, 0)
    with through(twin.time()), through(bus.timer("t")):
        clock.advance(1)
    assert through(bus.get_stat("t")) is bus.get_stat("t")
    clock.advance(9)
    assert sorted(event.summary.sum for event in events) == [1, 1, 7]


def test_a_window_pickles_with_its_samples(bus, events, through, clock):
    with bus.timer("t"):
        clock.advance(1)
    clock.advance(9)
    window = through(events[-1])
    assert (window.data, window.summary) == (events[-1].data, events[-1].summary)
    assert isinstance(window.summary, Summary)


def test_a_stat_unpickled_elsewhere_reports_to_the_default_bus(bus, run_python):
    stats = Stat("x", [SUM], 60, bus=bus), bus.get_stat("y", aggregations=[COUNT])
    done = run_python(f"""
        import asyncmon, pickle
        asyncmon.register_event_handler(lambda event: print(event.data))
        stats = pickle.loads({pickle.dumps(stats)!r})
        stats[0].add(2)
        asyncmon.record("y", 5)
    """)
    assert done.stdout.splitlines() == ["{'x.sum': 2.0}", "{'y.count': 1.0}"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Stat("x", [SUM], 0), ValueError, "window_size=0 is out of range; use a timedelta"),
        (lambda: Stat("x", [SUM], math.nan), ValueError, "window_size=nan"),
        (lambda: Stat("x", [SUM], "epoch"), ValueError, "'epoch' is unknown"),
        (lambda: Stat("x", [SUM], None), TypeError, "None is no duration"),
        (lambda: Stat("x", SUM, 1), TypeError, "iterable of Aggregation"),
        (lambda: Stat("x", ["mean"], 1), TypeError, "'mean'"),
        (lambda: Stat(1, [SUM], 1), TypeError, "name must be a str"),
        (lambda: Stat("x", [SUM], 1, bus="b"), TypeError, "bus must be a Bus"),
        (lambda: Stat("x", [SUM], 1, labels=["a"]), TypeError, "labels must be a mapping"),
        (lambda: Stat("x", [SUM], 1).add(np.ones(2)), TypeError, "use add_many"),
        (lambda: Stat("x", [SUM], 1).add(1, weight=-2), ValueError, "0 or more, not -2"),
        (lambda: Stat("x", [SUM], 1, unit="ms").time(), ValueError, "timers record seconds"),
        (lambda: Bus().step(1.5), TypeError, "the step must be an int, not 1.5"),
        (lambda: Bus().record(["x"], 1), TypeError, "name must be a str"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_full_step_window_waits_for_its_steps_number(bus, events):
    stat = Stat("x", [SUM], "step", max_samples=2, bus=bus)
    for step, count in enumerate([1, 3, 1, 3]):
        stat.add_many([1] * count)
        bus.step(step)
    assert [(each.step, each.summary.count) for each in events] == [(0, 1), (1, 2), (2, 1), (3, 2)]


def test_an_open_window_keeps_its_length_until_it_hears_of_a_new_one(bus, events, clock):
    bus.record("x", 1)
    bus._registry.windows.default_length = "step"  # as far as `configure` has got on another thread
    clock.advance(10)
    events.assert_logged("x")
