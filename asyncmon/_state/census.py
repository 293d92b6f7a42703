"""Where a process's threads and tasks are, and for how long each has not woken up.

A thread has woken up if its CPU clock has moved, and a task if it awaits another future. So a
download that trickles is not still, though it is always seen at the same line.
"""

import itertools
import operator
import os
import random
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from asyncmon._probes import stacks
from asyncmon._probes.sampling import kernel, task_view
from asyncmon._probes.sampling.loops import follow_loop
from asyncmon._probes.sampling.traces import DEEPEST, Trace, Traces
from asyncmon._probes.sampling.window import Actor, CodeLine, End, State
from asyncmon._runtime import signals, threads
from asyncmon._runtime.loops import Loop, Task
from asyncmon._state.format import Position
from asyncmon._state.thread_waits import may_time_out_in, threads_joined_in

MOST_POSITIONS = 40
TASKS_A_SECOND = 400
"""With more tasks than that, they are looked at less often than at each beat."""

_DRAWN = 6  # tasks whose stacks are taken at one look, of those that have moved and of the others
_MOST_DRAWN = 20_000  # of the others, once no more than those few have moved
_LISTED_FOR_ONE = 10  # finished tasks, which cost less
_OUTERMOST = 4  # frames, which tell a pool's worker
_CALLED = 8  # frames at each end of what the user's line has called
_BUSY = 0.5  # of the time since the last look
_OTHER_MOVERS = Position("awaiting", "task", 0, 0, ())  # any of which may be making progress


class _Whereabouts(NamedTuple):
    state: State
    actor: Actor
    trace: Trace
    end: End = ""
    is_joined: bool = False
    is_timed: bool = False


@dataclass(slots=True, eq=False)
class _Stay:
    """Of one thread or of alike tasks, for as long as its mark is the same."""

    mark: object
    since: float
    where: _Whereabouts | None = None
    is_drawn: bool = False
    joins: Collection[int] = ()  # the threads that it waits for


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
        self._tasks: dict[object, _Stay] = {}
        self._looked = 0.0

    def look_at_threads(self, now: float) -> list[Position]:
        main_id = self._main_id
        main_before = self._threads.get(main_id)
        stays = {}
        for thread_id, frames in stacks.frames_of_other_threads(DEEPEST).items():
            if not threads.is_ours(thread_id):
                stays[thread_id] = self._stay_of_thread(thread_id, frames, now)
        _mark_joined(stays, main_id)
        self.loops = {thread: loop for thread, loop in self.loops.items() if thread in stays}
        self.has_main_thread_moved = _lines_of(main_before) != _lines_of(stays.get(main_id))
        self._threads = stays
        self._looked = now
        self._traces.forget_if_many()
        return _positions(((stay, 1.0) for stay in stays.values()), now)

    def look_at_tasks(self, now: float) -> list[Position]:
        """With no loop in Python, as there may be many thousands. Alike tasks share a stay."""
        loops = list(self.loops.values())
        tasks, marks = _marked(loops)
        moved = _Stay(None, now)
        stays = list(map(self._tasks.get, marks, itertools.repeat(moved)))
        self._tasks = dict(zip(marks, stays, strict=True))
        self.known_tasks = len(tasks) + len(task_view.task_registry()) // _LISTED_FOR_ONE
        counts = Counter(stays)
        weighed = [(stay, float(count)) for stay, count in counts.items() if stay.is_drawn]
        have_moved = list(map(operator.is_, stays, itertools.repeat(moved)))
        are_known = map(operator.or_, have_moved, map(operator.attrgetter("is_drawn"), stays))
        movers = list(itertools.compress(range(len(tasks)), have_moved))
        unseen = list(itertools.compress(range(len(tasks)), map(operator.not_, are_known)))
        most_unseen = _MOST_DRAWN if len(movers) <= _DRAWN else _DRAWN
        for group, most in ((movers, _DRAWN), (unseen, most_unseen)):
            drawn = group if len(group) <= most else self._sample(group, most)
            seen = self._draw([(tasks[index], stays[index].since) for index in drawn], loops)
            for index, stay in zip(drawn, seen, strict=True):
                self._tasks[marks[index]] = stay
                weighed.append((stay, len(group) / len(drawn)))
        positions = _positions(weighed, now)
        return positions if len(movers) <= _DRAWN else [*positions, _OTHER_MOVERS]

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
        follow_loop(self.loops, thread_id, trace, frames)
        is_running = kernel.is_blocked(native_id) is False
        if before is not None and type(before.mark) is int and cpu_ns is not None:
            is_running |= cpu_ns - before.mark > _BUSY * (now - self._looked) * 1e9
        actor: Actor = "worker" if trace.is_pools else "thread"
        if thread_id == self._main_id:
            actor = "main thread"
        state: State = "running" if is_running else "waiting"
        where = _Whereabouts(state, actor, trace, is_timed=may_time_out_in(frames))
        mark = trace if cpu_ns is None else cpu_ns
        return _Stay(mark, now, where, joins=threads_joined_in(frames))

    def _draw(self, drawn: list[tuple[Task, float]], loops: list[Loop]) -> Iterator[_Stay]:
        """Take the stacks of these tasks, each of which has stood still since that time."""
        mains = task_view.main_tasks(loops)
        natives = task_view.asyncio_loops(loops)
        alike: dict[object, _Stay] = {}
        for task, since in drawn:
            is_abandoned = hasattr(task, "get_loop") and task.get_loop() not in natives
            where = None
            is_lasting = True
            if not is_abandoned and (view := task_view.view_of(task, is_main=task in mains)):
                trace = self._traces.of(view.frames[-DEEPEST:])
                is_timed = may_time_out_in(view.frames)
                where = _Whereabouts("awaiting", view.actor, trace, view.end, is_timed=is_timed)
                is_lasting = not view.is_borrowed
            yield alike.setdefault((where, since), _Stay(None, since, where, is_drawn=is_lasting))


def most_telling(positions: list[Position]) -> tuple[Position, ...]:
    """Those in the user's code come first, and among them the main ones and those that move."""

    def rank(position: Position) -> tuple[bool, bool, float, int]:
        is_users = any(line.source is not None for line in position.lines) or not position.count
        return not position.actor.startswith("main"), not is_users, position.still, -position.count

    return tuple(sorted(positions, key=rank)[:MOST_POSITIONS])


def _marked(loops: list[Loop]) -> tuple[list[Task], list[object]]:
    """The unfinished tasks, each with a mark that changes whenever it wakes up.

    A mark holds a weak reference, as an id alone could be used again.
    """
    known = task_view.asyncio_tasks(task_view.asyncio_loops(loops))
    futures = list(map(task_view.future_of, known))
    is_suspended = list(map(operator.is_not, futures, itertools.repeat(None)))
    tasks = list(itertools.compress(known, is_suspended))
    awaited = list(map(weakref.ref, itertools.compress(futures, is_suspended)))
    list(map(hash, awaited))  # which they keep, and could not work out once a future is freed
    marks: list[object] = list(zip(map(id, tasks), awaited, strict=True))
    others = itertools.compress(known, map(operator.not_, is_suspended))
    awake = list(itertools.filterfalse(operator.methodcaller("done"), others))
    marks += [object() for _ in awake]
    trios = task_view.trio_tasks(loops)
    marks += zip(map(weakref.ref, trios), map(task_view.turns_of, trios), strict=True)
    return tasks + awake + trios, marks


def _mark_joined(stays: dict[int, _Stay], main_id: int) -> None:
    joined: set[int] = set()
    joining = {main_id} & stays.keys()
    while joining:
        joining = stays.keys() & {one for thread in joining for one in stays[thread].joins} - joined
        joined |= joining
    for thread_id, stay in stays.items():
        if stay.where is not None and stay.where.is_joined != (thread_id in joined):
            stay.where = stay.where._replace(is_joined=thread_id in joined)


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
    shape = where.trace.shape("awaiting" if where.state == "awaiting" else "waiting")
    return Position(
        where.state,
        where.actor,
        count,
        round(still, 2),
        tuple(_telling_frames(shape.frames)),
        shape.end or where.end,
        where.trace.has_driver,
        where.is_joined,
        where.is_timed,
    )


def _telling_frames(frames: tuple[CodeLine, ...]) -> list[CodeLine]:
    users = [index for index, frame in enumerate(frames) if frame.source is not None]
    called = range(users[-1] + 1 if users else 0, len(frames))
    kept = {*range(_OUTERMOST), *users, *called[:_CALLED], *called[-_CALLED:]}
    return [frame for index, frame in enumerate(frames) if index in kept]
