import contextlib
import os
import socket
import sys
import threading
from datetime import timedelta
from types import SimpleNamespace

import anyio
import pytest
from structlog.contextvars import bound_contextvars

from asyncmon._runtime import suspensions
from asyncmon.testing import capture, manual_clock
from asyncmon.training import in_flight, watchdog


@pytest.fixture
def events(bus):
    with capture(["asyncmon.stall*", "asyncmon.loop.blocked*"], bus=bus) as events:
        yield events


def names(events):
    return [event.name for event in events]


def next_line():
    return sys._getframe(1).f_lineno + 1


class Hang:
    """Waits, two calls deep, until it is released."""

    def __init__(self):
        self.release = anyio.Event()

    async def wait(self):
        self.line = next_line()
        await self.release.wait()

    async def in_a_with(self, bus):
        with bound_contextvars(episode=7), bus.timer("rollout", labels={"env": "maze"}):
            await self.wait()

    async def in_an_async_with(self, bus):
        with bound_contextvars(episode=7):
            async with bus.timer("rollout", labels={"env": "maze"}):
                await self.wait()

    async def in_a_decorated_function(self, bus):
        with bound_contextvars(episode=7):
            await bus.timer("rollout", labels={"env": "maze"})(self.wait)()

    async def in_a_generator(self, bus):
        async def stream():
            yield await self.wait()

        with bound_contextvars(episode=7), bus.timer("rollout", labels={"env": "maze"}):
            async for _ in stream():
                pass


WAYS = ["in_a_with", "in_an_async_with", "in_a_decorated_function", "in_a_generator"]


@contextlib.asynccontextmanager
async def hanging(bus, way="in_a_with"):
    hang = Hang()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(getattr(hang, way), bus, name="actor")
        await anyio.wait_all_tasks_blocked()
        try:
            yield hang
        finally:
            hang.release.set()


@pytest.mark.anyio
@pytest.mark.parametrize("way", WAYS)
async def test_a_stall_names_its_timer_task_context_and_line(bus, clock, events, way):
    with watchdog(stall_after=30, bus=bus):
        async with hanging(bus, way) as hang:
            clock.advance(29)
            assert not events
            clock.advance(2)
    stall = events[0]
    assert stall.name == "asyncmon.stall"
    assert stall.context == {"episode": 7}
    assert stall.data["stack"].endswith("await self.release.wait()"), "no frames of the loop's"
    assert f"in {way}" in stall.data["stack"]
    assert stall.data == {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "rank": None,
        "id": stall.data["id"],
        "timer": "rollout",
        "labels": {"env": "maze"},
        "age": 31,
        "thread": threading.current_thread().name,
        "task": "actor",
        "file": __file__,
        "line": hang.line,
        "stack": stall.data["stack"],
    }


@pytest.mark.anyio
async def test_a_stall_is_reported_once_and_then_its_end(bus, clock, events):
    async with watchdog(stall_after=1, bus=bus), watchdog(stall_after=2, bus=bus):
        async with hanging(bus):
            for _ in range(5):
                clock.advance(10)
        clock.advance(10)
        stall, end = events
    assert names(events) == ["asyncmon.stall", "asyncmon.stall.end"]
    assert (end.data["id"], end.data["timer"]) == (stall.data["id"], "rollout")
    assert (end.data["duration"], end.context) == (50, {"episode": 7})


@pytest.mark.anyio
@pytest.mark.parametrize("way", WAYS)
async def test_in_flight_finds_waiting_tasks_without_a_watchdog(bus, clock, way):
    async with hanging(bus, way) as hang:
        clock.advance(3)
        [block] = in_flight(bus=bus)
    assert (block.timer, block.age, block.task) == ("rollout", 3, "actor")
    assert str(block) == (
        "'rollout' {'env': 'maze'} for 3.000 s in task 'actor' "
        f"at {__file__}:{hang.line} with {{'episode': 7}}"
    )
    assert in_flight(bus=bus) == []


@pytest.mark.anyio
async def test_a_block_that_began_before_the_watchdog_is_located(bus, clock, events):
    async with hanging(bus) as hang:
        with watchdog(stall_after=1, bus=bus):
            clock.advance(2)
    events.assert_logged("asyncmon.stall", task="actor", line=hang.line)


@pytest.mark.anyio
async def test_the_running_task_is_seen_at_its_own_line(bus):
    with watchdog(blocked_after=None, bus=bus), bus.timer("here"):
        line = next_line()
        [block] = in_flight(bus=bus)
    assert (block.file, block.line) == (__file__, line)


def test_a_stalled_thread_is_named_with_its_line(bus, clock, events):
    begun = threading.Event()
    held = threading.Lock()
    lines = []

    def load():
        with bus.timer("load"):
            lines.append(next_line())
            begun.set(), held.acquire()

    thread = threading.Thread(target=load, name="loader")
    with watchdog(stall_after=timedelta(minutes=1), bus=bus):
        with held:
            thread.start()
            begun.wait()
            clock.advance(60)
        thread.join()
    events.assert_logged("asyncmon.stall", thread="loader", task=None, line=lines[0])
    events.assert_logged("asyncmon.stall.end", duration=60)


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_package_installed_anywhere_is_passed_over_for_its_caller(bus, folder):
    library = eval(compile("lambda call, bus: call(bus=bus)", f"/other/{folder}/lib.py", "eval"))
    with watchdog(bus=bus), bus.timer("here"):
        line = next_line()
        [block] = library(in_flight, bus)
    assert (block.file, block.line) == (__file__, line)
    assert "lib.py" in block.stack


def test_unwatched_blocks_are_listed_oldest_first_with_what_is_known(bus, clock):
    bus.get_stat("inner")
    with bus.timer("outer"):
        clock.advance(1)
        with bus.timer("inner"):
            assert list(map(str, in_flight(bus=bus))) == [
                "'outer' for 1.000 s",
                "'inner' for 0.000 s",
            ]


def test_each_use_of_one_timer_is_judged_alone(bus, clock, events):
    timer = bus.timer("reused")
    with watchdog(stall_after=10, bus=bus):
        for seconds in (6, 6, 11, 12, 6):
            with timer:
                clock.advance(seconds)
    assert names(events) == ["asyncmon.stall", "asyncmon.stall.end"] * 2
    assert [event.data["duration"] for event in events[1::2]] == [11, 12]


def test_match_chooses_the_timers(bus, clock, events):
    with watchdog(stall_after=1, match="io/*", bus=bus), bus.timer("epoch"), bus.timer("io/read"):
        clock.advance(5)
    assert [event.data["timer"] for event in events] == ["io/read", "io/read"]


def test_nothing_is_reported_after_the_watchdog_has_ended(bus, clock, events):
    with bus.timer("long"):
        with watchdog(stall_after=1, bus=bus):
            pass
        clock.advance(5)
    assert not events


def test_a_change_of_clock_neither_ends_a_stall_nor_repeats_it(bus, events):
    with watchdog(stall_after=1000, bus=bus), bus.timer("long"):
        for _ in range(2):
            with manual_clock() as clock:
                clock.advance(2000)
        assert names(events) == ["asyncmon.stall"]
    bus.flush()
    assert events[1].data["duration"] >= 4000


def test_a_stuck_handler_does_not_blind_the_watchdog(bus):
    seen = []
    entered = threading.Event()
    release = threading.Event()

    def stuck(event):
        seen.append(event.data["timer"])
        entered.set()
        release.wait()

    waiting = bus._router.dispatcher
    handle = bus.register_event_handler(stuck, match="asyncmon.stall")
    with handle, watchdog(stall_after=0.01, bus=bus), bus.timer("first"):
        entered.wait()
        with bus.timer("second"):
            while waiting.backlog() < 2:
                release.wait(0.01)
        release.set()
        bus.flush(None)
    assert seen == ["first", "second"]


@pytest.mark.parametrize(
    ("value", "error"),
    [("5", TypeError), (True, TypeError), (0, ValueError), (float("nan"), ValueError)],
)
@pytest.mark.parametrize("option", ["stall_after", "blocked_after"])
def test_a_bad_limit_is_refused_by_name(option, value, error):
    with pytest.raises(error, match=option):
        watchdog(**{option: value})


def test_one_watchdog_cannot_be_entered_twice_at_once(bus):
    with watchdog(bus=bus) as dog, pytest.raises(RuntimeError, match="already"):
        dog.__enter__()


def test_a_stall_names_the_launchers_rank_without_a_merge(bus, events, clock, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with watchdog(1, bus=bus), bus.timer("all_reduce"):
        clock.advance(2)
    assert events[0].data["rank"] == 2


@pytest.fixture
def suspend(clock, monkeypatch):
    """Advances the manual clock as a suspension does the real one."""
    monkeypatch.setattr(suspensions, "_recent", [])
    library_clock = suspensions.clock
    as_if_real = SimpleNamespace(is_manual=lambda: False, real_ns=library_clock.real_ns)
    monkeypatch.setattr(suspensions, "clock", as_if_real)

    def suspend(seconds):
        start = library_clock.now_ns()
        suspensions._recent.append((start, start + seconds * 10**9))
        clock.advance(seconds)

    return suspend


def test_a_stalls_age_and_duration_leave_out_suspensions(bus, events, clock, suspend):
    with watchdog(5, bus=bus):
        with bus.timer("rollout") as timer:
            suspend(100)
            clock.advance(6)
            assert in_flight(bus=bus)[0].age == 106
            suspend(200)
            clock.advance(1)
        suspend(400)  # before the watchdog has seen the end
    began, ended = events
    assert (began.data["age"], ended.data["duration"], timer.elapsed) == (6, 7, 307)
