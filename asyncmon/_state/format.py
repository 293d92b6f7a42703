"""A process's state, as the file beside its log holds it. See docs/reference/log-format.md.

The file's first line is the state, as JSON. If the process crashes, faulthandler adds the rest.
"""

import json
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from asyncmon._probes.sampling.window import Actor, CodeLine, End, State, as_json
from asyncmon._runtime.endings import Status

BEAT = 1.0
"""Seconds between two states."""
SAME_MOMENT = 3 * BEAT
"""Seconds within which two states, or a state and a death, cannot be put in order."""
COMPUTING = 0.1
"""Of a core. A process that uses less is quiet."""
STOPPED_AFTER = 5.0 - BEAT
"""Seconds of stillness that make a stopped job a hung one. The first beat of them goes unseen."""

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Position(msgspec.Struct, frozen=True, array_like=True):
    """Threads or tasks that have the same stack."""

    state: State
    actor: Actor
    count: Count
    still: Seconds  # since any of them last woke up
    lines: tuple[CodeLine, ...]  # outermost first
    end: End = ""
    is_on_loop: bool = False
    is_joined: bool = False  # the main thread waits for it to end, maybe through others
    is_timed: bool = False  # its wait has a time-out


class OpenBlocks(msgspec.Struct, frozen=True, array_like=True):
    timer: str
    count: Count
    oldest: Seconds


class Collective(msgspec.Struct, frozen=True):
    """One that this rank has begun, and that has not ended."""

    name: str  # empty if it is not known
    number: Count  # within its process group, from 1
    seconds: Seconds = 0.0


class Death(msgspec.Struct, frozen=True):
    """Of a task, a thread, a child that has crashed, or the process itself."""

    kind: Literal["task", "thread", "main thread", "child", "process"]
    error: str  # or a signal's name
    file: str | None = None
    line: int | None = None
    function: str | None = None
    count: Count = 1
    is_held: bool = False  # the program has the task, and may yet take its error
    is_gathered: bool = False  # it is held by a `gather`, which will take it
    time_ns: Count = 0  # of the latest

    @property
    def cause(self) -> tuple[object, ...]:
        """Equal for those that have died alike."""
        return self.kind, self.error.partition(":")[0], self.file, self.line


class Memory(msgspec.Struct, frozen=True):
    """In bytes. `used` is resident, and without that of its children."""

    used: Count
    limit: Count
    earlier: Count
    earlier_by: Seconds
    cgroup: str | None = None  # the one that has counted `oom_kills`, so far
    oom_kills: Count = 0


class Children(msgspec.Struct, frozen=True):
    """A process's living children of one kind, with their own. 0 also stands for not known."""

    still: Seconds = 0.0  # since any of them woke up
    quiet: Seconds = 0.0  # since they computed
    listen: bool = False  # on a port; it is looked for once they are still


class Ties(msgspec.Struct, frozen=True):
    """What a quiet process may be waiting for, outside itself."""

    ports: Count = 0  # that it listens on
    silence: Seconds = 0.0  # since data last came over TCP; 0 if that is not known
    workers: Children | None = Children()  # of `multiprocessing`
    subprocesses: Children | None = Children()


class ProcessState(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["asyncmon.state"]
    version: Literal[1]
    run_id: str
    attempt: Count
    host: str
    pid: Count
    rank: Count | None = None
    world_size: Count | None = None
    parent: Count | None = None  # the pid of the tracked process above it
    pid_space: str
    library_folders: tuple[str, ...] = ()  # for a crash's stack, which names no modules
    stall_after: Seconds | None = None

    time_ns: Count
    monotonic_ns: Count
    seconds: Seconds = 0.0  # since it began to keep a state
    start_up: Seconds | None = None  # from then until the first timed block of a training
    window: Annotated[float, msgspec.Meta(gt=0)] | None = None  # the default, unless it is a step
    status: Status | None = None  # once it is ending
    step: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    quiet: Seconds = 0.0  # since it ended a step, or computed
    positions: tuple[Position, ...] = ()
    open_blocks: tuple[OpenBlocks, ...] = ()
    collective: Collective | None = None
    deaths: tuple[Death, ...] = ()
    memory: Memory | None = None
    ties: Ties = Ties()
    is_locked: bool = False
    catches_crashes: bool = False
    later_oom_kills: Count = 0  # `asyncmon run` adds these once the process is gone

    @property
    def is_helper(self) -> bool:
        return self.parent is not None and self.rank is None


def state_path(log: Path) -> Path:
    return _beside(log, "state")


def lost_path(log: Path) -> Path:
    """Of the state that the last child to die in that slot has left."""
    return _beside(log, "lost.state")


def crashes_path(log: Path) -> Path:
    """Of the file that takes the crashes of that process's children."""
    return _beside(log, "crashes")


def _beside(log: Path, suffix: str) -> Path:
    """It is hidden, so that `runs/a/*` names only logs."""
    stem, _, _ = log.name.partition(".jsonl")
    return log.with_name(f".{stem}.{suffix}")


def encode(state: ProcessState) -> bytes:
    return as_json(state).encode()


def decode(line: bytes) -> ProcessState:
    """Raises `ValueError` if it is none."""
    try:
        return msgspec.convert(json.loads(line), ProcessState)
    except (msgspec.ValidationError, RecursionError) as error:
        raise ValueError(str(error)) from None
