"""When one bus's windows open and close: by the clock, at a step, or on request.

Invariant: a cell is scheduled, or listed for the next step, before it gets room for samples. So a
cell that holds a sample always has a close coming. All changes are made under the cells' lock.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from asyncmon._events.delivery.target import Target
from asyncmon._events.matching import Patterns
from asyncmon._events.names import STAT_EVENT, STEP_EVENT
from asyncmon._events.router import Router
from asyncmon._metrics.series.cell import AT_STEP, NO_WINDOW, Cell, Window, lock
from asyncmon._metrics.series.counter_cell import CounterCell
from asyncmon._metrics.series.gauge_cell import GaugeCell
from asyncmon._metrics.series.info import DEFAULT_LENGTH, Length, SeriesInfo
from asyncmon._metrics.series.publishing import Closing, Publisher
from asyncmon._metrics.series.samples import OnDevice
from asyncmon._metrics.series.start_up import StartUp
from asyncmon._metrics.series.step_marks import StepMarks
from asyncmon._metrics.series.totals import Total, Totals
from asyncmon._runtime import clock, scheduler
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.lifecycle import Layer, after_fork

CellRef = weakref.ref[Cell]
Fingerprints = dict[CellRef, object]

_SHORT_NS = 10**9  # in windows up to this long, every sample checks the clock
_MARGIN_NS = 10**8  # and in longer ones, those this near the end
_MAX_LANES = 256
_MAX_MISSED = 1000  # windows that a gauge makes up for, after a long pause
_EVERY_STAT = ("*",)
_CELLS: dict[str, type[Cell]] = {"counter": CounterCell, "gauge": GaugeCell}

_all: OrderedWeakSet["Windows"] = OrderedWeakSet()


class Windows:
    """Opens and closes the windows of one bus's cells, and has them published."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self.step_marks = StepMarks()
        self.publisher = Publisher(router, self.step_marks)
        self.totals = Totals()
        self.start_up = StartUp()
        self.cells: OrderedWeakSet[Cell] = OrderedWeakSet()
        self.default_length: Length = DEFAULT_LENGTH
        self.pid = os.getpid()
        self.on_next_sample: Callable[[], object] | None = None
        self._due: dict[int, dict[CellRef, None]] = {}  # by moment; aligned windows share theirs
        self._stepped: dict[CellRef, None] = {}  # the cells that the next step closes
        self._began = clock.now_ns()  # where the first step begins
        self._step_ended: int | None = None  # when the last step without `match` ended
        self._lanes: dict[tuple[str, ...], tuple[Patterns, int]] = {}  # likewise, for each `match`
        # The windows that were open before each sink came.
        self._earlier: weakref.WeakKeyDictionary[Target, Fingerprints] = weakref.WeakKeyDictionary()
        router.on_new_sink.append(self._note_open_windows)
        router.on_end.append(self.close_all)
        _all.add(self)

    def new_cell(self, info: SeriesInfo, on_first_use: bool) -> Cell:
        """Make a cell. One that is made on first use counts as there before, without samples."""
        now = clock.now_ns()
        length = self.length_of(info)
        if info.kind == "gauge":
            start = now
        elif length == "step":
            start = self._step_start(info.name, self._began if on_first_use else now)
        elif info.kind == "counter":
            start = self._began
        elif on_first_use:
            start = max(_aligned(now, length), self._began)
        else:
            start = now
        cell_class = _CELLS.get(info.kind, Cell)
        cell = cell_class(info, self, start)
        self.cells.add(cell)
        return cell

    def length_of(self, info: SeriesInfo) -> Length:
        return info.window_size or self.default_length

    def total_of(self, info: SeriesInfo) -> Total:
        return self.totals.of(info)

    def has_device_room(self, name: str, count: int) -> bool:
        return self.publisher.has_device_room(name, count)

    def admit(self, cell: Cell, part: Any) -> None:
        """Add a sample the slow way: under the lock, into a window that is opened if need be."""
        lock.run(self._admit, cell, part)

    def catch_up(self, cell: Cell) -> None:
        """Close its window if that is over, without waiting for the scheduler."""
        if cell.end <= clock.now_ns():
            lock.run(self._tick, [cell], Closing())

    def close_now(self, cell: Cell) -> None:
        lock.run(self._close_now, [cell], Closing())

    def close_all(self, in_background: bool = False, heard_by: Target | None = None) -> int:
        """Close the windows that have samples, or those owed to one sink, and say how many."""
        cells = [cell for cell in self.cells if not cell.is_empty()]
        if heard_by is not None:
            cells = [cell for cell in cells if self._is_owed(cell, heard_by)]
        lock.run_in_chunks(self._close_now, cells, Closing(in_background=in_background))
        self.publisher.wait_for_other_threads()
        return len(cells)

    def begin_start_up(self) -> None:
        """A timer whose window is still open would take its first block unnoticed."""
        timers = [cell for cell in self.cells if cell.info.kind == "timer"]
        self.start_up = StartUp(can_tell=all(cell.end == NO_WINDOW for cell in timers))

    def begin_steps(self) -> None:
        self._step_ended = clock.now_ns()

    def end_step(self, step: int, patterns: Patterns | None) -> None:
        """Close the windows that last a step: all, or those whose names match."""
        now = clock.now_ns()
        router = self._router
        if patterns is None:
            self.step_marks.note_step(step, router.steps.latest)
            router.steps.move_to(step)
            closing = Closing(step, _EVERY_STAT)
            self._step_ended = now
        else:
            lane = tuple(patterns.globs)
            closing = Closing(step, lane)
            if lane in self._lanes or len(self._lanes) < _MAX_LANES:
                self._lanes[lane] = (patterns, now)
        if self._stepped:
            lock.run_in_chunks(self._end_step, list(self._stepped), closing, patterns, now)
        may_be_heard = router.routes.known.get(STEP_EVENT, True)  # which mostly saves the call
        if may_be_heard and router.hears(STEP_EVENT):
            match = None if patterns is None else patterns.globs
            lock.run(self.publisher.announce_step, step, match)

    def set_default_length(self, length: Length) -> None:
        if length != self.default_length:
            now = clock.now_ns()
            self.default_length = length
            self._began = now
            if self._step_ended is not None:  # the steps before were not these series' windows
                self._step_ended = self._began
            self.reopen([cell for cell in self.cells if cell.info.window_size is None])

    def reopen(self, cells: Iterable[Cell], clock_jump: int = 0) -> None:
        """Move their samples to the window of now, as the clock or their length has changed."""
        lock.run_in_chunks(self._reopen, list(cells), clock_jump)

    def seal(self) -> None:
        """Bring the totals up to date."""
        cells = [cell for cell in self.cells if not cell.is_empty() or cell.is_continuous()]
        lock.run_in_chunks(_seal, cells)

    def forget_samples(self) -> None:
        """Drop every sample and total, and log none of them."""
        lock.run(self._forget_samples)

    def follow_clock(self, jump: int) -> None:
        now = clock.now_ns()
        self._due = {}
        self._began = now
        self.start_up = StartUp(can_tell=False)
        if self._step_ended is not None:
            self._step_ended += jump
        self._lanes = {
            lane: (patterns, ended + jump) for lane, (patterns, ended) in self._lanes.items()
        }
        self.reopen(self.cells, jump)

    def after_fork(self) -> None:
        self.pid = os.getpid()
        self._due = {}
        del self.totals.taps[1:]  # all but the cumulative one are the parent's
        self.forget_samples()

    def wake(self, moment: int) -> None:
        """From the scheduler: look at the cells that asked for this moment."""
        refs = lock.read(lambda: self._due.pop(moment, {}))
        cells = [cell for ref in list(refs) if (cell := ref()) is not None]
        lock.run_in_chunks(self._tick, cells, Closing())

    def _note_open_windows(self, sink: Target) -> None:
        cells = [cell for cell in self.cells if not cell.is_empty() and _hears(sink, cell)]
        fingerprints: Fingerprints = {}
        self._earlier[sink] = fingerprints
        lock.run_in_chunks(_take_fingerprints, cells, fingerprints)

    def _is_owed(self, cell: Cell, sink: Target) -> bool:
        """Whether the sink hears its window, and that has samples from the sink's own time."""
        earlier = self._earlier.get(sink, {}).get(weakref.ref(cell))
        return cell.fingerprint() is not earlier and _hears(sink, cell)

    # The rest runs under the lock.

    def _forget_samples(self) -> None:
        self._began = clock.now_ns()
        self._step_ended = None
        self._lanes = {}
        self._stepped = {}
        self.start_up = StartUp()
        self.publisher.forget_samples()
        for cell in self.cells:
            cell.reset(self._began)
        self.totals.by_key.clear()

    def _step_start(self, name: str, otherwise: int) -> int:
        """When the last step that closes this stat's windows ended, if there was one."""
        lanes = list(self._lanes.values())
        ends = [ended for patterns, ended in lanes if patterns.matches(name)]
        if self._step_ended is not None:
            ends.append(self._step_ended)
        return max(ends, default=otherwise)

    def _admit(self, cell: Cell, part: Any) -> None:
        now = clock.now_ns()
        if 0 <= cell.end <= now:
            self._roll(cell, now, self.publisher.open_batch(Closing()))
        if cell.end == NO_WINDOW:
            self._open(cell, now)
            if cell.info.kind == "timer":
                self.start_up.note_block(cell.info.name, part, cell.start, now)
            if (action := self.on_next_sample) is not None:
                self.on_next_sample = None
                lock.afterwards(action)
        if type(part) is OnDevice:
            self.publisher.note_held(cell.info.key, part.source)
        is_full = cell.append(part)
        if is_full and cell.end != AT_STEP:  # a step's number is known only at its end
            self._close(cell, now, self.publisher.open_batch(Closing()), renew_quota=False)

    def _open(self, cell: Cell, now: int) -> None:
        length = self.length_of(cell.info)
        if length == "step":
            self.step_marks.forget(cell)
            self._stepped[weakref.ref(cell)] = None
            cell.open(self._step_start(cell.info.name, 0), AT_STEP, checks_clock=False)
            return
        self.step_marks.open(cell)
        start = _aligned(now, length)
        end = start + length
        near_end = end - _MARGIN_NS
        checks_clock = length <= _SHORT_NS or now >= near_end
        self._wake_at(end if checks_clock else near_end, cell)
        cell.open(start, end, checks_clock)

    def _close(self, cell: Cell, end: int, closed: list[Window], renew_quota: bool = True) -> None:
        """Close its window otherwise than by a step, and add that to `closed`."""
        if (window := cell.close(end, renew_quota)) is not None:
            closed.append(window)
            window.steps = self.step_marks.close(cell, self._router.steps.latest)
        if cell.end not in (NO_WINDOW, AT_STEP):  # it takes more samples without opening again
            self.step_marks.open(cell)

    def _wake_at(self, moment: int, cell: Cell) -> None:
        if moment not in self._due:
            scheduler.call_at(moment, functools.partial(_wake, weakref.ref(self), moment))
        due = self._due.setdefault(moment, {})
        due[weakref.ref(cell)] = None

    def _tick(self, cells: list[Cell], closing: Closing) -> None:
        """Close the windows that are over, and have those that nearly are check the clock."""
        now = clock.now_ns()
        closed = self.publisher.open_batch(closing)
        for cell in cells:
            if 0 <= cell.end <= now:
                self._roll(cell, now, closed)
            elif 0 <= cell.end - _MARGIN_NS <= now:
                self._wake_at(cell.end, cell)
                cell.check_clock()
            if cell.end == NO_WINDOW and not cell.is_empty():
                self._open(cell, now)

    def _roll(self, cell: Cell, now: int, closed: list[Window]) -> None:
        """Close a window whose time is over."""
        while 0 <= (end := cell.end) <= now:
            length = self.length_of(cell.info)
            if length != "step":
                # Look again later, for a recorder that saw room and had not appended yet.
                self._wake_at(end + length, cell)
            self._close(cell, end, closed)
            if not cell.is_continuous():
                cell.suspend()
            elif length != "step" and now - end < _MAX_MISSED * length:
                self._open(cell, end)
            else:
                self._open(cell, now)

    def _close_now(self, cells: list[Cell], closing: Closing) -> None:
        now = clock.now_ns()
        closed = self.publisher.open_batch(closing)
        for cell in cells:
            if cell.end <= now:
                self._roll(cell, now, closed)
            self._close(cell, now, closed)
            if cell.end != AT_STEP and not cell.is_continuous():
                cell.suspend()  # its next sample opens a window, and so tells its first step

    def _end_step(
        self, refs: list[CellRef], closing: Closing, patterns: Patterns | None, now: int
    ) -> None:
        closed = self.publisher.open_batch(closing)
        for ref in refs:
            cell = ref()
            if cell is None or ref not in self._stepped:
                self._stepped.pop(ref, None)
            elif patterns is None or patterns.matches(cell.info.name):
                if (window := cell.close(now)) is not None:
                    closed.append(window)
                elif cell.note_idle_step():
                    del self._stepped[ref]

    def _reopen(self, cells: list[Cell], clock_jump: int) -> None:
        for cell in cells:
            was_open = cell.end != NO_WINDOW
            cell.suspend(clock_jump)
            self._stepped.pop(weakref.ref(cell), None)
            if was_open or not cell.is_empty():
                self._open(cell, clock.now_ns())


def _aligned(now: int, length: int) -> int:
    """The start of the window of this length that `now` lies in."""
    return now - (now - clock.origin_ns) % length


def _seal(cells: list[Cell]) -> None:
    for cell in cells:
        cell.seal()


def _hears(sink: Target, cell: Cell) -> bool:
    return sink.patterns.matches(STAT_EVENT, cell.info.name)


def _take_fingerprints(cells: list[Cell], fingerprints: Fingerprints) -> None:
    for cell in cells:
        cell.seal()
        fingerprints[weakref.ref(cell)] = cell.fingerprint()


def _wake(ref: weakref.ref[Windows], moment: int) -> None:
    if (windows := ref()) is not None:
        windows.wake(moment)


def _follow_clock(jump: int) -> None:
    for windows in _all:
        windows.follow_clock(jump)


def _reset_in_child() -> None:
    for windows in _all:
        windows.after_fork()


clock.on_jump.append(_follow_clock)
after_fork(Layer.METRICS, _reset_in_child)
