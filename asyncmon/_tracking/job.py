"""The store that this process shares with its job's other ranks, and merging their stats."""

import contextlib
import itertools
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from asyncmon._bus import core_of
from asyncmon._events.matching import Patterns
from asyncmon._events.secrets import mask_command
from asyncmon._runtime import identity, native
from asyncmon._runtime.endings import Outcome
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn
from asyncmon._tracking.folder import peers_in
from asyncmon.remote._ranks.merge import Merge

_LOOK_OFTEN, _LOOK_SELDOM = 0.1, 1.0  # seconds between looks for a process group


class Job(NamedTuple):
    """`store` is torch.distributed's, if the ranks have one yet, with keys of this attempt only."""

    rank: int | None = None
    world_size: int | None = None
    store: Any = None


def find_job(folder: Path) -> Job:
    """Each rank's nth call gives the same store."""
    rank, world_size = identity.place()
    if rank is None or _is_subprocess_of(rank):
        return Job()
    if world_size == 1:
        return Job(rank, world_size)
    try:
        store = _groups_store() or _agents_store()
        return Job(rank, world_size, store and _keys_of_attempt(store, rank, world_size, folder))
    except (ImportError, RuntimeError) as error:
        warn(f"rank {rank} cannot reach the job's store: {first_line(error)}")
        return Job(rank, world_size)


def new_folder(parent: Path, stem: str) -> Path:
    """A folder for a new run, which all ranks of a job come to alike."""
    label = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    rank, world_size = identity.place()
    if (world_size or 1) == 1:
        return parent / f"{stem}-{label}"
    with contextlib.suppress(ImportError, RuntimeError):  # `find_job` warns of it
        if (store := _agents_store()) is not None:  # which outlives an elastic restart
            command = [word for word in mask_command(sys.argv) if not word.startswith("--local")]
            label = store.compare_set(f"asyncmon/track/folder/{command!r}", "", label).decode()
            return parent / f"{stem}-{label}"
    label = f"{identity.host()}-{os.getppid()}"
    if slurm_job := identity.allocation():
        label = f"{slurm_job}.{os.environ.get('SLURM_STEP_ID', 0)}"
    # One launch may run several experiments, each in all of its ranks.
    names = itertools.chain([label], (f"{label}-{number}" for number in itertools.count(2)))
    folders = (parent / f"{stem}-{name}" for name in names)
    return next(folder for folder in folders if not any(folder.glob(logs_of_rank(rank))))


def logs_of_rank(rank: int | None) -> str:
    return f"attempt*-rank{rank}-*.jsonl"


class Merging:
    """Merges the ranks' stats, from the moment that they share a store until `stop`."""

    def __init__(self, timeout_ns: int) -> None:
        self._timeout_ns = timeout_ns
        self._merge: Merge | None = None
        self._is_looking = False
        self._lock = native.RLock()
        self._looks = JobQueue()  # a store may block, which the scheduler's thread must not
        self._polling = Periodic(self._poll, self._next_look_in)

    def start(self, job: Job) -> None:
        if job.store is not None:
            self._begin(*job)
        else:
            self._is_looking = True
            self._poll()
            self._polling.start()

    def stop(self, outcome: Outcome) -> None:
        """After an interruption, call it again."""
        if outcome.is_ok:
            self._look()  # rank 0 may have seen the group already, and counts on this rank
        with self._lock:
            self._is_looking = False
        if self._merge is not None:
            self._merge.close(outcome)

    def hurry(self) -> None:
        if self._merge is not None:
            self._merge.hurry()

    def _next_look_in(self) -> float | None:
        if not self._is_looking:
            return None
        return _LOOK_OFTEN if "torch.distributed" in sys.modules else _LOOK_SELDOM

    def _poll(self) -> None:
        if identity.process_group() is not None and not self._looks.is_behind():
            self._looks.post(self._look)

    def _look(self) -> None:
        with self._lock:
            if self._is_looking and (store := _groups_store()) is not None:
                self._is_looking = False
                self._begin(*identity.place(), store)

    def _begin(self, rank: int | None, world_size: int | None, store: Any) -> None:
        if rank is None or world_size is None or world_size == 1:
            return
        place = store, rank, world_size
        try:
            self._merge = Merge(
                core_of(None), Patterns("*"), *place, self._timeout_ns, expects_all=False
            )
        except RuntimeError as error:
            warn(f"track does not merge the stats of rank {rank}: {first_line(error)}")


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]  # torch adds a C++ stack


def _is_subprocess_of(rank: int) -> bool:
    """Whether it has only inherited the variables of a process that tracks as that rank."""
    return identity.process_group() is None and identity.is_child_of_rank(logs_of_rank(rank))


def _groups_store() -> Any:
    if identity.process_group() is None:
        return None
    from asyncmon._torch.distributed import default_store

    return default_store()


def _agents_store() -> Any:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from asyncmon._torch.launcher import agent_store

    return agent_store()


def _keys_of_attempt(store: Any, rank: int, world_size: int | None, folder: Path) -> Any:
    """A store outlives an elastic restart, so take the first keys that this rank has not used.

    A rank may have died before it took its keys. Then its agent's count of restarts tells that
    they are old. That count cannot name the keys, as it differs between agents.
    """
    from asyncmon._torch.launcher import with_prefix

    agent = f"agent/{os.environ.get('GROUP_RANK')}"
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    number = 0
    while True:
        keys = with_prefix(store, f"asyncmon/track/{world_size}/{number}")
        is_unused = keys.add(f"rank/{rank}", 1) == 1
        is_current = is_unused and keys.compare_set(agent, "", restarts).decode() == restarts
        if is_current and not _is_of_other_run(keys, folder):
            return keys
        number += 1


def _is_of_other_run(keys: Any, folder: Path) -> bool:
    """Such as one in which rank 0 alone prepared the data, and that has ended."""
    theirs = Path(os.fsdecode(keys.compare_set("folder", "", os.fsencode(folder))))
    if theirs == folder or not keys.check(["attempt"]) or not theirs.is_dir():
        return False
    agreed = keys.get("attempt").decode()
    peers = [peer for peer in peers_in(theirs) if str(peer.attempt) == agreed]
    return bool(peers) and all(peer.has_ended() for peer in peers)
