"""A thread and a task that make calls for a caller, who can leave them behind in a stuck one."""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import anyio

from asyncmon._runtime.threads import start_for_host
from asyncmon.bench._callers.blocking import note_abandoned_call
from asyncmon.bench._callers.concurrency import pass_on
from asyncmon.bench._callers.workload import capture_torch_state

_MOST_STUCK_THREADS = 1000

_stuck_threads: set[threading.Thread] = set()
_unfinished_tasks: set[asyncio.Task[None]] = set()  # asyncio holds its tasks weakly.


class _Submitted(NamedTuple):
    job: Callable[[], None]
    done: Future[None]


class AbandonableThread:
    """Runs jobs with its maker's context and torch state.

    Unlike an executor's thread, it does not hold up exit.
    """

    def __init__(self) -> None:
        for thread in _stuck_threads.copy():
            if not thread.is_alive():
                _stuck_threads.discard(thread)
        if len(_stuck_threads) >= _MOST_STUCK_THREADS:
            raise RuntimeError(
                f"{_MOST_STUCK_THREADS} calls have timed out and still hold their threads: "
                "give the model a time-out of its own, or use an async model"
            )
        self._jobs: SimpleQueue[_Submitted | None] = SimpleQueue()  # None ends the thread.
        serve = partial(self._serve, capture_torch_state())
        self._thread = start_for_host(threading.current_thread().name, serve)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        done: Future[None] = Future()
        self._jobs.put(_Submitted(job, done))
        return done

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def abandon(self) -> None:
        """Leave it behind. It ends by itself if its job ever does."""
        self._jobs.put(None)
        _stuck_threads.add(self._thread)

    def _serve(self, torch_state: Callable[[], AbstractContextManager[object]]) -> None:
        for job, done in iter(self._jobs.get, None):
            try:
                with torch_state():
                    job()
            except BaseException as error:
                done.set_exception(error)
            else:
                done.set_result(None)


class AbandonableTask:
    """Runs a job outside any task group, since a group waits for a call that ignores `cancel`."""

    def __init__(self, job: Callable[[], Awaitable[None]]) -> None:
        self.done = anyio.Event()
        self._error: BaseException | None = None
        self._cancel: Callable[[], object]
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            task = asyncio.create_task(self._run(job))
            _unfinished_tasks.add(task)
            task.add_done_callback(_unfinished_tasks.discard)
            self._cancel = task.cancel
        else:
            scope = anyio.CancelScope()
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            spawn(self._run_in, scope, job, context=copy_context())
            self._cancel = scope.cancel

    def result(self) -> None:
        if self._error is not None:
            pass_on(self._error)

    def abandon(self) -> None:
        self._cancel()
        note_abandoned_call()

    async def _run_in(self, scope: anyio.CancelScope, job: Callable[[], Awaitable[None]]) -> None:
        with scope:
            await self._run(job)

    async def _run(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except BaseException as error:  # Let out, it could end the loop.
            self._error = error
        self.done.set()
