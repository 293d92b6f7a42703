"""`merge_ranks`: its arguments, and its `with` and `async with` blocks."""

import functools
import importlib
from collections.abc import Callable
from typing import Self

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._events.matching import Match, Patterns
from asyncmon._runtime import endings, identity
from asyncmon._runtime.checks import Duration, brief, check_duration, check_int
from asyncmon._runtime.loops import current_loop
from asyncmon._runtime.wakeup import in_thread
from asyncmon._torch.distributed import default_store
from asyncmon.remote._ranks.store import STORE_METHODS, Store
from asyncmon.remote._ranks.thread import MergeThread

# For `asyncmon run`, whose own merge gives way to one that the script asks for.
before_merging: list[Callable[[Core], None]] = []


def merge_ranks(
    *,
    timeout: Duration = 30.0,
    match: Match = "*",
    store: Store | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    bus: Bus | None = None,
) -> "RankMerge":
    """Have rank 0 log the stats of all ranks together. Call it in each rank.

    A rank is named and left out after `timeout` seconds. `match` chooses the stats. `store`,
    `rank` and `world_size` are the default process group's, unless all three are given.

    Raises `RuntimeError` if there is no process group, or if the bus merges its ranks already.
    """
    timeout_ns = check_duration(timeout, "timeout")
    patterns = Patterns(match)
    core = core_of(bus)
    for listener in before_merging:
        listener(core)
    if store is None and rank is None and world_size is None:
        store, rank, world_size = _current_job()
    if not all(hasattr(store, name) for name in STORE_METHODS):
        raise TypeError(
            f"store must be a torch.distributed Store, not {brief(store)}; "
            "give store, rank and world_size together, or none of them"
        )
    rank = check_int(rank, "rank", 0)
    world_size = check_int(world_size, "world_size", 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
    return RankMerge(MergeThread(core, patterns, store, rank, world_size, timeout_ns))


def _current_job() -> tuple[Store, int | None, int | None]:
    try:
        importlib.import_module("torch.distributed")
    except ImportError as error:
        raise ImportError("merge_ranks needs torch; install asyncmon's 'torch' extra") from error
    if identity.process_group() is None:
        raise RuntimeError("there is no process group; call init_process_group before merge_ranks")
    store = default_store()
    rank, world_size = identity.place()
    return store, rank, world_size


class RankMerge:
    """Runs until `close()`, the end of its `with` or `async with` block, or exit."""

    def __init__(self, merge: MergeThread) -> None:
        self._merge = merge

    def close(self) -> None:
        """Close the open windows and send them. Rank 0 waits up to `timeout` for the others'."""
        self._merge.close(endings.OK)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._merge.close(endings.outcome_of(error))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if current_loop() is not None:  # else the collector is closing an abandoned coroutine
            close = functools.partial(self._merge.close, endings.outcome_of(error))
            await in_thread(close, on_cancel=self._merge.hurry)
