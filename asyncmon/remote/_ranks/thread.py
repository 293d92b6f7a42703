"""Each rank's thread, from its start to its end. It sends the rank's windows, and on rank 0 merges.

Invariant: after the constructor, only that thread calls the store.
"""

import contextlib
import functools

from asyncmon._core import Core
from asyncmon._events.draining import GRACE, wait_for_dispatch
from asyncmon._events.matching import Patterns
from asyncmon._runtime import endings, native
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.lifecycle import Layer, Phase, after_fork, at_exit
from asyncmon._runtime.threads import Thread
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn
from asyncmon.remote._frame import Frame, Header, encode
from asyncmon.remote._ranks.rank_zero import RankZero
from asyncmon.remote._ranks.reporter import Reporter
from asyncmon.remote._ranks.store import (
    RevocableStore,
    Store,
    StoreReceiver,
    StoreSender,
    first_line,
    join,
)
from asyncmon.remote._table import to_table

_POLL = 0.1  # seconds
_POLL_A_RANK = 0.0004  # seconds; in a large job, looking less often spares the store's server
_AFTER_FAILURE = 0.5  # seconds; the other ranks may be stuck, waiting for the one that failed
_TIME_TO_JOIN = 1.0  # seconds; ranks that start together do not get here at quite the same time
_SHARE_OF_EXIT = 0.6  # the sinks need the rest of the deadline

_merging: dict[Core, "MergeThread"] = {}
_inherited: list["MergeThread"] = []  # freeing a store's server would wait for the parent's thread


class MergeThread:
    """One rank's part in a merge, which begins at once.

    Unless it `expects_all`, it is no trouble that some ranks never begin a merge.
    """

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
        self._core = core
        self._rank = rank
        self._world_size = world_size
        self._timeout_ns = timeout_ns
        self._timeout = timeout_ns / 1e9
        self._expects_all = expects_all
        self._time_to_join = Deadline(_TIME_TO_JOIN)
        # The job's own object may host the server, which so outlives `destroy_process_group`.
        # The clone has its own connection, and holds up none of the job's calls.
        self._job_store: Store | None = store
        if hasattr(store, "clone"):
            store = store.clone()
        self._store = RevocableStore(store)
        self._prefix = join(self._store, rank)
        self._counts = core.new_counts("merge_ranks")
        self._reporter = Reporter(core, stats, rank, self._counts)
        self._closing: Deadline | None = None  # once it is set, the thread leaves by then
        self._has_failed = False
        self._changed = Wakeup()
        self._thread = Thread("asyncmon-ranks", self._serve)
        core.rank = rank
        core.add_target(self._reporter)
        _merging[core] = self

    def close(self, outcome: endings.Outcome) -> None:
        """Send what is left, and end the thread. After an interruption, call it again."""
        if _merging.get(self._core) is self:
            self.close_within(self._timeout, outcome, in_background=False)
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
            self._job_store = None
            self._store.store = None

    def hurry(self) -> None:
        """Cut `close` short, as whoever waits for it has been cancelled."""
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
            sender = StoreSender(self._store, self._prefix, self._rank, self._world_size)
            if self._rank == 0:
                self._send_and_merge(sender)
            else:
                self._send(sender, None)
        except Exception as error:
            self._stop_reporting()
            problem = first_line(error)
            if not self._has_failed:  # else the job's own error says it better
                warn(f"rank {self._rank} lost the job's store, and merges no more: {problem}")
        self._counts.report_totals()

    def _send_and_merge(self, sender: StoreSender) -> None:
        receiver = StoreReceiver(self._store, self._prefix, self._world_size)
        zero = RankZero(self._core, receiver, self._world_size, self._timeout_ns, self._counts)
        if not self._expects_all:
            zero.time_to_join = Deadline(self._timeout / 2)
        try:
            deadline = self._send(sender, zero)
            zero.has_failure |= self._has_failed
            if zero.time_to_join is not None:
                zero.time_to_join.cut_to(self._time_to_join.left or 0)
            _wait_for_others(zero, deadline)
        finally:
            zero.has_failure |= self._has_failed
            zero.finish()
        with contextlib.suppress(TimeoutError):  # all is merged, and a few keys harm nobody
            receiver.delete_keys()

    def _send(self, sender: StoreSender, zero: RankZero | None) -> Deadline:
        """Report until told to close, and then leave. Returns the deadline for closing."""
        heartbeat = Deadline(0)
        beat = self._timeout / 8  # seconds between the empty frames that show it alive
        pause = max(_POLL, min(self._world_size * _POLL_A_RANK, beat))
        while True:
            closing = self._closing  # read first, so that every window before it is taken
            for frame in self._reporter.take_frames():
                has_room = sender.put(encode(frame))
                if not has_room and self._is_awaited(sender):
                    self._counts.drop(len(frame.table.rows), "rank 0 is too far behind, or gone")
            is_drained = not self._reporter.mailbox.has_items()
            can_leave = sender.can_leave() or not self._is_awaited(sender)
            is_done = is_drained and can_leave
            if closing and (is_done or not closing.left):
                self._leave(sender)
                return closing
            if not sender.waiting and not heartbeat.left:
                sender.put(encode(Frame(Header(), to_table([]))))
                heartbeat = Deadline(beat)
            sender.send()
            if zero:
                zero.poll()
            self._changed.wait(functools.partial(self._is_news, closing), pause)

    def _leave(self, sender: StoreSender) -> None:
        sender.leave(self._has_failed)
        self._reporter.abandon("it ended before it had caught up")
        if sender.waiting and self._is_awaited(sender) and not self._has_failed:
            warn(f"rank {self._rank} left with {len(sender.waiting)} bytes unmerged")

    def _is_awaited(self, sender: StoreSender) -> bool:
        """Whether rank 0 takes part in the merge, or may yet."""
        return self._expects_all or sender.has_reader() or bool(self._time_to_join.left)

    def _is_news(self, closing: Deadline | None) -> bool:
        return self._closing is not closing


def _wait_for_others(zero: RankZero, deadline: Deadline) -> None:
    """Go on merging until all ranks have left, but only briefly once one has failed."""
    after_failure = Deadline(None)
    while zero.poll() and deadline.left and after_failure.left != 0:
        if zero.has_failure:
            after_failure.cut_to(_AFTER_FAILURE)
        native.sleep(_POLL / 5)


def _close_all(deadline: Deadline) -> None:
    share = Deadline((deadline.left or 0) * _SHARE_OF_EXIT)
    for merge in list(_merging.values()):
        merge.close_within(share.left or 0, endings.of_process(), in_background=True)


def _reset_in_child() -> None:
    while _merging:
        _, merge = _merging.popitem()
        merge.leave_to_parent()


at_exit(Phase.RANKS, _close_all)
after_fork(Layer.FEATURES, _reset_in_child)
