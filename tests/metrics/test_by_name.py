import pytest

from asyncmon import COUNT, MEAN, SUM, Stat
from asyncmon._metrics import registry


def by_labels(bus):
    return {tuple(each.labels.items()): each.summary for each in bus.collect()}


def test_records_and_timers_have_their_own_defaults(bus, events, clock):
    bus.record("r", 1)
    with bus.timer("t"):
        pass
    clock.advance(9.999)
    assert events == []
    clock.advance(0.001)
    keys = [sorted(key.partition(".")[2] for key in event.data) for event in events]
    assert keys[0] == ["count", "max", "mean", "min", "sum", "value"]
    assert keys[1] == ["count", "max", "mean", "p50", "p90", "p99", "sum"]
    assert [event.unit for event in events] == [None, "s"]


def test_labels_make_series_whatever_their_order(bus):
    bus.record("x", 1, labels={"a": 1, "b": 2})
    bus.record("x", 2, labels={"b": "2", "a": "1"})
    bus.record("x", 4, labels={})
    bus.record("x", 8)
    sums = {labels: summary.sum for labels, summary in by_labels(bus).items()}
    assert sums == {(("a", "1"), ("b", "2")): 3, (): 12}


def test_options_hold_for_all_labels_and_for_earlier_samples(bus, events):
    bus.record("x", 1, labels={"a": "1"})
    stat = bus.get_stat("x", aggregations=[SUM, COUNT], window_size="step")
    assert stat is bus.get_stat("x") is bus.get_stat("x", aggregations=[COUNT, SUM])
    bus.step(0)
    assert events[0].data == {"x.sum": 1, "x.count": 1}


def test_a_conflict_is_named_and_changes_nothing(bus, events, clock):
    bus.get_stat("x", window_size=5)
    with pytest.raises(ValueError, match=r"already has window_size=5.0 s, not 'step'"):
        bus.get_stat("x", aggregations=[MEAN], window_size="step")
    bus.get_stat("x", aggregations=[SUM]).add(1)
    clock.advance(5)
    assert events[0].data == {"x.sum": 1}


def test_configure_reaches_existing_stats_that_declare_no_window(bus, events, clock):
    bus.get_stat("declared", window_size=20).add(1)
    bus.record("free", 1)
    bus.configure(window_size="step")
    clock.advance(10)
    assert events == []
    bus.step(0)
    bus.record("free", 2)
    bus.configure(window_size=1)
    bus.step(1)
    clock.advance(1)
    assert [(event.stat, event.summary.sum) for event in events] == [("free", 1), ("free", 2)]


def test_collect_is_cumulative_and_closes_nothing(bus, events, clock):
    bus.record("x", 1)
    clock.advance(10)
    bus.record("x", 2)
    with bus.timer("t"):
        found = {each.name: each for each in bus.collect()}
    assert (found["x"].summary.sum, found["x"].timed, found["x"].in_flight) == (3, False, 0)
    assert (found["t"].summary.count, found["t"].timed, found["t"].in_flight) == (0, True, 1)
    assert (len(events), bus.get_stat("x").count) == (1, 1)


def test_a_total_outlives_its_stat(bus):
    for _ in range(3):
        Stat("x", [SUM], 60, bus=bus).add(1)
    assert by_labels(bus)[()].count == 3


def test_label_values_are_capped_and_the_overflow_is_counted(bus, caplog):
    for user in range(100_000):
        bus.record("per-user", 1, labels={"user": user})
    series = by_labels(bus)
    assert (len(series), series[(("overflow", "true"),)].count) == (2_001, 98_000)
    assert len(caplog.messages) == 1


def test_names_are_capped_and_the_overflow_is_counted(bus, monkeypatch):
    monkeypatch.setattr(registry, "MAX_NAMES", 10)
    for number in range(100):
        bus.record(f"name{number}", 1)
    counts = {each.name: each.summary.count for each in bus.collect()}
    assert (len(counts), counts["asyncmon.overflow"]) == (11, 90)
