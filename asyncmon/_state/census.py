"""Where a process's threads and tasks are, and for how long each has not woken up.

A thread has woken up if its CPU clock has moved, and a task if it awaits another future. So a
download that trickles is not still, though it is always seen at the same line.
"""

import os
import random
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from asyncmon._probes import stacks
from asyncmon._probes.running_loops import loop_in
from asyncmon._probes.sampling import kernel, task_view
from asyncmon._probes.sampling.interrupts import interrupts
from asyncmon._probes.sampling.traces import DEEPEST, Described, Trace, Traces
from asyncmon._probes.sampling.window import Actor, End, State
from asyncmon._runtime import signals, threads
from asyncmon._runtime.loops import Loop, Task, task_is_done
from asyncmon._sites.stack import CodeLine
from asyncmon._state.format import Position

MOST_POSITIONS = 40
TASKS_A_SECOND = 700
"""With more tasks than that, they are looked at less often than at each beat."""

_DRAWN = 32  # tasks whose stacks are taken at one look, while many move
_MOST_DRAWN = 20_000  # once hardly any does
_OUTERMOST = 4  # frames, which tell a pool's worker
_CALLED = 8  # frames at each end of what the user's line has called
_BUSY = 0.5  # of the time since the last look


class _Whereabouts(NamedTuple):
    state: State
    actor: Actor
    trace: Trace
    end: End = ""


@dataclass(slots=True)
class _Stay:
    """Of one thread or task, for as long as its mark is the same."""

    mark: object
    since: float
    where: _Whereabouts | None = None
    is_drawn: bool = False


class Census:
    """Times are seconds, on any one clock."""

    def __init__(self) -> None:
        self.has_main_thread_moved = True
        """Whether its stack is another than at the last look."""
        self.loops: dict[int, Loop] = {}
        self.known_tasks = 0
        """How many the last look at them had to go through."""
        self._main_id = signals.main_thread_id()
        self._traces = Traces()
        self._sample = random.Random().sample
        self._threads: dict[int, _Stay] = {}
        self._tasks: dict[int, _Stay] = {}
        self._looked = 0.0

    def look_at_threads(self, now: float) -> list[Position]:
        main_id = self._main_id
        main_before = self._threads.get(main_id)
        stays = {}
        for thread_id, frames in stacks.frames_of_other_threads(DEEPEST).items():
            if not threads.is_ours(thread_id):
                stays[thread_id] = self._stay_of_thread(thread_id, frames, now)
        self.loops = {thread: loop for thread, loop in self.loops.items() if thread in stays}
        self.has_main_thread_moved = _lines_of(main_before) != _lines_of(stays.get(main_id))
        self._threads = stays
        self._looked = now
        self._traces.forget_if_many()
        return _positions(((stay, 1.0) for stay in stays.values()), now)

    def look_at_tasks(self, now: float) -> list[Position]:
        loops = list(self.loops.values())
        stays = {}
        moved = []
        unseen = []
        tasks = task_view.tasks_of(loops)
        self.known_tasks = len(tasks)
        for task in tasks:
            if task_is_done(task):
                continue
            mark = _mark_of(task)
            stay = self._tasks.get(id(task))
            if stay is None or mark is None or stay.mark != mark:
                stay = _Stay(mark, now)
                moved.append((task, stay))
            elif not stay.is_drawn:
                unseen.append((task, stay))
            stays[id(task)] = stay
        self._tasks = stays
        weighed = [(stay, 1.0) for stay in stays.values() if stay.is_drawn]
        weighed += self._draw(moved, _DRAWN, loops)
        weighed += self._draw(unseen, _DRAWN if len(moved) > _DRAWN else _MOST_DRAWN, loops)
        return _positions(weighed, now)

    def _stay_of_thread(self, thread_id: int, frames: list[FrameType], now: float) -> _Stay:
        native_id = os.getpid() if thread_id == self._main_id else threads.native_id_of(thread_id)
        cpu_ns = kernel.cpu_ns_of(native_id)
        before = self._threads.get(thread_id)
        if before is not None and cpu_ns is not None and before.mark == cpu_ns:
            if before.where is not None:
                before.where = before.where._replace(state="waiting")
            return before
        trace = self._traces.of(frames)
        if cpu_ns is None and before is not None and before.mark is trace:
            return before
        self._follow_loop(thread_id, trace, frames)
        is_running = kernel.is_blocked(native_id) is False
        if before is not None and type(before.mark) is int and cpu_ns is not None:
            is_running |= cpu_ns - before.mark > _BUSY * (now - self._looked) * 1e9
        actor: Actor = "worker" if trace.is_pools else "thread"
        if thread_id == self._main_id:
            actor = "main thread"
        where = _Whereabouts("running" if is_running else "waiting", actor, trace)
        return _Stay(trace if cpu_ns is None else cpu_ns, now, where)

    def _follow_loop(self, thread_id: int, trace: Trace, frames: list[FrameType]) -> None:
        loop = loop_in(frames, thread_id) if trace.has_driver else None
        if loop is None and thread_id == self._main_id:
            loop = interrupts.uvloop()
        if loop is None:
            self.loops.pop(thread_id, None)
        else:
            self.loops[thread_id] = loop

    def _draw(
        self, group: list[tuple[Task, _Stay]], most: int, loops: list[Loop]
    ) -> Iterator[tuple[_Stay, float]]:
        """Take the stacks of some, and give each with the number of tasks that it stands for."""
        drawn = group if len(group) <= most else self._sample(group, most)
        mains = task_view.main_tasks(loops)
        for task, stay in drawn:
            stay.is_drawn = True
            if view := task_view.view_of(task, is_main=task in mains):
                trace = self._traces.of(view.frames[-DEEPEST:])
                stay.where = _Whereabouts("awaiting", view.actor, trace, view.end)
            yield stay, len(group) / len(drawn)


def most_telling(positions: list[Position]) -> tuple[Position, ...]:
    """Those in the user's code come first, and among them the main ones and those that move."""

    def rank(position: Position) -> tuple[bool, bool, float, int]:
        is_users = any(line.source is not None for line in position.lines)
        return not position.actor.startswith("main"), not is_users, position.still, -position.count

    return tuple(sorted(positions, key=rank)[:MOST_POSITIONS])


def _mark_of(task: Any) -> object:
    """What changes whenever it wakes up. None if it is awake. An id could be used again."""
    if not hasattr(task, "get_loop"):
        return weakref.ref(task), task_view.turns_of(task)
    future = task_view.future_of(task)
    return None if future is None else weakref.ref(future)


def _lines_of(stay: _Stay | None) -> object:
    return stay and stay.where and stay.where.trace.shape("waiting").frames


def _positions(weighed: Iterable[tuple[_Stay, float]], now: float) -> list[Position]:
    counts: Any = Counter()
    latest: dict[_Whereabouts, float] = {}
    for stay, weight in weighed:
        if stay.where is not None:
            counts[stay.where] += weight
            latest[stay.where] = max(stay.since, latest.get(stay.where, 0))
    return [_position(where, round(counts[where]), now - since) for where, since in latest.items()]


def _position(where: _Whereabouts, count: int, still: float) -> Position:
    state, actor, trace, end = where
    shape = trace.shape("awaiting" if state == "awaiting" else "waiting")
    lines = tuple(CodeLine(*frame) for frame in _telling_frames(shape.frames))
    return Position(state, actor, count, round(still, 2), lines, shape.end or end, trace.has_driver)


def _telling_frames(frames: tuple[Described, ...]) -> list[Described]:
    users = [index for index, frame in enumerate(frames) if frame.source is not None]
    called = range(users[-1] + 1 if users else 0, len(frames))
    kept = {*range(_OUTERMOST), *users, *called[:_CALLED], *called[-_CALLED:]}
    return [frame for index, frame in enumerate(frames) if index in kept]
