"""`merge_ranks`, and each rank's thread from its start to its end.

Invariant: after the constructor, only that thread calls the store.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Self

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._events.draining import GRACE, wait_for_dispatch
from asyncmon._events.matching import Match, Patterns
from asyncmon._runtime import endings, identity, native
from asyncmon._runtime.checks import Duration, brief, check_duration, check_int
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, Phase, after_fork, at_exit
from asyncmon._runtime.loops import current_loop
from asyncmon._runtime.threads import Thread
from asyncmon._runtime.wakeup import Wakeup, in_thread
from asyncmon._runtime.warn import warn
from asyncmon.remote._frame import Frame, Header, encode
from asyncmon.remote._ranks.rank_zero import RankZero
from asyncmon.remote._ranks.reporter import Reporter
from asyncmon.remote._ranks.store import (
    STORE_METHODS,
    Receiver,
    RevocableStore,
    Sender,
    Store,
    join,
)
from asyncmon.remote._table import to_table

_POLL = 0.1
_POLL_A_RANK = 0.0004  # seconds; in a large job, looking less often spares the store's server
_AFTER_FAILURE = 0.5  # seconds; the other ranks may be stuck, waiting for the one that failed
_TIME_TO_JOIN = 1.0  # seconds; ranks that start together do not get here at quite the same time
_SHARE_OF_EXIT = 0.6  # the sinks need the rest of the deadline

# For `asyncmon run`, whose own merge gives way to one that the script asks for.
before_merging: list[Callable[[Core], None]] = []

_merging: dict[Core, "Merge"] = {}
_inherited: list["Merge"] = []  # freeing a store's server would wait for the parent's thread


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
    timeout_ns, patterns = check_duration(timeout, "timeout"), Patterns(match)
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
    rank, world_size = check_int(rank, "rank", 0), check_int(world_size, "world_size", 1)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}")
    return RankMerge(Merge(core, patterns, store, rank, world_size, timeout_ns))


def _current_job() -> tuple[Store, int | None, int | None]:
    try:
        from asyncmon._torch.distributed import default_store
    except ImportError as error:
        raise ImportError("merge_ranks needs torch; install asyncmon's 'torch' extra") from error
    if identity.process_group() is None:
        raise RuntimeError("there is no process group; call init_process_group before merge_ranks")
    return default_store(), *identity.place()


class RankMerge:
    """Runs until `close()`, the end of its `with` or `async with` block, or exit."""

    def __init__(self, merge: "Merge") -> None:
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


class Merge:
    """Unless it `expects_all`, it is no trouble that some ranks never begin a merge."""

    def __init__(
        self,
        core: Core,
        stats: Patterns,
        store: Store,
        rank: int,
        world_size: int,
        timeout_ns: int,
        expects_all: bool = True,
    ) -> None:
        if core in _merging:
            raise RuntimeError("this bus merges its ranks already; close() that merge first")
        self._core, self._rank, self._world_size = core, rank, world_size
        self._timeout_ns = timeout_ns
        self._expects_all = expects_all
        self._time_to_join = Deadline(_TIME_TO_JOIN)
        # The job's own object may host the server, which so outlives `destroy_process_group`.
        # The clone has its own connection, and holds up none of the job's calls.
        self._job_store: Store | None = store
        self._store = RevocableStore(store.clone() if hasattr(store, "clone") else store)
        self._prefix = join(self._store, rank)
        self._counts = core.new_counts("merge_ranks")
        self._reporter = Reporter(core, stats, rank, self._counts)
        self._closing: Deadline | None = None
        self._has_failed = False
        self._changed = Wakeup()
        self._thread = Thread("asyncmon-ranks", self._serve)
        core.rank = rank
        core.add_target(self._reporter)
        _merging[core] = self

    def close(self, outcome: endings.Outcome) -> None:
        """After an interruption, call it again."""
        if _merging.get(self._core) is self:
            self.close_within(self._timeout_ns / 1e9, outcome, in_background=False)
            wait_for_dispatch()

    def close_within(self, seconds: float, outcome: endings.Outcome, in_background: bool) -> None:
        deadline = self._closing or Deadline(None)
        deadline.cut_to(seconds)
        if not outcome.is_ok:
            self._has_failed = True
        if self._has_failed:
            deadline.cut_to(_AFTER_FAILURE)
        self._core.close_windows(in_background=in_background)
        wait_for_dispatch(deadline)
        self._stop_reporting()
        self._closing = deadline
        self._changed.notify()
        self._thread.join((deadline.left or 0) + GRACE)
        self._store.is_revoked = True
        self._thread.join(GRACE)
        _merging.pop(self._core, None)
        if not self._thread.is_alive:
            self._job_store = self._store.store = None

    def hurry(self) -> None:
        """Whoever waits for `close` has been cancelled."""
        self._has_failed = True
        if self._closing is not None:
            self._closing.cut_to(_AFTER_FAILURE)

    def leave_to_parent(self) -> None:
        _inherited.append(self)
        self._stop_reporting()

    def _stop_reporting(self) -> None:
        self._core.remove_target(self._reporter)
        self._reporter.stop()

    def _serve(self) -> None:
        try:
            sender = Sender(self._store, self._prefix, self._rank, self._world_size)
            if self._rank == 0:
                self._send_and_merge(sender)
            else:
                self._send(sender, None)
        except Exception as error:
            self._stop_reporting()
            problem = str(error).partition("\n")[0]  # torch adds a C++ stack
            if not self._has_failed:  # else the job's own error says it better
                warn(f"rank {self._rank} lost the job's store, and merges no more: {problem}")
        self._counts.report_totals()

    def _send_and_merge(self, sender: Sender) -> None:
        receiver = Receiver(self._store, self._prefix, self._world_size)
        zero = RankZero(self._core, receiver, self._world_size, self._timeout_ns, self._counts)
        if not self._expects_all:
            zero.time_to_join = Deadline(self._timeout_ns / 2e9)
        try:
            deadline = self._send(sender, zero)
            zero.has_failure |= self._has_failed
            if zero.time_to_join is not None:
                zero.time_to_join.cut_to(self._time_to_join.left or 0)
            grace = None
            while zero.poll() and deadline.left and (grace is None or grace.left):
                grace = grace or (Deadline(_AFTER_FAILURE) if zero.has_failure else None)
                native.sleep(_POLL / 5)
        finally:
            zero.has_failure |= self._has_failed
            zero.finish()
        with contextlib.suppress(TimeoutError):  # all is merged, and a few keys harm nobody
            receiver.delete_keys()

    def _send(self, sender: Sender, zero: RankZero | None) -> Deadline:
        """Report until told to close, and then leave."""
        heartbeat, beat = Deadline(0), self._timeout_ns / 8e9
        pause = max(_POLL, min(self._world_size * _POLL_A_RANK, beat))
        while True:
            closing = self._closing  # read first, so that every window before it is taken
            for frame in self._reporter.take_frames():
                if not sender.put(encode(frame)) and self._is_awaited(sender):
                    self._counts.drop(len(frame.table.rows), "rank 0 is too far behind, or gone")
            is_drained = not self._reporter.mailbox.has_items()
            can_leave = sender.can_leave() or not self._is_awaited(sender)
            if closing and ((is_drained and can_leave) or not closing.left):
                self._leave(sender)
                return closing
            if not sender.waiting and not heartbeat.left:
                sender.put(encode(Frame(Header(), to_table([]))))
                heartbeat = Deadline(beat)
            sender.send()
            if zero:
                zero.poll()
            self._changed.wait(functools.partial(self._is_news, closing), pause)

    def _leave(self, sender: Sender) -> None:
        sender.leave(self._has_failed)
        self._reporter.abandon("it ended before it had caught up")
        if sender.waiting and self._is_awaited(sender) and not self._has_failed:
            warn(f"rank {self._rank} left with {len(sender.waiting)} bytes unmerged")

    def _is_awaited(self, sender: Sender) -> bool:
        return self._expects_all or sender.has_reader() or bool(self._time_to_join.left)

    def _is_news(self, closing: Deadline | None) -> bool:
        return self._closing is not closing


def _close_all(deadline: Deadline) -> None:
    share = Deadline((deadline.left or 0) * _SHARE_OF_EXIT)
    for merge in list(_merging.values()):
        merge.close_within(share.left or 0, endings.of_process(), in_background=True)


def _reset_in_child() -> None:
    while _merging:
        _merging.popitem()[1].leave_to_parent()


at_exit(Phase.RANKS, _close_all)
after_fork(Layer.FEATURES, _reset_in_child)
