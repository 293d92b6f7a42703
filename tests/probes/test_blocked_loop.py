import contextlib
import ctypes
import queue
import sys
import threading
import time

import anyio
import pytest
from structlog.contextvars import bound_contextvars

from asyncmon._probes import loop_watch, stacks
from asyncmon.testing import capture, manual_clock
from asyncmon.training import watchdog

BLOCKED = "asyncmon.loop.blocked"


@pytest.fixture
def events(bus):
    with capture(f"{BLOCKED}*", bus=bus) as events:
        yield events


async def block_until_reported(bus):
    """Hold the loop until a report names this function. A slow start may be reported first."""
    reports = queue.SimpleQueue()
    with bus.register_event_handler(reports.put, match=BLOCKED):
        while True:
            with contextlib.suppress(queue.Empty):
                if "block_until_reported" in (report := reports.get(timeout=1)).data["stack"]:
                    return report
            await anyio.sleep(0.01)


@pytest.mark.anyio
async def test_the_code_that_holds_the_loop_is_caught_in_the_act(bus, events):
    async def learner():
        with bound_contextvars(batch=3):
            begin.set()
            line.append(sys._getframe().f_lineno + 1)
            release.acquire()

    def advance_then_release():
        begin.wait()
        while sys._current_frames()[loop_thread.ident].f_lineno not in line:
            begin.wait()
        clock.advance(2)
        clock.advance(3)
        release.release()

    begin = threading.Event()
    release = threading.Lock()
    line = []
    release.acquire()
    loop_thread = threading.current_thread()
    other = threading.Thread(target=advance_then_release)
    with manual_clock() as clock, watchdog(blocked_after=1, bus=bus):
        other.start()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(learner, name="learner")
        await events.wait_for(f"{BLOCKED}.end", timeout=None)
        other.join()
    blocked, end = events
    assert (blocked.data["file"], blocked.data["line"]) == (__file__, line[0])
    assert (blocked.data["task"], blocked.data["thread"]) == ("learner", loop_thread.name)
    assert blocked.data["stack"].endswith("release.acquire()")
    assert blocked.context == {"batch": 3}
    assert (end.data["id"], end.data["duration"]) == (blocked.data["id"], pytest.approx(5))
    assert events.summary("asyncmon.loop.lag").max == pytest.approx(5)


def test_a_loop_that_starts_inside_the_watchdog_is_found(bus, anyio_backend):
    name, options = (anyio_backend, {}) if isinstance(anyio_backend, str) else anyio_backend
    with watchdog(blocked_after=0.1, bus=bus):
        for _ in range(2):
            report = anyio.run(block_until_reported, bus, backend=name, backend_options=options)
            assert report.data["file"] == __file__
            assert report.data["age"] >= 0.1


@pytest.mark.anyio
@pytest.mark.skipif(
    sys.platform == "win32" or not getattr(sys, "_is_gil_enabled", lambda: True)(),
    reason="needs libc and the GIL",
)
async def test_a_call_that_keeps_the_gil_is_caught_as_it_returns(bus, events):
    sleep_with_the_gil = ctypes.PyDLL(None).usleep
    with watchdog(blocked_after=0.05, bus=bus):
        while not any(event.data.get("stack", "").endswith("(200_000)") for event in events):
            await anyio.sleep(0.01)
            sleep_with_the_gil(200_000)
            await bus.aflush()
    assert events.summary("asyncmon.loop.lag").max >= 0.05


@pytest.mark.anyio
async def test_advancing_a_manual_clock_does_not_block_a_free_loop(bus, events, monkeypatch):
    monkeypatch.setattr(loop_watch, "_REAL_CHANCE", 100)  # for a loaded machine
    with manual_clock() as clock, watchdog(blocked_after=0.1, bus=bus):
        clock.advance(60)
        await anyio.to_thread.run_sync(clock.advance, 60)
        clock.advance(60)
    assert not events
    assert events.summary("asyncmon.loop.lag").count == 0


@pytest.mark.anyio
async def test_loop_lag_is_a_stat_in_seconds(bus):
    with capture(bus=bus) as events, watchdog(stall_after=0.01, blocked_after=None, bus=bus):
        while not events.summary("asyncmon.loop.lag").count:
            await anyio.sleep(0.01)
        bus.get_stat("asyncmon.loop.lag").close_window()
        await bus.aflush()
    assert events[0].unit == "s"
    assert events[0].data["asyncmon.loop.lag.p99"] >= 0


def test_a_thread_without_a_loop_is_never_blocked(bus, events):
    with manual_clock() as clock, watchdog(blocked_after=1, bus=bus):
        other = threading.Thread(target=lambda: [clock.advance(5) for _ in range(3)])
        other.start()
        other.join()
    assert not events


@pytest.mark.skipif(not stacks.can_look_often(), reason="it reads other threads' frames")
def test_a_loop_on_another_thread_is_watched_too(bus, events):
    thread = threading.Thread(target=anyio.run, args=[block_until_reported, bus], name="other")
    with watchdog(None, 0.1, bus=bus):
        thread.start()
        thread.join()
    assert events[0].data["thread"] == "other"


@pytest.mark.anyio
async def test_many_short_callbacks_in_one_turn_are_no_block(bus, events):
    async def hold():
        time.sleep(0.002)

    with watchdog(None, 0.5, bus=bus):
        async with anyio.create_task_group() as group:
            for _ in range(500):
                group.start_soon(hold)
    assert not events
