"""What happens when more is logged than a handler can take."""

import asyncio
import errno
import sys

import anyio
import pytest

from asyncmon import Event, StatEvent
from asyncmon._events.delivery.mailbox import Mailbox


def start_paused(bus, paused, **options):
    bus.configure(window_size="step")
    handle = bus.register_event_handler(paused, **options)
    bus.emit("first")
    assert paused.entered.wait(60)
    return handle


def names(events):
    return [f"{e.stat}{e.step}" if isinstance(e, StatEvent) else e.name for e in events]


@pytest.mark.parametrize(
    ("overflow", "expected"),
    [
        ("drop_oldest", "first x0 x1 asyncmon.stall e2.7 e2.8 e2.9 x2 done"),
        ("drop_newest", "first e0.0 e0.1 e0.2 e0.3 x0 x1 asyncmon.stall x2"),
    ],
)
def test_windows_and_reports_outlive_a_flood_in_order(bus, paused, overflow, expected):
    handle = start_paused(bus, paused, capacity=4, overflow=overflow)
    for step in range(3):
        if step == 2:
            bus.emit("asyncmon.stall")
        for number in range(10):
            bus.emit(f"e{step}.{number}")
        bus.record("x", 1)
        bus.step(step)
    bus.emit("done")
    paused.resume.set()
    assert bus.flush(60)
    assert names(paused.seen) == expected.split()
    assert handle.statistics().dropped == 27


@pytest.mark.parametrize(("overflow", "steps"), [("drop_oldest", [8, 9]), ("drop_newest", [0, 1])])
def test_batches_of_windows_are_bounded_and_counted_in_events(bus, paused, overflow, steps):
    handle = start_paused(bus, paused, capacity=4, overflow=overflow)
    for step in range(10):
        bus.record_many({"a": 1, "b": 2, "c": 3}, step=step)
    counts = handle.statistics()
    assert (counts.accepted, counts.dropped, counts.pending) == (31, 24, 7)
    paused.resume.set()
    assert bus.flush(60)
    assert names(paused.seen[1:]) == [f"{name}{step}" for step in steps for name in "abc"]


def test_each_handler_gets_only_its_own_windows_of_a_batch(bus):
    bus.configure(window_size="step")
    seen = {"a": [], "[ab]": [], "c": []}
    for match, events in seen.items():
        bus.register_event_handler(events.append, match=match, threaded=match != "[ab]")
    bus.record_many({"a": 1, "b": 2, "c": 3, "d": 4}, step=0)
    assert bus.flush(60)
    assert list(map(names, seen.values())) == [["a0"], ["a0", "b0"], ["c0"]]


@pytest.mark.anyio
async def test_waiting_tasks_are_served_in_order_at_a_flat_cost(bus, monkeypatch):
    looks, seen, has_room = [], [], Mailbox.has_room
    monkeypatch.setattr(Mailbox, "has_room", lambda self: (looks.append(1), has_room(self))[1])
    arrived = []

    async def send(number):
        await anyio.lowlevel.checkpoint()
        arrived.append(number)
        await bus.aemit("e", number=number)

    async def handler(event):
        await anyio.lowlevel.checkpoint()
        seen.append(event.data["number"])

    bus.register_event_handler(handler, capacity=3)
    async with bus.running(60), anyio.create_task_group() as group:
        for number in range(500):
            group.start_soon(send, number)
    assert sorted(seen) == list(range(500))
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:  # trio shuffles its tasks
        assert seen == arrived
    assert len(looks) < 20 * 500


@pytest.mark.asyncio
async def test_tasks_that_wait_for_a_flush_take_no_thread_each(bus, paused):
    start_paused(bus, paused)
    before = len(sys._current_frames())
    flushes = [asyncio.create_task(bus.aflush(60)) for _ in range(200)]
    for _ in range(5):
        await asyncio.sleep(0)
    assert len(sys._current_frames()) <= before + 1
    assert not any(each.done() for each in flushes)
    paused.resume.set()
    assert all(await asyncio.gather(*flushes))


def test_a_flush_is_false_once_after_a_write_has_failed(bus):
    def full_disk(event):
        raise OSError(errno.ENOSPC, "No space left on device")

    handle = bus.register_event_handler(full_disk, match=["e", "asyncmon.failed"], threaded=True)
    for _ in range(7):
        bus.emit("e")
    assert not bus.flush(60)
    bus.unregister_event_handler(handle)
    bus.flush(60)
    assert bus.flush(60)
    assert handle.statistics().failed == 7  # and not the reports of that, which failed too
    assert [each.summary.count for each in bus.collect()] == [7]


def test_too_many_bytes_are_refused_and_text_that_fits_is_kept():
    with pytest.raises(ValueError, match="it has 10000000 bytes"):
        Event("e", data={"blob": b"\xff" * 10**7})
    assert Event("e", data={"text": "é".encode() * 2**20}).data["text"] == "é" * 2**20


@pytest.mark.asyncio
@pytest.mark.parametrize("name", ["bench.mine", "asyncmon.stall"])
async def test_aemit_drops_nothing_whatever_the_name(bus, name):
    async def handler(event):
        await asyncio.sleep(0)
        await asyncio.sleep(0)

    async with bus.running(60), bus.register_event_handler(handler, capacity=2) as handle:
        for _ in range(50):
            await bus.aemit(name)
    assert handle.statistics().delivered == 50
