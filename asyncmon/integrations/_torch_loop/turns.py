"""Steps, made of the stretches that lead up to each update.

A step is one turn of the loop. With one optimizer that is one update. With several, or none, a turn
ends when its loader is asked again, or when the optimizer that began it comes round again.

A turn is ended, and so logged, only once the next is seen to begin. What the script records after
its update then belongs to that step. Logging costs more than timing, so short steps on a CPU are
logged several at a time.
"""

import itertools
import math
import time
from collections.abc import Callable

import msgspec

from asyncmon._bus import core_of
from asyncmon._metrics.series.samples import Part, TimedBlock
from asyncmon.integrations._step_log import (
    BACKWARD,
    DATA,
    FORWARD,
    OBJECTIVE,
    OPTIMIZER,
    STEP,
    StepLog,
    add_sizes,
)
from asyncmon.integrations._torch_loop.laps import Stretch, path_for, sample_of

BY_HAND = 1  # in the place of an optimizer's id
UNKNOWN = 2

_MOST_IN_A_ROW = 2  # of one optimizer in a turn with no batch, as an actor's delayed updates are
_LOGGED_SINGLY = 50  # steps at the start, so that a short run has enough windows for a diagnosis
_SHORTEST_WINDOW = 0.5  # seconds, after those
_MOST_REPEATS = 16  # of one optimizer in a turn; with more, it has a loop of its own

_core = core_of(None)


class _Update(msgspec.Struct):
    by: int  # the id of the optimizer
    stretch: Stretch


class Turns:
    def __init__(self, log: StepLog, on_next_step: Callable[[], None]) -> None:
        self._log = log
        self._on_next_step = on_next_step
        self._open: list[_Update] = []  # those of the turn that is going on
        self._dataset: int | None = None  # the id of the first that it drew from
        self._have_stepped: set[int] = set()  # two of the optimizers, at most
        self._seen = 0  # steps
        self.has_begun = False
        self._ended = 0  # steps, with those before a resume
        self._published = 0  # of those, the steps that are logged
        self._published_at = 0.0
        self._windows = 0  # how often steps were logged
        self._must_publish = False
        self._has_seen_nonfinite = False

    @property
    def count(self) -> int:
        """With the open one."""
        return self._ended + bool(self._open)

    def resume_at(self, step: int) -> None:
        self._ended = step
        self._published = step

    def add(self, stretch: Stretch, by: int) -> None:
        """An optimizer has stepped, at the end of this stretch."""
        if self._open and self._begins_turn(by):
            self.end()
        if not self.has_begun:
            self.has_begun = True
            self._log.notice_recorded([STEP, DATA, FORWARD, BACKWARD, OPTIMIZER, OBJECTIVE])
        if len(self._have_stepped) < 2:
            self._have_stepped.add(by)
        self._set_apart_nonfinite(stretch)
        self._record_calls(stretch)
        self._dataset = self._dataset or stretch.dataset
        self._open.append(_Update(by, stretch))
        if len(self._open) > _MOST_REPEATS and self._repeats_of(by) > _MOST_REPEATS:
            self._split_at(by)

    def note_fetch(self, dataset: int) -> None:
        if dataset == self._dataset:
            self.end()

    def note_work(self, has_one_optimizer: bool) -> None:
        """More training follows. With one optimizer, that is the next turn's."""
        if not self._open:
            return
        is_the_only_one = len(self._have_stepped) == 1 and BY_HAND not in self._have_stepped
        are_others_idle = is_the_only_one and self._seen > _MOST_REPEATS
        if has_one_optimizer or are_others_idle:
            self.end()

    def end(self) -> None:
        """End the open turn, if there is one, and log it if that is due."""
        if not self._open:
            return
        if len(self._open) > 1 and (by := self._has_loop_of_its_own()) is not None:
            self._split_at(by)
        self._record_step(self._open)
        self._open = []
        self._dataset = None
        if self._is_due():
            self._publish()
        elif not _core.steps.is_programs:  # so that events have their step all the same
            _core.steps.move_to(self._ended - 1)

    def end_window(self) -> None:
        """Have this step be the last of its window, as a run may be resumed from here."""
        if self._open:
            self._must_publish = True
        else:
            self._publish_rest()

    def lengthen_last(self, seconds: float) -> None:
        """For timers of the script's that ran after the last step, and are logged inside it."""
        if self._open:
            self._open[-1].stretch.in_calls.seconds += seconds

    def close(self) -> None:
        self.end()
        if self.has_begun:
            self._publish()

    def add_unfinished(self, stretch: Stretch) -> None:
        """After `close`: record a step that an error cut short. It has no number."""
        self._record_calls(stretch)
        self._put(STEP, _step_of(stretch))

    def record_pause(self, name: str, sample: Part) -> None:
        self._log.notice_recorded([name])
        self._log.declare(name)
        self._put(name, sample)

    def _begins_turn(self, by: int) -> bool:
        if self._open[0].by != by:
            return False
        # A critic may learn several times from one batch, before the others have their turn.
        has_come_round = any(update.by != by for update in self._open)
        return has_come_round or self._dataset is None

    def _repeats_of(self, by: int) -> int:
        return sum(update.by == by for update in self._open)

    def _has_loop_of_its_own(self) -> int | None:
        """An optimizer whose updates in this turn were each a turn, as is seen only now."""
        for by, run in itertools.groupby(update.by for update in self._open):
            in_a_row = len(list(run))
            if in_a_row > 1 and self._have_stepped == {by} and by != BY_HAND:
                return by
            if in_a_row > _MOST_IN_A_ROW and self._dataset is None:
                return by
        return None

    def _split_at(self, by: int) -> None:
        """Make a turn of each of that optimizer's updates."""
        updates = self._open
        self._open = []
        self._dataset = None
        for update in updates:
            if update.by == by and self._open:
                self._record_step(self._open)
                self._open = []
            self._open.append(update)

    def _set_apart_nonfinite(self, stretch: Stretch) -> None:
        """Give the first step with such an objective a window of its own, which names it."""
        if self._has_seen_nonfinite:
            return
        for value in stretch.objectives:
            if not isinstance(value, float):  # it is on a device, so any step may be that one
                self._must_publish = True
            elif not math.isfinite(value):
                self._has_seen_nonfinite = True
                self._publish_rest()
                self._must_publish = True

    def _record_calls(self, stretch: Stretch) -> None:
        for phase, samples in stretch.calls.items():
            for sample in samples:
                self._put(phase, sample)
        stretch.calls.clear()
        add_sizes(self._log.uncounted, stretch.sizes)
        if OBJECTIVE not in self._log.programs_names:
            for value in stretch.objectives:
                self._log.record_number(OBJECTIVE, value)
        stretch.objectives.clear()

    def _record_step(self, updates: list[_Update]) -> None:
        whole = updates[0].stretch
        for update in updates[1:]:
            whole.absorb(update.stretch)
        self._put(STEP, _step_of(whole))
        self._ended += 1
        self._seen += 1
        self._on_next_step()

    def _put(self, name: str, sample: Part) -> None:
        if name in self._log.programs_names:
            return
        cell = _core.timer_series(name, None).cell
        if isinstance(sample, TimedBlock):
            cell.put(sample)
        else:
            cell.merge(sample)  # type: ignore[arg-type]

    def _is_due(self) -> bool:
        return (
            self._must_publish
            or self._windows < _LOGGED_SINGLY
            or time.monotonic() - self._published_at >= _SHORTEST_WINDOW
            or _core.rank is not None  # all ranks must end the same steps
            or _core.steps.is_programs
        )

    def _publish_rest(self) -> None:
        if self._published < self._ended:
            self._publish()

    def _publish(self) -> None:
        self._published_at = time.monotonic()
        self._published = self._ended
        self._windows += 1
        self._must_publish = False
        self._log.publish(self._ended - 1)


def _step_of(whole: Stretch) -> Part:
    return sample_of(whole.between_calls, whole.in_calls, path_for(STEP, whole.around))
