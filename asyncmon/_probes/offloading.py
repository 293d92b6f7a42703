"""Which thread does the work that a task waits for: one of anyio's, trio's or an executor's."""

import asyncio
import concurrent.futures
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from asyncmon._probes import stacks
from asyncmon._probes.sampling import task_view
from asyncmon._probes.tasks import awaits, coroutine_of
from asyncmon._runtime.frames import module_of
from asyncmon._runtime.loops import Task

_OUTERMOST = 10  # frames, among which a worker's job begins
_DEPTH = 2  # futures; `asyncio.shield` puts a second in front
# By the module and the function that run a job, how its variables give what stands for that job.
_JOBS: dict[tuple[str, str], Callable[[Any], object]] = {
    ("anyio._backends._asyncio", "_run_job"): lambda found: found.get("future"),
    ("concurrent.futures.thread", "run"): lambda found: getattr(found.get("self"), "future", None),
    ("trio._threads", "worker_fn"): lambda found: found.get("task_register", [None])[0],
}

_read: weakref.WeakSet[object] = weakref.WeakSet()  # futures


def thread_working_for(task: Task, threads_by_job: Callable[[], dict[object, int]]) -> int | None:
    """Its id. `threads_by_job` gives `jobs_of` all threads, and is called only if need be."""
    links = {frame.f_code.co_name: link for link, frame in awaits(coroutine_of(task))}
    if "to_thread_run_sync" in links:
        return threads_by_job().get(task)
    if link := links.get("run_sync_in_worker_thread"):
        variables: list[Any] = gc.get_referents(link)
        for worker in (one for one in variables if issubclass(type(one), threading.Thread)):
            # anyio has it at hand up to 4.16, also once the job is done.
            return worker.ident if worker.queue.unfinished_tasks else None
        futures: Iterable[object] = (one for one in variables if type(one) is asyncio.Future)
    else:
        futures = _futures_behind(getattr(task, "_fut_waiter", None), _DEPTH)
    return next((threads_by_job().get(future) for future in futures), None)


def jobs_of(threads: dict[int, list[FrameType]]) -> dict[object, int]:
    """The id of each thread that is at a job, by that job's future or its task."""
    jobs = {}
    for thread_id, frames in threads.items():
        for frame in frames[:_OUTERMOST]:
            if find := _JOBS.get((module_of(frame), frame.f_code.co_name)):
                variables = stacks.variables_of(frame)
                job = find(variables)
                jobs[job] = thread_id
                if type(job) is concurrent.futures.Future and type(variables) is dict:
                    _let_go_when_done(job, variables)
    return jobs


def _let_go_when_done(future: concurrent.futures.Future[Any], variables: dict[str, Any]) -> None:
    """Before Python 3.13 a frame keeps a copy of them, which makes a cycle with the job's error."""
    if future.done() or future not in _read:
        _read.add(future)
        future.add_done_callback(lambda _: variables.pop("self", None))


def _futures_behind(future: object, depth: int) -> Iterator[object]:
    """The executors' futures that one of asyncio's is chained to, by its callbacks' closures."""
    for callback in task_view.callbacks_of(future) if depth else ():
        cells = getattr(callback, "__closure__", None) or ()
        for value in gc.get_referents(*cells):
            if type(value) is concurrent.futures.Future:
                yield value
            elif type(value) is asyncio.Future and value is not future:
                yield from _futures_behind(value, depth - 1)
