"""The timed blocks that have begun and not ended, and where each of them is."""

import asyncio
import contextvars
import gc
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

from asyncmon._bus import Bus, core_of
from asyncmon._events.context import read_context
from asyncmon._metrics.timers.blocks import Block
from asyncmon._metrics.timers.flights import Flight
from asyncmon._metrics.timers.timer import Timer
from asyncmon._probes import stacks
from asyncmon._runtime import clock, native
from asyncmon._runtime.loops import Task, current_loop, task_name
from asyncmon._runtime.threads import thread_name


@dataclass(frozen=True)
class InFlight:
    """A timed block that is running. `age` is in seconds, and what is not known is None.

    `file` and `line` are where it is now. `location` is the "file:line" where it began, which only
    the guards of `asyncmon.testing` have timers note.
    """

    __module__ = "asyncmon.training"

    timer: str
    labels: dict[str, str]
    age: float
    context: dict[str, Any]
    thread: str | None
    task: str | None
    file: str | None
    line: int | None
    stack: str
    location: str | None = None

    def __str__(self) -> str:
        runner = f"task {self.task!r}" if self.task else self.thread and f"thread {self.thread!r}"
        parts = [
            f"{self.timer!r}",
            self.labels and f"{self.labels}",
            f"for {self.age:.3f} s",
            runner and f"in {runner}",
            self.file and f"at {self.file}:{self.line}",
            self.context and f"with {self.context}",
        ]
        return " ".join(part for part in parts if part)


class Snapshot:
    """A block as it is right now. Taking one is quick; `fields` reads source files."""

    def __init__(self, flight: Flight, now: int) -> None:
        block = flight.block or Block(flight.name, 0)
        thread_id, task = block.thread_id, block.task
        self.context, self.location = block.context, block.location
        self._facts = {
            "timer": flight.name,
            "labels": dict(flight.labels),
            "age": max(now - flight.start, 0) / 1e9,
            "thread": thread_name(thread_id),
            "task": task and task_name(task),
        }
        if thread_id is None:
            self._stack = []
        elif task is None:
            self._stack = stacks.snapshot(stacks.thread_frames(thread_id))
        else:
            self._stack = stacks.snapshot(stacks.task_frames(task, thread_id))

    def fields(self) -> dict[str, Any]:
        return self._facts | stacks.describe(self._stack)


def in_flight(*, bus: Bus | None = None) -> list[InFlight]:
    """The timed blocks that are running now, oldest first."""
    core = core_of(bus)
    flights = core.in_flight()
    locate(flights)
    now = clock.now_ns()
    return [
        InFlight(
            context=read_context(snapshot.context, core.is_secret),
            location=snapshot.location,
            **core.masked(snapshot.fields()),
        )
        for snapshot in [Snapshot(flight, now) for flight in flights]
    ]


def locate(flights: list[Flight]) -> None:
    """Find, among this loop's waiting tasks, the blocks that began while nothing watched."""
    lost = {each.timer: each for each in flights if not (each.block and each.block.thread_id)}
    for task in _tasks() if lost else ():
        for link, _ in stacks.awaits(stacks.coroutine_of(task)):
            for timer in _entered_by(link):
                if (flight := lost.pop(timer, None)) is not None:
                    block = flight.block or Block(flight.name, flight.start)
                    block.thread_id, block.task = native.get_ident(), task
                    block.context = context_of(task)
                    flight.note(block)


def _entered_by(coroutine: object) -> Iterator[Timer]:
    """Inside a `with`, a frame holds the exit method: bound or, from Python 3.14, before `self`."""
    referents: list[Any] = [*gc.get_referents(coroutine), None]
    for held, after in itertools.pairwise(referents):
        is_bound = type(held) is MethodType
        method, owner = (held.__func__, held.__self__) if is_bound else (held, after)
        if type(owner) is Timer and (method is Timer.__exit__ or method is Timer.__aexit__):
            yield owner


def context_of(task: Task) -> contextvars.Context:
    """A copy of a task's context. Before Python 3.12, asyncio has no call for it."""
    if hasattr(task, "get_context"):
        found = [task.get_context()]
    else:
        found = [getattr(task, "context", None), *gc.get_referents(task)]
    contexts = (each for each in found if isinstance(each, contextvars.Context))
    return next(contexts, contextvars.Context()).copy()


def _tasks() -> Iterator[Task]:
    if (loop := current_loop()) is None:
        return
    if isinstance(loop.native, asyncio.AbstractEventLoop):
        yield from asyncio.all_tasks(loop.native)
        return
    tasks = [sys.modules["trio"].lowlevel.current_root_task()]
    while tasks:
        yield (task := tasks.pop())
        for nursery in task.child_nurseries:
            tasks += nursery.child_tasks
