"""A sink that is unregistered gets the samples so far, or the user hears what it missed."""

import threading

import anyio
import pytest

from asyncmon._events import handle as handle_module
from asyncmon.sinks import JsonlSink, read_events


class Sink:
    def __init__(self):
        self.windows = []

    def handle_batch(self, events):
        self.windows += [(event.stat, event.summary.count) for event in events]


class AsyncSink(Sink):
    async def handle_batch(self, events):
        await anyio.sleep(0)
        super().handle_batch(events)


@pytest.mark.parametrize("window_size", [10, "step"])
def test_what_is_recorded_in_a_logs_block_reaches_the_file(bus, clock, tmp_path, window_size):
    bus.configure(window_size=window_size)
    with bus.register_event_handler(JsonlSink(tmp_path / "log.jsonl")):
        for value in range(100):
            bus.record("x", value)
    [window] = read_events(tmp_path / "log.jsonl")
    assert (window.summary.count, window.summary.sum) == (100, 4950)


@pytest.mark.anyio
@pytest.mark.parametrize(("kind", "threaded"), [(Sink, False), (Sink, True), (AsyncSink, False)])
async def test_leaving_an_async_block_gives_any_sink_the_open_windows(bus, clock, kind, threaded):
    async with bus.register_event_handler(sink := kind(), threaded=threaded):
        bus.record("x", 1)
        bus.record("x", 2)
    assert sink.windows == [("x", 2)]


def test_only_the_windows_that_it_hears_close_and_others_get_each_sample_once(bus, clock, events):
    with bus.register_event_handler(sink := Sink(), match="a/*", exclude="a/private"):
        for name in ("a/x", "a/private", "b"):
            bus.record(name, 1)
    assert sink.windows == [("a/x", 1)]
    assert [event.stat for event in events] == ["a/x"]
    bus.record("a/x", 1)
    clock.advance(10)
    assert sorted(event.stat for event in events) == ["a/private", "a/x", "a/x", "b"]
    assert sum(event.summary.count for event in events) == 4
    assert sum(series.summary.count for series in bus.collect()) == 4


def test_a_window_with_only_earlier_samples_stays_open(bus, clock):
    for name in ("earlier", "both", "nan", "refilled"):
        bus.record(name, 1)
    with bus.register_event_handler(sink := Sink()):
        bus.record("both", 1)
        bus.record("nan", float("nan"))
        bus.get_stat("refilled").close_window()
        bus.record("refilled", 1)
        bus.collect()
    assert sorted(sink.windows) == [("both", 2), ("nan", 1), ("refilled", 1), ("refilled", 1)]


def test_a_plain_function_closes_no_window(bus, clock, events):
    with bus.register_event_handler(lambda event: None, threaded=True):
        bus.record("x", 1)
    assert list(events) == []


def test_a_window_that_waits_behind_a_slow_handler_still_reaches_the_sink(bus, paused):
    bus.register_event_handler(paused, threaded=False)
    with bus.register_event_handler(sink := Sink()):
        for name in ("x", "y"):
            bus.record(name, 1)
            bus._router.close_windows(in_background=True)
            assert paused.entered.wait(60)
        threading.Timer(0.05, paused.resume.set).start()
    assert sink.windows == [("x", 1), ("y", 1)]


@pytest.fixture
def hung(paused, monkeypatch):
    monkeypatch.setattr(handle_module, "DRAIN_TIMEOUT", 0.01)
    return paused


def unhandled(dropped):
    return (
        f"so {dropped + 1} of {dropped + 1} events are not handled: {dropped} dropped, 0 failed, "
        "and 1 in a call that has not returned"
    )


@pytest.mark.parametrize("queued", [0, 299])
def test_giving_up_warns_once_with_the_whole_count(bus, hung, caplog, queued):
    with bus.register_event_handler(hung):
        for _ in range(1 + queued):
            bus.emit("e")
        assert hung.entered.wait(60)
    [warning] = caplog.records
    assert warning.getMessage().endswith(unhandled(queued))


@pytest.mark.anyio
async def test_giving_up_in_a_task_warns_with_the_whole_count_too(bus, hung, caplog):
    async with bus.register_event_handler(hung):
        bus.emit("e")
        bus.emit("e")
        assert hung.entered.wait(60)
    [warning] = caplog.records
    assert warning.getMessage().endswith(unhandled(1))


def test_a_sink_that_hangs_while_it_closes_is_reported(bus, hung, caplog):
    hung.close = lambda: hung.resume.wait(100)
    with bus.register_event_handler(hung):
        pass
    assert "flush() or close() had not returned" in caplog.text
