"""The sending side: gathering a bus's samples and reports, and making frames of them."""

import functools
import itertools
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Self

from asyncmon._bus import Bus, core_of, resolve_bus
from asyncmon._core import Core
from asyncmon._events.event import Event
from asyncmon._events.matching import Match, Patterns
from asyncmon._events.names import WATCHDOG_EVENTS, WatchdogEvent
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._runtime import identity
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.finalizers import Finalizer
from asyncmon._runtime.jobs import JobQueue
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon.remote._copies import forked_copies, leave_to_originals, on_new_copy
from asyncmon.remote._frame import Frame, Header, Report, encode
from asyncmon.remote._gaps import Channel
from asyncmon.remote._table import to_table

MAX_REPORTS = 1000  # that wait for a `take`; later ones are counted as dropped

_ledgers: weakref.WeakKeyDictionary[object, dict[str, "_Ledger"]] = weakref.WeakKeyDictionary()
_gatherers: OrderedWeakSet["Gatherer"] = OrderedWeakSet()
_cleanup = JobQueue()

# Called just before the answers of `is_sent` change for a bus.
before_sending_changes: list[Callable[[Core], None]] = []


class Outbox:
    """Gathers this process's stats from now on, for `absorb` in another process.

    `match` has globs for the stats to send. Its memory does not grow with the samples, and this
    process's own windows and totals stay as they are. It is safe in any thread.

    In a forked child, the handlers that came with the fork no longer get the windows of those
    stats, or the watchdog's reports: the parent's handlers get them from `absorb`. It also leaves
    their samples out of a `shared_dir` that came with the fork.
    """

    __module__ = "asyncmon.remote"

    def __init__(self, *, bus: Bus | None = None, match: Match = "*") -> None:
        gatherer = Gatherer(resolve_bus(bus), Patterns(match))
        self._gatherer = gatherer
        Finalizer(self, lambda: _cleanup.post(gatherer.close))
        gatherer.leave_to_parent()
        gatherer.set_sending(True)

    def take(self) -> bytes:
        """The samples and watchdog reports since the last call, with gauges and blocks in flight.

        It calls the functions of polled gauges, and waits for samples that are on a device.
        """
        gatherer = self._gatherer
        gatherer.leave_to_parent()  # the outbox itself may have come with a fork
        gatherer.set_sending(True)
        gatherer.poll_gauges()
        # The number comes first, so that the highest has the newest gauges, whichever thread wins.
        number = gatherer.next_number()
        place = gatherer.channel.next_place()
        frame = gatherer.take()
        frame.header.place = place
        return gatherer.encode(frame, number)

    def close(self) -> None:
        """Gather no more. The next `take` has what is left, and withdraws this process's gauges."""
        self._gatherer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError(
            "an Outbox cannot be pickled; make it in the process that records, and send the bytes "
            "that its take() returns"
        )


class Gatherer:
    """Gathers a bus's samples and reports into frames, for an `Outbox` or a pool's worker."""

    def __init__(self, bus: Bus, patterns: Patterns) -> None:
        self._bus = bus
        self._core = core_of(bus)
        self._patterns = patterns
        self._is_closed = False
        self.is_sending = False  # whether `is_sent` counts it
        self._has_sent = False
        self._reports = _Reports()
        self.channel = self._claim_channel()
        self._start()
        _gatherers.add(self)

    def leave_to_parent(self) -> None:
        """Keep what it gathers from the handlers that came with a fork."""
        leave_to_originals(forked_copies(self._core), self._patterns)

    def set_sending(self, is_sending: bool) -> None:
        if is_sending != self.is_sending and not self._is_closed:
            for listener in before_sending_changes:
                listener(self._core)
            self.is_sending = is_sending

    def sends(self, core: Core, stat: str) -> bool:
        return self.is_sending and core == self._core and self._patterns.matches(stat)

    def poll_gauges(self) -> None:
        self._core.poll_gauges(self._patterns)

    def take(self) -> Frame:
        """All since the last call. The frame gets its source and number from `encode`."""
        is_wanted = functools.cache(self._patterns.matches)
        header = Header(pid=os.getpid(), pid_space=identity.pid_space(), is_last=self._is_closed)
        gauges = self._core.gauge_values()
        header.gauges = [(info, value) for info, value in gauges if is_wanted(info.name)]
        in_flight = blocks_in_flight(self._core)
        header.in_flight = [(info, count) for info, count in in_flight if is_wanted(info.name)]
        entries = self._tap.read(clear=True)
        self._has_sent = True
        header.reports, header.lost_reports = self._reports.take()
        wanted = ((info, samples) for info, samples in entries if is_wanted(info.name))
        return Frame(header, to_table(wanted))

    def next_number(self) -> int:
        return next(self._ledger().numbers)

    def encode(self, frame: Frame, number: int) -> bytes:
        frame.header.source = self._source()
        frame.header.sequence = number
        return encode(frame)

    def close(self) -> None:
        if not self._is_closed:
            self.set_sending(False)
            self._is_closed = True
            self._tap.close()
            self._handle.__exit__()
            self._ledger().free_channels.append(self.channel)

    def after_fork(self) -> None:
        """A forked child goes on gathering, without what its parent has yet to send."""
        self._reports.take()
        self.channel = Channel()
        if self._has_sent:  # it is the parent's own, which this child may never use
            self.is_sending = False
        if self._is_closed:
            self._tap.read(clear=True)
        else:
            self._handle.__exit__()  # or it would count as one of the parent's handlers
            self._start()

    def _claim_channel(self) -> Channel:
        try:
            return self._ledger().free_channels.pop()
        except IndexError:
            return Channel()

    def _ledger(self) -> "_Ledger":
        by_source = _ledgers.setdefault(self._core.weak_key, {})
        return by_source.setdefault(self._source(), _Ledger())

    def _start(self) -> None:
        self._handle = self._bus.register_event_handler(self._reports.keep, match=WATCHDOG_EVENTS)
        self._tap = self._core.tap()

    def _source(self) -> str:
        return f"{source_prefix(self._core)}{self._patterns.globs}"


class _Ledger:
    """What the gatherers of one bus and `match` have in common.

    They are one source, so that a process which makes an outbox for each task still has its gauges
    counted once.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)  # for the source's frames
        self.free_channels: list[Channel] = []  # those of closed gatherers


class _Reports:
    """The watchdog's reports that wait for the next frame."""

    def __init__(self) -> None:
        self._waiting: deque[Report] = deque()
        self._lost = 0

    def keep(self, event: Event) -> None:
        if len(self._waiting) < MAX_REPORTS:
            name: WatchdogEvent = event.name  # type: ignore[assignment]
            self._waiting.append(Report(name, event.time_ns, event.data, event.context))
        else:
            self._lost += 1

    def take(self) -> tuple[list[Report], int]:
        """The reports, and how many had no room."""
        lost = self._lost
        self._lost = 0
        reports = []
        try:
            while True:
                reports.append(self._waiting.popleft())
        except IndexError:
            return reports, lost


def is_sent(core: Core, stat: str) -> bool:
    """Whether an `Outbox` takes this stat's samples to another process."""
    return any(gatherer.sends(core, stat) for gatherer in _gatherers)


def source_prefix(core: Core) -> str:
    """How the sources of this process's bus begin."""
    return f"{identity.token()} {core.token.hex()} "


def blocks_in_flight(core: Core) -> list[tuple[SeriesInfo, int]]:
    counts = core.count_in_flight().items()
    return [(SeriesInfo(name, labels, "timer"), count) for (name, labels), count in counts]


def _leave_new_copy_to_parent() -> None:
    for gatherer in _gatherers:
        if gatherer.is_sending:
            gatherer.leave_to_parent()


def _reset_in_child() -> None:
    _ledgers.clear()
    for gatherer in _gatherers:
        gatherer.after_fork()


on_new_copy.append(_leave_new_copy_to_parent)
after_fork(Layer.FEATURES, _reset_in_child)
