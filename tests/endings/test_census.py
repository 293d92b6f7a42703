"""What the census remembers of a task from one look to the next."""

import asyncio
import threading

from asyncmon._runtime.loops import current_loop
from asyncmon._state.census import Census


def test_a_wait_for_that_was_first_seen_as_it_began_is_not_left_waiting_for_its_turn():
    census = Census()

    async def main():
        census.loops[threading.get_ident()] = current_loop()
        stop = asyncio.Event()
        waiting = asyncio.create_task(asyncio.wait_for(stop.wait(), 1000))
        await asyncio.sleep(0)  # on Python 3.11, the task inside `wait_for` is yet to begin
        census.look_at_tasks(0)
        await asyncio.sleep(0)
        positions = census.look_at_tasks(8)
        stop.set()
        await waiting
        return positions

    [timed] = [position for position in asyncio.run(main()) if position.is_timed]
    assert (timed.end, timed.still) == ("", 8)


def test_a_task_is_seen_where_the_librarys_task_that_it_awaits_has_gone_on_to():
    census = Census()

    async def main():
        census.loops[threading.get_ident()] = current_loop()
        first, second = asyncio.Event(), asyncio.Lock()
        library = {"__name__": "asyncio.library"}
        text = "async def fetch(first, second): await first.wait(); await second.acquire()"
        exec(compile(text, asyncio.__file__, "exec"), library)
        await second.acquire()

        async def user():
            await asyncio.create_task(library["fetch"](first, second))

        waiting = asyncio.create_task(user())
        await asyncio.sleep(0.01)
        census.look_at_tasks(0)
        first.set()
        await asyncio.sleep(0.01)
        positions = census.look_at_tasks(8)
        second.release()
        await waiting
        return positions

    [users] = [position for position in asyncio.run(main()) if position.lines[0].source]
    assert users.lines[-1].function == "acquire"
