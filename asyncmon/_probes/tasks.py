"""Finding asyncio's and trio's tasks, and following what each of them awaits."""

import asyncio
import gc
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any

from asyncmon._probes import stacks, standstill
from asyncmon._runtime.loops import Task, current_loop, task_is_done
from asyncmon._runtime.native import get_ident

_Read = Callable[[Iterable[Any]], list[Any]]

# The attributes that hold its frame, and what it waits for.
_LINK_ATTRIBUTES: dict[type, tuple[str, str]] = {
    CoroutineType: ("cr_frame", "cr_await"),
    AsyncGeneratorType: ("ag_frame", "ag_await"),
    GeneratorType: ("gi_frame", "gi_yieldfrom"),
}
# These have no attribute that leads to the generator or coroutine which they drive.
_OPAQUE_LINKS = {
    "anext_awaitable",
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
}


def tasks_of_this_loop() -> Iterator[Task]:
    """The unfinished tasks of the loop that is calling, if one is."""
    loop = current_loop()
    if loop is None:
        return
    if isinstance(loop.native, asyncio.AbstractEventLoop):
        yield from asyncio.all_tasks(loop.native)
        return
    unvisited = [sys.modules["trio"].lowlevel.current_root_task()]
    while unvisited:
        task = unvisited.pop()
        yield task
        for nursery in task.child_nurseries:
            unvisited += nursery.child_tasks


def tasks_of_all_loops() -> list[Task]:
    """The tasks that can still run. It is slow: no library lists them, so it searches the heap."""
    trio = sys.modules.get("trio.lowlevel")
    classes = (asyncio.Task, trio.Task) if trio else (asyncio.Task,)
    # Not `isinstance`, which would wake a lazy proxy by asking for its `__class__`.
    tasks = [found for found in gc.get_objects() if issubclass(type(found), classes)]
    return [task for task in tasks if not (task_is_done(task) or _is_abandoned(task))]


def _is_abandoned(task: Task) -> bool:
    return isinstance(task, asyncio.Task) and task.get_loop().is_closed()


def coroutine_of(task: Task) -> Any:
    return task.get_coro() if hasattr(task, "get_coro") else task.coro


def context_of(task: Task) -> Context:
    """A copy of a task's context."""
    if hasattr(task, "get_context"):
        candidates = [task.get_context()]
    else:  # trio has an attribute, and asyncio has nothing before Python 3.12
        candidates = [getattr(task, "context", None), *gc.get_referents(task)]
    for candidate in candidates:
        if isinstance(candidate, Context):
            return candidate.copy()
    return Context()


def awaits(link: Any, read: _Read = list) -> Iterator[tuple[object, FrameType]]:
    """A suspended coroutine, what it awaits, and so on, each with its frame.

    If another thread may resume it, `read` is to be `standstill.read`.
    """
    while link is not None:
        if type(link).__name__ in _OPAQUE_LINKS:
            link = next(iter(gc.get_referents(link)), None)
            continue
        frame, awaited = _frame_and_awaited(link, read)
        if frame is None:  # a future, or something else without one
            return
        yield link, frame
        link = awaited


def _frame_and_awaited(link: object, read: _Read) -> list[Any]:
    if names := _LINK_ATTRIBUTES.get(type(link)):
        return read(map(getattr, itertools.repeat(link), names)) or [None, None]
    for frame_name, awaited_name in _LINK_ATTRIBUTES.values():  # Cython has types of its own
        if (frame := getattr(link, frame_name, None)) is not None:
            return [frame, getattr(link, awaited_name, None)]
    return [None, None]


def is_running(task: Task) -> bool:
    """Whether it is in the middle of a step, on any thread."""
    return bool(getattr(coroutine_of(task), "cr_running", False))


def task_frames(task: Task, thread_id: int) -> list[FrameType]:
    """Where a task waits or, if it is running on that thread, where it is. Outermost first."""
    coroutine = coroutine_of(task)
    is_own = thread_id == get_ident()
    read: _Read = list if is_own else standstill.read
    if getattr(coroutine, "cr_running", False):
        frames = stacks.thread_frames(thread_id)
        first, _ = _frame_and_awaited(coroutine, read)
        if first in frames:
            return frames[frames.index(first) :]
    frames = [frame for _, frame in awaits(coroutine, read)]
    return frames if is_own else standstill.copies_of(frames)


def stack_of(task: Task) -> stacks.Stack:
    """Where a task waits or, if it is running on any thread, where it is."""
    threads = threading.enumerate() if is_running(task) else [threading.current_thread()]
    candidates = (task_frames(task, thread.ident or 0) for thread in threads)
    frames = max(candidates, key=len)  # only its own thread shows what it has called
    return stacks.snapshot(frames)
