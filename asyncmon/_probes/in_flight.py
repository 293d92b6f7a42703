"""The timed blocks that have begun and not ended, and where each of them is."""

import gc
import itertools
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
from asyncmon._probes.tasks import awaits, context_of, coroutine_of, task_frames, tasks_of_this_loop
from asyncmon._runtime import clock, native
from asyncmon._runtime.loops import Task, task_name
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
        parts = [repr(self.timer)]
        if self.labels:
            parts.append(str(self.labels))
        parts.append(f"for {self.age:.3f} s")
        if self.task:
            parts.append(f"in task {self.task!r}")
        elif self.thread:
            parts.append(f"in thread {self.thread!r}")
        if self.file:
            parts.append(f"at {self.file}:{self.line}")
        if self.context:
            parts.append(f"with {self.context}")
        return " ".join(parts)


class Snapshot:
    """A block as it is right now. Taking one is quick; `fields` reads source files."""

    def __init__(self, flight: Flight, age_ns: int) -> None:
        block = flight.block or Block(flight.name, 0)
        # Read once, as the block lets go of its task when it ends.
        thread_id = block.thread_id
        task = block.task
        self.context = block.context
        self.location = block.location
        self._facts = {
            "timer": flight.name,
            "labels": dict(flight.labels),
            "age": max(age_ns, 0) / 1e9,
            "thread": thread_name(thread_id),
            "task": None if task is None else task_name(task),
        }
        if thread_id is None:
            self._stack = []
        elif task is None:
            self._stack = stacks.snapshot(stacks.thread_frames(thread_id))
        else:
            self._stack = stacks.snapshot(task_frames(task, thread_id))

    def fields(self) -> dict[str, Any]:
        return self._facts | stacks.describe(self._stack)


def in_flight(*, bus: Bus | None = None) -> list[InFlight]:
    """The timed blocks that are running now, oldest first."""
    core = core_of(bus)
    flights = core.in_flight()
    locate(flights)
    now = clock.now_ns()
    snapshots = [Snapshot(flight, now - flight.start) for flight in flights]
    return [
        InFlight(
            context=read_context(snapshot.context, core.is_secret),
            location=snapshot.location,
            **core.masked(snapshot.fields()),
        )
        for snapshot in snapshots
    ]


def locate(flights: list[Flight]) -> None:
    """Find, among this loop's waiting tasks, the blocks that began while nothing watched."""
    lost = {flight.timer: flight for flight in flights if not _is_located(flight)}
    if not lost:
        return
    for task in tasks_of_this_loop():
        for link, _ in awaits(coroutine_of(task)):
            for timer in _entered_by(link):
                if timer in lost:
                    _note_place(lost.pop(timer), task)


def _is_located(flight: Flight) -> bool:
    block = flight.block
    return block is not None and block.thread_id is not None


def _note_place(flight: Flight, task: Task) -> None:
    block = flight.block or Block(flight.name, flight.start)
    block.thread_id = native.get_ident()
    block.task = task
    block.context = context_of(task)
    flight.note(block)


def _entered_by(coroutine: object) -> Iterator[Timer]:
    """The timers in whose `with` block a coroutine is suspended.

    Its frame holds each one's exit method: bound or, from Python 3.14, just before its `self`.
    """
    referents: list[Any] = [*gc.get_referents(coroutine), None]
    for method, owner in itertools.pairwise(referents):
        if type(method) is MethodType:
            owner = method.__self__
            method = method.__func__
        if type(owner) is Timer and (method is Timer.__exit__ or method is Timer.__aexit__):
            yield owner
