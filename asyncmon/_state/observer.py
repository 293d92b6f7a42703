"""Taking down this process's state."""

from collections import Counter
from typing import Any

import msgspec

from asyncmon._core import Core
from asyncmon._probes import stacks
from asyncmon._probes.sampling import sampler
from asyncmon._runtime import clock, identity, suspensions, threads
from asyncmon._runtime.loops import Loop
from asyncmon._state.census import TASKS_A_SECOND, Census, most_telling
from asyncmon._state.format import COMPUTING, Memory, OpenBlocks, Position, ProcessState
from asyncmon._state.surroundings import CollectiveWatch, MemoryWatch
from asyncmon._state.ties import TiesWatch

_MOST_TIMERS = 10


class Observer:
    """`who` has the fields that name the process in its start event."""

    def __init__(self, core: Core, who: dict[str, Any], stall_after_ns: int | None) -> None:
        self._core = core
        self._began_ns = clock.real_ns()
        names = ("run_id", "attempt", "host", "pid", "rank", "world_size", "parent")
        self.first = ProcessState(
            format="asyncmon.state",
            version=1,
            **{name: who.get(name) for name in names},  # type: ignore[arg-type]
            pid_space=identity.pid_space(),
            library_folders=stacks.library_folders(),
            stall_after=stall_after_ns and stall_after_ns / 1e9,
            time_ns=sampler.wall_ns(),
            monotonic_ns=self._began_ns,
        )
        """What is known with no look."""
        self._census = Census()
        self._memory: MemoryWatch | None = None
        self._ties = TiesWatch()
        self._collective = CollectiveWatch()
        self._looked = 0.0  # like all times here, in seconds since it began
        self._cpu = threads.hosts_cpu_ns() / 1e9
        self._step: int | None = None
        self._quiet_since = 0.0
        self._tasks_due = 0.0
        self._tasks: list[Position] = []
        self._open_blocks: tuple[OpenBlocks, ...] = ()

    @property
    def loops(self) -> list[Loop]:
        return list(self._census.loops.values())

    def look(self) -> ProcessState:
        now = self._now()
        step = self._core.steps.latest
        has_stepped = step != self._step
        quiet = self._quiet_for(now, has_stepped)
        self._step = step
        positions = []
        # Without the GIL, a look stops all threads. That must hold up none behind another.
        if quiet or stacks.can_look_often() or threads.is_host_single():
            positions = self._census.look_at_threads(now)
            if now >= self._tasks_due or not self._census.loops:
                self._look_at_tasks(now)
            positions += self._tasks
        has_moved = has_stepped or self._census.has_main_thread_moved or not positions
        return self.stamped(
            self.first,
            quiet=round(quiet, 2),
            positions=most_telling(positions),
            open_blocks=self._open_blocks,
            collective=self._collective.read(now, has_moved),
            memory=self.memory(),
            ties=self._ties.read(now, quiet),
        )

    def stamped(self, state: ProcessState, **fields: Any) -> ProcessState:
        """With the present time and step, and these fields."""
        window_ns = self._core.window_of()
        return msgspec.structs.replace(
            state,
            time_ns=sampler.wall_ns(),
            monotonic_ns=clock.real_ns(),
            seconds=round(self._now(), 2),
            window=None if window_ns == "step" else window_ns / 1e9,
            start_up=self._core.start_up_from(self._began_ns),
            step=self._core.steps.latest,
            **fields,
        )

    def memory(self, is_last: bool = False) -> Memory:
        self._memory = self._memory or MemoryWatch()
        return self._memory.read(self._now(), is_last)

    def open_blocks(self) -> tuple[OpenBlocks, ...]:
        flights = self._core.in_flight()
        counts = Counter(flight.name for flight in flights)
        starts = {flight.name: flight.start for flight in reversed(flights)}
        now_ns = clock.now_ns()
        return tuple(
            OpenBlocks(name, count, round(max(now_ns - starts[name], 0) / 1e9, 2))
            for name, count in counts.most_common(_MOST_TIMERS)
        )

    def _now(self) -> float:
        return (clock.real_ns() - self._began_ns) / 1e9

    def _quiet_for(self, now: float, has_stepped: bool) -> float:
        cpu = threads.hosts_cpu_ns() / 1e9
        has_computed = cpu - self._cpu > COMPUTING * (now - self._looked)
        looked_ns = self._began_ns + round(self._looked * 1e9)
        if has_stepped or has_computed or suspensions.has_ended_since(looked_ns):
            self._quiet_since = now
        self._cpu = cpu
        self._looked = now
        return now - self._quiet_since

    def _look_at_tasks(self, now: float) -> None:
        self._tasks = self._census.look_at_tasks(now)
        self._open_blocks = self.open_blocks()
        self._tasks_due = now + self._census.known_tasks / TASKS_A_SECOND


def aged(state: ProcessState, seconds: float) -> ProcessState:
    """As it would be so much later, if what stood still in it went on doing so."""
    replace = msgspec.structs.replace
    positions = [replace(one, still=one.still + seconds) for one in state.positions]
    collective = state.collective
    if collective is not None:
        collective = replace(collective, seconds=collective.seconds + seconds)
    quiet = state.quiet + seconds
    return replace(state, quiet=quiet, positions=tuple(positions), collective=collective)
