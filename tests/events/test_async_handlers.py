import asyncio
import functools
import threading
from unittest import mock

import anyio
import pytest
import trio

on_every_loop = pytest.mark.anyio


class Keeper:
    def __init__(self):
        self.names, self.threads = [], set()

    async def __call__(self, event):
        await anyio.lowlevel.checkpoint()
        self.names.append(event.name)
        self.threads.add(threading.get_ident())


async def never_ends(event):
    await anyio.sleep_forever()


@on_every_loop
@pytest.mark.parametrize(
    "wrap",
    [
        lambda keeper: keeper,
        lambda keeper: keeper.__call__,
        functools.partial,
        lambda keeper: functools.partial(Keeper.__call__, keeper),
        lambda keeper: lambda event: keeper(event),
        lambda keeper: mock.AsyncMock(side_effect=keeper.__call__),
    ],
    ids=["object", "method", "partial of object", "partial", "lambda", "mock"],
)
async def test_every_kind_of_async_callable_is_awaited_in_order(bus, wrap):
    keeper = Keeper()
    handle = bus.register_event_handler(wrap(keeper))
    async with bus.running():
        bus.emit("a")
        await anyio.to_thread.run_sync(bus.emit, "b")
        bus.emit("c")
    assert keeper.names == ["a", "b", "c"]
    assert (handle.statistics().accepted, handle.statistics().delivered) == (3, 3)


@on_every_loop
async def test_events_wait_for_a_host_and_aflush_is_one(bus):
    keeper = Keeper()
    bus.register_event_handler(keeper)
    bus.emit("a")
    await anyio.wait_all_tasks_blocked()
    assert not bus.flush(timeout=None)
    assert keeper.names == []
    assert await bus.aflush()
    assert keeper.names == ["a"]


@on_every_loop
async def test_flush_never_waits_for_its_own_loop_but_a_thread_may(bus):
    keeper = Keeper()
    bus.register_event_handler(keeper)
    async with bus.running():
        bus.emit("a")
        assert not bus.flush(timeout=None)
        assert await anyio.to_thread.run_sync(bus.flush, 60)
        assert keeper.names == ["a"]


@on_every_loop
async def test_a_handler_that_flushes_or_awaits_room_does_not_wait_for_itself(bus):
    results = []

    async def handler(event):
        if event.name == "first":
            results.append(await bus.aflush(timeout=None))
            for _ in range(3):
                await bus.aemit("more")

    handle = bus.register_event_handler(handler, capacity=1)
    async with bus.running():
        bus.emit("first")
    assert (results, handle.statistics().dropped, handle.statistics().delivered) == ([False], 2, 2)


@on_every_loop
async def test_an_error_passes_through_unwrapped_after_the_drain(bus):
    keeper = Keeper()
    bus.register_event_handler(keeper)

    async def fail():
        async with bus.running():
            bus.record("loss", 1.0)
            raise KeyError("body")

    with pytest.raises(KeyError, match="body"):
        await fail()
    assert keeper.names == ["torch.monitor.Stat"]


@on_every_loop
async def test_a_cancelled_block_still_drains(bus):
    keeper = Keeper()
    bus.register_event_handler(keeper)
    with anyio.CancelScope() as scope:
        async with bus.running():
            bus.emit("a")
            scope.cancel()
            await anyio.sleep_forever()
    assert (scope.cancelled_caught, keeper.names) == (True, ["a"])


@pytest.mark.asyncio
async def test_asyncios_own_cancellation_drains_and_leaves_no_task(bus):
    keeper, entered = Keeper(), asyncio.Event()
    bus.register_event_handler(keeper)

    async def main():
        async with bus.running():
            entered.set()
            await asyncio.Future()

    task = asyncio.create_task(main())
    await entered.wait()
    bus.emit("a")
    for other in asyncio.all_tasks() - {asyncio.current_task()}:  # as shutdown code does
        other.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert keeper.names == ["a"]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.asyncio
async def test_a_stray_cancelled_error_is_the_handlers_failure(bus):
    handle = bus.register_event_handler(mock.AsyncMock(side_effect=[asyncio.CancelledError, None]))
    async with bus.running():
        bus.emit("a")
        bus.emit("b")
    assert (handle.statistics().failed, handle.statistics().delivered) == (1, 1)


@on_every_loop
async def test_another_task_may_do_the_leaving(bus):
    keeper = Keeper()
    bus.register_event_handler(keeper)
    running, subscription = bus.running(), bus.subscribe()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(running.__aenter__)
        tasks.start_soon(subscription.__aenter__)
    bus.emit("a")
    assert (await subscription.receive()).name == "a"
    await subscription.__aexit__(None, None, None)
    await running.__aexit__(None, None, None)
    assert keeper.names == ["a"]


@on_every_loop
async def test_only_the_last_exit_closes_windows(bus, events, clock):
    async with bus.running():
        async with bus.running():
            bus.record("loss", 1.0)
        assert events == []
    events.assert_logged("loss")


@on_every_loop
async def test_a_stuck_handler_is_cancelled_at_the_drain_timeout(bus, caplog):
    handle = bus.register_event_handler(never_ends)
    async with bus.running(drain_timeout=0.01):
        bus.emit("a")
        bus.emit("b")
        await anyio.wait_all_tasks_blocked()
    assert (handle.statistics().dropped, handle.statistics().pending) == (1, 1)
    assert "2 events undelivered" in caplog.text
    bus.unregister_event_handler(handle)


@on_every_loop
async def test_the_drain_covers_what_handlers_log_meanwhile(bus):
    keeper = Keeper()

    async def relay(event):
        await bus.aemit("second")

    bus.register_event_handler(keeper, match="second")
    bus.register_event_handler(relay, match="first")
    async with bus.running():
        bus.emit("first")
    assert keeper.names == ["second"]


@on_every_loop
async def test_async_with_drains_and_closes_but_plain_unregistering_drops(bus):
    class Closing(Keeper):
        async def close(self):
            self.names.append("closed")

    drained, dropped = Closing(), Keeper()
    async with bus.register_event_handler(drained):
        with bus.register_event_handler(dropped) as handle:
            bus.emit("a")
    assert (drained.names, dropped.names, handle.statistics().dropped) == (["a", "closed"], [], 1)


@on_every_loop
async def test_async_with_drains_a_threaded_handler_without_blocking_the_loop(bus, paused):
    async def resume():
        await anyio.wait_all_tasks_blocked()
        paused.resume.set()

    async with anyio.create_task_group() as tasks, bus.register_event_handler(paused):
        bus.emit("a")
        tasks.start_soon(resume)
    assert len(paused.seen) == 1


@on_every_loop
async def test_async_with_drops_nothing_while_others_keep_logging(bus):
    async def keep_logging():
        while True:
            bus.emit("e")
            await anyio.lowlevel.checkpoint()

    async with anyio.create_task_group() as tasks:
        async with bus.register_event_handler(keeper := Keeper()) as handle:
            bus.emit("e")
            tasks.start_soon(keep_logging)
        tasks.cancel_scope.cancel()
    assert handle.statistics().accepted == len(keeper.names) > 0


@on_every_loop
async def test_an_async_batch_handler_gets_batches(bus):
    class Batcher(list):
        async def handle_batch(self, events):
            self.append(len(events))

    async with bus.register_event_handler(batcher := Batcher()):
        for _ in range(5):
            bus.emit("e")
    assert batcher == [5]


def test_one_handler_serves_loop_after_loop(bus, caplog, recwarn):
    keeper = Keeper()
    bus.register_event_handler(keeper)

    async def main(name):
        async with bus.running():
            bus.emit(name)

    asyncio.run(main("a"))
    bus.emit("between")
    asyncio.run(main("b"))
    trio.run(main, "c")
    assert (keeper.names, caplog.messages, recwarn.list) == (["a", "between", "b", "c"], [], [])


def test_a_loop_that_died_inside_running_is_replaced(bus):
    keeper = Keeper()
    bus.register_event_handler(keeper)
    asyncio.run(bus.running().__aenter__())
    bus.emit("a")
    assert asyncio.run(bus.aflush(60))
    assert keeper.names == ["a"]


@on_every_loop
async def test_a_handler_runs_on_the_loop_that_registered_it_or_else_the_oldest(bus):
    homeless, at_home = Keeper(), Keeper()
    await anyio.to_thread.run_sync(bus.register_event_handler, homeless)

    async def second_loop():
        bus.register_event_handler(at_home)
        async with bus.running():
            bus.emit("a")
        return threading.get_ident()

    async with bus.running():
        second_thread = await anyio.to_thread.run_sync(lambda: trio.run(second_loop))
        assert at_home.threads == {second_thread}
        bus.emit("b")
    assert homeless.threads == {threading.get_ident()}
    assert homeless.names == at_home.names == ["a", "b"]


@pytest.mark.asyncio
async def test_handlers_go_on_after_the_host_cancels_all_its_tasks(bus):
    handled = asyncio.Queue()
    bus.register_event_handler(handled.put)
    async with bus.running():
        await anyio.wait_all_tasks_blocked()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.wait(others)
        bus.emit("e")
        assert (await handled.get()).name == "e"


@pytest.mark.asyncio
async def test_a_chain_through_tasks_that_outlive_their_calls_is_not_capped(bus):
    done, jobs = asyncio.Event(), []

    async def job(n):
        await asyncio.sleep(0)
        bus.emit("done", n=n) if n < 300 else done.set()

    async def start_next(event):
        jobs.append(asyncio.create_task(job(event.data["n"] + 1)))

    bus.register_event_handler(start_next)
    async with bus.running():
        bus.emit("done", n=0)
        await done.wait()
    assert len(jobs) == 300
