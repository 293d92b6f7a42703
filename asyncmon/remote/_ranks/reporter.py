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

_SeriesWindow = tuple[SeriesInfo, StatEvent]


class _WindowsAndSteps(Patterns):
    """Its globs choose among windows. It hears no other event, so `emit` stays free."""

    def matches(self, *names: str) -> bool:
        is_window = len(names) > 1
        if is_window:
            return super().matches(*names)
        return names == (STEP_EVENT,)


class Reporter(MailboxTarget):
    """The training thread only queues its windows here. The merge's thread calls `take_frames`."""

    def __init__(self, core: Core, stats: Patterns, rank: int, counts: DeliveryCounts) -> None:
        super().__init__(_WindowsAndSteps(stats.globs), counts, DEFAULT_CAPACITY, "drop_oldest")
        self._core = core
        self._rank = rank
        self._lanes: dict[Lane, tuple[Patterns, Position]] = {}  # with each one's last step
        self._stepped: list[_SeriesWindow] = []  # their step's own event has yet to come

    def consumer(self) -> None:
        return None

    def take_frames(self) -> Iterator[Frame]:
        timed: dict[Period, list[_SeriesWindow]] = {}
        for _ in range(DEFAULT_CAPACITY):  # a busy training thread must not keep it from sending
            if (entry := self.mailbox.take()) is None:
                break
            event = entry.item
            next(self.counts.delivered)
            if not isinstance(event, StatEvent):
                yield self._end_step(event)
                continue
            if event.merged or event.rank != self._rank:
                continue
            info = event._source.info
            if info is None:
                continue
            if event._source.by_step:
                self._stepped.append((info, event))
            else:
                period = self._period_of(info, event)
                timed.setdefault(period, []).append((info, event))
        for period, windows in timed.items():
            yield Frame(Header(period=period), _table_of(windows))

    def _period_of(self, info: SeriesInfo, event: StatEvent) -> Period:
        length = self._core.window_of(info)
        if length == "step":
            length = _FALLBACK_LENGTH
        since_origin = event.end_ns - clock.to_wall(clock.origin_ns)
        number = -(-since_origin // length)  # rounded up
        return Period(length, number)

    def _end_step(self, event: Event) -> Frame:
        """The frame of the windows that this step has closed."""
        number = event.data["step"]
        lane = tuple(sorted(event.data["match"] or ["*"]))
        if lane in self._lanes:
            patterns, (restarts, last, repeats) = self._lanes[lane]
            if number < last:
                restarts += 1
            repeats = repeats + 1 if number == last else 0
            position = restarts, number, repeats
        else:
            patterns = Patterns(lane)
            position = 0, number, 0
        self._lanes[lane] = patterns, position
        # Two threads may end steps at once, and then their windows are interleaved.
        ours: list[_SeriesWindow] = []
        others: list[_SeriesWindow] = []
        for window in self._stepped:
            info, closed = window
            if closed.step == number and (lane == ("*",) or patterns.matches(info.name)):
                ours.append(window)
            else:
                others.append(window)
        self._stepped = others
        return Frame(Header(step=Step(lane, position, event.time_ns)), _table_of(ours))


def _table_of(windows: list[_SeriesWindow]) -> Table:
    """A row for each series, which lasts from its first window's start to its last one's end."""
    by_series: dict[Hashable, tuple[SeriesInfo, list[StatEvent]]] = {}
    for info, event in windows:
        _, events = by_series.setdefault(identity_of(info), (info, []))
        events.append(event)
    entries = []
    spans_ns = []
    for info, events in by_series.values():
        samples = summarise([event._source.aggregate() for event in events])
        entries.append((info, samples))
        spans_ns.append(max(events[-1].end_ns - events[0].start_ns, 0))
    return to_table(entries, spans_ns)
