"""The tasks, threads and children that have died in a run, alike ones together."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Self

import msgspec

from asyncmon._events.event import Event
from asyncmon._state.format import BEAT, SAME_MOMENT, Death
from asyncmon.runs._read.incidents import MOST, has_room
from asyncmon.runs._read.series import Process


@dataclass(eq=False)
class Died:
    death: Death
    """The first, with the count of all."""
    process: Process
    time_ns: int
    """These two are of the latest."""
    ranks: list[int] = field(default_factory=list)


class Deaths:
    """What finds no room is counted in `left_out`."""

    def __init__(self, left_out: Counter[str]) -> None:
        self._left_out = left_out
        self._logged: dict[Hashable, Died] = {}

    def add(self, event: Event, process: Process) -> None:
        try:
            death = msgspec.convert(event.data, Death)
        except (msgspec.ValidationError, ValueError):  # a program may log anything under this name
            return
        key = process, _kind_of(death)
        if known := self._logged.get(key):
            known.death = _with_more(known.death, death)
            known.time_ns = event.time_ns
        elif has_room(self._logged, key, "kinds of deaths", self._left_out):
            self._logged[key] = Died(death, process, event.time_ns)

    def can_take_in(self, later: Self) -> bool:
        return len(self._logged) + len(later._logged) <= MOST

    def take_in(self, later: Self) -> None:
        """Add those of other processes."""
        self._logged |= later._logged

    def of(self, ranks: dict[Process, int | None]) -> list[Died]:
        """Those in these processes, with the tasks that running ones still hold."""
        alike: dict[Hashable, Died] = {}
        for died in (*self._logged.values(), *_held_by(ranks)):
            if died.process not in ranks:
                continue
            joined = Died(died.death, died.process, died.time_ns)
            if known := alike.get(_kind_of(died.death)):
                joined.death = _with_more(known.death, died.death)
                joined.ranks = known.ranks
            if (rank := ranks[died.process]) is not None:
                joined.ranks.append(rank)
            alike[_kind_of(died.death)] = joined
        return list(alike.values())

    def crash_of(self, child: Process) -> Death | None:
        """A child's crash names no process. It is taken for that of one that went just then."""
        if child.presence is None or child.presence.sign != "gone":
            return None
        for died in self._logged.values():
            is_parents = (died.process.start or {}).get("pid") == child.presence.state.parent
            is_then = abs(died.time_ns - child.presence.state.time_ns) < (SAME_MOMENT + BEAT) * 1e9
            if died.death.kind == "child" and is_parents and is_then:
                return died.death
        return None


def _held_by(processes: Iterable[Process]) -> Iterable[Died]:
    """One that ends with a word logs them."""
    for process in processes:
        if process.end is None and process.presence is not None:
            state = process.presence.state
            held = [death for death in state.deaths if death.is_held and not death.is_gathered]
            yield from (Died(death, process, state.time_ns) for death in held)


def _kind_of(death: Death) -> Hashable:
    return death.cause, death.is_held


def _with_more(first: Death, later: Death) -> Death:
    return msgspec.structs.replace(first, count=first.count + later.count)
