"""Rank 0's decisions: when a step or an interval is complete, and who is missing."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.event import Event
from asyncmon._events.names import MISSING_RANKS
from asyncmon._runtime import clock
from asyncmon.remote._frame import Lane, Period, Position, Step, decode
from asyncmon.remote._ranks.windows import RankWindows
from asyncmon.remote._table import Table

_MAX_GRACE_NS = 10**9  # for a window that closed with rank 0's own to get here
_BEFORE_ALL: Position = (-1, 0, 0)


@dataclass
class _PendingStep:
    """One step, which some ranks have ended."""

    opened: int  # on the clock of time-outs
    end_ns: int
    ranks: set[int] = field(default_factory=set)
    windows: RankWindows = field(default_factory=lambda: RankWindows(once_each=True))


@dataclass
class _LaneProgress:
    """How far the ranks have come with the steps of one lane."""

    steps: dict[Position, _PendingStep] = field(default_factory=dict)
    reached: dict[int, Position] = field(default_factory=dict)  # by rank
    logged: Position = _BEFORE_ALL
    overdue: set[int] = field(default_factory=set)  # not waited for until they report a step


class Merger:
    """Turns the ranks' frames into merged events, with no I/O.

    Call `set_time`, `receive` for each frame, and then `take_due`.
    """

    def __init__(
        self,
        world_size: int,
        timeout_ns: int,
        now: int,
        last_step: Callable[[], int | None],
        counts: DeliveryCounts,
    ) -> None:
        self._ranks = set(range(world_size))
        self._timeout = timeout_ns
        self._last_step = last_step
        self._now = now
        self._counts = counts
        self._waited = 0  # the clock of time-outs
        self._heard = dict.fromkeys(self._ranks, 0)  # when, for the ranks that count as alive
        self._lanes: dict[Lane, _LaneProgress] = {}
        self._intervals: dict[tuple[int, int], RankWindows] = {}  # by their end and length
        self._offsets: dict[tuple[int, int], int] = {}  # from a rank's periods to these intervals

    def set_time(self, now: int) -> None:
        # If rank 0 itself was held up, the others could not send, and are not to blame.
        self._waited += min(now - self._now, self._timeout // 4)
        self._now = now

    def hear(self, rank: int) -> None:
        self._heard[rank] = self._waited

    def leave(self, rank: int) -> None:
        self._heard.pop(rank, None)

    def expects_more(self) -> bool:
        return bool(self._heard)

    def receive(self, rank: int, data: bytes | memoryview) -> None:
        """Take in a frame. One with neither a step nor a period only says that its rank lives."""
        try:
            header, table = decode(data)
        except ValueError as error:
            self._counts.drop(1, f"rank {rank} sent no frame: {error}")
            return
        if header.step is not None:
            self._receive_step(rank, header.step, table)
        elif header.period is not None:
            self._interval_for(rank, header.period).add(rank, table)

    def take_due(self, *, everything: bool = False) -> list[Event]:
        """The events of what is complete or overdue, or else of `everything` that is held."""
        events: list[Event] = []
        silent = {rank for rank, heard in self._heard.items() if everything or self._is_over(heard)}
        if silent:
            for rank in silent:
                del self._heard[rank]
            events.append(_missing(silent, None, None))
        for globs, lane in self._lanes.items():
            events += self._due_steps(globs, lane)
        wall_offset = clock.wall_ns() - self._now
        for end, length in sorted(self._intervals):
            if everything or self._now >= end + _grace(length):
                windows = self._intervals.pop((end, length))
                end_ns = min(end, self._now) + wall_offset
                events += self._events(windows, end_ns, self._last_step())
        return events

    def _is_over(self, since: int) -> bool:
        return self._waited - since >= self._timeout

    def _interval_for(self, rank: int, period: Period) -> RankWindows:
        """The interval after that of the rank's last period if it can be, or else the first open.

        By arrival alone, one interval could get two of a rank's periods, and the next one none.
        """
        length = period.length_ns
        first = (self._now - _grace(length)) // length + 1
        furthest = first + max(_MAX_GRACE_NS // length, 1)
        offset = self._offsets.get((rank, length), first - period.number)
        number = period.number + offset
        if not first <= number <= furthest:
            number = first
        self._offsets[rank, length] = number - period.number
        key = number * length, length
        if key not in self._intervals:
            self._intervals[key] = RankWindows(once_each=False)
        return self._intervals[key]

    def _receive_step(self, rank: int, step: Step, table: Table) -> None:
        if step.lane not in self._lanes:
            self._lanes[step.lane] = _LaneProgress()
        lane = self._lanes[step.lane]
        lane.reached[rank] = step.position
        lane.overdue.discard(rank)
        if step.position <= lane.logged:
            why = f"rank {rank} reported a step after it was logged; raise merge_ranks' timeout"
            self._counts.drop(len(table.rows), why)
            return
        if step.position not in lane.steps:
            lane.steps[step.position] = _PendingStep(self._waited, clock.wall_ns())
        pending = lane.steps[step.position]
        if rank == 0:  # the others' clocks mean nothing here
            pending.end_ns = step.time_ns
        pending.ranks.add(rank)
        pending.windows.add(rank, table)

    def _due_steps(self, globs: Lane, lane: _LaneProgress) -> Iterator[Event]:
        for position in sorted(lane.steps):
            pending = lane.steps[position]
            missing = self._ranks - pending.ranks
            awaited = {
                rank
                for rank in missing - lane.overdue
                if rank in self._heard and lane.reached.get(rank, _BEFORE_ALL) < position
            }
            if awaited and not self._is_over(pending.opened):
                return
            lane.overdue |= awaited
            lane.logged = position
            del lane.steps[position]
            _, number, _ = position
            if missing:
                yield _missing(missing, number, globs)
            yield from self._events(pending.windows, pending.end_ns, number)

    def _events(self, windows: RankWindows, end_ns: int, step: int | None) -> list[Event]:
        try:
            return [*windows.events(end_ns, step)]
        except ValueError as error:
            self._counts.drop(1, f"a rank sent a summary that no samples can have given: {error}")
            return []


def _grace(length: int) -> int:
    return min(length // 2, _MAX_GRACE_NS)


def _missing(ranks: set[int], step: int | None, globs: Lane | None) -> Event:
    return Event(MISSING_RANKS, data={"ranks": sorted(ranks), "step": step, "match": globs})
