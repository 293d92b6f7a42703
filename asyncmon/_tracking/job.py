"""This process's job of ranks: the store that they share, and the folder that they agree on."""

import contextlib
import os
import sys
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from asyncmon._events.secrets import mask_command
from asyncmon._runtime import identity
from asyncmon._runtime.warn import warn
from asyncmon._torch.distributed import default_store
from asyncmon._tracking.folder import peers_in
from asyncmon.remote._ranks.store import Store, first_line

_FOLDER_KEY = "asyncmon/run/folder"


class Membership(NamedTuple):
    """A process's place in its job. All is None outside a job of ranks."""

    rank: int | None = None
    world_size: int | None = None
    store: Store | None = None
    """If the ranks have one yet. It shows the keys of this attempt only."""


def own_place() -> identity.Place:
    """This process's rank, unless it has only inherited the variables of a tracked one."""
    place = identity.place()
    if place.rank is None or _is_subprocess_of(place.rank):
        return identity.Place()
    return place


def find_job(folder: Path, may_import_torch: bool) -> Membership:
    """This process's place. Each rank's nth call gives the same store."""
    rank, world_size = own_place()
    can_reach_store = may_import_torch or "torch" in sys.modules
    if rank is None or world_size == 1 or not can_reach_store:
        return Membership(rank, world_size)
    try:
        store = groups_store() or _agents_store()
        if store is not None:
            store = _keys_of_attempt(store, rank, world_size, folder)
    except (ImportError, RuntimeError) as error:
        warn(f"rank {rank} cannot reach the job's store: {first_line(error)}")
        return Membership(rank, world_size)
    return Membership(rank, world_size, store)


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
    # One launch may run several experiments, each in all of its ranks.
    name = f"{stem}-{_launch_label()}"
    folder = parent / name
    number = 1
    while any(folder.glob(_logs_of_rank(rank))):
        number += 1
        folder = parent / f"{name}-{number}"
    return folder


def rank_zeros_folder(own: Path) -> Path:
    """Under torchrun's agent: the folder beside `own` that has the name of rank 0's."""
    with contextlib.suppress(ImportError, RuntimeError):
        if (store := _agents_store()) is not None:
            if identity.place().rank == 0:
                store.compare_set(_FOLDER_KEY, "", os.fsencode(own.name))
            return own.with_name(os.fsdecode(store.get(_FOLDER_KEY)))
    return own


def groups_store() -> Store | None:
    """The store of the process group, if this process has joined one."""
    if identity.process_group() is None:
        return None
    return default_store()


def _launch_label() -> str:
    """Equal in the ranks of one launch, though they have no store."""
    if slurm_job := identity.allocation():
        return f"{slurm_job}.{identity.allocation_step()}"
    return f"{identity.host()}-{os.getppid()}"


def _logs_of_rank(rank: int | None) -> str:
    return f"attempt*-rank{rank}-*.jsonl*"


def _is_subprocess_of(rank: int) -> bool:
    """Whether it has only inherited the variables of a process that tracks as that rank."""
    return identity.process_group() is None and identity.is_child_of_rank(_logs_of_rank(rank))


def _agents_store() -> Store | None:
    """The store of torchrun's agent, which is there before any process group is."""
    if not identity.agent_has_store():
        return None
    from asyncmon._torch.launcher import agent_store

    return agent_store()


def _keys_of_attempt(store: Store, rank: int, world_size: int | None, folder: Path) -> Store:
    """The first set of keys that this rank has not used, as a store outlives an elastic restart.

    A rank may have died before it took its keys. Then its agent's count of restarts tells that
    they are old. That count cannot name the keys, as it differs between agents.
    """
    from asyncmon._torch.launcher import with_prefix

    agent = f"agent/{identity.agent()}"
    restarts = identity.agents_restarts()
    number = 0
    while True:
        keys = with_prefix(store, f"asyncmon/track/{world_size}/{number}")
        is_unused = keys.add(f"rank/{rank}", 1) == 1
        is_current = is_unused and keys.compare_set(agent, "", restarts).decode() == restarts
        if is_current and not _is_of_other_run(keys, folder):
            return keys
        number += 1


def _is_of_other_run(keys: Store, folder: Path) -> bool:
    """Whether a run that has ended used them, such as one in which rank 0 prepared the data."""
    theirs = Path(os.fsdecode(keys.compare_set("folder", "", os.fsencode(folder))))
    if theirs == folder or not keys.check(["attempt"]) or not theirs.is_dir():
        return False
    agreed = keys.get("attempt").decode()
    peers = [peer for peer in peers_in(theirs) if str(peer.attempt) == agreed]
    return bool(peers) and all(peer.has_ended() for peer in peers)
