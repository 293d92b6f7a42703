"""A look from a thread that then sleeps does not keep a call's variables alive."""

import asyncio
import contextlib
import threading
import weakref

import pytest

from asyncmon._probes import stacks, tasks


class Variable:
    pass


@contextlib.contextmanager
def onlooker():
    """Gives a function that has a thread make a look, and then sleep until the block ends."""
    may_end = threading.Event()
    has_looked = threading.Lock()
    has_looked.acquire()
    threads = []

    def look_and_sleep(look):
        try:
            look()
        finally:
            threading.Timer(0.05, has_looked.release).start()
        may_end.wait()

    def have_look(look):
        threads.append(threading.Thread(target=look_and_sleep, args=[look]))
        threads[-1].start()
        has_looked.acquire()

    try:
        yield have_look
    finally:
        may_end.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize(
    "look", [stacks.thread_frames, lambda _: stacks.frames_of_other_threads(10)], ids=["one", "all"]
)
def test_of_a_thread(look):
    me = threading.get_ident()

    def call():
        variable = Variable()
        have_look(lambda: look(me))
        return weakref.ref(variable)

    with onlooker() as have_look:
        assert call()() is None


def test_of_a_waiting_task():
    me = threading.get_ident()

    async def wait():
        variable = Variable()
        await asyncio.sleep(0)
        return weakref.ref(variable)

    async def main():
        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        have_look(lambda: tasks.task_frames(task, me))
        return (await task)()

    with onlooker() as have_look:
        assert asyncio.run(main()) is None
