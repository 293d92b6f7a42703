"""Ctrl-C at every point of the recording paths, in a program that then goes on."""

import gc
import itertools
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest

import asyncmon
from asyncmon import Bus, StatEvent, in_flight
from asyncmon._bus import core_of
from asyncmon._metrics.series.samples import MAX_LOOSE

LIBRARY = str(Path(asyncmon.__file__).parent)


@pytest.fixture(autouse=True)
def _free_buses():
    """A test makes hundreds, and a manual clock goes through all that are not yet collected."""
    yield
    gc.collect()
    gc.collect()  # the first has only run their finalizers


def interrupt_at(number, work):
    """Raise at that entry of a library function, or return from a built-in, as a signal can."""
    points = itertools.count()

    def profile(frame, event, argument):
        is_point = event in ("call", "c_return") and frame.f_code.co_filename.startswith(LIBRARY)
        if is_point and next(points) == number:
            raise KeyboardInterrupt

    gc.disable()  # a finalizer would swallow the interrupt
    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


def record(bus):
    bus.record("x", 1.0)
    bus.record("x", 1, weight=2, labels={"a": 1})


def time_blocks(bus):
    with bus.timer("outer"), bus.timer("inner"):
        pass


def count_and_set(bus):
    bus.counter("c").inc()
    bus.gauge("g").set(1.0)


def add_many(bus):
    bus.get_stat("x").add_many([1.0] * 100)


def step(bus):
    bus.step(0)


def close_window(bus):
    bus.get_stat("x").close_window()


def emit(bus):
    bus.emit("e", items=[1])
    bus.emit("e")


WORK = [record, time_blocks, count_and_set, add_many, step, close_window, emit]


class Job:
    def __init__(self, window_size):
        self.bus = bus = Bus()
        bus.configure(window_size=window_size)
        core_of(bus).watch_blocks("the job", "place", "nesting")
        self.seen = [[], [], []]
        self.handles = [  # the first gets batches, and the last each event after the inline one
            bus.register_event_handler(seen.append, threaded=threaded)
            for seen, threaded in zip(self.seen, (True, False, True), strict=True)
        ]

    def do_everything(self):
        for work in WORK:
            work(self.bus)

    def assert_nothing_is_lost(self):
        bus = self.bus
        bus._router.close_windows()
        assert bus.flush(60)
        assert in_flight(bus=bus) == []
        totals = Counter()
        for each in bus.collect():
            totals[each.name] += each.summary.count * (each.kind != "gauge")
        for seen, handle in zip(self.seen, self.handles, strict=True):
            logged = Counter()
            for event in seen:
                if isinstance(event, StatEvent) and event.kind != "gauge":
                    logged[event.stat] += event.summary.count
            counts = handle.statistics()
            assert (counts.pending, counts.dropped) == (0, 0)
            assert counts.failed <= (handle is self.handles[1])  # its call was what was interrupted
            assert +logged == +totals or (counts.failed and logged <= totals)
            bus.unregister_event_handler(handle)


@pytest.mark.parametrize("state", ["first use", "in use", "about to summarise"])
@pytest.mark.parametrize("work", WORK)
def test_an_interrupt_loses_no_other_sample_and_all_goes_on_working(work, state):
    for number in itertools.count():
        job = Job("step")
        if state != "first use":
            job.do_everything()
            for _ in range(MAX_LOOSE if state == "about to summarise" else 1):
                job.bus.record("x", 1.0)
            time_blocks(job.bus)
        was_interrupted = interrupt_at(number, lambda: work(job.bus))  # noqa: B023
        other_thread = threading.Thread(target=job.do_everything)  # it finds no lock held
        other_thread.start()
        other_thread.join()
        job.do_everything()
        job.assert_nothing_is_lost()
        if not was_interrupted:
            break
    assert number > 1


@pytest.mark.parametrize("is_overdue", [False, True])
def test_after_an_interrupt_time_windows_still_close_by_themselves(clock, is_overdue):
    for number in itertools.count():
        job = Job(1 if is_overdue else 10)
        if is_overdue:
            job.bus.record("x", 1.0)
            clock._passed += 10**9  # the next sample gets there before the scheduler
        was_interrupted = interrupt_at(number, lambda: job.bus.record("x", 1.0))  # noqa: B023
        job.bus.record("x", 5.0)
        clock.advance(10)
        assert job.seen[1][-1].summary.last == 5
        job.assert_nothing_is_lost()
        if not was_interrupted:
            break
    assert number > 10


def test_an_interrupt_as_a_background_thread_starts_does_not_stop_it_for_good(run_python):
    done = run_python("""
        import asyncmon as mon, queue
        from asyncmon._runtime import native
        start, windows = native.start_new_thread, queue.SimpleQueue()
        def interrupted(*args):
            native.start_new_thread = start
            raise KeyboardInterrupt
        mon.configure(window_size=0.01)
        mon.register_event_handler(windows.put)
        native.start_new_thread = interrupted
        try:
            mon.record("x", 1.0)
        except KeyboardInterrupt:
            mon.record("x", 2.0)
        print(windows.get(timeout=60).summary.last)
    """)
    assert done.stdout == "2.0\n"


def test_a_block_whose_end_was_interrupted_is_over_though_a_notebook_keeps_the_error(
    bus, monkeypatch
):
    def profile(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "__exit__":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught, bus.timer("t"):
        sys.setprofile(profile)
    monkeypatch.setattr(sys, "last_traceback", caught.tb, raising=False)
    assert in_flight(bus=bus) == []
