"""Rank 0's part: from the store, through the merger, to the bus."""

from asyncmon._core import Core
from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.event import Event
from asyncmon._events.names import MISSING_RANKS
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.warn import warn
from asyncmon.remote._ranks.merger import Merger
from asyncmon.remote._ranks.store import StoreReceiver


class RankZero:
    """Merges what the ranks send, and logs the result."""

    def __init__(
        self,
        core: Core,
        receiver: StoreReceiver,
        world_size: int,
        timeout_ns: int,
        counts: DeliveryCounts,
    ) -> None:
        self._core = core
        self._receiver = receiver
        self._merger = Merger(
            world_size, timeout_ns, clock.real_ns(), lambda: core.steps.latest, counts
        )
        self._ranks = set(range(world_size))
        self.has_failure = False
        """Once a rank has failed, those that fall silent are no news, and get no warning."""
        self.time_to_join: Deadline | None = None
        """If it is set, ranks need not join at all, and are waited for only until then."""

    def poll(self) -> bool:
        """Merge what has come, and log what is due. Whether any rank may yet send more."""
        merger = self._merger
        merger.set_time(clock.real_ns())
        for rank, messages, has_left, has_failed in self._receiver.fetch():
            merger.hear(rank)
            for message in messages:
                merger.receive(rank, message)
            if has_left:
                merger.leave(rank)
            self.has_failure |= has_failed
        if self.time_to_join is not None and not self.time_to_join.left:
            for rank in self._ranks - self._receiver.greeted_by():
                merger.leave(rank)
        self._log(merger.take_due())
        return merger.expects_more()

    def finish(self) -> None:
        """Log all that is held, complete or not."""
        self._log(self._merger.take_due(everything=True))

    def _log(self, events: list[Event]) -> None:
        if self.time_to_join is not None and self._receiver.greeted_by() <= {0}:
            return  # one rank's samples are no merge
        if not self.has_failure:
            for event in events:
                if event.name == MISSING_RANKS and event.data["step"] is None:
                    warn(f"ranks {brief(event.data['ranks'])} are silent; merging without them")
        self._core.publish_later(events)  # so that a slow handler makes no rank look late
