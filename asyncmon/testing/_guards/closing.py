"""Looking at a loop's tasks just before the loop, as it closes, cancels them."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Any

from asyncmon._runtime.loops import Task
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.patches import Patches

Callback = Callable[[Any], None]  # given an asyncio loop, or trio's runner

_callbacks: list[Callback] = []


def add_close_callback(callback: Callback) -> None:
    _patches.acquire()
    _callbacks.append(callback)


def remove_close_callback(callback: Callback) -> None:
    _callbacks.remove(callback)
    _patches.release()


def loop_of(task: Task) -> Any:
    """What a callback is given when this task's loop closes."""
    if isinstance(task, asyncio.Task):
        return task.get_loop()
    return task._runner  # noqa: SLF001 (trio has no public name for a run)


def _install() -> Iterator[Undo]:
    # Every test runner closes its loop this way.
    yield replace(asyncio.runners, "_cancel_all_tasks", _around_cancelling)


def _around_cancelling(cancel_all_tasks: Function) -> Function:
    def cancel(loop: asyncio.AbstractEventLoop) -> None:
        try:
            if _callbacks and asyncio.all_tasks(loop):
                for callback in _callbacks.copy():
                    callback(loop)
        finally:
            cancel_all_tasks(loop)

    return cancel


class _TrioClosing:
    """A trio instrument that calls the callbacks when a run's main task ends."""

    def task_exited(self, task: Task) -> None:
        if task is loop_of(task).main_task:  # trio now cancels the system tasks
            for callback in _callbacks.copy():
                callback(loop_of(task))


_patches = Patches(_install, _TrioClosing())
