"""A look at where tasks await.

Of many tasks, only a few are looked at, which stand for the others. In a pipeline nearly all wait
at its entrance, and it is the few inside that tell. So those that have moved since the last look
are drawn apart from the rest.
"""

import asyncio
import gc
import itertools
import operator
import random
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from asyncmon._probes import stacks
from asyncmon._probes.sampling.accounts import Spent, Spot
from asyncmon._probes.sampling.timers import Timers
from asyncmon._probes.sampling.traces import DEEPEST, Traces
from asyncmon._probes.sampling.window import Actor, End
from asyncmon._probes.tasks import awaits, context_of, coroutine_of
from asyncmon._runtime.frames import is_our_frame, module_of
from asyncmon._runtime.loops import Loop, Task

_DRAWN = 16  # of each kind, at a look

_future_of = operator.attrgetter("_fut_waiter")
_turns_of = operator.attrgetter("_schedule_points")


class _Seen(NamedTuple):
    actor: Actor
    spot: Spot


class Tasks:
    """The time between two looks is shared equally between what each has found."""

    def __init__(self, traces: Traces, timers: Timers) -> None:
        self._traces = traces
        self._timers = timers
        self._sample = random.Random().sample
        self._now: Counter[_Seen] = Counter()  # how many tasks
        self._mains: list[_Seen] = []  # these are looked at far more often than the others
        self._spent: Counter[_Seen] = Counter()
        self._since_look_ns = 0  # in this window
        self._futures: list[object] = []  # weak references, which mark those that were awaited
        self._turns: set[int] = set()  # for each of trio's tasks, its id plus its count of turns

    def count(self) -> int:
        return round(self._now.total()) + len(self._mains)

    def commonest(self) -> Spot | None:
        return self._now.most_common(1)[0][0].spot if self._now else None

    def pass_time(self, nanoseconds: int) -> None:
        self._since_look_ns += nanoseconds
        for seen, count in self._now.items():
            self._spent[seen] += count * nanoseconds
        for seen in self._mains:
            self._spent[seen] += nanoseconds

    def look_at_mains(self, loops: Sequence[Loop]) -> None:
        mains = _main_tasks(loops)
        self._mains = list(filter(None, (self._look_at(task, is_main=True) for task in mains)))

    def look(self, loops: Sequence[Loop]) -> None:
        now: Any = Counter()
        natives = [one.native for one in loops if isinstance(one.native, asyncio.AbstractEventLoop)]
        runners = list(filter(None, (loop.find_runner() for loop in loops)))
        groups = [*self._asyncio_groups(natives), *self._trio_groups(runners)]
        for main, group in itertools.product(_main_tasks(loops), groups):
            if main in group:
                group.remove(main)
        for task, count in self._drawn(groups):
            is_abandoned = hasattr(task, "get_loop") and task.get_loop() not in natives
            if not is_abandoned and (seen := self._look_at(task)):
                now[seen] += count
        for seen in now.keys() | self._now.keys():
            self._spent[seen] += (now[seen] - self._now[seen]) * self._since_look_ns / 2
        self._now = now
        self._since_look_ns = 0

    def settle(self) -> list[Spent]:
        spent = self._spent
        self._spent = Counter()
        self._since_look_ns = 0
        return [Spent("awaiting", *seen, time) for seen, time in spent.items()]

    def _drawn(self, groups: Iterable[list[Task]]) -> Iterator[tuple[Task, float]]:
        """Some tasks, each with the number that it stands for."""
        for group in groups:
            drawn = group if len(group) <= _DRAWN else self._sample(group, _DRAWN)
            for task in drawn:
                yield task, len(group) / len(drawn)

    def _asyncio_groups(self, loops: list[Any]) -> list[list[Task]]:
        """With no loop in Python, as there may be many thousands."""
        tasks = _asyncio_tasks(loops)
        if len(tasks) <= _DRAWN:
            self._futures = []
            return [tasks]
        futures = list(map(_future_of, tasks))
        is_suspended = list(map(operator.is_not, futures, itertools.repeat(None)))
        suspended, others = _parted(tasks, is_suspended)
        futures = list(itertools.compress(futures, is_suspended))
        were_awaited = list(map(weakref.getweakrefcount, futures))
        self._futures = list(map(weakref.ref, futures))
        ready = list(itertools.filterfalse(operator.methodcaller("done"), others))
        return [*_parted(suspended, were_awaited), ready]

    def _trio_groups(self, runners: list[Any]) -> tuple[list[Task], list[Task]]:
        tasks = [task for runner in runners for task in runner.tasks.copy()]
        turns = list(map(operator.add, map(id, tasks), map(_turns_of, tasks)))
        stood_still = list(map(self._turns.__contains__, turns))
        self._turns = set(turns)
        return _parted(tasks, stood_still)

    def _look_at(self, task: Task, is_main: bool = False) -> _Seen | None:
        frames = _frames_of(task)
        if not frames:
            return None
        if not hasattr(task, "get_loop"):
            return self._of_trio(task, frames, is_main)
        awaited = _awaited_by(task, frames)
        while isinstance(awaited, asyncio.Task) and len(frames) < DEEPEST:
            inner = _frames_of(awaited)
            if not inner or any(map(stacks.is_users_frame, inner)):
                break
            frames += inner  # with none of the user's code, that task cannot say where it is
            awaited = _awaited_by(awaited, inner)
        return self._seen(task, _asyncio_actor(task), frames, _end_for(awaited))

    def _of_trio(self, task: Task, frames: list[FrameType], is_main: bool) -> _Seen | None:
        if module_of(frames[0]).startswith("trio._core"):  # one of its own
            return None
        is_ready = getattr(task, "_next_send_fn", None) is not None
        return self._seen(
            task, "main task" if is_main else "task", frames, "turn" if is_ready else ""
        )

    def _seen(self, task: Task, actor: Actor, frames: list[FrameType], end: End) -> _Seen:
        timer = self._timers.innermost(context_of(task)) if self._timers.are_used() else None
        return _Seen(actor, Spot(self._traces.of(frames[-DEEPEST:]), timer, end))


def _main_tasks(loops: Sequence[Loop]) -> list[Task]:
    return list(filter(None, (loop.find_main_task() for loop in loops)))


def _asyncio_tasks(loops: list[Any]) -> list[Task]:
    """At least the unfinished tasks of these loops. `all_tasks` is a loop in Python before 3.14."""
    if not loops or sys.version_info >= (3, 14):
        return [task for loop in loops for task in asyncio.all_tasks(loop)]
    known = vars(asyncio.tasks)
    registry = known["_all_tasks"] if sys.version_info < (3, 12) else known["_scheduled_tasks"]
    return list(filter(None, map(operator.call, list(registry.data))))


def _parted(tasks: list[Task], answers: list[Any]) -> tuple[list[Task], list[Task]]:
    ayes = list(itertools.compress(tasks, answers))
    noes = list(itertools.compress(tasks, map(operator.not_, answers)))
    return ayes, noes


def _frames_of(task: Task) -> list[FrameType]:
    """Empty if it is running, done or ours."""
    coroutine = coroutine_of(task)
    if getattr(coroutine, "cr_running", False):
        return []
    frames = [frame for _, frame in awaits(coroutine)]
    is_ours = frames and is_our_frame(frames[0]) and not any(map(stacks.is_users_frame, frames))
    return [] if is_ours else frames


def _awaited_by(task: Task, frames: list[FrameType]) -> Any:
    """A future. In Python 3.11, `wait_for` waits for a task through another."""
    future = _future_of(task)
    if frames[-1].f_code.co_name != "wait_for" or future is None or future.done():
        return future
    *_, (link, _) = awaits(coroutine_of(task))
    return next((one for one in gc.get_referents(link) if type(one) is asyncio.Task), future)


def _callback_names(future: Any) -> list[str]:
    callbacks = getattr(future, "_callbacks", None) or ()
    return [getattr(callback, "__qualname__", "") for callback, _ in callbacks]


def _asyncio_actor(task: Task) -> Actor:
    names = _callback_names(task)
    if any("run_until_complete" in name for name in names):
        return "main task"
    is_awaited = any(not name.startswith(("set.", "list.")) for name in names)
    return "task" if is_awaited else "loose task"


def _end_for(future: Any) -> End:
    if future is None or future.done():
        return "turn"
    if isinstance(future, asyncio.Task) or hasattr(future, "_children"):
        return "tasks"
    is_executors = any(name.startswith("_chain_future") for name in _callback_names(future))
    return "executor" if is_executors else ""
