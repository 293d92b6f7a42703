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
from asyncmon.remote._frame import ChannelPlace, Header, Report, decode
from asyncmon.remote._gaps import Gaps
from asyncmon.remote._outbox import source_prefix
from asyncmon.remote._sequences import SeenNumbers
from asyncmon.remote._table import from_table

MAX_SOURCES = 100_000  # whose frames are known again; the longest silent is forgotten first
SILENCE_NS = 60 * 10**9  # after which a process on another machine is taken for dead
PATIENCE_NS = 30 * 10**9  # a missing frame is awaited for this long, or up to twice as long
_CHECK_EVERY_NS = 10**9

_lock = DeferringLock()
_absorbers: weakref.WeakKeyDictionary[object, "_Absorber"] = weakref.WeakKeyDictionary()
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
    """Absorb a frame, and return its source. Unless `is_inline`, its reports are logged later."""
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
        log_reports = functools.partial(_log, core, events, is_inline)
        _lock.run(_absorber_of(core).add, core, header, entries, log_reports)
    return header.source


def withdraw(core: Core, source: str) -> None:
    """Leave out the gauges and blocks of a process that has ended."""
    if (absorber := _absorbers.get(core.weak_key)) is not None:
        _lock.run(absorber.withdraw, core, source)


class _RemoteSource:
    """One other process, or one of its buses."""

    def __init__(self, header: Header) -> None:
        self.seen = SeenNumbers()
        self.gaps: dict[int, Gaps] = {}  # by channel
        self.gauges: set[tuple[GaugeCell, int]] = set()  # with a number, as series may share a cell
        is_local = header.pid_space == pid_space() and header.pid != os.getpid()
        self._process = LocalProcess(header.pid) if is_local else None
        self._heard_ns = clock.now_ns()
        self._longest_silence_ns = 0

    def hear(self) -> None:
        now = clock.now_ns()
        self._longest_silence_ns = max(self._longest_silence_ns, now - self._heard_ns)
        self._heard_ns = now

    def follow_clock(self, jump: int) -> None:
        self._heard_ns += jump

    def is_gone(self) -> bool:
        silence = clock.now_ns() - self._heard_ns
        if self._process is None:
            return silence >= max(SILENCE_NS, 3 * self._longest_silence_ns)
        return silence >= _CHECK_EVERY_NS and not self._process.is_alive()


class _MissingFrames:
    """Waits for one bus's missing frames, and then counts them as lost. Use it under the lock."""

    def __init__(self, core: Core) -> None:
        self._core = core.weak_ref()
        self._open: set[Gaps] = set()  # of the channels in which frames are missing
        self.rounds = Periodic(
            functools.partial(_lock.run, self._give_up_old),
            self._next_round_in,
            follows_clock=True,
        )

    def note_frame(self, core: Core, gaps: Gaps, number: int) -> None:
        """A frame has come, which may open a gap in its channel or close one."""
        before = gaps.missing
        gaps.add(number)
        core.note_awaited_frames(gaps.missing - before)
        if gaps.missing:
            self._open.add(gaps)
            self.rounds.start()

    def give_up_all(self) -> None:
        self._give_up_old()
        self._give_up_old()  # those that were new have become old

    def _next_round_in(self) -> float | None:
        if not self._open or self._core() is None:
            return None
        return PATIENCE_NS / 1e9

    def _give_up_old(self) -> None:
        if (core := self._core()) is None:
            return
        lost = sum(gaps.give_up_old() for gaps in self._open)
        self._open = {gaps for gaps in self._open if gaps.missing}
        if lost > 0:
            core.note_awaited_frames(-lost)
            core.count_loss(*LOST_FRAMES, lost)
        if not self._open:
            self.rounds.stop()  # so that the next gap gets its full time


class _Absorber:
    """Adds frames to one bus, and keeps track of their sources. Use it under the lock."""

    def __init__(self, core: Core) -> None:
        self._core = core.weak_ref()
        self._sources: dict[str, _RemoteSource] = {}  # the longest silent first
        self._with_levels: dict[str, _RemoteSource] = {}  # those with gauges or blocks in flight
        self._listening_since_ns = max(core.born_ns, _forked_ns)
        self.missing = _MissingFrames(core)
        self._checks = Periodic(
            functools.partial(_lock.run, self._withdraw_the_dead),
            self._next_check_in,
            follows_clock=True,
        )

    def add(
        self, core: Core, header: Header, entries: Entries, log_reports: Callable[[], None]
    ) -> None:
        source = self._source_of(core, header)
        is_newest = header.sequence > source.seen.highest
        if not source.seen.add(header.sequence):
            return
        source.hear()
        if header.place is not None:
            self._note_place(core, source, header.place)
        for info, samples in entries:
            if info.kind == "gauge":
                continue
            if cell := _cell(core, info, samples.summary.count):
                cell.merge(samples)
        if is_newest:
            self._set_levels(core, source, header, entries)
        if header.lost_reports:
            core.count_loss(DROPPED_EVENT, "remote.Outbox", header.lost_reports)
        _lock.afterwards(log_reports)

    def withdraw(self, core: Core, name: str) -> None:
        """Leave out this source's gauges and blocks in flight."""
        source = self._with_levels.pop(name, None)
        if source is None:
            return
        core.note_remote_blocks(name, None)
        while source.gauges:
            cell, number = source.gauges.pop()
            cell.set_other((name, number), None)

    def follow_clock(self, jump: int) -> None:
        for source in self._sources.values():
            source.follow_clock(jump)
        self._checks.start()
        self.missing.rounds.start()

    def _source_of(self, core: Core, header: Header) -> _RemoteSource:
        """The frame's source, which becomes the last to be forgotten."""
        source = self._sources.pop(header.source, None) or _RemoteSource(header)
        self._sources[header.source] = source
        if len(self._sources) > MAX_SOURCES:
            oldest = next(iter(self._sources))
            self.withdraw(core, oldest)
            del self._sources[oldest]
            self._listening_since_ns = clock.wall_ns()  # if it returns, its past is no gap
        return source

    def _note_place(self, core: Core, source: _RemoteSource, place: ChannelPlace) -> None:
        if place.channel not in source.gaps:
            source.gaps[place.channel] = Gaps(place, self._listening_since_ns)
        self.missing.note_frame(core, source.gaps[place.channel], place.number)

    def _set_levels(
        self, core: Core, source: _RemoteSource, header: Header, entries: Entries
    ) -> None:
        """The frame's gauges and blocks in flight replace those that the source had."""
        name = header.source
        gauges = _set_gauges(core, header, entries)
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
        if not self._with_levels or self._core() is None:
            return None
        return _CHECK_EVERY_NS / 1e9

    def _withdraw_the_dead(self) -> None:
        if (core := self._core()) is None:
            return
        dead = [name for name, source in self._with_levels.items() if source.is_gone()]
        for name in dead:
            self.withdraw(core, name)


def _absorber_of(core: Core) -> _Absorber:
    if (known := _absorbers.get(core.weak_key)) is not None:
        return known
    absorber = _absorbers.setdefault(core.weak_key, _Absorber(core))
    core.on_last_windows(functools.partial(_stop_waiting, absorber))
    return absorber


def _stop_waiting(absorber: _Absorber, heard_by: Target | None) -> None:
    """Give up the missing frames. The last windows close, so a log must learn of its gaps now."""
    is_heard = heard_by is None or heard_by.patterns.matches(DROPPED_EVENT)
    if is_heard and absorber in _absorbers.values():  # or else it is the parent's
        _lock.run(absorber.missing.give_up_all)


def _set_gauges(core: Core, header: Header, entries: Entries) -> set[tuple[GaugeCell, int]]:
    """Set the frame's gauges. Return their cells, each with the number that its value has there."""
    ranges = {info.key: samples.summary for info, samples in entries if samples.summary.count}
    uses = Counter[GaugeCell]()
    gauges = set()
    for info, value in header.gauges:
        cell = cast(GaugeCell | None, _cell(core, info, 1))
        if cell is None:
            continue
        number = uses[cell]
        uses[cell] += 1
        gauges.add((cell, number))
        # What it passed through since the last frame shows in the window's MIN and MAX.
        if passed := ranges.get(info.key):
            for extreme in {passed.min, passed.max} - {value}:
                cell.set_other((header.source, number), extreme)
        cell.set_other((header.source, number), value)
    return gauges


def _labelled(info: SeriesInfo, labels: LabelKey) -> SeriesInfo:
    if info.labels:
        labels = label_key(dict(info.labels + labels))
    return replace(info, labels=labels)


def _cell(core: Core, info: SeriesInfo, samples: int) -> Cell | None:
    """The series' cell. If its name is of another kind here, None, and its samples are lost.

    That must not cost the frame's other series.
    """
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
        if not isinstance(own, dict):
            own = {}
        data["labels"] = own | dict(labels)
    if data.get("rank") is None:  # a worker belongs to its parent's rank
        data["rank"] = own_rank(core)
    context = capture_masked(report.context, core.is_secret)
    data = core.masked(capture(data, None, core.is_secret))
    event = Event._unchecked(report.name, data, report.time_ns, core.steps.latest, None)
    event._restore(context=context)
    return event


def _log(core: Core, events: list[Event], is_inline: bool) -> None:
    if is_inline:
        for event in events:
            core.publish(event)
    else:
        core.publish_later(events)


def _follow_clock(jump: int) -> None:
    for absorber in list(_absorbers.values()):
        _lock.run(absorber.follow_clock, jump)


def _reset_in_child() -> None:
    global _forked_ns
    _forked_ns = clock.wall_ns()
    _absorbers.clear()


clock.on_jump.append(_follow_clock)
after_fork(Layer.FEATURES, _reset_in_child)
