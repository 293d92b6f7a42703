"""What a rank tells rank 0: a frame for each step, and frames for time windows as they close."""

from collections.abc import Hashable, Iterator

from asyncmon._core import Core
from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.mailbox import DEFAULT_CAPACITY
from asyncmon._events.delivery.queued import MailboxTarget
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.names import STEP_EVENT
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._metrics.series.samples import summarise
from asyncmon._metrics.series.stat_event import StatEvent
from asyncmon._runtime import clock
from asyncmon.remote._frame import Frame, Header, Lane, Period, Position, Step
from asyncmon.remote._table import Table, identity_of, to_table

_FALLBACK_LENGTH = 10 * 10**9  # for a "step" window that something other than `step()` closed

_Window = tuple[SeriesInfo, StatEvent]


class _WindowsAndSteps(Patterns):
    """Its globs choose among windows. It hears no other event, so `emit` stays free."""

    def matches(self, *names: str) -> bool:
        return names == (STEP_EVENT,) or (len(names) > 1 and super().matches(*names))


class Reporter(MailboxTarget):
    """The training thread only queues its windows here. The merge's thread calls `take_frames`."""

    def __init__(self, core: Core, stats: Patterns, rank: int, counts: DeliveryCounts) -> None:
        super().__init__(_WindowsAndSteps(stats.globs), counts, DEFAULT_CAPACITY, "drop_oldest")
        self._core = core
        self._rank = rank
        self._lanes: dict[Lane, tuple[Patterns, Position]] = {}
        self._stepped: list[_Window] = []  # their step's own event has yet to come

    def consumer(self) -> None:
        return None

    def take_frames(self) -> Iterator[Frame]:
        timed: dict[Period, list[_Window]] = {}
        for _ in range(DEFAULT_CAPACITY):  # a busy training thread must not keep it from sending
            if (entry := self.mailbox.take()) is None:
                break
            event = entry.item
            next(self.counts.delivered)
            if not isinstance(event, StatEvent):
                yield self._end_step(event)
            elif not event.merged and event.rank == self._rank and (info := event._source.info):
                if event._source.by_step:
                    self._stepped.append((info, event))
                else:
                    timed.setdefault(self._period_of(info, event), []).append((info, event))
        for period, windows in timed.items():
            yield Frame(Header(period=period), _table_of(windows))

    def _period_of(self, info: SeriesInfo, event: StatEvent) -> Period:
        length = self._core.window_of(info)
        length = _FALLBACK_LENGTH if length == "step" else length
        since_origin = event.end_ns - clock.to_wall(clock.origin_ns)
        return Period(length, -(-since_origin // length))

    def _end_step(self, event: Event) -> Frame:
        number, lane = event.data["step"], tuple(sorted(event.data["match"] or ["*"]))
        known = self._lanes.get(lane) or (Patterns(lane), (0, number, -1))
        patterns, (restarts, last, repeats) = known
        position = restarts + (number < last), number, repeats + 1 if number == last else 0
        self._lanes[lane] = patterns, position
        # Two threads may end steps at once, and then their windows are interleaved.
        ours: list[_Window] = []
        others: list[_Window] = []
        for window in self._stepped:
            info, closed = window
            is_ours = closed.step == number and (lane == ("*",) or patterns.matches(info.name))
            (ours if is_ours else others).append(window)
        self._stepped = others
        return Frame(Header(step=Step(lane, position, event.time_ns)), _table_of(ours))


def _table_of(windows: list[_Window]) -> Table:
    """With one row for each series, which lasts from its first window's start to its last's end."""
    by_series: dict[Hashable, tuple[SeriesInfo, list[StatEvent]]] = {}
    for info, event in windows:
        by_series.setdefault(identity_of(info), (info, []))[1].append(event)
    series = by_series.values()
    return to_table(
        [
            (info, summarise([event._source.aggregate() for event in events]))
            for info, events in series
        ],
        [max(events[-1].end_ns - events[0].start_ns, 0) for _, events in series],
    )
