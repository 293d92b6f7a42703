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

from asyncmon._bus import Bus
from asyncmon._events.delivery.target import Target
from asyncmon._events.event import Event
from asyncmon._events.matching import DROPPED_EVENT
from asyncmon._events.values import capture, capture_masked
from asyncmon._metrics.collecting import LOST_FRAMES
from asyncmon._metrics.registry import Registry, registry_of
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.gauge_cell import GaugeCell
from asyncmon._metrics.series.info import Key, SeriesInfo
from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._metrics.series.samples import Aggregate
from asyncmon._probes.alerts import own_rank
from asyncmon._runtime import clock, scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.checks import brief
from asyncmon._runtime.identity import LocalProcess, pid_space
from asyncmon._runtime.lifecycle import at_fork
from asyncmon._runtime.lock import DeferringLock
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
_receivers: weakref.WeakKeyDictionary[Registry, "_Receiver"] = weakref.WeakKeyDictionary()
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
    receive(registry_of(bus), bytes(data), label_key(labels))


def receive(
    registry: Registry, data: bytes | memoryview, labels: LabelKey = (), is_inline: bool = True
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
    if not header.source.startswith(source_prefix(registry)):  # else the bus has it all already
        events = [_event_of(registry, report, labels) for report in header.reports]
        receiver = _receiver_of(registry)
        _lock.run(receiver.add, registry, header, entries, _logger(registry, events, is_inline))
    return header.source


def withdraw(registry: Registry, source: str) -> None:
    """Leave out the gauges and blocks of a process that has ended."""
    if (receiver := _receivers.get(registry)) is not None:
        _lock.run(receiver.withdraw, registry, source)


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

    def __init__(self, registry: Registry) -> None:
        self._registry = weakref.ref(registry)
        self._sources: dict[str, _Source] = {}  # the longest silent first
        self._with_levels: dict[str, _Source] = {}  # those with gauges or blocks in flight
        self._alarm: scheduler.Alarm | None = None
        self._listening_since_ns = max(registry.born_ns, _forked_ns)
        self._with_gaps: set[Gaps] = set()
        self._gap_alarm: scheduler.Alarm | None = None

    def add(
        self, registry: Registry, header: Header, entries: Entries, log: Callable[[], None]
    ) -> None:
        name = header.source
        known = self._sources.pop(name, None)
        source = self._sources[name] = known or _Source(header)
        if len(self._sources) > MAX_SOURCES:
            self.withdraw(registry, oldest := next(iter(self._sources)))
            del self._sources[oldest]
            self._listening_since_ns = clock.wall_ns()  # if it returns, its past is no gap
        is_newest = header.sequence > source.seen.highest
        if not source.seen.add(header.sequence):
            return
        source.hear()
        if header.place is not None:
            self._note_place(registry, source, header.place)
        for info, samples in entries:
            if info.kind != "gauge" and (cell := _cell(registry, info, samples.summary.count)):
                cell.merge(samples)
        if is_newest:
            self._set_levels(registry, source, header, entries)
        if header.lost_reports:
            registry.router.losses.add(DROPPED_EVENT, "remote.Outbox", header.lost_reports)
        local.backlog.call_later(log)

    def withdraw(self, registry: Registry, name: str) -> None:
        if (source := self._with_levels.pop(name, None)) is not None:
            registry.remote_in_flight.pop(name, None)
            while source.gauges:
                cell, number = source.gauges.pop()
                cell.set_other((name, number), None)

    def follow_clock(self, jump: int) -> None:
        for source in self._sources.values():
            source.shift(jump)
        self._check_later()
        self._give_up_later()

    def give_up_all(self) -> None:
        """Count the frames that are still missing as lost."""
        self._give_up_old()
        self._give_up_old()  # those that were new have become old

    def _note_place(self, registry: Registry, source: _Source, place: Place) -> None:
        if place.channel not in source.gaps:
            source.gaps[place.channel] = Gaps(place, self._listening_since_ns)
        gaps = source.gaps[place.channel]
        before = gaps.missing
        gaps.add(place.number)
        registry.frames_awaited += gaps.missing - before
        if gaps.missing:
            self._with_gaps.add(gaps)
            self._give_up_later()

    def _give_up_later(self) -> None:
        if self._with_gaps and not (self._gap_alarm and self._gap_alarm.is_set()):
            moment = clock.now_ns() + PATIENCE_NS
            self._gap_alarm = scheduler.call_at(moment, lambda: _lock.run(self._give_up_old))

    def _give_up_old(self) -> None:
        if (registry := self._registry()) is None:
            return
        lost = sum(gaps.give_up_old() for gaps in self._with_gaps)
        self._with_gaps = {gaps for gaps in self._with_gaps if gaps.missing}
        if lost > 0:
            registry.frames_awaited -= lost
            registry.router.losses.add(*LOST_FRAMES, lost)
        self._give_up_later()

    def _set_levels(
        self, registry: Registry, source: _Source, header: Header, entries: Entries
    ) -> None:
        name, uses = header.source, Counter[GaugeCell]()
        ranges = {info.key: each.summary for info, each in entries if each.summary.count}
        for info, value in header.gauges:
            if cell := cast(GaugeCell | None, _cell(registry, info, 1)):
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
        source.gauges, registry.remote_in_flight[name] = gauges, in_flight
        self._with_levels[name] = source
        if header.is_last or not (gauges or in_flight):
            self.withdraw(registry, name)
        self._check_later()

    def _check_later(self) -> None:
        if self._with_levels and not (self._alarm and self._alarm.is_set()):
            moment = clock.now_ns() + _CHECK_EVERY_NS
            self._alarm = scheduler.call_at(moment, lambda: _lock.run(self._withdraw_the_dead))

    def _withdraw_the_dead(self) -> None:
        if (registry := self._registry()) is not None:
            for name in [name for name, source in self._with_levels.items() if source.is_gone()]:
                self.withdraw(registry, name)
            self._check_later()


def _receiver_of(registry: Registry) -> _Receiver:
    if (known := _receivers.get(registry)) is not None:
        return known
    receiver = _receivers.setdefault(registry, _Receiver(registry))
    registry.router.on_end.append(functools.partial(_stop_waiting, receiver))
    return receiver


def _stop_waiting(receiver: _Receiver, in_background: bool, heard_by: Target | None) -> int:
    """The last windows close, so a log must learn of its gaps now. It has none to close itself."""
    is_heard = heard_by is None or heard_by.patterns.matches(DROPPED_EVENT)
    if is_heard and receiver in _receivers.values():  # or else it is the parent's
        _lock.run(receiver.give_up_all)
    return 0


def _labelled(info: SeriesInfo, labels: LabelKey) -> SeriesInfo:
    return replace(info, labels=label_key(dict(info.labels + labels)) if info.labels else labels)


def _cell(registry: Registry, info: SeriesInfo, samples: int) -> Cell | None:
    """None if its name is of another kind here. That must not cost the frame's other series."""
    try:
        return registry.family_like(info).cell(info.labels)
    except ValueError as error:
        registry.router.losses.add(DROPPED_EVENT, "another process's samples", samples)
        warn_once((absorb, info.name), f"another process's samples are dropped: {error}")
        return None


def _event_of(registry: Registry, report: Report, labels: LabelKey) -> Event:
    router, data = registry.router, report.data
    if labels:
        own = data.get("labels")
        data["labels"] = (own if isinstance(own, dict) else {}) | dict(labels)
    if data.get("rank") is None:  # a worker belongs to its parent's rank
        data["rank"] = own_rank(registry)
    context = capture_masked(report.context, router.is_secret)
    data = router.masked(capture(data, None, router.is_secret))
    event = Event._unchecked(report.name, data, report.time_ns, router.step, None)
    event._restore(context=context)
    return event


def _logger(registry: Registry, events: list[Event], is_inline: bool) -> Callable[[], None]:
    def publish() -> None:
        for event in events:
            registry.router.publish(event)

    if is_inline or not events:
        return publish
    return lambda: registry.router.post(registry.router.dispatcher, publish, len(events))


def _follow_clock(jump: int) -> None:
    for receiver in list(_receivers.values()):
        _lock.run(receiver.follow_clock, jump)


def _after_fork() -> None:
    global _forked_ns
    _forked_ns = clock.wall_ns()
    _receivers.clear()


clock.on_jump.append(_follow_clock)
at_fork(after_in_child=_after_fork)
