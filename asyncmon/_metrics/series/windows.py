"""When one bus's windows open and close: by the clock, at a step, or on request.

Invariant: a cell is scheduled, or listed for the next step, before it gets room for samples. So a
cell that holds a sample always has a close coming. All changes are made under the cells' lock.
"""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any

from asyncmon._events.delivery.target import Target
from asyncmon._events.matching import Patterns
from asyncmon._events.names import STAT_EVENT, STEP_EVENT
from asyncmon._events.router import Router
from asyncmon._metrics.series.cell import AT_STEP, NO_WINDOW, Cell, Window, lock
from asyncmon._metrics.series.counter_cell import CounterCell
from asyncmon._metrics.series.gauge_cell import GaugeCell
from asyncmon._metrics.series.info import Length, SeriesInfo
from asyncmon._metrics.series.publishing import Closing, Publisher
from asyncmon._metrics.series.samples import OnDevice
from asyncmon._metrics.series.step_marks import StepMarks
from asyncmon._metrics.series.totals import Total, Totals
from asyncmon._runtime import clock, scheduler
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.lifecycle import Layer, after_fork

CellRef = weakref.ref[Cell]
Marks = dict[CellRef, object]  # of the windows that were open before a sink came

DEFAULT_LENGTH = 10 * 10**9
_SHORT_NS = 10**9  # in windows up to this long, every sample checks the clock
_MARGIN_NS = 10**8  # and in longer ones, those this near the end
_MAX_LANES = 256
_MAX_MISSED = 1000  # windows that a gauge makes up for, after a long pause
_EVERY_STAT = ("*",)
_CELLS: dict[str, type[Cell]] = {"counter": CounterCell, "gauge": GaugeCell}

_all: OrderedWeakSet["Windows"] = OrderedWeakSet()


class Windows:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.step_marks = StepMarks()
        self.publisher = Publisher(router, self.step_marks)
        self.totals = Totals()
        self.cells: OrderedWeakSet[Cell] = OrderedWeakSet()
        self.default_length: Length = DEFAULT_LENGTH
        self.pid = os.getpid()
        self._due: dict[int, dict[CellRef, None]] = {}  # by moment; aligned windows share theirs
        self._stepped: dict[CellRef, None] = {}
        self._began = clock.now_ns()  # where the first step begins
        self._step_ended: int | None = None
        self._lanes: dict[tuple[str, ...], tuple[Patterns, int]] = {}  # of steps with `match`
        self._marks: weakref.WeakKeyDictionary[Target, Marks] = weakref.WeakKeyDictionary()
        router.on_new_sink.append(self._mark_open_windows)
        router.on_end.append(self.close_all)
        _all.add(self)

    def new_cell(self, info: SeriesInfo, on_first_use: bool) -> Cell:
        """A cell made on first use stands for a series that was there, without samples, before."""
        now, length = clock.now_ns(), self.length_of(info)
        if length == "step":
            start = self._step_start(info.name, self._began if on_first_use else now)
        elif info.kind == "counter":
            start = self._began
        else:
            start = max(_aligned(now, length), self._began) if on_first_use else now
        cell = _CELLS.get(info.kind, Cell)(info, self, now if info.kind == "gauge" else start)
        self.cells.add(cell)
        return cell

    def length_of(self, info: SeriesInfo) -> Length:
        return info.window_size or self.default_length

    def total_of(self, info: SeriesInfo) -> Total:
        return self.totals.of(info)

    def has_device_room(self, name: str, count: int) -> bool:
        return self.publisher.has_device_room(name, count)

    def admit(self, cell: Cell, part: Any) -> None:
        lock.run(self._admit, cell, part)

    def catch_up(self, cell: Cell) -> None:
        """Close its window if that is over, without waiting for the scheduler."""
        if cell.end <= clock.now_ns():
            lock.run(self._tick, [cell], Closing())

    def close_now(self, cell: Cell) -> None:
        lock.run(self._close_now, [cell], Closing())

    def close_all(self, in_background: bool = False, heard_by: Target | None = None) -> int:
        cells = [cell for cell in self.cells if not cell.is_empty()]
        if heard_by is not None:
            cells = [cell for cell in cells if self._is_owed(cell, heard_by)]
        lock.run_in_chunks(self._close_now, cells, Closing(in_background=in_background))
        return len(cells)

    def end_step(self, step: int, patterns: Patterns | None) -> None:
        now, router = clock.now_ns(), self._router
        if patterns is None:
            self.step_marks.note_step(step, router.steps.latest)
            router.steps.move_to(step)
            closing, self._step_ended = Closing(step, _EVERY_STAT), now
        else:
            closing = Closing(step, lane := tuple(patterns.globs))
            if lane in self._lanes or len(self._lanes) < _MAX_LANES:
                self._lanes[lane] = patterns, now
        if self._stepped:
            lock.run_in_chunks(self._end_step, list(self._stepped), closing, patterns, now)
        if router.routes.known.get(STEP_EVENT, True) and router.hears(STEP_EVENT):
            lock.run(
                self.publisher.announce_step, step, None if patterns is None else patterns.globs
            )

    def set_default_length(self, length: Length) -> None:
        if length != self.default_length:
            self.default_length, self._began = length, clock.now_ns()
            if self._step_ended is not None:  # the steps before were not these series' windows
                self._step_ended = self._began
            self.reopen([cell for cell in self.cells if cell.info.window_size is None])

    def reopen(self, cells: Iterable[Cell], clock_jump: int = 0) -> None:
        """The clock or their length changed. The samples so far move to the window of now."""
        lock.run_in_chunks(self._reopen, list(cells), clock_jump)

    def seal(self) -> None:
        """Bring the totals up to date."""
        cells = [cell for cell in self.cells if not cell.is_empty() or cell.is_continuous()]
        lock.run_in_chunks(_seal, cells)

    def forget_samples(self) -> None:
        """Drop every sample and total, and log none of them."""
        lock.run(self._forget_samples)

    def follow_clock(self, jump: int) -> None:
        self._due, self._began = {}, clock.now_ns()
        if self._step_ended is not None:
            self._step_ended += jump
        self._lanes = {lane: (each, end + jump) for lane, (each, end) in self._lanes.items()}
        self.reopen(self.cells, jump)

    def after_fork(self) -> None:
        self.pid, self._due = os.getpid(), {}
        del self.totals.taps[1:]
        self.forget_samples()

    def _mark_open_windows(self, sink: Target) -> None:
        cells = [cell for cell in self.cells if not cell.is_empty() and _hears(sink, cell)]
        self._marks[sink] = marks = Marks()
        lock.run_in_chunks(_mark, cells, marks)

    def _is_owed(self, cell: Cell, sink: Target) -> bool:
        """Whether the sink hears its window, and that has samples from the sink's own time."""
        mark = self._marks.get(sink, {}).get(weakref.ref(cell))
        return cell.mark() is not mark and _hears(sink, cell)

    # The rest runs under the lock.

    def _forget_samples(self) -> None:
        self._began, self._step_ended, self._lanes = clock.now_ns(), None, {}
        self._stepped = {}
        self.publisher.forget_samples()
        for cell in self.cells:
            cell.reset(self._began)
        self.totals.by_key.clear()

    def _step_start(self, name: str, otherwise: int) -> int:
        ends = [end for patterns, end in list(self._lanes.values()) if patterns.matches(name)]
        return max(
            ends if self._step_ended is None else [*ends, self._step_ended], default=otherwise
        )

    def _admit(self, cell: Cell, part: Any) -> None:
        now = clock.now_ns()
        if 0 <= cell.end <= now:
            self._roll(cell, now, self.publisher.collector(Closing()))
        if cell.end == NO_WINDOW:
            self._open(cell, now)
        if type(part) is OnDevice:
            self.publisher.note_held(cell.info.key, part.source)
        if cell.append(part) and cell.end != AT_STEP:  # a step's number is known only at its end
            self._close(cell, now, self.publisher.collector(Closing()), renew_quota=False)

    def _open(self, cell: Cell, now: int) -> None:
        length = self.length_of(cell.info)
        if length == "step":
            self.step_marks.forget(cell)
            self._stepped[weakref.ref(cell)] = None
            cell.open(self._step_start(cell.info.name, 0), AT_STEP, checks_clock=False)
            return
        self.step_marks.open(cell)
        start = _aligned(now, length)
        is_far = length > _SHORT_NS and now < start + length - _MARGIN_NS
        self._wake_at(start + length - _MARGIN_NS * is_far, cell)
        cell.open(start, start + length, checks_clock=not is_far)

    def _close(self, cell: Cell, end: int, closed: list[Window], renew_quota: bool = True) -> None:
        """Otherwise than by a step."""
        if (window := cell.close(end, renew_quota)) is not None:
            closed.append(window)
            window.steps = self.step_marks.close(cell, self._router.steps.latest)
        if cell.end not in (NO_WINDOW, AT_STEP):  # it takes more samples without opening again
            self.step_marks.open(cell)

    def _wake_at(self, moment: int, cell: Cell) -> None:
        if moment not in self._due:
            scheduler.call_at(moment, functools.partial(_wake, weakref.ref(self), moment))
        self._due.setdefault(moment, {})[weakref.ref(cell)] = None

    def wake(self, moment: int) -> None:
        refs = lock.read(lambda: self._due.pop(moment, {}))
        cells = [cell for ref in list(refs) if (cell := ref()) is not None]
        lock.run_in_chunks(self._tick, cells, Closing())

    def _tick(self, cells: list[Cell], closing: Closing) -> None:
        now, closed = clock.now_ns(), self.publisher.collector(closing)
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
        now, closed = clock.now_ns(), self.publisher.collector(closing)
        for cell in cells:
            if cell.end <= now:
                self._roll(cell, now, closed)
            self._close(cell, now, closed)
            if cell.end != AT_STEP and not cell.is_continuous():
                cell.suspend()  # its next sample opens a window, and so tells its first step

    def _end_step(
        self, refs: list[CellRef], closing: Closing, patterns: Patterns | None, now: int
    ) -> None:
        closed = self.publisher.collector(closing)
        for ref in refs:
            if (cell := ref()) is None or ref not in self._stepped:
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
    return now - (now - clock.origin_ns) % length


def _seal(cells: list[Cell]) -> None:
    for cell in cells:
        cell.seal()


def _hears(sink: Target, cell: Cell) -> bool:
    return sink.patterns.matches(STAT_EVENT, cell.info.name)


def _mark(cells: list[Cell], marks: Marks) -> None:
    for cell in cells:
        cell.seal()
        marks[weakref.ref(cell)] = cell.mark()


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
