"""A look at where tasks await.

Of many tasks, only a few are looked at, which stand for the others. In a pipeline nearly all wait
at its entrance, and it is the few inside that tell. So those that have moved since the last look
are drawn apart from the rest.
"""

import itertools
import operator
import random
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from asyncmon._probes.sampling import task_view
from asyncmon._probes.sampling.accounts import Spent, Spot
from asyncmon._probes.sampling.timers import Timers
from asyncmon._probes.sampling.traces import DEEPEST, Traces
from asyncmon._probes.sampling.window import Actor
from asyncmon._probes.tasks import context_of
from asyncmon._runtime.loops import Loop, Task

_DRAWN = 16  # of each kind, at a look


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
        mains = task_view.main_tasks(loops)
        self._mains = list(filter(None, (self._look_at(task, is_main=True) for task in mains)))

    def look(self, loops: Sequence[Loop]) -> None:
        now: Any = Counter()
        natives = task_view.asyncio_loops(loops)
        groups = [*self._asyncio_groups(natives), *self._trio_groups(loops)]
        for main, group in itertools.product(task_view.main_tasks(loops), groups):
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
        tasks = task_view.asyncio_tasks(loops)
        if len(tasks) <= _DRAWN:
            self._futures = []
            return [tasks]
        futures = list(map(task_view.future_of, tasks))
        is_suspended = list(map(operator.is_not, futures, itertools.repeat(None)))
        suspended, others = _parted(tasks, is_suspended)
        futures = list(itertools.compress(futures, is_suspended))
        were_awaited = list(map(weakref.getweakrefcount, futures))
        self._futures = list(map(weakref.ref, futures))
        ready = list(itertools.filterfalse(operator.methodcaller("done"), others))
        return [*_parted(suspended, were_awaited), ready]

    def _trio_groups(self, loops: Sequence[Loop]) -> tuple[list[Task], list[Task]]:
        tasks = task_view.trio_tasks(loops)
        turns = list(map(operator.add, map(id, tasks), map(task_view.turns_of, tasks)))
        stood_still = list(map(self._turns.__contains__, turns))
        self._turns = set(turns)
        return _parted(tasks, stood_still)

    def _look_at(self, task: Task, is_main: bool = False) -> _Seen | None:
        view = task_view.view_of(task, is_main)
        if view is None:
            return None
        timer = self._timers.innermost(context_of(task)) if self._timers.are_used() else None
        return _Seen(view.actor, Spot(self._traces.of(view.frames[-DEEPEST:]), timer, view.end))


def _parted(tasks: list[Task], answers: list[Any]) -> tuple[list[Task], list[Task]]:
    ayes = list(itertools.compress(tasks, answers))
    noes = list(itertools.compress(tasks, map(operator.not_, answers)))
    return ayes, noes
