"""Errors of tasks and threads that nobody takes. The program's own handling of them goes on.

asyncio tells of such an error only when the task is freed. One that the program still holds has to
be looked for. trio hands each to its nursery, where it waits until the other tasks there end.
"""

import asyncio
import contextlib
import functools
import gc
import inspect
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple

from _asyncmon_hook.imports import after_import
from asyncmon._probes.sampling import task_view
from asyncmon._runtime import clock, patching
from asyncmon._runtime.endings import outcome_of
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop, Task
from asyncmon._runtime.threads import hosts_threads

Listener = Callable[[Literal["task", "thread"], BaseException], object]

_COMPLAINTS = (
    "_GatheringFuture exception was never retrieved",
    "Unhandled exception in client_connected_cb",
)
_TASKS_A_SECOND = 1000
_SEARCH_EVERY_NS = 60 * 10**9

_is_untaken = operator.attrgetter("_log_traceback")  # reading `exception()` would take it

_listener: Listener | None = None
_patches = patching.Patches()
_told: set[tuple[int, str]] = set()  # of tasks that have died before, as in a parent
_found: list[weakref.ref[Task]] = []  # by the latest search of the heap
_next_search_ns = 0
_is_fork = False


class Held(NamedTuple):
    error: BaseException
    is_gathered: bool


def watch(listener: Listener) -> None:
    """Have it called, on any thread, once nobody can take an error any more."""
    global _listener
    if sys.version_info < (3, 14):
        _told.clear()
    _told.update(map(_key_of, filter(_is_untaken, task_view.registered_tasks())))
    _listener = listener
    if _patches:
        return
    _patches.wrap(asyncio.BaseEventLoop, "call_exception_handler", _on_complaint)
    _patches.wrap(threading, "_make_invoke_excepthook", _make_hook)
    for thread in hosts_threads().copy().values():
        if hook := vars(thread).get("_invoke_excepthook"):
            vars(thread)["_invoke_excepthook"] = _noting(hook)
    if "uvloop" in sys.modules:
        _patch_uvloop(sys.modules["uvloop"])
    else:
        _await_uvloop()


def unwatch() -> None:
    global _listener
    _listener = None
    _patches.undo()


def held(loops: Sequence[Loop], is_last: bool = False) -> Iterator[Held]:
    """The errors that nobody has taken so far. With `is_last`, none of them is told of again."""
    known = task_view.registered_tasks() + list(filter(None, map(operator.call, _found)))
    failed = [task for task in set(filter(_is_untaken, known)) if _key_of(task) not in _told]
    gathered = _gathered(loops) if failed else set()
    for task in failed:
        error = task._exception  # noqa: SLF001 (`exception()` would take it)
        if _is_failure(error):
            yield Held(error, task in gathered)
        if is_last:
            _told.add(_key_of(task))
    nurseries = (task.child_nurseries for task in task_view.trio_tasks(loops))
    for nursery in itertools.chain.from_iterable(nurseries):
        for error in filter(_is_failure, list(getattr(nursery, "_pending_excs", ()))):
            yield Held(error, is_gathered=False)


def seconds_between_looks() -> float:
    """For `held`, whose cost grows with the number of tasks."""
    return len(task_view.task_registry()) / _TASKS_A_SECOND


def search_heap(is_last: bool = False) -> None:
    """From Python 3.14 on, `held` needs this. It is slow, so it is done at most once a minute."""
    global _next_search_ns
    has_loops = vars(asyncio.events).get("_event_loop_policy") or "uvloop" in sys.modules
    if sys.version_info < (3, 14) or _is_fork or not has_loops:
        return
    if is_last or clock.real_ns() >= _next_search_ns:
        _next_search_ns = clock.real_ns() + _SEARCH_EVERY_NS
        tasks = [one for one in gc.get_referrers(asyncio.Task) if type(one) is asyncio.Task]
        _found[:] = map(weakref.ref, filter(_is_untaken, tasks))


def _key_of(task: Task) -> tuple[int, str]:
    """No weak reference, which the collector would clear before the task complains."""
    return id(task), task.get_name()


def _gathered(loops: Sequence[Loop]) -> set[Task]:
    """With `return_exceptions`, `gather` takes the errors only once all its tasks have ended."""
    waiting = task_view.asyncio_tasks(task_view.asyncio_loops(loops))
    callbacks = {id(one): one for task in waiting for one in task_view.callbacks_of(task)}
    gathered: set[Task] = set()
    for callback in callbacks.values():
        if getattr(callback, "__qualname__", "") == "gather.<locals>._done_callback":
            gathered.update(inspect.getclosurevars(callback).nonlocals.get("children") or ())
    return gathered


def _is_failure(error: object) -> bool:
    return isinstance(error, Exception) and outcome_of(error).status == "failed"


def _tell(kind: Literal["task", "thread"], error: Any) -> None:
    listener = _listener
    if listener is not None and _is_failure(error):
        with contextlib.suppress(Exception):  # the program's own handler is still to come
            listener(kind, error)


def _on_complaint(original: patching.Function, loop: object, context: Any) -> object:
    if isinstance(context, dict):
        task = context.get("future")
        if isinstance(task, asyncio.Task) and _key_of(task) in _told:
            _told.discard(_key_of(task))  # it is being freed, and another may get its id
        elif isinstance(task, asyncio.Task) or context.get("message") in _COMPLAINTS:
            _tell("task", context.get("exception"))
    return original(loop, context)


def _make_hook(original: patching.Function) -> object:
    """Each thread gets one. Unlike `threading.excepthook`, no program sets or inspects it."""
    return _noting(original())


def _noting(hook: patching.Function) -> patching.Function:
    def note_and_call(thread: threading.Thread) -> None:
        _tell("thread", sys.exception())
        hook(thread)

    return hook if getattr(hook, "__code__", None) is note_and_call.__code__ else note_and_call


@functools.cache
def _await_uvloop() -> None:
    after_import("uvloop", _patch_uvloop)


def _patch_uvloop(uvloop: ModuleType) -> None:
    if _patches and hasattr(uvloop, "Loop"):
        _patches.wrap(uvloop.Loop, "call_exception_handler", _on_complaint)


def _reset_in_child() -> None:
    global _listener, _is_fork
    _listener = None
    _is_fork = True
    _found.clear()


after_fork(Layer.FEATURES, _reset_in_child)
