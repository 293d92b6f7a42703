"""Rank 0's part: from the store, through the merger, to the bus."""

from asyncmon._events.accounting import DeliveryCounts
from asyncmon._events.event import Event
from asyncmon._metrics.registry import Registry
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief
from asyncmon._runtime.warn import warn
from asyncmon.training._merger import MISSING_EVENT, Merger
from asyncmon.training._post import Inbox
from asyncmon.training._reports import decode


class Hub:
    def __init__(
        self,
        registry: Registry,
        inbox: Inbox,
        world_size: int,
        timeout_ns: int,
        counts: DeliveryCounts,
    ) -> None:
        self._router, self._inbox, self._counts = registry.router, inbox, counts
        self._merger = Merger(world_size, timeout_ns, clock.real_ns(), lambda: self._router.step)

    def poll(self) -> bool:
        """Merge what has come, and log what is due. Whether any rank may yet send more."""
        merger = self._merger
        merger.set_time(clock.real_ns())
        for rank, lines, has_left in self._inbox.fetch():
            merger.hear(rank)
            for line in lines:
                self._receive(rank, line)
            if has_left:
                merger.leave(rank)
        self._log(merger.take_due())
        return merger.expects_more()

    def finish(self) -> None:
        """Log all that is held, complete or not."""
        self._log(self._merger.take_due(everything=True))

    def _receive(self, rank: int, line: bytes) -> None:
        try:
            report = decode(line)
        except ValueError as error:
            self._counts.drop(1, f"from rank {rank}, {error}")
            return
        if not self._merger.receive(rank, report):
            why = f"rank {rank} reported a step after it was logged; raise merge_ranks' timeout"
            self._counts.drop(len(report.windows), why)

    def _log(self, events: list[Event]) -> None:
        def publish() -> None:
            for event in events:
                if event.name == MISSING_EVENT and event.data["step"] is None:
                    warn(f"ranks {brief(event.data['ranks'])} are silent; merging without them")
                self._router.publish(event)

        if events:  # on another thread, so that a slow handler makes no rank look late
            self._router.post(self._router.dispatcher, publish, len(events))
