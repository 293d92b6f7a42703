import contextlib
import datetime as dt
import queue

import anyio
import pytest

from asyncmon import SUM, Stat
from asyncmon.testing import manual_clock


def test_advance_moves_timers_and_timestamps_and_logs_the_windows(bus, events, clock):
    bus.emit("before")
    with bus.timer("t"):
        clock.advance(dt.timedelta(seconds=3))
    clock.advance(7)
    bus.emit("after")
    assert events[1].summary.sum == 3
    assert [event.time_ns - events[0].time_ns for event in events] == [0, 10**10, 10**10]


def test_it_governs_what_began_before_it_and_hands_back_what_is_open(bus, events):
    stat = Stat("x", [SUM], 1e9, bus=bus)
    stat.add(1)
    with bus.timer("t") as across, manual_clock() as clock:
        clock.advance(1e9)
        assert [event.summary.sum for event in events] == [1]
        stat.add(2)
    assert 1e9 <= across.elapsed < 1e9 + 600
    assert (stat.count, len([event for event in events if event.stat == "x"])) == (1, 1)


def test_real_time_takes_over_again(bus):
    closed = queue.SimpleQueue()
    bus.register_event_handler(closed.put)
    stat = Stat("x", [SUM], 0.01, bus=bus)
    with manual_clock() as clock:
        clock.advance(10**6)
        stat.add(1)
    event = closed.get(timeout=60)
    assert 0 <= event.end_ns - event.start_ns <= 10**7
    with pytest.raises(RuntimeError, match="not in use"):
        clock.advance(1)


def test_clocks_nest(bus, clock):
    with bus.timer("t") as timer:
        with manual_clock() as inner:
            inner.advance(5)
        clock.advance(1)
    assert timer.elapsed == 6


@pytest.mark.parametrize(("seconds", "error"), [(-1, ValueError), ("1", TypeError)])
def test_bad_advances_are_named(clock, seconds, error):
    with pytest.raises(error, match=repr(seconds)):
        clock.advance(seconds)


@pytest.fixture(autouse=True, scope="module")
def _quick_freezing():
    """freezegun would import all of each lazy package that an earlier test has touched."""
    with contextlib.suppress(ImportError):
        import freezegun

        freezegun.configure(
            extend_ignore_list=["torch", "transformers", "plotly", "scipy", "sympy"]
        )


@pytest.mark.parametrize(
    ("library", "freezer"), [("freezegun", "freeze_time"), ("time_machine", "travel")]
)
def test_a_frozen_date_moves_timestamps_and_nothing_else(bus, events, library, freezer):
    freeze = getattr(pytest.importorskip(library), freezer)
    closed = queue.SimpleQueue()
    bus.register_event_handler(closed.put, match="x", threaded=True)
    stat = Stat("x", [SUM], 0.01, bus=bus)

    async def time_out():
        with pytest.raises(TimeoutError):
            await events.wait_for("never", timeout=0.001)

    with bus.timer("t") as entering, freeze(dt.datetime(2001, 6, 6, tzinfo=dt.UTC)):
        leaving = bus.timer("t").__enter__()
        stat.add(1)
        assert closed.get(timeout=60).timestamp.year == 2001
        bus.emit("e")
        assert bus.flush(60)
        anyio.run(time_out)
    leaving.__exit__(None, None, None)
    assert events.assert_logged("e").timestamp.year == 2001
    assert 0 < leaving.elapsed < 600
    assert 0 < entering.elapsed < 600


def test_being_imported_under_freezegun_does_no_harm(run_python):
    pytest.importorskip("freezegun")
    done = run_python("""
        import freezegun, numpy
        with freezegun.freeze_time("2001-06-06"):
            import asyncmon
        asyncmon.register_event_handler(lambda event: print(event.timestamp.year > 2001))
        with asyncmon.timer("t") as timer:
            asyncmon.emit("e")
        print(0 < timer.elapsed < 600)
    """)
    assert done.stdout.split() == ["True"] * 3


def test_freezegun_and_the_manual_clock_leave_each_other_working(bus, events):
    freezegun = pytest.importorskip("freezegun")
    with manual_clock() as clock:
        with freezegun.freeze_time("2001-06-06"):
            bus.emit("e")
        clock.advance(1)
        bus.emit("e")
    with freezegun.freeze_time("2001-06-06"):
        bus.emit("e")
    assert (events[1].time_ns - events[0].time_ns, events[2].timestamp.year) == (10**9, 2001)


@pytest.mark.anyio
async def test_as_a_decorator_it_holds_the_time_until_a_coroutine_ends(bus):
    @manual_clock()
    async def wait():
        with bus.timer("wait") as timer:
            await anyio.sleep(0.001)
        return timer.elapsed

    assert await wait() == 0
