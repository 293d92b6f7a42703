import json
import math
import os
import signal
import sys
import tracemalloc
from datetime import datetime, timedelta, timezone

import pytest
import structlog

import asyncmon as mon
from asyncmon._bus import core_of
from asyncmon.sinks import JsonlSink, read_events

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork, signals or limits")
OWN_KEYS = "asyncmon event time_ns utc_offset step context data exact stat level".split()  # noqa: SIM905
AWKWARD = [
    {},
    {"text": 'a\n"b"\\ \x1b[31m \x9b \u2028 損失 🎉', "ключ\n": True},
    {"loss": math.nan, "nested": [{"up": math.inf}, -math.inf], "said": "NaN", "none": None},
    {"name": "\udc80.txt", "\udc81": {"\udc82": 1}},
    {"rows": [{"a": 1}, {"asyncmon": 1}], "looks": "},{"},
    {"big": 2**200, "tiny": 5e-324, "zero": -0.0},
    dict.fromkeys(OWN_KEYS, "mine"),
    {"step": 7},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def write(path, batch):
    sink = JsonlSink(path)
    sink.handle_batch(batch)
    sink.close()


def strict_records(path):
    records = [json.loads(x, parse_constant=pytest.fail) for x in path.read_text().splitlines()]
    json.dumps(records, ensure_ascii=False).encode()  # no lone surrogate, not even escaped
    return records


def state(event):
    found = [event.name, event.time_ns, event.timestamp, event.step, event.context]
    found.append(sorted(event.data.items()))
    if isinstance(event, mon.StatEvent):
        found += [event.stat, event.labels, event.unit, event.aggregations, event.start_ns]
        found += [event.end_ns, event.rank, event.merged, event.slowest_rank]
        found.append(event.summary.to_dict())
    return repr(found)  # which tells True from 1, and finds NaN equal to NaN


def assert_round_trip(events, path):
    write(path, list(events))
    for event in events:  # alone, an ordinary event takes the fast path
        write(path, [event])
    assert [state(each) for each in read_events(path)] == [state(each) for each in events] * 2
    records = strict_records(path)
    assert records[: len(events)] == records[len(events) :]


def test_every_event_round_trips_through_strict_json(bus, events, path):
    bus.step(3)
    for number, data in enumerate(AWKWARD):
        with structlog.contextvars.bound_contextvars(event=number, bound=data):
            bus.emit(f'say "{number}"\n', **data)
    zone = timezone(timedelta(hours=-3, minutes=-30))
    bus.log_event(mon.Event("\udc80", datetime(1960, 1, 2, 3, 4, 5, 6, zone), {"a": 1}))
    assert_round_trip(events, path)


def test_every_window_round_trips_with_its_summary(path):
    samples = [[0.1], [-1, 0, 2.5], [math.nan], [1, math.inf], [1.7e308, 1.7e308]]
    summaries = [*map(mon.Summary.of, samples), mon.Summary.of([3], [0.5]), mon.Summary()]
    ranks = {"rank": 0, "merged": True, "slowest_rank": 2, "labels": {"a": "\n"}, "unit": "s"}
    windows = [
        mon.StatEvent("a.b", summary, mon.Aggregation, start_ns=1, end_ns=9, step=-1, **more)
        for summary in summaries
        for more in ({}, ranks)
    ]
    windows[0].data["note"] = "added by a handler"
    assert_round_trip(windows, path)


def test_events_of_one_batch_keep_their_own_contexts(bus, events, path):
    for value in (1, True, 1.0, 1):
        with structlog.contextvars.bound_contextvars(id=value):
            bus.emit("e")
    bus.emit("e")
    write(path, list(events))
    contexts = [each.context for each in read_events(path)]
    assert repr(contexts) == "[{'id': 1}, {'id': True}, {'id': 1.0}, {'id': 1}, {}]"


def test_a_value_that_python_cannot_print_does_not_fail_its_batch(path):
    huge, changed = mon.Event("huge", data={"n": 10**5000}), mon.Event("changed")
    changed.data["object"] = range(3)
    write(path, [huge, changed, mon.Event("plain")])
    data = [each.data for each in read_events(path)]
    assert data == [{"n": hex(10**5000)}, {"object": "range(0, 3)"}, {}]


def test_duckdb_and_pandas_see_fields_as_numeric_columns(bus, path):
    duckdb, pandas = pytest.importorskip("duckdb"), pytest.importorskip("pandas")
    with bus.register_event_handler(JsonlSink(path)):
        for loss in (1.5, math.nan, 2.5):
            bus.emit("batch", loss=loss, file="\udc80")
    assert duckdb.read_json(str(path)).aggregate("sum(loss)").fetchall() == [(4.0,)]
    assert pandas.read_json(path, lines=True)["loss"].sum() == 4.0


def test_rotation_keeps_order_and_the_size_limit(bus, path):
    with bus.register_event_handler(JsonlSink(path, max_bytes=300)):
        for n in range(50):
            bus.emit("e", n=n, pad="x" * 400 * (n == 20))
    assert [each.data["n"] for each in read_events(path, rotated=True)] == list(range(50))
    too_large = [each for each in path.parent.iterdir() if each.stat().st_size > 300]
    assert [len(strict_records(each)) for each in too_large] == [1]


def test_backups_keeps_the_newest_files(bus, path):
    with bus.register_event_handler(JsonlSink(path, max_bytes=1, backups=2)):
        for n in range(6):
            bus.emit("e", n=n)
    assert sorted(x.suffix for x in path.parent.iterdir()) == [".000004", ".000005", ".jsonl"]
    assert [each.data["n"] for each in read_events(path, rotated=True)] == [3, 4, 5]


def test_backups_leaves_a_dated_copy_alone(path):
    dated = path.with_name(f"{path.name}.20300101")
    dated.write_text("mine")
    sink = JsonlSink(path, max_bytes=1, backups=1)
    sink.handle_batch([*map(mon.Event, "0123")])
    sink.close()
    assert sorted(x.suffix for x in path.parent.iterdir()) == [".000003", ".20300101", ".jsonl"]


@posix
@pytest.mark.parametrize(("backups", "expected"), [(None, "012"), (2, "02")])
def test_rotation_during_a_read_leaves_no_silent_gap(path, caplog, backups, expected):
    sink = JsonlSink(path, max_bytes=1, backups=backups)
    sink.handle_batch([*map(mon.Event, "012")])
    reader = read_events(path, rotated=True)
    first = next(reader)
    sink.handle_batch([*map(mon.Event, "345")])
    sink.close()
    assert "".join(each.name for each in (first, *reader)) == expected
    assert ("run.jsonl.000002: skipped" in caplog.text) == bool(backups)


def test_the_log_says_what_its_bus_dropped(bus, path, paused):
    with bus.register_event_handler(JsonlSink(path)):
        with bus.register_event_handler(paused, capacity=1):
            bus.emit("taken")
            paused.entered.wait()
            for _ in range(4):
                bus.emit("e")
            paused.resume.set()
        assert bus.flush(None)
    drops = [each.data["count"] for each in read_events(path) if each.name == "asyncmon.dropped"]
    assert sum(drops) == 3


def test_a_deleted_file_is_started_again(bus, path):
    with bus.register_event_handler(JsonlSink(path)):
        bus.emit("before")
        assert bus.flush(None)
        path.unlink()
        bus.emit("after")
    assert [each.name for each in read_events(path)] == ["after"]


@posix
def test_forked_writers_share_a_rotating_log_and_lose_or_repeat_nothing(run_python, path):
    run_python("""
        import multiprocessing, asyncmon as mon
        from asyncmon.sinks import JsonlSink

        def work(who):
            for n in range(300):
                mon.emit("e", who=who, n=n)
                n % 13 or mon.flush(None)  # the last one too

        mon.register_event_handler(JsonlSink("run.jsonl", max_bytes=2000))
        work(0)
        children = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in (1, 2, 3)]
        for child in children: child.start()
        work(4)
        for child in children: child.join()
    """)  # noqa: E501
    found = [each.data for each in read_events(path, rotated=True)]
    for who in range(5):
        assert [each["n"] for each in found if each["who"] == who] == list(range(300))


@posix
def test_after_a_kill_flushed_events_are_read_and_the_next_run_appends_cleanly(
    run_python, bus, path, caplog
):
    done = run_python(
        """
        import os, asyncmon as mon
        from asyncmon.sinks import JsonlSink
        mon.register_event_handler(JsonlSink("run.jsonl"))
        for n in range(100): mon.emit("e", n=n)
        mon.flush(None)
        os.kill(os.getpid(), 9)
        """,
        check=False,
    )
    assert done.returncode == -signal.SIGKILL
    with path.open("ab") as file:
        file.write(b'{"asyncmon":1,"event":"' + b"long" * 50_000 + b"\xe6")
    assert len(list(read_events(path))) == 100
    assert "run.jsonl:101: skipped" in caplog.text
    with bus.register_event_handler(JsonlSink(path)):
        bus.emit("e", n=100)
    assert [each["n"] for each in strict_records(path)] == list(range(101))


@pytest.mark.parametrize("tail", [b"\0" * 50, b'{"asy' + b"\0" * 50])
def test_the_zeros_that_a_power_cut_leaves_are_removed(path, tail):
    write(path, [mon.Event("before")])
    path.write_bytes(path.read_bytes() + tail)
    write(path, [mon.Event("after")])
    assert [each.name for each in read_events(path)] == ["before", "after"]


@pytest.mark.parametrize("tail", ["notes", '{"asyncmon":1,"event":"whole","time_ns":1}'])
def test_a_last_line_that_is_not_torn_is_kept(path, tail):
    path.write_text(tail)
    write(path, [mon.Event("next")])
    first, second = path.read_text().splitlines()
    assert (first, json.loads(second)["event"]) == (tail, "next")


@posix
def test_a_full_disk_is_counted_and_reported_and_writing_resumes(run_python, path):
    done = run_python("""
        import resource, asyncmon as mon
        from asyncmon.sinks import JsonlSink
        handle = mon.register_event_handler(JsonlSink("run.jsonl"))
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for name, limit in [("before", usual[0]), ("lost", 80), ("after", usual[0])]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
            for _ in range(100 if name == "lost" else 1):
                mon.emit(name)
            mon.flush(None)
            mon.flush(None)
        print(handle.statistics().failed)
    """)
    assert "File too large" in done.stderr
    records = strict_records(path)
    assert [each["event"] for each in records if "handler" not in each] == ["before", "after"]
    told = sum(each["count"] for each in records if each["event"] == "asyncmon.failed")
    assert told == int(done.stdout) == 100


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("a.gz", {}, ValueError, "drop the '.gz'"),
        ("a", {"max_bytes": 0}, ValueError, "max_bytes must be 1 or more"),
        ("a", {"backups": 3}, ValueError, "give max_bytes"),
        ("", {}, OSError, "directory|denied"),
    ],
)
def test_bad_arguments_fail_at_the_call(tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        JsonlSink(tmp_path / name, **options)


def test_a_rotation_that_is_refused_loses_nothing_and_is_tried_again(tmp_path, monkeypatch, caplog):
    def refuse(source, target):
        raise PermissionError("another process has the file open")

    sink = JsonlSink(path := tmp_path / "run.jsonl", max_bytes=300)
    with monkeypatch.context() as patch:
        patch.setattr("os.rename", refuse)
        for n in range(50):
            sink.handle_batch([mon.Event("e", data={"n": n})])
    assert "grows until it can be rotated" in caplog.text
    while not (tmp_path / "run.jsonl.000001").exists():
        sink.handle_batch([mon.Event("e", data={"n": (n := n + 1)})])
    sink.close()
    assert [each.data["n"] for each in read_events(path, rotated=True)] == list(range(n + 1))


def test_large_events_are_written_in_bounded_pieces():
    events = [mon.Event("prompt", data={"text": "x" * 10**6})] * 100
    sink = JsonlSink(os.devnull)
    tracemalloc.start()
    sink.handle_batch(events)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sink.close()
    assert peak < 20 * 10**6


def test_a_subclass_that_overrides_handle_batch_gets_plain_events(bus, tmp_path):
    class OnlyLoss(JsonlSink):
        def handle_batch(self, events):
            super().handle_batch([each for each in events if each.stat == "loss"])

    bus.configure(window_size="step")
    with bus.register_event_handler(OnlyLoss(path := tmp_path / "run.jsonl")):
        bus.record_many({"loss": 1, "lr": 2}, step=0)
    assert [each.stat for each in read_events(path)] == ["loss"]


@pytest.mark.parametrize("samples", [[0.5], [0.0], [math.nan], [1, -2, 0, 7.5], [1e308] * 2])
def test_a_batch_of_windows_is_written_as_their_events_would_be(bus, tmp_path, samples):
    whole, one_by_one = tmp_path / "whole.jsonl", tmp_path / "one-by-one.jsonl"
    bus.register_event_handler(JsonlSink(whole), exclude="other")  # so it has a batch of its own
    bus.register_event_handler(JsonlSink(one_by_one), exclude="other", threaded=False)
    bus.get_stat("other", window_size="step").add(1)
    for name, chosen in (("all", list(mon.Aggregation)), ("plain", None)):
        options = {"aggregations": chosen, "window_size": "step", "unit": "\u2028"}
        bus.get_stat(name, labels={"a": "\udc80"}, **options).add_many(samples)
    bus.step(3)
    assert bus.flush(60)
    assert whole.read_bytes() == one_by_one.read_bytes()
    assert [each.stat for each in read_events(whole)] == ["all", "plain"]


@pytest.mark.parametrize("name", ["plain", "100% %d %b", "null", "\0", '"\u2028"', "\udc80"])
@pytest.mark.parametrize("step", [None, 3, 10**5000], ids=["no step", "a step", "a huge step"])
@pytest.mark.parametrize("window", ["step", 3600])
def test_one_sample_is_written_as_its_event_would_be(bus, tmp_path, name, step, window):
    whole, one_by_one = tmp_path / "whole.jsonl", tmp_path / "one-by-one.jsonl"
    bus.configure(window_size=window)
    core_of(bus).watch_blocks("test", "nesting")
    bus.get_stat("other").add(1)
    with (
        bus.register_event_handler(JsonlSink(whole), exclude="other"),
        bus.register_event_handler(JsonlSink(one_by_one), exclude="other", threaded=False),
    ):
        with bus.timer(name), bus.timer("inner"):
            bus.record("value", 1e-7, labels={"a": name})
            bus.get_stat("all", aggregations=set(mon.Aggregation) - {mon.Aggregation.RATE}).add(2)
        if step is not None:
            bus.step(step)
        core_of(bus).close_windows()
    assert whole.read_bytes() == one_by_one.read_bytes()
    assert whole.read_bytes().count(b"\n") == 4
