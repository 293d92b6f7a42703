"""The receiving side: adding another process's frames to a bus.

Invariant: a frame is checked in full before anything changes. What is known of its source changes
under `_lock`, so the same frame from two threads counts once, and only the newest sets gauges.
"""

import functools
import os
import weakref
from collections import Counter
from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._events.delivery.target import Target
from asyncmon._events.event import Event
from asyncmon._events.names import DROPPED_EVENT
from asyncmon._events.values import capture, capture_masked
from asyncmon._metrics.collecting import LOST_FRAMES
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.gauge_cell import GaugeCell
from asyncmon._metrics.series.info import Key, SeriesInfo
from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._metrics.series.samples import Aggregate
from asyncmon._probes.alerts import own_rank
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief
from asyncmon._runtime.identity import LocalProcess, pid_space
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.lock import DeferringLock
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn_once
from asyncmon.remote._frame import Header, Place, Report, decode
from asyncmon.remote._gaps import Gaps
from asyncmon.remote._outbox import source_prefix
from asyncmon.remote._sequences import SeenNumbers
from asyncmon.remote._table import from_table

MAX_SOURCES = 100_000  # whose frames are known again; the longest silent is forgotten first
SILENCE_NS = 60 * 10**9  # after which a process on another machine is taken for dead
PATIENCE_NS = 30 * 10**9  # a missing frame is awaited for this long, or up to twice as long
_CHECK_EVERY_NS = 10**9

_lock = DeferringLock()
_receivers: weakref.WeakKeyDictionary[Core, "_Receiver"] = weakref.WeakKeyDictionary()
_forked_ns = 0  # a forked driver has not listened since its bus was made

Entries = list[tuple[SeriesInfo, Aggregate]]


def absorb(data: bytes, *, labels: Labels | None = None, bus: Bus | None = None) -> None:
    """Add what another process's `Outbox.take()` returned to this process's stats.

    Its samples join the open windows and `collect()`, with `labels` added, and its watchdog's
    reports are logged here. The same bytes twice count once. Its gauges and blocks in flight count
    for as long as it lives. Bytes that are missing before these count in `asyncmon.dropped`.

    Raises `ValueError`, and changes nothing, if the bytes are damaged. Nothing is unpickled.
    """
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"data must be the bytes that Outbox.take() returned, not {brief(data)}")
    receive(core_of(bus), bytes(data), label_key(labels))


def receive(
    core: Core, data: bytes | memoryview, labels: LabelKey = (), is_inline: bool = True
) -> str:
    """`absorb`, which returns the frame's source. Unless `is_inline`, reports are logged later."""
    try:
        header, table = decode(data)
        entries = from_table(table)
        if not header.sequence:
            raise ValueError("it is a frame of another kind")
    except ValueError as error:
        raise ValueError(f"data is not what Outbox.take() returned: {error}") from None
    if labels:
        entries = [(_labelled(info, labels), samples) for info, samples in entries]
        header.gauges = [(_labelled(info, labels), value) for info, value in header.gauges]
        header.in_flight = [(_labelled(info, labels), count) for info, count in header.in_flight]
    if not header.source.startswith(source_prefix(core)):  # else the bus has it all already
        events = [_event_of(core, report, labels) for report in header.reports]
        receiver = _receiver_of(core)
        _lock.run(receiver.add, core, header, entries, _logger(core, events, is_inline))
    return header.source


def withdraw(core: Core, source: str) -> None:
    """Leave out the gauges and blocks of a process that has ended."""
    if (receiver := _receivers.get(core)) is not None:
        _lock.run(receiver.withdraw, core, source)


class _Source:
    """One other process, or one of its buses."""

    def __init__(self, header: Header) -> None:
        self.seen = SeenNumbers()
        self.gaps: dict[int, Gaps] = {}  # by channel
        self.gauges: set[tuple[GaugeCell, int]] = set()  # with a number, as series may share a cell
        is_local = header.pid_space == pid_space() and header.pid != os.getpid()
        self._process = LocalProcess(header.pid) if is_local else None
        self._heard, self._longest_gap = clock.now_ns(), 0

    def hear(self) -> None:
        now = clock.now_ns()
        self._heard, self._longest_gap = now, max(self._longest_gap, now - self._heard)

    def shift(self, jump: int) -> None:
        self._heard += jump

    def is_gone(self) -> bool:
        silence = clock.now_ns() - self._heard
        if self._process is None:
            return silence >= max(SILENCE_NS, 3 * self._longest_gap)
        return silence >= _CHECK_EVERY_NS and not self._process.is_alive()


class _Receiver:
    """One bus's sources. Use it under the lock."""

    def __init__(self, core: Core) -> None:
        self._core = weakref.ref(core)
        self._sources: dict[str, _Source] = {}  # the longest silent first
        self._with_levels: dict[str, _Source] = {}  # those with gauges or blocks in flight
        self._checks = Periodic(
            functools.partial(_lock.run, self._withdraw_the_dead),
            self._next_check_in,
            follows_clock=True,
        )
        self._listening_since_ns = max(core.born_ns, _forked_ns)
        self._with_gaps: set[Gaps] = set()
        self._giving_up = Periodic(
            functools.partial(_lock.run, self._give_up_old),
            self._next_giving_up_in,
            follows_clock=True,
        )

    def add(self, core: Core, header: Header, entries: Entries, log: Callable[[], None]) -> None:
        name = header.source
        known = self._sources.pop(name, None)
        source = self._sources[name] = known or _Source(header)
        if len(self._sources) > MAX_SOURCES:
            self.withdraw(core, oldest := next(iter(self._sources)))
            del self._sources[oldest]
            self._listening_since_ns = clock.wall_ns()  # if it returns, its past is no gap
        is_newest = header.sequence > source.seen.highest
        if not source.seen.add(header.sequence):
            return
        source.hear()
        if header.place is not None:
            self._note_place(core, source, header.place)
        for info, samples in entries:
            if info.kind != "gauge" and (cell := _cell(core, info, samples.summary.count)):
                cell.merge(samples)
        if is_newest:
            self._set_levels(core, source, header, entries)
        if header.lost_reports:
            core.count_loss(DROPPED_EVENT, "remote.Outbox", header.lost_reports)
        _lock.afterwards(log)

    def withdraw(self, core: Core, name: str) -> None:
        if (source := self._with_levels.pop(name, None)) is not None:
            core.note_remote_blocks(name, None)
            while source.gauges:
                cell, number = source.gauges.pop()
                cell.set_other((name, number), None)

    def follow_clock(self, jump: int) -> None:
        for source in self._sources.values():
            source.shift(jump)
        self._checks.start()
        self._giving_up.start()

    def give_up_all(self) -> None:
        """Count the frames that are still missing as lost."""
        self._give_up_old()
        self._give_up_old()  # those that were new have become old

    def _note_place(self, core: Core, source: _Source, place: Place) -> None:
        if place.channel not in source.gaps:
            source.gaps[place.channel] = Gaps(place, self._listening_since_ns)
        gaps = source.gaps[place.channel]
        before = gaps.missing
        gaps.add(place.number)
        core.note_awaited_frames(gaps.missing - before)
        if gaps.missing:
            self._with_gaps.add(gaps)
            self._giving_up.start()

    def _next_giving_up_in(self) -> float | None:
        is_needed = self._with_gaps and self._core() is not None
        return PATIENCE_NS / 1e9 if is_needed else None

    def _give_up_old(self) -> None:
        if (core := self._core()) is None:
            return
        lost = sum(gaps.give_up_old() for gaps in self._with_gaps)
        self._with_gaps = {gaps for gaps in self._with_gaps if gaps.missing}
        if lost > 0:
            core.note_awaited_frames(-lost)
            core.count_loss(*LOST_FRAMES, lost)
        if not self._with_gaps:
            self._giving_up.stop()  # so that the next gap gets its full time

    def _set_levels(self, core: Core, source: _Source, header: Header, entries: Entries) -> None:
        name, uses = header.source, Counter[GaugeCell]()
        ranges = {info.key: each.summary for info, each in entries if each.summary.count}
        for info, value in header.gauges:
            if cell := cast(GaugeCell | None, _cell(core, info, 1)):
                uses[cell] += 1
                # What it passed through since the last frame shows in the window's MIN and MAX.
                since = ranges.get(info.key)
                for level in [*({since.min, since.max} - {value} if since else ()), value]:
                    cell.set_other((name, uses[cell] - 1), level)
        gauges = {(cell, number) for cell, count in uses.items() for number in range(count)}
        for cell, number in source.gauges - gauges:
            cell.set_other((name, number), None)
        in_flight = Counter[Key]()
        for info, count in header.in_flight:
            in_flight[info.key] += count
        source.gauges = gauges
        core.note_remote_blocks(name, in_flight)
        self._with_levels[name] = source
        if header.is_last or not (gauges or in_flight):
            self.withdraw(core, name)
        self._checks.start()

    def _next_check_in(self) -> float | None:
        is_needed = self._with_levels and self._core() is not None
        return _CHECK_EVERY_NS / 1e9 if is_needed else None

    def _withdraw_the_dead(self) -> None:
        if (core := self._core()) is not None:
            for name in [name for name, source in self._with_levels.items() if source.is_gone()]:
                self.withdraw(core, name)


def _receiver_of(core: Core) -> _Receiver:
    if (known := _receivers.get(core)) is not None:
        return known
    receiver = _receivers.setdefault(core, _Receiver(core))
    core.on_last_windows(functools.partial(_stop_waiting, receiver))
    return receiver


def _stop_waiting(receiver: _Receiver, heard_by: Target | None) -> None:
    """The last windows close, so a log must learn of its gaps now."""
    is_heard = heard_by is None or heard_by.patterns.matches(DROPPED_EVENT)
    if is_heard and receiver in _receivers.values():  # or else it is the parent's
        _lock.run(receiver.give_up_all)


def _labelled(info: SeriesInfo, labels: LabelKey) -> SeriesInfo:
    return replace(info, labels=label_key(dict(info.labels + labels)) if info.labels else labels)


def _cell(core: Core, info: SeriesInfo, samples: int) -> Cell | None:
    """None if its name is of another kind here. That must not cost the frame's other series."""
    try:
        return core.cell_like(info)
    except ValueError as error:
        core.count_loss(DROPPED_EVENT, "another process's samples", samples)
        warn_once((absorb, info.name), f"another process's samples are dropped: {error}")
        return None


def _event_of(core: Core, report: Report, labels: LabelKey) -> Event:
    data = report.data
    if labels:
        own = data.get("labels")
        data["labels"] = (own if isinstance(own, dict) else {}) | dict(labels)
    if data.get("rank") is None:  # a worker belongs to its parent's rank
        data["rank"] = own_rank(core)
    context = capture_masked(report.context, core.is_secret)
    data = core.masked(capture(data, None, core.is_secret))
    event = Event._unchecked(report.name, data, report.time_ns, core.steps.latest, None)
    event._restore(context=context)
    return event


def _logger(core: Core, events: list[Event], is_inline: bool) -> Callable[[], None]:
    def publish() -> None:
        if is_inline:
            for event in events:
                core.publish(event)
        else:
            core.publish_later(events)

    return publish


def _follow_clock(jump: int) -> None:
    for receiver in list(_receivers.values()):
        _lock.run(receiver.follow_clock, jump)


def _reset_in_child() -> None:
    global _forked_ns
    _forked_ns = clock.wall_ns()
    _receivers.clear()


clock.on_jump.append(_follow_clock)
after_fork(Layer.FEATURES, _reset_in_child)
