"""Listing the tasks of other threads' loops, and seeing what each of them waits for."""

import asyncio
import gc
import itertools
import operator
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from asyncmon._probes import stacks, standstill
from asyncmon._probes.sampling.traces import DEEPEST
from asyncmon._probes.sampling.window import Actor, End
from asyncmon._probes.tasks import awaits, coroutine_of
from asyncmon._runtime.frames import is_our_frame, module_of
from asyncmon._runtime.loops import Loop, Task

_TASKS = asyncio.Task, vars(asyncio.tasks)["_PyTask"]

future_of = operator.attrgetter("_fut_waiter")
"""What one of asyncio's tasks waits for."""
turns_of = operator.attrgetter("_schedule_points")
"""How often one of trio's has run."""


class View(NamedTuple):
    actor: Actor
    frames: list[FrameType]
    end: End
    is_borrowed: bool = False  # it ends in another task, which wakes up without this one


def main_tasks(loops: Sequence[Loop]) -> list[Task]:
    return list(filter(None, (loop.find_main_task() for loop in loops)))


def asyncio_loops(loops: Sequence[Loop]) -> list[Any]:
    return [loop.native for loop in loops if isinstance(loop.native, asyncio.AbstractEventLoop)]


def asyncio_tasks(natives: list[Any]) -> list[Task]:
    """At least the unfinished tasks of these loops. `all_tasks` is a loop in Python before 3.14."""
    if not natives or sys.version_info >= (3, 14):
        return [task for native in natives for task in asyncio.all_tasks(native)]
    return registered_tasks()


def registered_tasks() -> list[Task]:
    """Less those of other libraries, which have none of the fields that we read."""
    known = list(map(operator.call, list(task_registry().data)))
    return list(itertools.compress(known, map(isinstance, known, itertools.repeat(_TASKS))))


def task_registry() -> Any:
    """A weak set of asyncio's tasks, finished ones too. From 3.14 on, it holds hardly any."""
    return vars(asyncio.tasks)["_all_tasks" if sys.version_info < (3, 12) else "_scheduled_tasks"]


def trio_tasks(loops: Sequence[Loop]) -> list[Task]:
    runners = filter(None, (loop.find_runner() for loop in loops))
    return [task for runner in runners for task in runner.tasks.copy()]


def view_of(task: Task, is_main: bool) -> View | None:
    """None if it is running, done, or the library's own. `is_main` matters only on trio."""
    frames = _frames_of(task)
    if not frames:
        return None
    if not hasattr(task, "get_loop"):
        return _of_trio(task, frames, is_main)
    awaited = _awaited_by(task, frames)
    is_borrowed = False
    while isinstance(awaited, asyncio.Task) and len(frames) < DEEPEST:
        inner = _frames_of(awaited)
        if not inner or any(map(stacks.is_users_frame, inner)):
            break
        frames += inner  # with none of the user's code, that task cannot say where it is
        is_borrowed = True
        awaited = _awaited_by(awaited, inner)
    return View(_asyncio_actor(task), frames, _end_for(awaited), is_borrowed)


def _of_trio(task: Task, frames: list[FrameType], is_main: bool) -> View | None:
    if module_of(frames[0]).startswith("trio._core"):  # one of its own
        return None
    is_ready = getattr(task, "_next_send_fn", None) is not None
    return View("main task" if is_main else "task", frames, "turn" if is_ready else "")


def _frames_of(task: Task) -> list[FrameType]:
    """Empty if it is running, done or ours."""
    coroutine = coroutine_of(task)
    if getattr(coroutine, "cr_running", False):
        return []
    frames = standstill.copies_of([frame for _, frame in awaits(coroutine, standstill.reader())])
    is_ours = frames and is_our_frame(frames[0]) and not any(map(stacks.is_users_frame, frames))
    return [] if is_ours else frames


def _awaited_by(task: Task, frames: list[FrameType]) -> Any:
    """A future. In Python 3.11, `wait_for` waits for a task through another."""
    future = future_of(task)
    if frames[-1].f_code.co_name != "wait_for" or future is None or future.done():
        return future
    *_, (link, _) = awaits(coroutine_of(task), standstill.reader())
    return next((one for one in gc.get_referents(link) if type(one) is asyncio.Task), future)


def callbacks_of(future: Any) -> list[Any]:
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _callback_names(future: Any) -> list[str]:
    return [getattr(callback, "__qualname__", "") for callback in callbacks_of(future)]


def is_loose(task: Task) -> bool:
    """Whether nobody waits for this task of asyncio's."""
    return _asyncio_actor(task) == "loose task"


def _asyncio_actor(task: Task) -> Actor:
    names = _callback_names(task)
    if any("run_until_complete" in name for name in names):
        return "main task"
    is_awaited = any(not name.startswith(("set.", "list.")) for name in names)
    return "task" if is_awaited else "loose task"


def _end_for(future: Any) -> End:
    if future is None or future.done():
        return "turn"
    if isinstance(future, asyncio.Task) or hasattr(future, "_children"):
        return "tasks"
    is_executors = any(name.startswith("_chain_future") for name in _callback_names(future))
    return "executor" if is_executors else ""
