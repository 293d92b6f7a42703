"""Where a request is right now: in its own task, in those that it has started, or on a thread."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from asyncmon._core import Core
from asyncmon._probes import offloading, stacks
from asyncmon._probes.running_loops import running_task
from asyncmon._probes.sampling import task_view, window
from asyncmon._probes.sampling.traces import DEEPEST, Trace, Traces
from asyncmon._probes.sampling.window import End
from asyncmon._probes.tasks import context_of, coroutine_of, is_running
from asyncmon._runtime.frames import module_of
from asyncmon._runtime.loops import Loop, Task
from asyncmon._sites.places import site_of
from asyncmon._sites.stack import Stack
from asyncmon._sites.waits import For, wait_of, waits_for_free_thread
from asyncmon.integrations.asgi._request import Request
from asyncmon.integrations.asgi._trail import Line, Sighting, State

_MOST_TASKS = 16  # of one request
_TIMING = "asyncmon.integrations.asgi._timing"
_HTTP_MIDDLEWARE = "starlette.middleware.base"
_SERIALIZING = "fastapi.routing", "serialize_response"

# How well a task's line says what the request is doing, the best first.
_AT_USERS_LINE, _BUSY_IN_LIBRARY, _WAITING_FOR_TASKS, _IDLE_IN_LIBRARY = range(4)


class _Spot(NamedTuple):
    rank: int
    line: Line
    task: Task
    needs_loop: bool


class Look:
    """Of one moment. `held` has the loops that may not have turned since the last."""

    def __init__(self, traces: Traces, held: set[Loop]) -> None:
        self._traces = traces
        self._held = held
        self._tasks: dict[tuple[Loop, Core], dict[object, list[Task]]] = {}

    def at(self, request: Request, loop: Loop) -> Sighting | None:
        own = self._spot_of(_running_task_of(request, loop) or request.task, request, loop)
        if own is None:
            return None
        spots = [own]
        if own.rank > _BUSY_IN_LIBRARY:
            others = (self._spot_of(task, request, loop) for task in self._tasks_of(request, loop))
            spots += filter(None, others)
        best = min(spot.rank for spot in spots)
        spots = [spot for spot in spots if spot.rank == best] if best < _IDLE_IN_LIBRARY else [own]
        lines = [spot.line for spot in spots]
        is_held_up = loop in self._held and all(spot.needs_loop for spot in spots)
        holder = self._holder_of(loop, request) if is_held_up else None
        marks = [_mark_of(spot.task) for spot in spots]
        return Sighting(lines, spots[0].task, marks, is_held_up, holder)

    @functools.cached_property
    def _threads(self) -> dict[int, list[FrameType]]:
        return stacks.frames_of_other_threads(DEEPEST)

    @functools.cached_property
    def _jobs(self) -> dict[object, int]:
        return offloading.jobs_of(self._threads)

    def _spot_of(self, task: Task, request: Request, loop: Loop) -> _Spot | None:
        state: State = "awaiting"
        end: End = ""
        if is_running(task):
            state = "on loop"
            frames = self._frames_on(loop, request)
            if getattr(coroutine_of(task), "cr_frame", None) not in frames:  # it has just begun
                return None
        elif (view := task_view.view_of(task, is_main=False)) is None or (
            view.actor == "loose task" and task is not request.task
        ):
            return None
        elif view.end == "turn":
            state = "queueing"
            frames = view.frames
            end = view.end
        elif thread_id := offloading.thread_working_for(task, lambda: self._jobs):
            state = "in thread"
            frames = view.frames + self._threads.get(thread_id, [])
        else:
            frames = view.frames
            end = view.end
        frames = _below_middleware(frames)
        index = request.call_to_server_in(frames) if state == "awaiting" else None
        if index is not None and (callee := self._awaited_outside(frames[index:])):
            return _spot_at_client(self._traces.of(frames[:index]), callee, task)
        return _spot_at(self._traces.of(frames), state, end, task)

    def _awaited_outside(self, frames: list[FrameType]) -> str | None:
        """What keeps a call to the server waiting. None for a line of the user's further out."""
        if site_of(_stack_of(self._traces.of(frames), "awaiting", "")).is_users:
            return None
        if _HTTP_MIDDLEWARE in map(module_of, frames):
            return "waiting for the client or an outer middleware"
        return "waiting for the client"

    def _frames_on(self, loop: Loop, request: Request) -> list[FrameType]:
        """While another greenlet runs, as one of SQLAlchemy's, the loop's own is suspended."""
        suspended = stacks.frames_up_from(getattr(request.greenlet, "gr_frame", None), DEEPEST)
        frames = suspended + self._threads.get(loop.thread_id, [])
        inside = stacks.inside_runner(stacks.snapshot(frames))
        return frames[len(frames) - len(inside) :]

    def _holder_of(self, loop: Loop, request: Request) -> Line | None:
        frames = _below_middleware(self._frames_on(loop, request))
        if all(line.is_machinery for line in stacks.snapshot(frames)):
            return None
        stack = _stack_of(self._traces.of(frames), "on loop", "")
        return _line_of(stack, "held up") if stack.lines else None

    def _tasks_of(self, request: Request, loop: Loop) -> list[Task]:
        """The others that run in its context."""
        if not hasattr(request.task, "get_loop"):
            return list(_trio_tasks_below(request.task))[:_MOST_TASKS]
        core = request.core
        if (loop, core) not in self._tasks:
            by_owner: dict[object, list[Task]] = defaultdict(list)
            for task in task_view.asyncio_tasks([loop.native]):
                if task.get_loop() is loop.native and not task.done():
                    by_owner[core.owner_of_blocks(context_of(task))].append(task)
            self._tasks[loop, core] = by_owner
        tasks = self._tasks[loop, core][request.tree]
        return [task for task in tasks if task is not request.task][:_MOST_TASKS]


def _running_task_of(request: Request, loop: Loop) -> Task | None:
    """One that it waits for, if that is on the loop right now."""
    if not hasattr(request.task, "get_loop"):
        return next(filter(is_running, _trio_tasks_below(request.task)), None)
    task = running_task(loop, None)
    if task is None or task_view.is_loose(task):
        return None
    return task if request.core.owner_of_blocks(context_of(task)) is request.tree else None


def _trio_tasks_below(task: Task) -> Iterator[Task]:
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield child
            yield from _trio_tasks_below(child)


def _mark_of(task: Task) -> object:
    if not hasattr(task, "get_loop"):
        return task_view.turns_of(task)
    future = task_view.future_of(task)
    return object() if future is None else (weakref.ref(future), future.done())


def _below_middleware(frames: list[FrameType]) -> list[FrameType]:
    """The server's own frames say nothing of a request."""
    modules = list(map(module_of, frames))
    return frames[modules.index(_TIMING) + 1 :] if _TIMING in modules else frames


@functools.lru_cache(maxsize=1024)
def _stack_of(trace: Trace, state: State, end: End) -> Stack:
    how: window.State = "waiting" if state in ("on loop", "in thread") else "awaiting"
    shape = trace.shape(how)
    return Stack(how, "task", shape.frames, shape.end or end, False, None)


def _spot_at(trace: Trace, state: State, end: End, task: Task) -> _Spot | None:
    stack = _stack_of(trace, state, end)
    site = site_of(stack)
    what = wait_of(stack).what
    needs_loop = state in ("awaiting", "queueing")
    if state in ("awaiting", "in thread") and what is For.LIMIT:
        state = "queueing"
    if not site.is_users:
        rank = _IDLE_IN_LIBRARY if state == "awaiting" else _BUSY_IN_LIBRARY
    elif state == "awaiting" and what is For.OTHERS:
        rank = _WAITING_FOR_TASKS
    else:
        rank = _AT_USERS_LINE
    return _Spot(rank, _line_of(stack, state), task, needs_loop) if stack.lines else None


def _spot_at_client(trace: Trace, callee: str, task: Task) -> _Spot | None:
    spot = _spot_at(trace, "awaiting", "", task)
    if spot is None:
        return None
    line = spot.line._replace(callee=callee)
    return spot._replace(rank=min(spot.rank, _BUSY_IN_LIBRARY), line=line)


def _line_of(stack: Stack, state: State) -> Line:
    site = site_of(stack)
    assert site.place is not None
    for line in () if site.is_users else stack.lines:
        if (line.module, line.function) == _SERIALIZING:  # its time is spread over many lines
            return Line(line.file, line.number, line.function, "encoding the answer", state)
    callee = "waiting for a free thread" if waits_for_free_thread(stack) else site.callee
    return Line(*site.place, callee, state)
