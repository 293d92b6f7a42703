"""The event loop that another thread runs. Neither library tells, but that thread's stack does."""

import asyncio
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from asyncmon._probes import stacks
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop, Task, current_loop, task_is_done
from asyncmon._runtime.native import get_ident

# A child that was forked inside a loop has that loop on its stack, where it never runs again.
_parents_drivers: set[FrameType] = set()


def is_driver(frame: FrameType) -> bool:
    return stacks.drives_loop(frame) and frame not in _parents_drivers


def innermost_driver(frames: list[FrameType]) -> FrameType | None:
    return next(filter(is_driver, reversed(frames)), None)


def own_loop() -> Loop | None:
    """The calling thread's, unless that may be a parent's."""
    return None if _parents_drivers else current_loop()


def loop_in(frames: Iterable[FrameType], thread_id: int) -> Loop | None:
    """The one that goes round in a thread's frames."""
    for frame in filter(is_driver, frames):
        variables = frame.f_locals
        runner: Any = variables.get("runner")
        if (queue := getattr(runner, "entry_queue", None)) is not None:
            return Loop(
                queue, queue.run_sync_soon, thread_id, _weak(runner), _weak(runner.main_task)
            )
        loop_or_runner = variables.get("self")
        native = getattr(loop_or_runner, "_loop", loop_or_runner)
        if isinstance(native, asyncio.AbstractEventLoop) and native.is_running():
            task = variables.get("task")  # of `asyncio.run`
            return Loop(native, native.call_soon_threadsafe, thread_id, find_main_task=_weak(task))
    return None


def is_over(loop: Loop) -> bool:
    """Also if it runs again, with another main task."""
    task = loop.find_main_task()
    if task is None:
        is_asyncios = isinstance(loop.native, asyncio.AbstractEventLoop)
        return loop.is_paused() or not is_asyncios or isinstance(loop.find_main_task, weakref.ref)
    return loop.is_paused() or task_is_done(task)


def running_task(loop: Loop, driver: FrameType | None) -> Task | None:
    if isinstance(loop.native, asyncio.AbstractEventLoop):
        return asyncio.current_task(loop.native)
    if driver is None:
        return None
    task = driver.f_locals.get("task")  # the one that trio's driver stepped last
    coroutine = getattr(task, "coro", None)
    return task if getattr(coroutine, "cr_running", False) else None


def _weak(thing: object) -> Callable[[], Any]:
    return (lambda: None) if thing is None else weakref.ref(thing)


def _reset_in_child() -> None:
    _parents_drivers.update(filter(is_driver, stacks.thread_frames(get_ident())))


after_fork(Layer.FEATURES, _reset_in_child)
