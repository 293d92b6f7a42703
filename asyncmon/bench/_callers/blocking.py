"""Run async code from sync code, with errors passed on unwrapped."""

import contextlib
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from anyio.from_thread import start_blocking_portal

from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.threads import start_for_host
from asyncmon.bench._callers.workload import capture_torch_state

T = TypeVar("T")


@dataclass
class _Leftovers:
    """What a job leaves on the private loop of `run_blocking`."""

    workers: set[threading.Thread] = field(default_factory=set)
    abandoned_calls: bool = False


_leftovers: ContextVar[_Leftovers] = ContextVar("leftovers")


def run_blocking(job: Callable[[], Awaitable[T]]) -> T:
    """Run a job to its end on a private loop, with this thread's context and torch state.

    The loop has a thread of its own, so this works inside another loop, and Ctrl-C lands here,
    where it cancels the job and waits for it. A second Ctrl-C ends that wait.
    """
    torch_state = capture_torch_state()
    over = threading.Event()  # The job has ended, or is no longer wanted.
    ended = threading.Event()
    leftovers = _Leftovers()
    errors: list[BaseException] = []
    results: list[T] = []

    async def run() -> None:
        _leftovers.set(leftovers)
        try:
            with torch_state():  # Held across awaits, but no other task shares this loop.
                if not over.is_set():
                    results.append(await job())
        except anyio.get_cancelled_exc_class():
            raise
        except BaseException as error:
            errors.append(error)
        finally:
            if leftovers.abandoned_calls:  # The loop may never close, so do not wait for that.
                ended.set()

    def host() -> None:
        try:
            with start_blocking_portal() as portal:
                task = portal.start_task_soon(run)
                task.add_done_callback(lambda _: over.set())
                over.wait()
                task.cancel()
            for worker in leftovers.workers.copy():
                _retire(worker)
            task.result()
        except BaseException as error:
            errors.append(error)
            over.set()
        finally:
            ended.set()

    # A portal hangs if Ctrl-C lands while it opens, so a thread that gets no signals holds it.
    thread = None
    try:
        thread = start_for_host("asyncmon portal", host)
        over.wait()
    finally:
        over.set()
        if thread is not None:
            ended.wait()
            if not leftovers.abandoned_calls:
                thread.join()
    if errors:
        raise errors[0]
    return results[0]


def _retire(worker: Any) -> None:
    """Wait for an idle worker thread to end.

    It used to end with its loop. Since anyio 4.17 it stays 10 s in a shared pool, unless told.
    """
    if not hasattr(worker, "pool"):
        worker.join(30)
        return
    deadline = Deadline(1)  # Another loop may have borrowed it meanwhile.
    with contextlib.suppress(AttributeError):  # anyio has no public call for this.
        while worker.is_alive() and deadline.left:
            with worker.pool.lock:
                if worker in worker.pool.idle_workers:
                    del worker.pool.idle_workers[worker]
                    worker.queue.put(None)
            worker.join(0.01)


def note_borrowed_thread() -> None:
    """Have `run_blocking`, if it is what started this work, join this worker thread."""
    _leftovers.get(_Leftovers()).workers.add(threading.current_thread())


def note_abandoned_call() -> None:
    """Have `run_blocking`, if it is what started this work, return before its loop has closed."""
    _leftovers.get(_Leftovers()).abandoned_calls = True
