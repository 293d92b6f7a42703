"""Run tasks together, and run async code from sync code, with errors passed on unwrapped."""

import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

import anyio
from anyio.from_thread import start_blocking_portal
from anyio.lowlevel import checkpoint_if_cancelled

from asyncmon.bench._workload import capture_torch_state

T = TypeVar("T")

STRAY_CANCELLATION = "a call ended in a cancellation, though the run was not cancelled"

_borrowed: ContextVar[set[threading.Thread]] = ContextVar("borrowed_threads")


async def gather(*jobs: Callable[[], Awaitable[object]]) -> None:
    """Run the jobs at once. The first error cancels the others, and is raised as it is."""
    errors: list[BaseException] = []
    returned: list[object] = []
    cancelled = anyio.get_cancelled_exc_class()

    async def run(job: Callable[[], Awaitable[object]]) -> None:
        try:
            returned.append(await job())
        except cancelled:
            raise
        except BaseException as error:  # asyncio would end the loop at a task's SystemExit.
            errors.append(error)
            group.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as group:
            for job in jobs:
                group.start_soon(run, job)
    except BaseExceptionGroup as wrapped:  # trio delivers Ctrl-C here.
        errors[:0] = sorted(wrapped.exceptions, key=lambda error: isinstance(error, cancelled))
    if errors:
        raise errors[0]
    if len(returned) < len(jobs):  # A task group takes a child's cancellation for a normal end.
        await checkpoint_if_cancelled()
        raise RuntimeError(STRAY_CANCELLATION)


def run_blocking(job: Callable[[], Awaitable[T]]) -> T:
    """Run a job to its end on a private loop, with this thread's context and torch state.

    The loop has a thread of its own, so this works inside another loop, and Ctrl-C lands here,
    where it cancels the job and waits for it. A second Ctrl-C ends that wait.
    """
    torch_state = capture_torch_state()
    over = threading.Event()  # The job has ended, or is no longer wanted.
    workers: set[threading.Thread] = set()
    errors: list[BaseException] = []
    results: list[T] = []

    async def run() -> None:
        _borrowed.set(workers)
        try:
            with torch_state():  # Held across awaits, but no other task shares this loop.
                if not over.is_set():
                    results.append(await job())
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            errors.append(error)

    def host() -> None:
        try:
            with start_blocking_portal() as portal:
                task = portal.start_task_soon(run)
                task.add_done_callback(lambda _: over.set())
                over.wait()
                task.cancel()
            for worker in workers.copy():
                worker.join(30)  # It is idle, and ends with its loop.
            task.result()
        except BaseException as error:
            errors.append(error)
            over.set()

    # A portal hangs if Ctrl-C lands while it opens, so a thread that gets no signals holds it.
    thread = threading.Thread(target=copy_context().run, args=[host], daemon=True)
    try:
        thread.start()
        over.wait()
    finally:
        over.set()
        if thread.is_alive():
            thread.join()
    if errors:
        raise errors[0]
    return results[0]


def note_borrowed_thread() -> None:
    """Have `run_blocking`, if it is what started this work, join this worker thread."""
    _borrowed.get(set()).add(threading.current_thread())
