import threading

import anyio
import pytest

from asyncmon._events import subscription

pytestmark = pytest.mark.anyio


async def test_a_subscription_hears_a_thread_in_order(bus):
    async with bus.subscribe("n") as events:
        producer = threading.Thread(target=lambda: [bus.emit("n", n=n) for n in range(1000)])
        producer.start()
        assert [(await events.receive()).data["n"] for _ in range(1000)] == list(range(1000))
        producer.join()


async def test_a_cancelled_receive_loses_nothing(bus):
    async def produce():
        for n in range(1000):
            await bus.aemit("n", n=n)

    seen, attempts = [], 0
    async with bus.subscribe(capacity=1000) as events, anyio.create_task_group() as tasks:
        tasks.start_soon(produce)
        while len(seen) < 1000:
            attempts += 1
            with anyio.move_on_after(attempts % 3 * 1e-5):
                seen.append((await events.receive()).data["n"])
    assert seen == list(range(1000))


async def test_polling_with_no_time_to_wait_gets_what_is_queued(bus, monkeypatch):
    # As if each poll came long after the one before.
    monkeypatch.setattr("asyncmon._events.delivery.mailbox._TIME_SLICE_NS", -1)
    seen = []
    async with bus.subscribe() as events:
        bus.emit("e")
        for _ in range(2):
            with anyio.CancelScope() as scope:
                scope.cancel()
                seen.append((await events.receive()).name)
    assert seen == ["e"]


async def test_leaving_ends_iteration_and_counts_the_unread(bus):
    async def drain(events):
        assert [event.name async for event in events] == ["a"]

    async with anyio.create_task_group() as tasks, bus.subscribe() as events:
        tasks.start_soon(drain, events)
        bus.emit("a")
        await anyio.wait_all_tasks_blocked()
        bus.emit("b")
        assert bus.flush()
    assert (events.statistics().delivered, events.statistics().dropped) == (1, 1)
    with pytest.raises(anyio.ClosedResourceError):
        await events.receive()


async def test_it_must_be_entered(bus):
    with pytest.raises(RuntimeError, match="async with subscribe"):
        await bus.subscribe().receive()


async def test_a_busy_subscriber_lets_other_tasks_run(bus):
    stop = anyio.Event()

    async def set_later():
        await anyio.lowlevel.checkpoint()
        stop.set()

    async with bus.subscribe() as events, anyio.create_task_group() as tasks:
        tasks.start_soon(set_later)
        while not stop.is_set():
            bus.emit("e")
            await events.receive()
    assert events.statistics().pending == 0


async def test_aemit_waits_for_every_kind_of_live_consumer(bus):
    on_thread, in_task, subscribed = [], [], []

    async def handler(event):
        await anyio.lowlevel.checkpoint()
        in_task.append(event)

    async def consume(events):
        while len(subscribed) < 200:
            subscribed.append(await events.receive())
            for _ in range(3):
                await anyio.lowlevel.checkpoint()

    async with (
        bus.running(),
        bus.register_event_handler(on_thread.append, threaded=True, capacity=1),
        bus.register_event_handler(handler, capacity=1),
        bus.subscribe(capacity=1) as events,
        anyio.create_task_group() as tasks,
    ):
        tasks.start_soon(consume, events)
        for n in range(200):
            await bus.aemit("n", n=n)
    for seen in (on_thread, in_task, subscribed):
        assert [event.data["n"] for event in seen] == list(range(200))


async def test_aemit_drops_where_nobody_else_would_make_room(bus, monkeypatch):
    monkeypatch.setattr(subscription, "_NEXT_RECEIVE_NS", 10**6)

    async def unhosted(event): ...

    with bus.register_event_handler(unhosted, capacity=1) as handle:
        async with bus.subscribe(capacity=1) as own, bus.subscribe(capacity=1) as orphaned:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(orphaned.receive)
                await bus.aemit("e")
            for _ in range(3):
                await bus.aemit("e")
            assert [each.statistics().dropped for each in (handle, own, orphaned)] == [3, 3, 2]


async def test_aemit_waits_for_a_consumer_that_receives_in_a_new_task_each_time(bus, monkeypatch):
    monkeypatch.setattr(subscription, "_NEXT_RECEIVE_NS", 60 * 10**9)

    async def consume(events):
        for _ in range(20):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(events.receive)
            for _ in range(5):
                await anyio.lowlevel.checkpoint()

    async with bus.subscribe(capacity=3) as events, anyio.create_task_group() as tasks:
        tasks.start_soon(consume, events)
        await anyio.wait_all_tasks_blocked()
        for _ in range(20):
            await bus.aemit("e")
    assert (events.statistics().delivered, events.statistics().dropped) == (20, 0)


async def test_aemit_gives_up_on_a_subscriber_that_never_receives(bus, monkeypatch):
    monkeypatch.setattr(subscription, "_FIRST_RECEIVE_NS", 10**6)
    async with bus.subscribe(capacity=1) as events, anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(bus.aemit, "e")
    assert events.statistics().accepted == 3


async def test_two_consumers_that_await_room_in_each_other_do_not_deadlock(bus):
    async def flood(inbox, other, ready):
        async with bus.subscribe(inbox, capacity=1) as events:
            ready.append(events)
            while len(ready) < 2:
                await anyio.lowlevel.checkpoint()
            for _ in range(5):
                await bus.aemit(other)

    ready = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(flood, "a", "b", ready)
        tasks.start_soon(flood, "b", "a", ready)
    assert sum(events.statistics().dropped for events in ready) >= 5
