"""no_leaks, and what a failure shows, through the context manager."""

import asyncio
import contextlib
import gc
import importlib
import inspect
import math
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from asyncmon import in_flight
from asyncmon.testing import guard
from asyncmon.testing._guards import leaks

pytestmark = pytest.mark.anyio


def began_here():
    return f"began at tests/testing/test_leaks.py:{inspect.currentframe().f_back.f_lineno}\n"


@contextlib.contextmanager
def leak_report():
    """Gives a list, which holds the failure's text afterwards."""
    text = []
    with pytest.raises(AssertionError) as failure:
        yield text
    text.append(str(failure.value))


@pytest.fixture(autouse=True)
def in_root(monkeypatch, pytestconfig):
    monkeypatch.chdir(pytestconfig.rootpath)


@pytest.fixture
def release():
    event = threading.Event()
    yield event
    event.set()


async def wait_for_ever():
    await anyio.sleep_forever()


async def fail():
    raise KeyError("lost")


async def test_tasks_that_are_left_are_named_once_a_line_with_where_they_wait():
    async with anyio.create_task_group() as tasks:
        with leak_report() as text:
            async with guard(no_leaks=True):
                for _ in range(3):
                    _, line = tasks.start_soon(wait_for_ever, name="poller"), began_here()
        tasks.cancel_scope.cancel()
    assert f"Task 'poller' (and 2 more like it) is still running. It {line}" in text[0]
    assert "in wait_for_ever\n    await anyio.sleep_forever()" in text[0]


async def test_what_was_running_before_is_no_leak_and_nor_is_what_that_starts(release, bus):
    go = anyio.Event()
    started = anyio.Event()

    async def server():
        await go.wait()
        tasks.start_soon(wait_for_ever)
        threading.Thread(target=release.wait).start()
        with bus.timer("serve"):
            started.set()
            await wait_for_ever()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(server)
        async with guard(no_leaks=True, bus=bus):
            go.set()
            await started.wait()
        tasks.cancel_scope.cancel()


async def test_a_task_that_is_cancelled_or_about_to_end_is_no_leak():
    async with anyio.create_task_group() as tasks, guard(no_leaks=True):
        tasks.start_soon(anyio.lowlevel.checkpoint)
    async with anyio.create_task_group() as tasks:
        with guard(no_leaks=True):
            tasks.start_soon(wait_for_ever)
            await anyio.wait_all_tasks_blocked()
            tasks.cancel_scope.cancel()


async def test_the_loops_own_workers_and_asyncmons_are_no_leak(bus):
    async def handler(event):
        pass

    async with bus.running(), contextlib.AsyncExitStack() as stack, guard(no_leaks=True):
        await stack.enter_async_context(bus.register_event_handler(handler))
        bus.register_event_handler(lambda event: None, threaded=True)
        bus.emit("e")
        await bus.aflush()
        await anyio.to_thread.run_sync(int)


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
class TestOnAsyncio:
    @pytest.fixture
    def run(self, library):
        factory = pytest.importorskip(library).new_event_loop
        with asyncio.Runner(loop_factory=factory) as runner:
            yield runner.run

    def test_a_task_is_seen_before_its_closing_loop_cancels_it(self, library):
        async def main():
            kept.extend([asyncio.ensure_future(wait_for_ever()), began_here()])
            kept.append(asyncio.Task(wait_for_ever(), name="direct"))

        kept = []
        with leak_report() as text, guard(no_leaks=True):
            pytest.importorskip(library).run(main())
        assert kept[1] in text[0]
        assert "Task 'direct' is still running" in text[0]

    def test_a_task_that_outlives_its_cancellation_is_a_leak(self, run):
        async def stubborn():
            with contextlib.suppress(asyncio.CancelledError):
                await wait_for_ever()
            await wait_for_ever()

        async def main(function):
            task = asyncio.create_task(function())
            await asyncio.sleep(0)
            task.cancel()
            return task

        with guard(no_leaks=True):
            run(main(wait_for_ever))
        with leak_report() as text, guard(no_leaks=True):
            run(main(stubborn))
        assert "was cancelled, but has not ended" in text[0]

    @pytest.mark.parametrize("is_kept", [False, True])
    def test_an_exception_that_nobody_retrieves_is_a_leak(self, run, is_kept, caplog):
        async def main():
            task, line = asyncio.create_task(fail()), began_here()
            await asyncio.wait([task])
            return line, task if is_kept else None

        with leak_report() as text, guard(no_leaks=True):
            line, _ = run(main())
            gc.collect(1)
        assert f"raised KeyError, which nobody retrieved. It {line}" in text[0]
        assert text[0].endswith("KeyError: 'lost'")
        del _
        gc.collect()
        assert caplog.text.count("Task exception was never retrieved") == 1

    @pytest.mark.parametrize("is_kept", [False, True])
    @pytest.mark.parametrize("maker", ["run_in_executor", "wrap_future", "shield", "create_future"])
    def test_so_is_a_plain_futures_and_the_loops_handler_hears_of_it(self, run, maker, is_kept):
        async def main():
            loop = asyncio.get_running_loop()
            loop.set_exception_handler(lambda _, context: heard.append(context["message"]))
            if maker == "run_in_executor":
                future, line = loop.run_in_executor(None, {}.pop, "lost"), began_here()
            elif maker == "wrap_future":
                future, line = asyncio.wrap_future(pool.submit({}.pop, "lost")), began_here()
            elif maker == "shield":
                future, line = asyncio.shield(fail()), began_here()
            else:
                future, line = loop.create_future(), began_here()
                future.set_exception(KeyError("lost"))
            await asyncio.wait([future])
            kept.extend([future] * is_kept)
            return line

        heard = []
        kept = []
        with ThreadPoolExecutor() as pool, leak_report() as text, guard(no_leaks=True):
            line = run(main())
            gc.collect(1)
        assert text[0].startswith(f"A future raised KeyError, which nobody retrieved. It {line}")
        kept.clear()
        gc.collect()
        assert heard == ["Future exception was never retrieved"]

    def test_debug_mode_still_tells_where_a_task_was_made(self, library):
        async def main():
            task = asyncio.get_running_loop().create_task(asyncio.sleep(0))
            await task
            return repr(task).rpartition("created at ")[2]

        run = pytest.importorskip(library).run
        bare = run(main(), debug=True)
        with guard(no_leaks=True):
            assert run(main(), debug=True) == bare

    def test_an_exception_in_a_gather_that_nobody_awaits_is_a_leak(self, run):
        async def main():
            gathered, line = asyncio.gather(asyncio.sleep(0), fail()), began_here()
            await asyncio.wait([gathered])
            return line

        with leak_report() as text, guard(no_leaks=True):
            line = run(main())
        assert f"raised KeyError, which nobody retrieved. It {line}" in text[0]

    def test_a_task_that_is_freed_while_it_waits_is_a_leak(self, run):
        async def forgotten():
            await asyncio.Future()

        async def main():
            asyncio.create_task(forgotten())  # noqa: RUF006
            await asyncio.sleep(0)
            gc.collect()

        with leak_report() as text, guard(no_leaks=True):
            run(main())
        assert "was garbage-collected before it ended" in text[0]

    def test_retrieved_exceptions_and_the_default_pool_are_none_and_no_task_is_kept(self, run):
        async def main():
            await asyncio.gather(fail(), fail(), return_exceptions=True)
            await asyncio.to_thread(int)
            await (task := asyncio.create_task(asyncio.sleep(0)))
            return weakref.ref(task)

        with guard(no_leaks=True):
            assert run(main())() is None


def test_a_task_on_another_threads_loop_gets_a_moment_to_end(
    anyio_backend_name, anyio_backend_options, monkeypatch
):
    async def sleep(seconds):
        with scope:
            await anyio.sleep(seconds)

    def start(seconds):
        nonlocal scope
        scope = anyio.CancelScope()
        if anyio_backend_name == "trio":
            return sys.modules["trio"].lowlevel.spawn_system_task(sleep, seconds)
        return asyncio.create_task(sleep(seconds))

    scope = None
    with start_blocking_portal(anyio_backend_name, anyio_backend_options) as portal:
        with leak_report() as text, guard(no_leaks=True):
            portal.call(lambda: [start(math.inf)])
        portal.call(scope.cancel)
        monkeypatch.setattr(leaks, "_THREAD_GRACE", 60)
        with guard(no_leaks=True):
            portal.call(lambda: [start(0.02)])
    assert "is still running" in text[0]


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="asyncio.run does not see such a task")
def test_a_task_factorys_own_kind_of_task_is_left_alone():
    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(lambda loop, coro, **options: asyncio.tasks._PyTask(coro, loop=loop))
        task = asyncio.create_task(asyncio.Event().wait())
        await asyncio.sleep(0)
        return task

    with guard(no_leaks=True):
        assert asyncio.run(main()).cancelled()


def test_a_trio_system_task_is_seen_before_the_run_cancels_it():
    trio = pytest.importorskip("trio")

    async def main():
        return trio.lowlevel.spawn_system_task(wait_for_ever), began_here()

    with leak_report() as text, guard(no_leaks=True):
        _, line = trio.run(main)
    assert line in text[0]


def test_a_thread_is_a_leak_unless_it_is_a_daemon_also_if_another_thread_started_it(release):
    def start():
        lines.append((threading.Thread(target=release.wait, name="left").start(), began_here())[1])

    lines = []
    with leak_report() as text, guard(no_leaks=True):
        threading.Thread(target=release.wait, name="daemon", daemon=True).start()
        (starter := threading.Thread(target=start)).start()
        starter.join()
    assert text[0].startswith(f"Thread 'left' is still running. It {lines[0]}")
    assert "daemon" not in text[0]


def test_a_pools_workers_belong_to_whoever_made_the_pool():
    with ThreadPoolExecutor() as older, guard(no_leaks=True):
        older.submit(int).result()
    with leak_report() as text, guard(no_leaks=True):
        pool, line = ThreadPoolExecutor(), began_here()
        pool.submit(int).result()
    pool.shutdown()
    assert line in text[0]


async def test_a_timed_block_that_is_left_open_is_a_leak_even_if_nothing_holds_it(bus):
    with bus.timer("older"), leak_report() as text, guard(no_leaks=True, bus=bus):
        _, line = bus.timer("query").start(), began_here()
        with bus.timer("ended"):
            pass
    assert text[0].startswith(f"The timed block 'query' has not ended. It {line}")
    assert text[0].count("timed block") == 1
    assert in_flight(bus=bus) == []


def test_a_leaked_tasks_block_is_seen_before_its_loop_closes_and_a_cancelled_ones_is_none(bus):
    async def query(name):
        with bus.timer(name):
            await wait_for_ever()

    async def main():
        with guard(no_leaks=True, bus=bus):
            cancelled = asyncio.create_task(query("cancelled"))
            await asyncio.sleep(0)
            cancelled.cancel()
        return asyncio.create_task(query("left"))

    with leak_report() as text, guard(no_leaks=True, bus=bus):
        asyncio.run(main())
    assert "The timed block 'left' has not ended" in text[0]
    assert "cancelled" not in text[0]


async def test_a_failure_keeps_its_exception_and_gains_what_was_waiting(bus):
    async def query():
        with bus.timer("db.query"):
            await wait_for_ever()

    async with anyio.create_task_group() as tasks:
        with pytest.raises(KeyError) as failure, guard(bus=bus):  # noqa: PT012
            tasks.start_soon(query, name="client")
            await anyio.wait_all_tasks_blocked()
            await fail()
        tasks.cancel_scope.cancel()
    (note,) = failure.value.__notes__
    assert "In flight: 'db.query'" in note
    assert f"begun at {__file__}:{query.__code__.co_firstlineno + 1}\n" in note
    assert "Task 'client' waits at:" in note


def test_nothing_stays_patched_after_a_guard():
    def functions():
        loop = asyncio.BaseEventLoop
        return [
            *(asyncio.Handle._run, loop.create_task, threading.Thread.start, [*gc.callbacks]),
            *(traceback.StackSummary.extract, importlib._bootstrap._ModuleLockManager.__enter__),
        ]

    before = functions()
    with guard(max_blocking=60, no_leaks=True):
        assert all(now != then for now, then in zip(functions(), before, strict=True))
    assert functions() == before
