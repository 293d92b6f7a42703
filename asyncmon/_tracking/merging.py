"""Merging the stats of a tracked run's ranks, whose process group may come only later."""

import sys
from typing import TYPE_CHECKING

from asyncmon._bus import core_of
from asyncmon._events.matching import Patterns
from asyncmon._runtime import identity, native
from asyncmon._runtime.endings import Outcome
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn
from asyncmon._tracking.job import Membership, groups_store
from asyncmon.remote._ranks.store import first_line

if TYPE_CHECKING:
    from asyncmon.remote._ranks.thread import MergeThread

_LOOK_OFTEN = 0.1  # seconds between looks for a process group, once torch can make one
_LOOK_SELDOM = 1.0


class Merging:
    """Merges the ranks' stats, from the moment that they share a store until `stop`."""

    is_told_of_groups = False  # so that `look` is called at once, and polling is only a fallback

    def __init__(self, timeout_ns: int) -> None:
        self._timeout_ns = timeout_ns
        self._merge: MergeThread | None = None
        self._is_looking = False  # for a process group
        self._lock = native.RLock()
        self._looks = JobQueue()  # a store may block, which the scheduler's thread must not
        self._polling = Periodic(self._poll, self._next_look_in)

    def start(self, job: Membership) -> None:
        if job.store is not None:
            self._begin(job)
        else:
            self._is_looking = True
            self._poll()
            self._polling.start()

    def stop(self, outcome: Outcome) -> None:
        """End the merge, or the wait for one. After an interruption, call it again."""
        if outcome.is_ok:
            self.look()  # rank 0 may have seen the group already, and counts on this rank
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
        may_miss_one = "torch.distributed" in sys.modules and not self.is_told_of_groups
        return _LOOK_OFTEN if may_miss_one else _LOOK_SELDOM

    def _poll(self) -> None:
        if identity.process_group() is not None and not self._looks.is_behind():
            self._looks.post(self.look)

    def look(self) -> None:
        """Begin, if this process has joined a group by now."""
        with self._lock:
            if not self._is_looking:
                return
            store = groups_store()
            if store is not None:
                self._is_looking = False
                rank, world_size = identity.place()
                self._begin(Membership(rank, world_size, store))

    def _begin(self, job: Membership) -> None:
        rank, world_size, store = job
        if rank is None or world_size is None or world_size == 1:
            return
        from asyncmon.remote._ranks.thread import MergeThread  # most runs have no ranks

        try:
            self._merge = MergeThread(
                core_of(None),
                Patterns("*"),
                store,
                rank,
                world_size,
                self._timeout_ns,
                expects_all=False,
            )
        except RuntimeError as error:
            warn(f"track does not merge the stats of rank {rank}: {first_line(error)}")
