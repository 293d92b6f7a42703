"""Which steps a window holds, if no `step()` closed it.

An open window holds a mark, which the next step to end fills in. So a step costs the same however
many windows are open. Steps end outside the cells' lock: a window that opens just then gets the
mark of the step after, and its first sample does lie at the edge between the two.

An evaluation may be logged by a count of its own, such as of epochs. Such a step lies aside: it
marks no window, and the training's count stands where it was.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from asyncmon._metrics.series.cell import Cell, StepSpan
from asyncmon._metrics.series.stat_names import may_be_counted_apart

_LEAP = 10  # times a usual stride


@dataclass(slots=True)
class _Mark:
    is_held: bool = False
    step: int | None = None
    count: int = 0
    restarts: int = 0


class StepMarks:
    def __init__(self) -> None:
        self._upcoming = _Mark()
        self._held: weakref.WeakKeyDictionary[Cell, _Mark] = weakref.WeakKeyDictionary()
        self._count = 0  # the number of the count of steps; each run begins a new one
        self._first = 0  # the step at which it began
        self._taken = 0  # steps since then
        self._left_at: int | None = None  # the last step before it started over
        self._restarts = 0
        self._is_evaluation = False  # the step that is about to end
        self._first_trained: int | None = None  # the first step that was no evaluation's
        self._aside_from: int | None = None  # the training's step, during steps that lie aside

    def note_names(self, names: Iterable[object]) -> None:
        """Those that are recorded with the step that is about to end."""
        self._is_evaluation = False
        for name in names:
            self._is_evaluation = type(name) is str and may_be_counted_apart(name)
            if not self._is_evaluation:
                return

    def current(self, latest: int | None) -> int | None:
        """The step of a window that closes now, given the latest to end."""
        return latest if latest is None or self._aside_from is None else self._aside_from

    def note_step(self, step: int, previous: int | None) -> None:
        is_evaluation = self._is_evaluation
        self._is_evaluation = False
        is_aside = self._aside_from is not None
        if is_aside:
            previous = self.current(previous)
        if previous is None:
            self._first_trained = None
        elif is_evaluation and self._first_trained is not None and (is_aside or step < previous):
            self._aside_from = previous
            return
        self._aside_from = None
        if self._first_trained is None and not is_evaluation:
            self._first_trained = step
        self._taken += 1
        if previous is None or not self._count:
            self._begin_count(step, taken=1)
        elif self._taken == 3 and 0 < (step - previous) * _LEAP < previous - self._first:
            self._begin_count(previous, taken=3)  # the first was a check before resuming
        elif step <= self._first < previous or (step == self._first_trained and step < previous):
            self._left_at = previous
            self._restarts += 1
        elif self._left_at is not None and step > self._left_at:
            if previous < self._left_at // 2:  # another count came between, such as of epochs
                self._restarts -= 1
            self._left_at = None
        mark = self._upcoming
        if mark.is_held:
            mark.count = self._count
            mark.restarts = self._restarts
            mark.step = step
            self._upcoming = _Mark()

    def open(self, cell: Cell) -> None:
        """A cell that keeps its samples keeps its mark."""
        if cell.is_empty() or cell not in self._held:
            mark = self._upcoming
            mark.is_held = True
            self._held[cell] = mark

    def forget(self, cell: Cell) -> None:
        self._held.pop(cell, None)

    def close(self, cell: Cell, latest: int | None) -> StepSpan | None:
        mark = self._held.pop(cell, None)
        last_step = self.current(latest)
        if last_step is None:
            return None
        if mark is None or mark.step is None:
            return StepSpan(last_step + 1, 0)
        if mark.count != self._count:  # it has been open since before this count
            return StepSpan(self._first, self._restarts)
        return StepSpan(mark.step, max(self._restarts - mark.restarts, 0))

    def _begin_count(self, first: int, taken: int) -> None:
        self._count += 1
        self._first = first
        self._taken = taken
        self._left_at = None
        self._restarts = 0
