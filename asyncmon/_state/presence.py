"""Reading states, and telling whether each process is still there.

On this host, the system tells. Another host's clock may differ from ours by any amount. So there a
process is alive if it holds its file's lock, and runs if that file is seen to change.
"""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from asyncmon._probes.resources import limits
from asyncmon._probes.sampling.sampler import wall_ns
from asyncmon._runtime import clock, identity, native
from asyncmon._state import file
from asyncmon._state.dumps import Crash, crashes_in
from asyncmon._state.format import BEAT, ProcessState, decode, encode

Sign = Literal[
    "running",
    "silent",  # it is alive, and writes no state
    "suspended",  # the same, and this host's kernel says that it is stopped
    "ended",
    "gone",  # without a word
]

_LATE = 3 * BEAT  # seconds without a state, after which a live process is silent
_WATCH_UNLOCKED = 1.5 * BEAT  # seconds for which a file with no lock is watched for a change
_GRACE = 10 * BEAT  # seconds for one that is late, as not every file system shares its locks
_WIDEST_SKEW = 24 * 3600  # seconds, by which a clock may be wrong
_COUNTS_FOR = 120.0  # seconds after which a new OOM kill says little of this process
_POLL = 0.1
_TRIES = 3  # for a file that is being rewritten
_LARGEST = 2**22  # bytes


class Presence(NamedTuple):
    state: ProcessState
    sign: Sign
    silence: float = 0.0
    """Seconds since its state. For another host, that goes by the two clocks."""
    crash: Crash | None = None
    is_here: bool = False
    oom_kills: int = 0
    """How many its container is known to have counted since its state."""

    @property
    def is_alive(self) -> bool:
        return self.sign not in ("ended", "gone")


@dataclass
class _Sighting:
    written: bytes
    state: ProcessState
    is_locked: bool
    since: float  # when it was first seen so
    has_changed: bool  # while we watched


class Presences:
    """It remembers each file, so that only the first look at one may have to wait."""

    def __init__(self) -> None:
        self._sightings: dict[Path, _Sighting] = {}
        self.unreadable: set[Path] = set()
        self.locked: set[Path] = set()

    def look(self, paths: Iterable[Path]) -> dict[Path, Presence]:
        """A path with no state is left out."""
        found = {}
        undecided = list(paths)
        while undecided:
            began = _now()
            waiting = []
            for path in undecided:
                if sighting := self._see(path):
                    if (presence := _presence_of(sighting)) is None:
                        waiting.append(path)
                    else:
                        found[path] = presence
            undecided = waiting
            if undecided:
                native.sleep(max(_POLL - (_now() - began), 0))
        return _with_oom_kills(found)

    def _see(self, path: Path) -> _Sighting | None:
        self.unreadable.discard(path)
        self.locked.discard(path)
        before = self._sightings.pop(path, None)
        for _ in range(_TRIES):
            try:
                written, is_locked = _read(path)
            except FileNotFoundError:
                return None
            except OSError:
                break
            if is_locked:
                self.locked.add(path)
            if before is not None and before.written == written:
                before.is_locked = is_locked
                return self._sightings.setdefault(path, before)
            try:
                state = decode(written.partition(b"\n")[0])
            except ValueError:
                continue
            sighting = _Sighting(written, state, is_locked, _now(), before is not None)
            return self._sightings.setdefault(path, sighting)
        self.unreadable.add(path)
        return None


def of_attempt(folder: Path, run_id: str, attempt: int) -> list[Presence]:
    found = Presences().look(folder.glob(f".attempt{attempt}-*.state")).values()
    return [presence for presence in found if presence.state.run_id == run_id]


def write_down_oom_kills(paths: Iterable[Path]) -> None:
    """Beside a job that has just died. A later reader may be elsewhere, or the container gone."""
    for path, presence in Presences().look(paths).items():
        if presence.oom_kills and presence.crash is None:
            state = msgspec.structs.replace(presence.state, later_oom_kills=presence.oom_kills)
            path.write_bytes(encode(state) + b"\n")


def _now() -> float:
    return clock.real_ns() / 1e9


def _read(path: Path) -> tuple[bytes, bool]:
    """What it holds, and whether it is locked."""
    descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError("it is no file")
        written = os.read(descriptor, min(status.st_size + 2**12, _LARGEST))
        return written, file.is_locked(descriptor)
    finally:
        os.close(descriptor)


def _presence_of(sighting: _Sighting) -> Presence | None:
    """None if it has to be watched for longer."""
    state = sighting.state
    is_here = state.pid_space == identity.pid_space()
    if is_here:
        silence = max(_now() - state.monotonic_ns / 1e9, 0)
        sign: Sign | None = _sign_here(sighting, silence)
    else:
        by_clocks = (wall_ns() - state.time_ns) / 1e9
        watched = _now() - sighting.since
        silence = watched if sighting.has_changed else max(by_clocks, watched)
        sign = _sign_elsewhere(sighting, by_clocks, watched)
    _, _, dump = sighting.written.partition(b"\n")
    crash = next(crashes_in(dump, state.library_folders), None) if dump.strip() else None
    if crash is not None and not (is_here and sign == "running"):
        sign = "gone"  # though it may take long to write its core
    if sign is None:
        return None
    return Presence(state, sign, silence, crash if sign == "gone" else None, is_here)


def _sign_here(sighting: _Sighting, silence: float) -> Sign:
    state = sighting.state
    if state.status is not None:
        return "ended"
    process = identity.LocalProcess(state.pid, state.time_ns / 1e9)
    if not process.is_alive():
        return "gone"
    if state.is_locked and not sighting.is_locked:  # this is a copy, which it does not write to
        return "running"
    if process.is_suspended():
        return "suspended"
    return "running" if silence < _LATE else "silent"


def _sign_elsewhere(sighting: _Sighting, by_clocks: float, watched: float) -> Sign | None:
    if sighting.state.status is not None:
        return "ended"
    if sighting.is_locked:
        is_fresh = watched < _LATE if sighting.has_changed else abs(by_clocks) < _LATE
        if is_fresh:
            return "running"
        return "silent" if watched >= _LATE else None
    if sighting.has_changed:
        return "running" if watched < _GRACE else "gone"
    if abs(by_clocks) > _WIDEST_SKEW:
        return "gone"
    if watched < _WATCH_UNLOCKED:
        return None
    return "running" if abs(by_clocks) < _LATE else "gone"


def _with_oom_kills(found: dict[Path, Presence]) -> dict[Path, Presence]:
    """A killed process cannot count its own death. Those that share its container can."""
    gone = {path: one for path, one in found.items() if one.sign == "gone" and one.state.memory}
    if not gone:
        return found
    counts: dict[tuple[str, str | None], int] = {}
    for presence in found.values():
        if memory := presence.state.memory:
            container = presence.state.pid_space, memory.cgroup
            counts[container] = max(memory.oom_kills, counts.get(container, 0))
    own = limits.oom_cgroup()
    own_count = (limits.oom_kills(own) or 0) if own else 0
    for path, presence in gone.items():
        state = presence.state
        assert state.memory is not None
        count = counts[state.pid_space, state.memory.cgroup]
        if presence.is_here and presence.silence < _COUNTS_FOR and state.memory.cgroup == str(own):
            count = max(count, own_count)
        kills = max(count - state.memory.oom_kills, state.later_oom_kills)
        found[path] = presence._replace(oom_kills=kills)
    return found
