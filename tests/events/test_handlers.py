"""Inline and threaded handlers, with no loop."""

import asyncio
import dataclasses
import logging
import queue
import threading
import time
from unittest import mock

import pytest

from asyncmon import Event
from asyncmon._events import handle as handle_module
from asyncmon._runtime.wakeup import Wakeup
from asyncmon.testing import capture


def counts(handle):
    """Accepted, delivered, dropped, failed and pending."""
    return dataclasses.astuple(handle.statistics())


@pytest.mark.parametrize(
    ("match", "heard"),
    [
        ("*", ["train/loss", "Train/x", "a[0]", "line\nbreak"]),
        ("train/*", ["train/loss"]),
        (["Train/?", "a[0]"], ["Train/x", "a[0]"]),
        ("bench.*", []),
        ("bench.call", ["bench.call"]),
    ],
)
def test_globs_choose_events_and_high_volume_ones_need_their_name(bus, match, heard):
    seen = []
    bus.register_event_handler(lambda event: seen.append(event.name), match=match)
    for name in ("train/loss", "Train/x", "a[0]", "line\nbreak", "bench.call", "asyncmon.span"):
        bus.emit(name)
    assert seen == heard


def test_a_handler_object_may_bring_its_own_match(bus):
    class Picky(list):
        match = "a"
        __call__ = list.append

    default, overridden = Picky(), Picky()
    bus.register_event_handler(default)
    bus.register_event_handler(overridden, match="b")
    bus.emit("a")
    bus.emit("b")
    assert ([e.name for e in default], [e.name for e in overridden]) == (["a"], ["b"])


def test_a_mock_is_a_plain_handler(bus):
    handler = mock.MagicMock()
    with bus.register_event_handler(handler, threaded=True):
        bus.emit("e")
    assert [call[0] for call in handler.mock_calls] == [""]


def test_buses_do_not_hear_each_other(bus, events):
    type(bus)().emit("e")
    assert events == []


def test_an_event_logged_by_a_handler_follows_the_current_one(bus):
    seen = []
    bus.register_event_handler(lambda event: bus.emit("second"), match="first")
    bus.register_event_handler(lambda event: seen.append(event.name))
    bus.emit("first")
    assert seen == ["first", "second"]


def test_a_handler_may_register_and_unregister(bus):
    seen = []

    def once(event):
        bus.unregister_event_handler(first)
        bus.unregister_event_handler(second)
        bus.register_event_handler(seen.append)

    first = bus.register_event_handler(once)
    second = bus.register_event_handler(pytest.fail)
    bus.emit("a")
    bus.emit("b")
    assert [event.name for event in seen] == ["b"]
    assert (counts(first), counts(second)) == ((1, 1, 0, 0, 0), (0, 0, 0, 0, 0))


@pytest.mark.parametrize("threaded", [False, True])
def test_an_echo_is_capped_and_counted(bus, caplog, threaded):
    handle = bus.register_event_handler(lambda event: bus.emit("e"), threaded=threaded)
    bus.emit("e")
    while handle.statistics().pending:
        bus.flush(60)
    assert bus.flush(60)
    accepted, delivered, dropped, _, _ = counts(handle)
    assert (dropped, accepted) == (1, delivered + 1)
    assert 100 <= delivered <= 101
    assert "in answer to their own" in caplog.text


def test_a_flush_waits_for_the_report_of_a_failure(bus, paused):
    handle = bus.register_event_handler(lambda event: 1 / 0, threaded=True)
    bus._router.losses.on_failure.append(lambda owner, error: paused(error))
    bus.emit("e")
    assert paused.entered.wait(60)
    assert (handle.statistics().failed, bus.flush(0)) == (1, False)
    paused.resume.set()
    assert bus.flush(60)


def test_an_echo_that_doubles_is_capped(bus):
    handle = bus.register_event_handler(lambda event: (bus.emit("e"), bus.emit("e")))
    bus.emit("e")
    assert counts(handle) == (200_003, 100_001, 100_002, 0, 0)


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
def test_a_raising_handler_harms_nobody(bus, caplog, threaded, error):
    seen, later = [], []

    def flaky(event):
        if event.data["n"] == 2:
            raise error("two")
        seen.append(event.data["n"])

    handle = bus.register_event_handler(flaky, threaded=threaded)
    bus.register_event_handler(later.append)
    for n in range(1, 6):
        bus.emit("e", n=n)
    assert bus.flush(60)
    assert (seen, len(later), counts(handle)) == ([1, 3, 4, 5], 5, (5, 4, 0, 1, 0))
    assert [(record.name, record.exc_info[0]) for record in caplog.records] == [("asyncmon", error)]


def test_ctrl_c_in_a_handler_reaches_the_caller_and_the_bus_goes_on(bus, events):
    handle = bus.register_event_handler(mock.Mock(side_effect=[KeyboardInterrupt, None]))
    with pytest.raises(KeyboardInterrupt):
        bus.emit("a")
    bus.emit("b")
    assert (len(events), counts(handle)) == (2, (2, 1, 0, 1, 0))


def test_failures_are_reported_at_a_limited_rate_and_then_in_total(bus, caplog):
    with bus.register_event_handler(lambda event: 1 / 0):
        for _ in range(1000):
            bus.emit("e")
    assert len(caplog.messages) < 10
    assert "1000 failed of 1000 events" in caplog.messages[-1]


@pytest.mark.parametrize("threaded", [False, True])
def test_a_failure_that_is_logged_back_into_the_bus_dies_out(bus, threaded):
    class Forward(logging.Handler):
        def emit(self, record):
            bus.emit("log", message=record.getMessage())

    forward = Forward()
    logging.getLogger("asyncmon").addHandler(forward)
    try:
        with bus.register_event_handler(lambda event: 1 / 0, threaded=threaded) as handle:
            bus.emit("e")
            assert bus.flush(60)
    finally:
        logging.getLogger("asyncmon").removeHandler(forward)
    assert counts(handle) == (2, 0, 0, 2, 0)


@pytest.mark.parametrize(
    ("overflow", "kept"), [("drop_oldest", [0, 8, 9, 10]), ("drop_newest", [0, 1, 2, 3])]
)
def test_a_full_mailbox_drops_counts_and_reports(bus, paused, caplog, overflow, kept):
    handle = bus.register_event_handler(paused, capacity=3, overflow=overflow)
    bus.emit("e", n=0)
    assert paused.entered.wait(60)
    for n in range(1, 11):
        bus.emit("e", n=n)
    assert counts(handle) == (11, 0, 7, 0, 4)
    assert not bus.flush(0.01)
    paused.resume.set()
    assert bus.flush(60)
    assert [event.data["n"] for event in paused.seen] == kept
    assert "capacity=3" in caplog.text
    assert [(each.name, each.summary.count) for each in bus.collect()] == [("asyncmon.dropped", 7)]


def test_losses_are_logged_for_those_who_name_them(bus, events):
    bus.register_event_handler(mock.Mock(side_effect=KeyError), match="e")
    with capture("asyncmon.failed", bus=bus) as losses:
        for count in (3, 0, 2):
            for _ in range(count):
                bus.emit("e")
            bus.flush()
    assert [each.data for each in losses] == [{"handler": "Mock", "count": n} for n in (3, 2)]
    assert {event.name for event in events} == {"e"}


def test_a_handler_that_names_them_hears_of_its_own_drops_once_it_catches_up(bus, paused):
    heard = queue.SimpleQueue()

    def handler(event):
        paused(event)
        heard.put(event.data.get("count"))

    bus.register_event_handler(handler, match=["e", "asyncmon.dropped"], threaded=True, capacity=1)
    bus.emit("e")
    assert paused.entered.wait(60)
    for _ in range(5):
        bus.emit("e")
    paused.resume.set()
    assert [heard.get(timeout=60) for _ in range(3)] == [None, None, 4]


def test_the_protocol_is_called_on_the_handlers_thread_and_close_once(bus):
    class Sink:
        threaded = True

        def __init__(self):
            self.calls, self.threads = [], set()

        def note(self, what):
            self.calls.append(what)
            self.threads.add(threading.get_ident())

        def handle_batch(self, events):
            for event in events:
                self.note(event.name)

        def flush(self):
            self.note("flush")

        def close(self):
            self.note("close")

    sink = Sink()
    with bus.register_event_handler(sink) as handle:
        bus.emit("a")
        assert bus.flush(60)
        bus.emit("b")
    bus.unregister_event_handler(handle)
    assert sink.calls == ["a", "flush", "b", "flush", "close"]
    assert len(sink.threads) == 1
    assert threading.get_ident() not in sink.threads


@pytest.mark.parametrize("threaded", [False, True])
def test_flush_is_false_when_the_handlers_own_flush_fails(bus, threaded):
    class Full(list):
        __call__ = list.append

        def flush(self):
            raise OSError("disk full")

    with bus.register_event_handler(Full(), threaded=threaded):
        bus.emit("e")
        assert not bus.flush(60)


def test_flush_does_not_wait_for_events_logged_after_it(bus):
    stop = threading.Event()

    def keep_logging(event):
        if not stop.is_set():
            producer = threading.Thread(target=bus.emit, args=("e",))
            producer.start()
            producer.join()

    with bus.register_event_handler(keep_logging, threaded=True):
        bus.emit("e")
        assert bus.flush(60)
        stop.set()


def test_flush_and_unregister_from_the_handlers_own_thread_do_not_wait(bus):
    flushed, logged, done = [], threading.Event(), threading.Event()

    def handler(event):
        assert logged.wait(60)
        flushed.append(bus.flush(timeout=None))
        bus.unregister_event_handler(handle)
        done.set()

    handle = bus.register_event_handler(handler, threaded=True)
    bus.emit("a")
    bus.emit("b")
    logged.set()
    assert done.wait(60)
    assert (flushed, handle.statistics().dropped) == ([False], 1)


def test_unregistering_a_stuck_handler_counts_the_rest_as_dropped(bus, paused, monkeypatch):
    monkeypatch.setattr(handle_module, "DRAIN_TIMEOUT", 0.01)
    handle = bus.register_event_handler(paused)
    for _ in range(5):
        bus.emit("e")
    assert paused.entered.wait(60)
    bus.unregister_event_handler(handle)
    bus.emit("late")
    assert counts(handle) == (5, 0, 4, 0, 1)


def test_unregistering_waits_for_an_inline_call_on_another_thread(bus, paused):
    handle = bus.register_event_handler(paused, threaded=False)
    logger = threading.Thread(target=bus.log_event, args=(Event("e"),))
    logger.start()
    assert paused.entered.wait(60)
    threading.Timer(0.05, paused.resume.set).start()
    bus.unregister_event_handler(handle)
    assert len(paused.seen) == 1
    logger.join()


def test_a_threaded_handler_that_returns_a_coroutine_fails_clearly(bus, caplog):
    with bus.register_event_handler(lambda event: asyncio.sleep(0), threaded=True) as handle:
        bus.emit("e")
    assert handle.statistics().failed == 1
    assert "no task is there to await it" in caplog.text


def test_an_explicit_star_overrides_a_handlers_own_match(bus):
    handler = mock.Mock(match="a")
    bus.register_event_handler(handler, match="*")
    bus.emit("b")
    assert handler.call_count == 1


def test_two_threaded_handlers_that_flush_do_not_wait_for_each_other(bus):
    both_inside, results = threading.Barrier(2), queue.SimpleQueue()

    def handler(event):
        both_inside.wait(60)
        results.put(bus.flush(timeout=None))

    for _ in range(2):
        bus.register_event_handler(handler, threaded=True)
    bus.emit("e")
    assert [results.get(timeout=60) for _ in range(2)] == [False, False]


def test_a_second_unregister_waits_like_the_first(bus, paused):
    handle = bus.register_event_handler(paused)
    for _ in range(3):
        bus.emit("e")
    handle_module._stop(bus._router, handle._target)  # as far as the first has got
    threading.Timer(0.02, paused.resume.set).start()
    bus.unregister_event_handler(handle)
    assert len(paused.seen) == 3


def test_a_handler_may_forward_or_reuse_an_event(bus, events):
    other, reused = type(bus)(), Event("reused")
    bus.register_event_handler(other.log_event, match="e")

    def log_twice(event):
        for reused.data["n"] in (1, 2):
            bus.log_event(reused)

    bus.register_event_handler(log_twice, match="e")
    bus.step(5)
    bus.log_event(Event("e"))
    assert [(each.step, each.data.get("n")) for each in events] == [(5, None), (5, 1), (5, 2)]


def test_an_exit_in_the_middle_of_a_dispatch_loses_no_other_event(bus, events):
    def preempt(event):
        bus.emit("preempted")
        raise SystemExit

    bus.configure(window_size="step")
    bus.register_event_handler(preempt, match=["a", "c"])
    for name in "abc":
        bus.record(name, 1)
    with pytest.raises(SystemExit):
        bus.step(0)
    assert bus.flush()
    events.assert_order("a", "preempted", "b", "c", "preempted")


class BatchSizes:
    threaded = True

    def __init__(self):
        self.sizes = queue.SimpleQueue()

    def handle_batch(self, events):
        self.sizes.put(len(events))

    def assert_gets_nothing(self, handle):
        """Wait until its thread is asleep, which no call can then be on its way past."""
        while not handle._target.mailbox.changed.waiters:
            time.sleep(0.001)
        assert self.sizes.empty()


def refuse_to_start(*args):
    raise RuntimeError("can't start new thread")


def test_a_sink_that_got_no_thread_and_no_event_is_flushed_and_closed(bus, monkeypatch):
    calls = []

    class Sink(BatchSizes):
        def flush(self):
            calls.append("flush")

        def close(self):
            calls.append("close")

    with monkeypatch.context() as patch:
        patch.setattr("asyncmon._runtime.native.start_new_thread", refuse_to_start)
        handle = bus.register_event_handler(Sink())
    assert bus.flush()
    bus.unregister_event_handler(handle)
    assert calls == ["flush", "flush", "close"]


def test_events_wait_while_the_process_is_out_of_threads(bus, monkeypatch, caplog):
    seen = []
    with monkeypatch.context() as patch:
        patch.setattr("asyncmon._runtime.native.start_new_thread", refuse_to_start)
        handle = bus.register_event_handler(seen.append, threaded=True)
        bus.emit("early")
    assert handle.statistics().pending == 1
    assert "has no thread: can't start new thread" in caplog.text
    assert bus.flush()
    assert [event.name for event in seen] == ["early"]


@pytest.mark.parametrize(("ending", "size"), [("flush", 2), ("unregister", 2), ("burst", 3)])
def test_a_trickle_gathers_until_something_cannot_wait(bus, monkeypatch, ending, size):
    monkeypatch.setattr("asyncmon._events.delivery.mailbox._GATHER_SECONDS", 1000)
    handle = bus.register_event_handler(sink := BatchSizes(), capacity=64 * 3)
    bus.emit("first")
    assert sink.sizes.get(timeout=60) == 1
    for _ in range(2):
        bus.emit("e")
        sink.assert_gets_nothing(handle)
    if ending == "flush":
        assert bus.flush(60)
    elif ending == "unregister":
        bus.unregister_event_handler(handle)
    else:
        bus.emit("e")
    assert sink.sizes.get(timeout=60) == size


@pytest.mark.parametrize("comes", ["while gathering", "after gathering"])
def test_a_trickle_reaches_a_batch_handler_without_a_flush(bus, monkeypatch, comes):
    if comes == "after gathering":
        monkeypatch.setattr("asyncmon._events.delivery.mailbox._GATHER_SECONDS", 0)
    handle = bus.register_event_handler(sink := BatchSizes())
    for _ in range(3):
        bus.emit("e")
        assert sink.sizes.get(timeout=60) == 1
        sink.assert_gets_nothing(handle)


def test_gathering_takes_one_wake_up_and_ends_early_in_a_huge_mailbox(bus, monkeypatch):
    monkeypatch.setattr("asyncmon._events.delivery.mailbox._GATHER_SECONDS", 1000)
    handle = bus.register_event_handler(sink := BatchSizes(), capacity=10**9)
    bus.emit("first")
    assert sink.sizes.get(timeout=60) == 1
    sink.assert_gets_nothing(handle)
    notifiers, notify = [], Wakeup.notify
    monkeypatch.setattr(
        Wakeup, "notify", lambda self: (notifiers.append(threading.get_ident()), notify(self))
    )
    for _ in range(1023):
        bus.emit("e")
    assert threading.get_ident() not in notifiers
    bus.emit("e")
    assert sink.sizes.get(timeout=60) == 1024
