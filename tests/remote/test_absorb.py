"""Processes as buses of one process. `test_real_actors.py` has real ones."""

import contextlib
import gc
import math
import os
import pickle
import random
import threading
import weakref

import numpy as np
import pytest

import asyncmon
from asyncmon._metrics.collecting import collect, gauge_values
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import Aggregate
from asyncmon._runtime.identity import pid_space
from asyncmon._runtime.jobs import JobQueue
from asyncmon.remote import Outbox, _outbox, _sequences, absorb
from asyncmon.remote._frame import Frame, Header, decode, encode
from asyncmon.remote._outbox import source_prefix
from asyncmon.remote._shared_dir.totals import merge_totals
from asyncmon.remote._table import merge, to_table


def totals_frame(registry):
    """What `collect()` gives now, as a frame."""
    header = Header(source_prefix(registry), 0, os.getpid(), pid_space())
    entries = []
    for series in collect(registry):
        labels, aggregations = tuple(series.labels.items()), series.aggregations or None
        info = SeriesInfo(series.name, labels, series.kind, series.unit, aggregations)
        entries.append((info, Aggregate(series.summary, series.errors)))
        if series.in_flight:
            header.in_flight.append((SeriesInfo(series.name, labels, "timer"), series.in_flight))
    header.gauges = gauge_values(registry)
    return Frame(header, to_table(entries))


@pytest.fixture
def actor():
    return asyncmon.Bus()


def totals(bus):
    return {(each.name, *each.labels.values()): each for each in bus.collect()}


def levels(bus):
    return {key: each.value for key, each in totals(bus).items() if each.kind == "gauge"}


def work(bus, seed):
    numbers = np.random.default_rng(seed)
    bus.get_stat("reward", unit="points").add_many(numbers.normal(size=300))
    bus.get_stat("loss").add_many(numbers.lognormal(size=50), numbers.random(50))
    bus.get_stat("length").add_many(numbers.integers(0, 4, 2000))
    bus.record("extreme", 1e300 if seed % 2 else -5e-324, labels={"file": "a\udc80"})
    bus.record("diverged", math.nan)
    bus.counter("tokens").inc(seed)


def assert_alike(got, wanted):
    assert got.keys() == wanted.keys()
    for key, series in wanted.items():
        theirs = got[key]
        assert (theirs.kind, theirs.unit, theirs.value) == (series.kind, series.unit, series.value)
        ours, summary = series.summary.to_dict(), theirs.summary.to_dict()
        for side in ("negative", "positive"):
            buckets, expected = summary.pop(side, {}), ours.pop(side, {})
            assert buckets.get("indexes") == expected.get("indexes")
            assert buckets.get("weights", []) == pytest.approx(expected.get("weights", []))
        assert summary == pytest.approx(ours, rel=1e-9), key


def test_the_result_is_what_one_process_would_have_computed(bus):
    alone = asyncmon.Bus()
    for seed in range(4):
        actor = asyncmon.Bus()
        actor.record("reward", 1000)  # before the outbox, so it is not sent
        outbox = Outbox(bus=actor)
        for _ in range(2):
            work(actor, seed), work(alone, seed)
            absorb(outbox.take(), bus=bus)
    assert_alike(totals(bus), totals(alone))


def test_merged_totals_are_what_one_process_would_have_computed():
    alone, frames = asyncmon.Bus(), []
    for seed in range(4):
        work(worker := asyncmon.Bus(), seed), work(alone, seed)
        worker.gauge("open").set(10**seed)
        frames.append(decode(encode(totals_frame(worker._registry))))
    alone.gauge("open").set(1100)
    ended = Frame(Header(), merge([frame.table for frame in frames[:2]]))
    merged = merge_totals(decode(encode(ended)).table, live=frames[2:])
    got, wanted = {(each.name, *each.labels.values()): each for each in merged}, totals(alone)
    assert got.pop(("open",)).value == wanted.pop(("open",)).value
    assert_alike(got, wanted)


def test_samples_join_the_open_window_with_their_labels_errors_and_paths(bus, events, actor):
    bus.configure(window_size="step")
    actor._registry.blocks.watch("test", "nesting")
    outbox = Outbox(bus=actor, match="roll*")
    actor.record("private", 1)
    with (
        contextlib.suppress(KeyError),
        actor.timer("act"),
        actor.timer("rollout", labels={"env": 1}),
    ):
        raise KeyError
    absorb(outbox.take(), labels={"actor": 7}, bus=bus)
    bus.step(3)
    [event] = events
    assert (event.step, event.kind, event.errors) == (3, "timer", {"KeyError": 1})
    assert event.labels == {"actor": "7", "env": "1"}
    assert [each.path for each in event._source.aggregate().paths] == [("act", "rollout")]
    assert totals(actor)["rollout", "1"].summary.count == 1, "the actor keeps its own"


def test_frames_count_once_in_any_order_and_the_newest_sets_the_gauges(bus, actor):
    outbox, frames = Outbox(bus=actor), []
    for number in range(40):
        actor.counter("tokens").inc(2**number)
        actor.gauge("depth").set(number)
        frames += [outbox.take()] * 2
    random.Random(0).shuffle(frames)
    threads = [
        threading.Thread(target=lambda: [absorb(each, bus=bus) for each in frames])
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (bus.counter("tokens").value, bus.gauge("depth").value) == (2**40 - 1, 39)


def test_a_take_that_another_overtakes_leaves_no_stale_gauge(bus, actor, monkeypatch):
    """As when an RPC's threads reply at once."""
    outbox = Outbox(bus=actor)

    def overtaken(entries):
        monkeypatch.undo()
        actor.gauge("busy").set(0)
        absorb(outbox.take(), bus=bus)
        return _outbox.to_table(entries)

    actor.gauge("busy").set(1)
    monkeypatch.setattr(_outbox, "to_table", overtaken)
    absorb(outbox.take(), bus=bus)
    assert bus.gauge("busy").value == 0


def test_lost_frames_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(_sequences, "MAX_GAPS", 3)
    seen = _sequences.SeenNumbers()
    assert all(map(seen.add, range(2, 100, 2)))
    assert [number for number in range(1, 99) if seen.add(number)] == [93, 95, 97]


@pytest.mark.parametrize(("rule", "both"), [("sum", 6), ("mean", 2), ("min", 1), ("max", 3)])
def test_gauges_join_by_their_rule_until_an_outbox_closes(bus, rule, both):
    bus.gauge("depth").set(2)
    outboxes = []
    for value in (1, 3):
        outboxes.append(Outbox(bus=(actor := asyncmon.Bus())))
        actor.gauge("depth", lambda value=value: value, merge=rule)
        absorb(outboxes[-1].take(), bus=bus)
    assert bus.gauge("depth").value == both
    for outbox in outboxes:
        outbox.close()
        absorb(outbox.take(), bus=bus)
    assert bus.gauge("depth").value == 2


def test_a_gauges_peak_between_two_frames_shows_in_the_window(bus, events, actor):
    bus.configure(window_size="step")
    outbox = Outbox(bus=actor)
    for value in (5, 100, 1, 3):
        actor.gauge("depth").set(value)
    absorb(outbox.take(), bus=bus)
    bus.step(0)
    assert [events[0].data[f"depth.{each}"] for each in ("min", "max", "value")] == [1, 100, 3]


def test_an_outbox_for_each_task_counts_the_process_once_and_leaves_nothing(
    bus, actor, monkeypatch
):
    monkeypatch.setattr(_outbox, "_cleanup", cleanup := JobQueue())
    for _ in range(3):
        outbox = Outbox(bus=actor)
        actor.gauge("models").set(1)
        actor.record("reward", 1)
        absorb(outbox.take(), bus=bus)
    assert (bus.gauge("models").value, totals(bus)["reward",].summary.count) == (1, 3)
    del outbox
    gc.collect()
    assert cleanup.wait(None)
    assert (actor._windows.totals.taps, actor._router.routes.targets) == (["cumulative"], ())


def test_a_closed_outbox_sends_the_rest_once(bus, actor):
    with Outbox(bus=actor) as outbox:
        actor.record("reward", 1)
    actor.record("reward", 10)
    absorb(outbox.take(), bus=bus), absorb(outbox.take(), bus=bus)
    assert totals(bus)["reward",].summary.sum == 1


def test_a_silent_process_on_another_machine_loses_its_levels_until_it_is_heard(bus, actor, clock):
    def absorb_from_afar():
        frame = decode(outbox.take())
        frame.header.pid_space = "another machine"
        absorb(encode(frame), bus=bus)

    outbox = Outbox(bus=actor)
    actor.gauge("depth").set(4)
    with actor.timer("rollout"):
        absorb_from_afar()
        clock.advance(59)
        assert (levels(bus), totals(bus)["rollout",].in_flight) == ({("depth",): 4}, 1)
        clock.advance(2)
        assert totals(bus) == {}
        absorb_from_afar()
        clock.advance(150)  # it is now known to send rarely
        assert levels(bus) == {("depth",): 4}


def test_a_stall_is_logged_here_with_its_process_context_and_redaction(bus, events, actor, clock):
    from structlog.contextvars import bound_contextvars

    bus.configure(redact="token")
    bus.step(8)
    outbox = Outbox(bus=actor)
    context = bound_contextvars(episode=3, token="secret")
    with context, asyncmon.watchdog(1, bus=actor), actor.timer("rollout"):
        clock.advance(2)
        data = outbox.take()
    for frame in (data, data, outbox.take()):
        absorb(frame, labels={"actor": 2}, bus=bus)
    stall, end = events
    assert (stall.name, stall.step, stall.data["labels"]) == ("asyncmon.stall", 8, {"actor": "2"})
    assert stall.context == {"episode": 3, "token": "[redacted]"}
    assert stall.data["file"] == __file__
    assert (end.name, end.data["id"]) == ("asyncmon.stall.end", stall.data["id"])


def test_reports_that_nobody_takes_are_bounded_and_counted(bus, events, actor, monkeypatch):
    monkeypatch.setattr(_outbox, "MAX_REPORTS", 2)
    outbox = Outbox(bus=actor)
    for _ in range(5):
        actor.emit("asyncmon.stall")
    absorb(outbox.take(), bus=bus)
    assert len(events) == 2
    assert totals(bus)["asyncmon.dropped", "remote.Outbox"].summary.count == 3


def test_a_frame_does_not_grow_with_the_samples(actor):
    outbox, sizes = Outbox(bus=actor), []
    for count in (1000, 100_000):
        for number in range(count):
            actor.record("reward", float(number % 3))
        sizes.append(len(outbox.take()))
    assert sizes[0] == sizes[1] < 1000


def test_a_name_of_another_kind_is_dropped_and_costs_no_other_series(bus, actor, caplog):
    bus.gauge("tokens").set(1)
    outbox = Outbox(bus=actor)
    actor.counter("tokens").inc()
    actor.record("reward", 1)
    absorb(outbox.take(), bus=bus)
    assert {name for name, *_ in totals(bus)} == {"tokens", "reward", "asyncmon.dropped"}
    assert "'tokens' is already of the kind 'gauge'" in caplog.text


def test_an_actor_that_runs_in_this_process_counts_once(bus):
    outbox = Outbox(bus=bus)
    bus.record("reward", 1)
    absorb(outbox.take(), bus=bus)
    assert totals(bus)["reward",].summary.count == 1


def test_data_that_is_not_bytes_is_explained(bus):
    with pytest.raises(TypeError, match=r"the bytes that Outbox.take\(\) returned, not 'text'"):
        absorb("text", bus=bus)


def test_pickling_an_outbox_is_explained(bus):
    with pytest.raises(TypeError, match="make it in the process that records"):
        pickle.dumps(Outbox(bus=bus))


def test_a_frame_that_no_outbox_made_is_refused(bus):
    with pytest.raises(ValueError, match="a frame of another kind"):
        absorb(encode(totals_frame(bus._registry)), bus=bus)


def test_a_bus_that_only_a_counter_keeps_alive_still_knows_its_frames():
    actor = asyncmon.Bus()
    with Outbox(bus=actor) as outbox:
        actor.counter("items").inc(7)
        frame = outbox.take()
    bus = asyncmon.Bus()
    counter = bus.counter("items")
    absorb(frame, bus=bus)
    pickled = pickle.dumps(bus)
    del bus
    gc.collect()
    absorb(frame, bus=pickle.loads(pickled))
    assert counter.value == 7


def test_a_bus_that_has_absorbed_goes_without_the_collector():
    with Outbox(bus=asyncmon.Bus()) as outbox:
        frame = outbox.take()
    bus = asyncmon.Bus()
    absorb(frame, bus=bus)
    registry = weakref.ref(bus._registry)
    del bus
    assert registry() is None
