"""Which steps a window holds, if no `step()` closed it.

An open window holds a mark, which the next step to end fills in. So a step costs the same however
many windows are open. Steps end outside the cells' lock: a window that opens just then gets the
mark of the step after, and its first sample does lie at the edge between the two.

Steps do not only rise:

- Each run begins a new *numbering*. So does a leap from the first step to the second, as in 0, 500,
  501, where step 0 was a check before resuming.
- Steps that go back to their beginning, as for another fold, *restart* within a numbering. If they
  then jump to where they had been, another count came between, and that was no restart after all.
- An evaluation may be logged by a count of its own, such as of epochs. Such a step lies *aside*: it
  marks no window, and the training's step stands where it was.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from asyncmon._metrics.series.cell import Cell, StepSpan
from asyncmon._metrics.series.stat_names import may_be_counted_apart

_LEAP = 10  # times the stride that follows it


@dataclass(slots=True)
class _StepMark:
    """The first step to end after some windows opened, and how things stood at that step."""

    is_held: bool = False  # by any window; otherwise the next step can use it again
    step: int | None = None  # None until it has ended
    numbering: int = 0
    restarts: int = 0


class StepMarks:
    """Follows one bus's steps, to tell each window of time where it lies among them."""

    def __init__(self) -> None:
        self._upcoming = _StepMark()
        self._held: weakref.WeakKeyDictionary[Cell, _StepMark] = weakref.WeakKeyDictionary()

        self._numbering = 0  # how many have begun; the next four are of the latest
        self._first_step = 0
        self._steps_taken = 0
        self._restarts = 0
        self._restarted_from: int | None = None  # the step before a restart, until it is passed

        self._next_is_evaluation = False  # the step that is about to end
        self._first_training_step: int | None = None  # the first that was no evaluation's
        self._training_paused_at: int | None = None  # only while steps lie aside

    def note_names(self, names: Iterable[object]) -> None:
        """Take the step that is about to end for an evaluation's, if all these names look so."""
        self._next_is_evaluation = False
        for name in names:
            self._next_is_evaluation = type(name) is str and may_be_counted_apart(name)
            if not self._next_is_evaluation:
                return

    def current(self, latest: int | None) -> int | None:
        """The step of a window that closes now, given the latest to end."""
        paused_at = self._training_paused_at
        if latest is None or paused_at is None:
            return latest
        return paused_at

    def note_step(self, step: int, previous: int | None) -> None:
        """Follow the steps to this one, and mark the windows that have opened since `previous`."""
        is_evaluation = self._next_is_evaluation
        self._next_is_evaluation = False
        was_aside = self._training_paused_at is not None
        if was_aside:
            previous = self.current(previous)

        if previous is None:
            self._first_training_step = None
        elif is_evaluation and self._first_training_step is not None:
            lies_aside = was_aside or step < previous
            if lies_aside:
                self._training_paused_at = previous
                return
        self._training_paused_at = None
        if self._first_training_step is None and not is_evaluation:
            self._first_training_step = step

        self._steps_taken += 1
        if previous is None or not self._numbering:
            self._begin_numbering(step, steps_taken=1)
        else:
            first = self._first_step
            began_with_leap = (
                self._steps_taken == 3 and 0 < (step - previous) * _LEAP < previous - first
            )
            is_back_at_first = step <= first < previous
            is_back_at_training = step == self._first_training_step and step < previous
            restarted_from = self._restarted_from
            if began_with_leap:
                self._begin_numbering(previous, steps_taken=3)
            elif is_back_at_first or is_back_at_training:
                self._restarted_from = previous
                self._restarts += 1
            elif restarted_from is not None and step > restarted_from:
                has_jumped_there = previous < restarted_from // 2
                if has_jumped_there:
                    self._restarts -= 1
                self._restarted_from = None

        mark = self._upcoming
        if mark.is_held:
            mark.numbering = self._numbering
            mark.restarts = self._restarts
            mark.step = step
            self._upcoming = _StepMark()

    def open(self, cell: Cell) -> None:
        """Give its window the upcoming mark. A cell that keeps its samples keeps its mark."""
        if cell.is_empty() or cell not in self._held:
            mark = self._upcoming
            mark.is_held = True
            self._held[cell] = mark

    def forget(self, cell: Cell) -> None:
        self._held.pop(cell, None)

    def close(self, cell: Cell, latest: int | None) -> StepSpan | None:
        """The steps of the window that it has just closed. None before the first step."""
        mark = self._held.pop(cell, None)
        last_step = self.current(latest)
        if last_step is None:
            return None
        if mark is None or mark.step is None:  # no step has ended since it opened
            return StepSpan(last_step + 1, 0)
        if mark.numbering != self._numbering:  # it has been open since before this numbering
            return StepSpan(self._first_step, self._restarts)
        return StepSpan(mark.step, max(self._restarts - mark.restarts, 0))

    def _begin_numbering(self, first_step: int, steps_taken: int) -> None:
        self._numbering += 1
        self._first_step = first_step
        self._steps_taken = steps_taken
        self._restarted_from = None
        self._restarts = 0
