"""Merging the ranks' windows: each rank's thread, from its start to its end."""

import contextlib
import functools
import threading
import time
from typing import Self

import anyio
import anyio.to_thread

from asyncmon._bus import Bus, resolve_bus
from asyncmon._events.accounting import DeliveryCounts
from asyncmon._events.draining import GRACE, wait_for_dispatch
from asyncmon._events.event import Event
from asyncmon._events.mailbox import DEFAULT_CAPACITY, Mailbox
from asyncmon._events.matching import STEP_EVENT, Match, Patterns
from asyncmon._metrics.registry import Registry, registry_of
from asyncmon._metrics.stat_event import StatEvent
from asyncmon._runtime.checks import Duration, brief, check_duration, check_int
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Phase, at_exit, at_fork
from asyncmon._runtime.loops import current_loop
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn
from asyncmon.training import _post
from asyncmon.training._hub import Hub
from asyncmon.training._post import Inbox, Lease, Outbox, Store
from asyncmon.training._reports import Report, Reporter, encode

_POLL = 0.1
_AFTER_ERROR = 1.0  # seconds; the other ranks may be waiting for this one to fail
_SHARE_OF_EXIT = 0.6  # the sinks need the rest of the deadline
_STORE_METHODS = ("add", "check", "compare_set", "delete_key", "multi_get", "multi_set", "set")

_merging: dict[Registry, "RankMerge"] = {}
_inherited: list["RankMerge"] = []  # freeing a store's server would wait for the parent's thread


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
    """
    timeout_ns, patterns = check_duration(timeout, "timeout"), Patterns(match)
    bus = resolve_bus(bus)
    if registry_of(bus) in _merging:
        raise RuntimeError("this bus merges its ranks already; close() that merge first")
    if store is None and rank is None and world_size is None:
        store, rank, world_size = _current_job()
    if not all(hasattr(store, name) for name in _STORE_METHODS):
        raise TypeError(
            f"store must be a torch.distributed Store, not {brief(store)}; "
            "give store, rank and world_size together, or none of them"
        )
    rank, world_size = check_int(rank, "rank", 0), check_int(world_size, "world_size", 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
    return RankMerge(bus, patterns, store, rank, world_size, timeout_ns)


def _current_job() -> tuple[Store, int, int]:
    try:
        from asyncmon._torch.distributed import current_job
    except ImportError as error:
        raise ImportError("merge_ranks needs torch; install asyncmon's 'torch' extra") from error
    if (job := current_job()) is None:
        raise RuntimeError("there is no process group; call init_process_group before merge_ranks")
    return job


class RankMerge:
    """Runs until `close()`, the end of its `with` or `async with` block, or exit."""

    def __init__(
        self, bus: Bus, stats: Patterns, store: Store, rank: int, world_size: int, timeout_ns: int
    ) -> None:
        self._registry = registry = registry_of(bus)
        self._rank, self._world_size, self._timeout_ns = rank, world_size, timeout_ns
        # The job's own object may host the server, which so outlives `destroy_process_group`.
        # The clone has its own connection, and holds up none of the job's calls.
        self._job_store: Store | None = store
        self._store = Lease(store.clone() if hasattr(store, "clone") else store)
        prefix = _post.join(self._store, rank)
        self._counts = DeliveryCounts("merge_ranks", registry.router.losses)
        self._events = Mailbox(self._counts, DEFAULT_CAPACITY, "drop_oldest")
        self._closing: Deadline | None = None
        self._changed = Wakeup()
        self._thread = threading.Thread(
            target=self._serve, args=(self._store, prefix), name="asyncmon-ranks", daemon=True
        )
        registry.windows.publisher.rank = rank
        self._handle = bus.register_event_handler(self._note, match=[*stats.globs, STEP_EVENT])
        _merging[registry] = self
        self._thread.start()

    def close(self) -> None:
        """Close the open windows and send them. Rank 0 waits up to `timeout` for the others'."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        timeout = self._timeout_ns / 1e9
        deadline = Deadline(timeout if kind is None else min(timeout, _AFTER_ERROR))
        if _merging.get(self._registry) is self:
            self.close_by(deadline, by_caller=True)
            wait_for_dispatch()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if current_loop() is None:  # the garbage collector is closing an abandoned coroutine
            return
        with anyio.CancelScope(shield=True):  # the host's own threads may hold every shared token
            await anyio.to_thread.run_sync(self.__exit__, kind, limiter=anyio.CapacityLimiter(1))

    def unregister(self) -> None:
        self._handle.__exit__()

    def _note(self, event: Event) -> None:
        """All that the training thread does for a window."""
        if isinstance(event, StatEvent):
            if not event.merged and event.rank == self._rank:
                self._events.put(event, 0, None)
        elif event.name == STEP_EVENT:
            self._events.put(event, 0, None)

    def close_by(self, deadline: Deadline, by_caller: bool) -> None:
        self._registry.router.close_windows(not by_caller)
        wait_for_dispatch(deadline)
        self._handle.__exit__()
        self._closing = deadline
        self._changed.notify()
        self._thread.join((deadline.left or 0) + GRACE)
        self._store.is_over = True
        self._thread.join(GRACE)
        _merging.pop(self._registry, None)
        if not self._thread.is_alive():
            self._job_store = self._store.store = None

    def _serve(self, store: Store, prefix: str) -> None:
        try:
            self._exchange(store, prefix)
        except Exception as error:
            self._handle.__exit__()
            problem = str(error).partition("\n")[0]  # torch adds a C++ stack
            warn(f"rank {self._rank} lost the job's store, and merges no more: {problem}")
        self._counts.report_totals()

    def _exchange(self, store: Store, prefix: str) -> None:
        outbox = Outbox(store, prefix, self._rank, self._world_size)
        if self._rank != 0:
            self._send(outbox, None)
            return
        inbox = Inbox(store, prefix, self._world_size)
        hub = Hub(self._registry, inbox, self._world_size, self._timeout_ns, self._counts)
        try:
            deadline = self._send(outbox, hub)
            while hub.poll() and deadline.left:
                time.sleep(_POLL / 5)
        finally:
            hub.finish()
        with contextlib.suppress(TimeoutError):  # all is merged, and a few keys harm nobody
            inbox.delete_keys()

    def _send(self, outbox: Outbox, hub: Hub | None) -> Deadline:
        """Report until told to close, and then leave."""
        reporter, heartbeat = Reporter(self._registry), Deadline(0)
        while True:
            closing = self._closing  # read first, so that every event before it is taken
            for report in reporter.reports([each.item for each in iter(self._events.take, None)]):
                if not outbox.put(encode(report)):
                    self._counts.drop(len(report.windows), "rank 0 is too far behind, or gone")
            if closing and (outbox.can_leave() or not closing.left):
                outbox.leave()
                if outbox.waiting:
                    warn(f"rank {self._rank} left with {len(outbox.waiting)} bytes unmerged")
                return closing
            if not outbox.waiting and not heartbeat.left:
                outbox.put(encode(Report(None, [])))
                heartbeat = Deadline(self._timeout_ns / 8e9)
            outbox.send()
            if hub:
                hub.poll()
            self._changed.wait(functools.partial(self._is_news, closing), _POLL)

    def _is_news(self, closing: Deadline | None) -> bool:
        return self._closing is not closing


def _close_all(deadline: Deadline) -> None:
    share = Deadline((deadline.left or 0) * _SHARE_OF_EXIT)
    for merge in list(_merging.values()):
        merge.close_by(share, by_caller=False)


def _after_fork() -> None:
    while _merging:
        _inherited.append(merge := _merging.popitem()[1])
        merge.unregister()


at_exit(Phase.RANKS, _close_all)
at_fork(after_in_child=_after_fork)
