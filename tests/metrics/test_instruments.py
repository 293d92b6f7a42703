"""Counters, gauges, `record_many` and `timed`."""

import math
import pickle
import threading
from collections.abc import AsyncIterable, Iterator, Sized

import numpy as np
import pytest

from asyncmon import SUM, Aggregation, Stat
from asyncmon._metrics import polling


def series(bus, name):
    return next((each for each in bus.collect() if each.name == name), None)


def test_a_counter_is_exported_from_zero_and_reports_its_sum_and_rate(bus, events, clock):
    tokens = bus.counter("tokens", unit="s")
    assert (series(bus, "tokens").kind, series(bus, "tokens").value) == ("counter", 0)
    for amount in (1, 2.5, np.float32(0.5), True):
        tokens.inc(amount)
    tokens.inc()
    assert tokens.value == bus.counter("tokens").value == 6
    clock.advance(10)
    assert (events[0].kind, events[0].data) == ("counter", {"tokens.sum": 6, "tokens.rate": 0.6})


@pytest.mark.parametrize("amount", [-1, -0.5, math.nan, math.inf])
def test_a_counter_refuses_what_would_make_it_fall(bus, amount):
    with pytest.raises(ValueError, match=f"not {float(amount)}; use a gauge"):
        bus.counter("c").inc(amount)
    assert bus.counter("c").value == 0


@pytest.mark.parametrize("kind", ["counter", "stat"])
@pytest.mark.parametrize("gap", [1, 5, 20])
def test_a_rate_counts_the_steps_without_samples(bus, events, clock, kind, gap):
    bus.configure(window_size="step")
    if kind == "counter":
        add = bus.counter("tokens").inc
    else:
        add = bus.get_stat("tokens", aggregations=[Aggregation.RATE]).add
    for step in range(1, 3 * gap + 1):
        clock.advance(0.05)
        if step % gap == 0:
            add(1000)
        bus.step(step)
    assert [each.data["tokens.rate"] for each in events] == pytest.approx([20_000 / gap] * 3)


@pytest.mark.parametrize("steps_before", [0, 3])
def test_a_series_first_used_at_a_steps_end_has_that_steps_rate(bus, events, clock, steps_before):
    bus.configure(window_size="step")
    for step in range(steps_before):
        clock.advance(1)
        bus.step(step)
    clock.advance(0.25)
    bus.counter("tokens").inc(1000)
    bus.step(9)
    assert events[0].data["tokens.rate"] == 4000


def test_a_counters_time_window_leaves_out_no_time(bus, events, clock):
    clock.advance(9.5)
    bus.counter("c").inc(100)
    clock.advance(35)
    bus.counter("c").inc(100)
    clock.advance(10)
    assert [each.data["c.rate"] for each in events] == [10, 2.5]


def test_a_gauge_lasts_between_windows_and_its_mean_is_weighted_by_time(bus, events, clock):
    depth = bus.gauge("depth")
    depth.set(10)
    clock.advance(1)
    depth.set(99)
    depth.set(0)
    clock.advance(19)
    depth.inc(3)
    depth.dec()
    clock.advance(10)
    assert [list(each.data.values()) for each in events] == [[0, 0, 99, 1], [0] * 4, [2, 2, 3, 2]]
    assert list(events[0].data) == ["depth.value", "depth.min", "depth.max", "depth.mean"]
    assert (depth.value, series(bus, "depth").value, events[0].kind) == (2, 2, "gauge")


@pytest.mark.parametrize("changes", ["set", "inc", "both"])
def test_many_changes_of_a_gauge_give_what_a_few_would(bus, events, clock, changes):
    gauge, values = bus.gauge("g"), np.random.default_rng(0).integers(0, 9, 10_000).tolist()
    bus.configure(window_size="step")
    gauge.set(previous := values[0])
    for number, value in enumerate(values):
        if changes == "set" or (changes == "both" and number % 3):
            gauge.set(value)
        else:
            gauge.inc(value - previous)
        clock._passed += (1 + value) * 1000
        previous = value
    bus.step(0)
    mean = np.average(values, weights=np.add(values, 1))
    assert list(events[0].data.values()) == pytest.approx([values[-1], 0, 8, mean], rel=1e-9)


def test_counts_from_many_threads_are_exact(bus):
    bus.configure(window_size=0.002)
    counter, gauge = bus.counter("c"), bus.gauge("g")

    def work():
        for _ in range(10_000):
            counter.inc()
            gauge.inc(2)
            gauge.dec()

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (counter.value, gauge.value) == (40_000, 40_000)
    gauge.close()


def test_a_gauge_is_reported_from_its_first_value_until_it_is_closed(bus, events, clock):
    gauge = bus.gauge("g")
    clock.advance(15)
    assert (gauge.value, events) == (0, [])
    gauge.set(7)
    clock.advance(1)
    gauge.close()
    clock.advance(100)
    assert [each.data["g.min"] for each in events] == [7]
    assert (gauge.value, series(bus, "g")) == (7, None)


def test_a_polled_gauge_is_read_off_the_callers_thread_until_it_is_closed(bus, events, clock):
    items, threads = [1, 2], []
    gauge = bus.gauge("queue", lambda: (threads.append(threading.get_ident()), len(items))[1])
    clock.advance(5)
    items.clear()
    assert series(bus, "queue").value == 0
    clock.advance(5)
    assert events[0].data == {"queue.value": 0, "queue.min": 0, "queue.max": 2, "queue.mean": 1}
    gauge.close()
    calls = len(threads)
    clock.advance(5)
    bus.collect()
    assert len(threads) == calls
    assert threading.get_ident() not in threads


def test_a_gauge_is_polled_in_real_time_with_nobody_asking(bus):
    calls = threading.Semaphore(0)
    gauge = bus.gauge("g", lambda: calls.release() or 1)
    assert all(calls.acquire(timeout=60) for _ in range(3))
    gauge.close()


def test_a_function_that_raises_or_hangs_harms_no_other_and_is_reported(bus, caplog, monkeypatch):
    monkeypatch.setattr(polling, "PATIENCE", 0.2)
    resume = threading.Event()
    readers = {"hangs": lambda: resume.wait(100), "raises": lambda: 1 / 0, "works": lambda: 3}
    gauges = [bus.gauge(name, read) for name, read in readers.items()]
    while len(found := bus.collect()) < 3:
        pass
    assert {(each.name, *each.labels.values()) for each in found} == {
        ("works",),
        ("asyncmon.failed", "gauge 'hangs'"),
        ("asyncmon.failed", "gauge 'raises'"),
    }
    assert "gauge 'hangs' has not returned" in caplog.text
    assert "ZeroDivisionError" in caplog.text
    assert math.isnan(gauges[1].value)
    resume.set()
    while series(bus, "hangs") is None:
        pass
    for gauge in gauges:
        gauge.close()


USES = {
    "samples": lambda bus: bus.record("x", 1),
    "timer": lambda bus: bus.timer("x"),
    "counter": lambda bus: bus.counter("x", labels={"a": 1}),
    "gauge": lambda bus: bus.gauge("x"),
}


@pytest.mark.parametrize("first", USES)
@pytest.mark.parametrize("second", ["counter", "gauge"])
def test_a_counters_or_a_gauges_name_serves_nothing_else(bus, first, second):
    for one, other in [] if first == second else [(first, second), (second, first)]:
        bus = type(bus)()
        USES[one](bus)
        with pytest.raises(ValueError, match=f"'x' is already .*{one}.*{other}"):
            USES[other](bus)
    bus = type(bus)()
    USES[second](bus)
    with pytest.raises(ValueError, match=second):
        Stat("x", [SUM], 1, bus=bus)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda bus: bus.gauge("g", 5), TypeError, r"not 5; .*set\(value\)"),
        (lambda bus: bus.gauge("g", merge="avg"), ValueError, "not 'avg'"),
        (lambda bus: [bus.gauge("g", merge=each) for each in ("min", "sum")], ValueError, "min"),
        (lambda bus: bus.gauge("g").set("1"), TypeError, "real number, not '1'"),
        (lambda bus: bus.counter("c").inc(None), TypeError, "real number, not None"),
        (lambda bus: bus.record_many([1]), TypeError, r"must be a dict.*not \[1\]"),
        (lambda bus: bus.timed("t", 5), TypeError, "needs an iterable"),
        (lambda bus: bus.timer("t").stop(), RuntimeError, r"start\(\) it first"),
    ],
)
def test_bad_input_is_named(bus, call, error, message):
    with pytest.raises(error, match=message):
        call(bus)


def test_handles_are_found_again_by_name_and_after_pickling(bus):
    counter, gauge = bus.counter("c", labels={"a": 1}), bus.gauge("g", merge="max")
    assert bus.counter("c", labels={"a": "1"}) is pickle.loads(pickle.dumps(counter)) is counter
    assert bus.gauge("g") is pickle.loads(pickle.dumps(gauge)) is gauge


def test_labels_that_are_equal_but_read_differently_are_different_series(bus):
    for label in (1, True, 1.0, 1, np.array(1), np.int64(1)):
        bus.record("x", 1, labels={"a": label})
    counts = {each.labels["a"]: each.summary.count for each in bus.collect()}
    assert counts == {"1": 4, "True": 1, "1.0": 1}


def test_a_whole_number_of_any_type_is_a_step(bus, events):
    bus.step(np.array([7]))
    bus.emit("e")
    bus.emit("e", step=12.0)
    bus.step(8.0)
    bus.emit("e", step=0.5)
    assert [each.step for each in events] == [7, 12, 8]


def test_record_many_takes_a_trainers_dict_and_ends_the_step(bus, events, caplog):
    bus.configure(window_size="step")
    for step in range(2):
        logs = {"loss": 0.5, "eval": {"f1": np.float32(1), 2: 3}, "many's note": "text", "l": [1]}
        bus.record_many(logs, labels={"run": 1}, step=step)
    assert [(each.stat, each.step, each.summary.last) for each in events] == [
        (name, step, value)
        for step in range(2)
        for name, value in (("loss", 0.5), ("eval/f1", 1), ("eval/2", 3))
    ]
    assert events[0].labels == {"run": "1"}
    assert sum("many's note" in message for message in caplog.messages) == 1


def test_record_many_loses_nothing_to_a_key_that_is_a_counters_name(bus):
    bus.counter("tokens")
    with pytest.raises(ValueError, match="counter"):
        bus.record_many({"tokens": 1, "loss": 2})
    assert series(bus, "loss").summary.sum == 2


def test_timed_times_each_wait_and_neither_the_body_nor_the_end(bus, clock):
    class Loader:
        dataset = "its own"

        def __len__(self):
            return 2

        def __iter__(self):
            clock.advance(4)  # its workers start
            return (clock.advance(1) or item for item in "ab")

    loader = bus.timed("data", Loader())
    for _ in range(2):
        assert [(item, clock.advance(100))[0] for item in loader] == ["a", "b"]
    summary = series(bus, "data").summary
    assert (summary.count, summary.sum, len(loader), loader.dataset) == (4, 12, 2, "its own")
    assert not isinstance(loader, AsyncIterable | Iterator)


def test_a_timed_iterator_is_an_iterator_without_a_length(bus):
    assert next(items := bus.timed("data", iter([5]))) == 5
    assert not isinstance(items, Sized)


@pytest.mark.anyio
async def test_timed_takes_an_async_iterable_and_counts_its_errors(bus, clock):
    async def source():
        clock.advance(1)
        yield "a"
        raise KeyError

    items = aiter(bus.timed("data", source()))
    assert await anext(items) == "a"
    with pytest.raises(KeyError):
        await anext(items)
    assert [item async for item in items] == []
    found = series(bus, "data")
    assert (found.summary.count, found.summary.sum, found.errors) == (2, 1, {"KeyError": 1})


def test_a_gauges_first_increment_counts_from_zero_in_its_own_window_only(bus, events, clock):
    gauge = bus.gauge("g")
    clock.advance(1005)
    gauge.inc(10)
    clock.advance(5)
    assert (events[0].data["g.mean"], events[0].summary.weight) == (5, 10)


def test_in_real_time_too_a_closed_gauge_logs_no_further_window(bus, events):
    bus.configure(window_size="step")
    (gauge := bus.gauge("g")).set(5)
    gauge.close()
    bus.step(0)
    assert [each.step for each in events] == [None]


def test_a_counter_that_is_first_used_just_before_exit_has_the_whole_runs_rate(bus, events, clock):
    clock.advance(60)
    bus.counter("c").inc(6000)
    bus._router.close_windows()
    assert events[0].data["c.rate"] == 100


def test_values_are_exact_however_often_they_are_read(bus):
    counter, gauge = bus.counter("c"), bus.gauge("g")
    for number in range(1, 1500):
        counter.inc()
        gauge.inc()
        assert counter.value == gauge.value == number
    gauge.close()


def test_the_methods_of_handles_pickle_as_callbacks(bus):
    own = Stat("own", [SUM], 60, bus=bus)
    methods = own.add, bus.get_stat("named").add, bus.counter("c").inc, bus.gauge("g").set
    for method in pickle.loads(pickle.dumps(methods)):
        method(2)
    assert [each.summary.last for each in bus.collect()] == [2] * 4
