"""Which tasks, futures and threads a test started, and not its wider fixtures, and at which line.

A test's code runs in a context that names its `Owner`. Tasks and callbacks inherit that, so what a
wider fixture's server starts during the test is not the test's. Tasks, futures and loops are held
weakly, so that the guard keeps nothing alive.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from sys import _getframe
from types import CoroutineType, FrameType
from typing import Any, Generic, TypeVar
from weakref import ref

from asyncmon._probes.stacks import Origin, is_users_frame, origin_of
from asyncmon._probes.tasks import context_of, coroutine_of
from asyncmon._runtime.frames import is_our_frame
from asyncmon._runtime.loops import Task, current_task
from asyncmon._runtime.patching import Function, Undo, replace
from asyncmon.testing._guards.patches import Patches, installed

_Item = TypeVar("_Item")

_RUNNER_GLOBALS = vars(asyncio.runners)
# The futures that these make go to their callers. `run_in_executor` calls the first.
_FUTURE_MAKERS = {asyncio.wrap_future.__code__, asyncio.shield.__code__}
_POOL_MODULES = {"concurrent.futures.thread", "concurrent.futures.process"}
# Pools and asyncio's futures carry their owners and origin: weak references die before they do.
_MARK = "_asyncmon_origin"
_UNMARKED: tuple[tuple[object, ...], None] = (), None

_active: list["Owner"] = []
_tokens: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("owners", default=())
_is_loops_pool = contextvars.ContextVar("is_loops_pool", default=False)


class WeakBag(Generic[_Item]):
    """Unlike a `WeakSet`, it can be read while another thread adds to it."""

    def __init__(self) -> None:
        self._references: set[ref[_Item]] = set()

    def add(self, item: _Item) -> None:
        self._references.add(ref(item, self._references.discard))

    def __contains__(self, item: _Item) -> bool:
        return ref(item) in self._references

    def __iter__(self) -> Iterator[_Item]:
        items = [reference() for reference in list(self._references)]
        return (item for item in items if item is not None)


class Owner:
    """Notes what the calling code starts, directly or not, until `stop`."""

    def __init__(self) -> None:
        self.token = object()  # which contexts and tasks hold, as they may outlive the test
        self.threads: dict[threading.Thread, Origin | None] = {}
        self.trio_tasks: dict[Task, Origin] = {}  # that have not ended
        self.futures: WeakBag[asyncio.Future[Any]] = WeakBag()  # asyncio's tasks among them
        self.loops: WeakBag[asyncio.AbstractEventLoop] = WeakBag()  # on which it has made a task
        _patches.acquire()
        self._activate()

    def stop(self) -> None:
        self._deactivate()
        _patches.release()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """What the calling code starts in this block is not the test's."""
        was_active = self in _active
        self._deactivate()
        try:
            yield
        finally:
            if was_active:
                self._activate()

    def owns(self, context: contextvars.Context, task: Task | None, thread_id: int) -> bool:
        """Whether code that runs in this context, task and thread is the test's."""
        if self.token in context.get(_tokens, ()):
            return True
        if task is not None and (self.origin(task) is not None or _runs_tests(task)):
            return True
        return any(thread.ident == thread_id and thread.is_alive() for thread in list(self.threads))

    def origin(self, task: Task) -> Origin | None:
        """Where the test made this task or future. None if it did not."""
        tokens, origin = getattr(task, _MARK, _UNMARKED)
        return origin if self.token in tokens else self.trio_tasks.get(task)

    def running_tasks(self, loop: asyncio.AbstractEventLoop) -> dict[asyncio.Task[Any], Origin]:
        """The test's tasks on this loop that have not ended, each with its origin."""
        found = {}
        for task in readable_tasks(loop):
            origin = self.origin(task)
            if not hasattr(task, _MARK) and self.token in context_of(task).get(_tokens, ()):
                origin = _task_origin(task, None)  # it was made with `asyncio.Task(...)`
            if origin is not None:
                found[task] = origin
        return found

    def _activate(self) -> None:
        _active.append(self)
        _tokens.set((*_tokens.get(), self.token))

    def _deactivate(self) -> None:
        if self in _active:
            _active.remove(self)
        tokens = _tokens.get()
        _tokens.set(tuple(owner.token for owner in _active if owner.token in tokens))


def readable_tasks(loop: asyncio.AbstractEventLoop) -> list[asyncio.Task[Any]]:
    """Its tasks that have not ended, without those of a class that only imitates asyncio's."""
    return [task for task in asyncio.all_tasks(loop) if isinstance(task, asyncio.Task)]


def loop_classes() -> list[type]:
    classes: list[type] = [asyncio.BaseEventLoop]
    if uvloop := installed("uvloop"):
        classes.append(uvloop.Loop)
    return classes


def _calling_owners() -> list[Owner]:
    """The owners whose code is calling. Its context names them afterwards, for what it starts."""
    tokens = _tokens.get()
    # Mostly the context names them all already. This runs for each task, and `all` would be slower.
    for owner in _active:
        if owner.token not in tokens:
            break
    else:
        return _active.copy()
    context = contextvars.copy_context()
    task = current_task()
    thread_id = threading.get_ident()
    owners = [owner for owner in _active.copy() if owner.owns(context, task, thread_id)]
    if owners:
        _tokens.set(tuple(owner.token for owner in owners))
    return owners


def _install() -> Iterator[Undo]:
    for loop_class in loop_classes():
        yield replace(loop_class, "create_task", _around_create_task)
        yield replace(loop_class, "create_future", _around_create_future)
        yield replace(loop_class, "run_in_executor", _around_run_in_executor)
    for pool_class in (ThreadPoolExecutor, ProcessPoolExecutor):
        yield replace(pool_class, "__init__", _around_new_pool)
    yield replace(threading.Thread, "start", _around_thread_start)


def _around_create_task(create_task: Function) -> Function:
    def create(loop: asyncio.AbstractEventLoop, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        owners = _calling_owners()
        task = _without_our_frame(create_task(loop, *args, **options))
        if not owners or not isinstance(task, asyncio.Task):  # a task factory may return anything
            return task
        creator = _getframe(1)
        if creator.f_globals is _RUNNER_GLOBALS:  # a runner's main task, which is no leak
            origin = None
            context = options.get("context")
            if context is not None:
                context.run(_tokens.set, _tokens.get())  # a runner's may be older than the test
        else:
            origin = _task_origin(task, creator)
        setattr(task, _MARK, (_tokens.get(), origin))
        for owner in owners:
            owner.loops.add(loop)
            if origin is not None:
                owner.futures.add(task)
        return task

    return create


def _around_create_future(create_future: Function) -> Function:
    def create(loop: asyncio.AbstractEventLoop) -> Any:
        future = _without_our_frame(create_future(loop))
        creator = _getframe(1)
        # A library may keep an exception in a future of its own, for a caller who never comes.
        is_for_user = creator.f_code in _FUTURE_MAKERS or is_users_frame(creator)
        if is_for_user and (owners := _calling_owners()):
            setattr(future, _MARK, (_tokens.get(), origin_of(creator)))
            for owner in owners:
                owner.futures.add(future)
        return future

    return create


def _without_our_frame(future: Any) -> Any:
    """In debug mode it keeps the stack that made it, and asyncio's messages show that."""
    if made_at := getattr(future, "_source_traceback", None):
        made_at[:] = [entry for entry in made_at if entry.filename != __file__]
    return future


def _around_run_in_executor(run_in_executor: Function) -> Function:
    def run_in_pool(loop: asyncio.AbstractEventLoop, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        token = _is_loops_pool.set(True)  # one that this makes is the loop's to shut down
        try:
            return run_in_executor(loop, *args, **options)
        finally:
            _is_loops_pool.reset(token)

    return run_in_pool


def _around_new_pool(init: Function) -> Function:
    def init_pool(pool: object, *args: Any, **options: Any) -> None:
        __tracebackhide__ = True
        init(pool, *args, **options)
        if not _is_loops_pool.get() and _calling_owners():
            setattr(pool, _MARK, (_tokens.get(), origin_of(_getframe(1))))

    return init_pool


def _around_thread_start(start: Function) -> Function:
    def start_thread(thread: threading.Thread) -> None:
        __tracebackhide__ = True
        caller = _getframe(1)
        if caller.f_globals.get("__name__") in _POOL_MODULES:
            # A pool starts its workers on demand, but they are its maker's to end.
            pool = caller.f_locals.get("self")
            tokens, origin = getattr(pool, _MARK, _UNMARKED)
            for owner in _active.copy():
                if owner.token in tokens:
                    owner.threads[thread] = origin
        elif not type(thread).__module__.startswith("anyio."):  # which end with their loop
            for owner in _calling_owners():
                owner.threads[thread] = origin_of(caller)
        start(thread)

    return start_thread


class _TrioSpawns:
    """A trio instrument that keeps each owner's `trio_tasks`."""

    def task_spawned(self, task: Task) -> None:
        owners = _calling_owners()
        if not owners:
            return
        origin = _task_origin(task, _getframe(1))
        if origin is not None:
            for owner in owners:
                owner.trio_tasks[task] = origin

    def task_exited(self, task: Task) -> None:
        for owner in _active.copy():
            owner.trio_tasks.pop(task, None)


_patches = Patches(_install, _TrioSpawns())


def _runs_tests(task: Task) -> bool:
    """Whether anyio's plugin runs all tests in this task. Its context is the first test's."""
    name = getattr(coroutine_of(task), "__qualname__", None)
    return name == "TestRunner._run_tests_and_fixtures"


def _task_origin(task: Task, creator: FrameType | None) -> Origin | None:
    """The line that made a task, or else its function's. None for a loop's or asyncmon's own."""
    coroutine = coroutine_of(task)
    if type(coroutine) is not CoroutineType:  # such as Cython's
        return origin_of(creator)
    code = coroutine.cr_code
    if code.co_qualname.startswith("BaseEventLoop.shutdown"):
        return None
    if "asyncmon" in code.co_filename:  # which spares most tasks the calls
        frame = coroutine.cr_frame
        if frame is not None and is_our_frame(frame):
            return None
    return origin_of(creator) or origin_of(coroutine.cr_frame)
