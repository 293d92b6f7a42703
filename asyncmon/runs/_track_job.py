"""This process's place in a job of several ranks, and merging their stats."""

import contextlib
import dataclasses
import os
import socket
import sys
import threading
import time
import uuid
from multiprocessing import parent_process
from typing import Any

import psutil

from asyncmon._runtime import scheduler
from asyncmon._runtime.checks import Duration
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.warn import warn
from asyncmon.training import merge_ranks

_LOOK_OFTEN, _LOOK_SELDOM = 0.1, 1.0  # seconds between looks for a process group

# As torchrun and its like, srun and mpirun set them. Outside srun, SLURM_NTASKS is set too.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    """`store` is torch.distributed's, if the ranks have one yet, with keys of this attempt only."""

    rank: int | None = None
    world_size: int | None = None
    store: Any = None


def find_job() -> Job:
    """Each rank's nth call gives the same store."""
    if _is_child_of_rank():
        return Job()
    job = _process_group() or _from_environment()
    if job.world_size in (None, 1):
        return dataclasses.replace(job, store=None)
    try:
        store = job.store or _agent_store()
        return dataclasses.replace(job, store=store and _keys_of_attempt(store, job))
    except (ImportError, RuntimeError) as error:
        warn(f"rank {job.rank} cannot reach the job's store: {_first_line(error)}")
        return dataclasses.replace(job, store=None)


def launch_label() -> str:
    """Words for a new folder's name, which all ranks of a job and its restarts come to alike."""
    label = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    if _from_environment().rank is None:
        return label
    with contextlib.suppress(ImportError, RuntimeError):  # `find_job` warns of it
        if (store := _agent_store()) is not None:
            return str(store.compare_set("asyncmon/track/label", "", label).decode())
    if slurm_job := os.environ.get("SLURM_JOB_ID"):
        return f"{slurm_job}.{os.environ.get('SLURM_STEP_ID', 0)}"
    return f"{socket.gethostname()}-{os.getppid()}"


class Merging:
    """Merges the ranks' stats, from the moment that they share a store until `stop`."""

    def __init__(self, job: Job, timeout: Duration) -> None:
        self._timeout, self._has_rank = timeout, job.rank is not None
        self._merge: Any = None
        self._is_looking = job.store is None and job.world_size != 1 and not _is_child_of_rank()
        self._lock = threading.Lock()
        self._looks = JobQueue()  # a store may block, which the scheduler's thread must not
        if job.store is not None:
            self._begin(job)
        self._poll()

    def stop(self, error: type[BaseException] | None) -> None:
        if error is None:
            self._look()  # or rank 0, having seen the group, would wait for this rank
        with self._lock:
            self._is_looking = False
        if self._merge is not None:
            self._merge.__exit__(error, None, None)

    def _poll(self) -> None:
        if self._is_looking:
            is_likely = self._has_rank or "WORLD_SIZE" in os.environ or parent_process()
            scheduler.call_later(_LOOK_OFTEN if is_likely else _LOOK_SELDOM, self._poll)
            if _has_process_group() and not self._looks.is_behind():
                self._looks.post(self._look)

    def _look(self) -> None:
        with self._lock:
            if self._is_looking and (job := _process_group()):
                self._is_looking = False
                if job.world_size != 1:
                    self._begin(job)

    def _begin(self, job: Job) -> None:
        try:
            self._merge = merge_ranks(
                timeout=self._timeout, store=job.store, rank=job.rank, world_size=job.world_size
            )
        except RuntimeError as error:
            warn(f"track does not merge the stats of rank {job.rank}: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]  # torch adds a C++ stack


def _is_child_of_rank() -> bool:
    """It has inherited the rank's variables, and perhaps its process group."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or parent_process() is None:
        return False
    try:  # `elastic_launch` starts the ranks themselves with multiprocessing
        return "TORCHELASTIC_RUN_ID" in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return True


def _has_process_group() -> bool:
    # Another thread may be in the middle of importing it.
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return is_initialized is not None and bool(is_initialized())


def _process_group() -> Job | None:
    if not _has_process_group():
        return None
    from asyncmon._torch.distributed import current_job

    found = current_job()
    return found and Job(store=found[0], rank=found[1], world_size=found[2])


def _from_environment() -> Job:
    for names in _VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return Job(int(rank), int(size))
    return Job()


def _agent_store() -> Any:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    from asyncmon._torch.launcher import agent_store

    return agent_store()


def _keys_of_attempt(store: Any, job: Job) -> Any:
    """A store outlives an elastic restart, so take the first keys that this rank has not used.

    A rank may have died before it took its keys. Then its agent's count of restarts tells that
    they are old. That count cannot name the keys, as it differs between agents.
    """
    from asyncmon._torch.launcher import with_prefix

    agent = f"agent/{os.environ.get('GROUP_RANK')}"
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    number = 0
    while True:
        keys = with_prefix(store, f"asyncmon/track/{job.world_size}/{number}")
        is_unused = keys.add(f"rank/{job.rank}", 1) == 1
        if is_unused and keys.compare_set(agent, "", restarts).decode() == restarts:
            return keys
        number += 1
