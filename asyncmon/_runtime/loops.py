"""What anyio does not offer: waking a loop without waiting, and tasks outside any task group."""

import asyncio
import contextvars
import sys
from asyncio import _get_running_loop  # it returns None where the public one raises
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from asyncmon._runtime.native import get_ident

Task = Any  # asyncio's or trio's

_unfinished: set[asyncio.Task[None]] = set()  # asyncio holds its tasks weakly


@dataclass(frozen=True)
class Loop:
    """An asyncio loop or a trio run. Every method is safe from any thread or signal handler."""

    native: Any
    schedule: Callable[[Callable[[], object]], object] = field(compare=False)
    thread_id: int = field(compare=False, default_factory=get_ident)
    # These are known only of a loop that was found in a stack. They are weak references, as both
    # hold the program's result.
    find_runner: Callable[[], Any] = field(compare=False, default=lambda: None)  # trio's
    find_main_task: Callable[[], Task | None] = field(compare=False, default=lambda: None)

    def call_soon(self, callback: Callable[[], object]) -> bool:
        """Have the loop call `callback`. False if the loop is gone."""
        try:
            self.schedule(callback)
        except RuntimeError:
            return False
        return True

    def is_alive(self) -> bool:
        return self.call_soon(lambda: None)

    def is_paused(self) -> bool:
        """Whether nothing runs it for now, as between two calls of `run_until_complete`."""
        return isinstance(self.native, asyncio.AbstractEventLoop) and not self.native.is_running()

    def spawn(
        self, work: Callable[[], Coroutine[Any, Any, None]], done: Callable[[], None], name: str
    ) -> None:
        """Run `work` as a task with an empty context, and call `done` however that ends."""
        if isinstance(self.native, asyncio.AbstractEventLoop):
            self.call_soon(lambda: _start_asyncio(work, done, name))
        else:
            self.call_soon(lambda: _start_trio(work, done, name))


def _start_asyncio(
    work: Callable[[], Coroutine[Any, Any, None]], done: Callable[[], None], name: str
) -> None:
    task = asyncio.create_task(work(), name=name, context=contextvars.Context())
    _unfinished.add(task)
    task.add_done_callback(_unfinished.discard)
    task.add_done_callback(lambda _: done())


def _start_trio(
    work: Callable[[], Coroutine[Any, Any, None]], done: Callable[[], None], name: str
) -> None:
    async def run() -> None:
        try:
            await work()
        finally:
            done()

    try:
        sys.modules["trio"].lowlevel.spawn_system_task(run, name=name)
    except RuntimeError:  # the run is ending
        done()


def _in_trio() -> Any:
    """`trio.lowlevel`, if a trio task is calling."""
    lowlevel = sys.modules.get("trio.lowlevel")
    if lowlevel is None:
        return None
    try:
        return lowlevel if lowlevel.in_trio_task() else None
    except AttributeError:  # before trio 0.29, or while it is being imported
        try:
            lowlevel.current_task()
        except (AttributeError, RuntimeError):
            return None
        return lowlevel


def current_loop() -> Loop | None:
    if trio := _in_trio():
        token = trio.current_trio_token()
        return Loop(token, token.run_sync_soon)
    native = _get_running_loop()
    if native is None:
        return None
    return Loop(native, native.call_soon_threadsafe)


def loop_of(task: Task, thread_id: int) -> Loop:
    """For one of asyncio's, from any thread."""
    native = task.get_loop()
    return Loop(native, native.call_soon_threadsafe, thread_id)


def require_loop() -> Loop:
    loop = current_loop()
    if loop is None:
        raise RuntimeError("no event loop is running; await this under asyncio or trio")
    return loop


def current_task() -> Task | None:
    native = _get_running_loop()
    if native is not None:
        task = asyncio.current_task(native)
        if task is not None:
            return task
    if trio := _in_trio():
        return trio.current_task()
    return None


def task_name(task: Task) -> str:
    if isinstance(task, asyncio.Task):
        return task.get_name()
    return str(task.name)


def task_is_done(task: Task) -> bool:
    if isinstance(task, asyncio.Task):
        return task.done()
    return task.coro.cr_frame is None


def is_cancellation(error: BaseException) -> bool:
    """Whether `error` cancels the current task, rather than coming from one that it awaited."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    if _in_trio():
        return isinstance(error, sys.modules["trio"].Cancelled)
    task = current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0
