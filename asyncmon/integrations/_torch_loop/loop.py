"""Sorting the training thread's time into steps, evaluations and checkpoints.

A phase is the time inside its call, and the rest is the step's own. A fetch or a module's call may
serve the training or an evaluation, so its lap is *unsorted* until a later call tells: a backward
pass or an update claims it for the step.

Invariant: each lap is in exactly one stretch, or is dropped because it lies before the first step
or after the last.
"""

import torch

from asyncmon._bus import core_of
from asyncmon.integrations._step_log import (
    BACKWARD,
    CHECKPOINT,
    DATA,
    EVAL,
    FORWARD,
    OPTIMIZER,
    STEP,
    StepLog,
    add_sizes,
    sizes_of,
)
from asyncmon.integrations._torch_loop.batches import Batches, Use
from asyncmon.integrations._torch_loop.laps import (
    NO_TIME,
    Lap,
    Stopwatch,
    Stretch,
    Time,
    path_for,
    sample_of,
)
from asyncmon.integrations._torch_loop.nesting import leave_step_to_script
from asyncmon.integrations._torch_loop.turns import Turns

_TRIAL_CALLS = 4  # a loader's `iter` and `next`, a model and its loss
_SET_UP = 1.0  # seconds

_core = core_of(None)


class PlainLoop:
    """`TorchHooks` calls a method as each of the script's calls begins, and one as it ends.

    Calls nest, as when an optimizer calls a closure. The outer one's time stops meanwhile.
    """

    def __init__(self) -> None:
        self._log = StepLog()
        self.stopwatch = Stopwatch(self._log)
        self.turns = Turns(self._log, self.stopwatch.nesting.note_next_step)
        self.has_one_optimizer = False
        self.running: list[str] = []
        """The phases of the calls that have begun, the innermost last."""
        self.has_gradients = False
        """Whether there has been a backward pass since the last update."""
        self._calls = 0
        self._batches = Batches()
        self._training = Stretch()  # since the last update
        self._unsorted = Stretch()
        self._evaluation: Stretch | None = None
        self._target = self._unsorted  # of the running call's laps
        self._starting_loader = Time()  # which counts with its first batch
        self._is_amid_step = False  # so that the script's own timers lie inside it

    def loader_begins(self, dataset: int) -> None:
        """At `iter` of a loader, which may start its workers."""
        if not self._has_worked() and dataset == self._batches.dataset:
            self._start_over()  # the script has only had a look at its data
        self.fetch_begins(dataset)

    def loader_has_begun(self, error: BaseException | None) -> None:
        self._starting_loader.add(self._end_call(error))

    def fetch_begins(self, dataset: int) -> None:
        self._drop_set_up()
        self.turns.note_fetch(dataset)
        self.turns.note_work(self.has_one_optimizer)
        if self._batches.was_evaluated(dataset):
            self._sort_as_evaluation()
        elif not self._has_worked() and self._batches.are_skipped():
            self._start_over()
        elif dataset != self._batches.dataset and not self._may_go_on_evaluating():
            self._sort_as_training()
        is_first = self._batches.dataset is None and self._evaluation is None
        self._begin_call(DATA, self._unsorted, self._training if is_first else self._unsorted)

    def fetch_ends(self, iterator: object, dataset: int, batch: object) -> None:
        self._is_amid_step = self._evaluation is None
        lap = self._end_call(None)
        lap.add(self._starting_loader)
        self._starting_loader = Time()
        self._unsorted.add(lap, DATA)
        add_sizes(self._unsorted.sizes, sizes_of(batch))
        self._unsorted.dataset = self._unsorted.dataset or dataset
        self._batches.note_batch(iterator, dataset, batch)

    def fetch_fails(self, iterator: object, error: BaseException) -> None:
        self._is_amid_step = False
        self._batches.note_end_of(iterator)
        if not isinstance(error, StopIteration):
            self._training.add(self._end_call(error), DATA)
            return
        self._unsorted.add(self._end_call(None))  # it may have waited for its workers to end
        if self._evaluation is not None and self._batches.dataset is None:
            self._sort_as_evaluation()

    def forward_begins(self, use: Use) -> None:
        self._drop_set_up()
        if use in (Use.WITH_GRADIENTS, Use.IN_EVAL_MODE):
            self.turns.note_work(self.has_one_optimizer)
            self._is_amid_step = self._evaluation is None
        batches = self._batches
        batches.note_use(use)
        if use is not Use.EVALUATING or batches.may_be_trained_on():
            self._begin_call(FORWARD, self._unsorted, self._unsorted)
            return
        before = self._evaluation
        if before is None or batches.dataset is not None:
            self._sort_as_training()
            before = self._training
        self._is_amid_step = False
        self._begin_call(FORWARD, self._sort_as_evaluation(), before)

    def backward_begins(self, objective: float | torch.Tensor | None) -> None:
        self.turns.note_work(self.has_one_optimizer)
        self._begin_training_call(BACKWARD)
        self.has_gradients = True
        if objective is not None:
            self._training.objectives.append(objective)

    def gradient_begins(self) -> None:
        """At `autograd.grad`, which an evaluation may call too."""
        self._batches.note_use(Use.WITH_GRADIENTS)
        self.has_gradients = True
        self._begin_call(BACKWARD, self._unsorted, self._unsorted)

    def call_is_lost(self) -> None:
        """The running call has ended unseen, so its time is the step's own."""
        self.running.pop()

    def optimizer_begins(self) -> None:
        self.turns.note_work(self.has_one_optimizer)
        self._begin_training_call(OPTIMIZER)

    def checkpoint_begins(self) -> None:
        if self._batches.was_evaluated(None):
            self._sort_as_evaluation()
        self._notice_scripts_timers()
        self._begin_call(CHECKPOINT, self._unsorted, self._unsorted)

    def checkpoint_ends(self, error: BaseException | None) -> None:
        lap = self._end_call(error)
        self.turns.record_pause(CHECKPOINT, sample_of(lap, NO_TIME, lap.path, lap.error))
        self.stopwatch.nesting.note_pause()
        self.turns.end_window()

    def call_ends(self, error: BaseException | None, update_by: int | None = None) -> None:
        """End a forward pass, a backward pass or an optimizer's step."""
        phase = self.running[-1]
        if update_by is not None:
            self._is_amid_step = False
        target = self._target
        target.add(self._end_call(error), phase)
        if update_by is not None:
            self.update(update_by)

    def replay_ends(self, update_by: int) -> None:
        """A graph that holds a whole step has been launched. Its parts cannot be told apart."""
        self.turns.note_work(self.has_one_optimizer)
        self._is_amid_step = False
        self._unsorted.add(self.stopwatch.switch(STEP, nests=False))
        self.update(update_by)

    def update(self, by: int) -> None:
        """An optimizer has stepped. It may have done so unseen, since the last call."""
        self._claim_for_training()
        stretch = self._training
        self._training = Stretch()
        self._target = self._training
        self.has_gradients = False
        self.turns.add(stretch, by)
        self.stopwatch.note_update()
        self._batches.note_update()

    def has_batch(self) -> bool:
        return self._batches.dataset is not None or self._training.dataset is not None

    def close(self, is_cut_short: bool) -> None:
        """End with the run. What came after the last update is no step, unless that failed."""
        last = self.stopwatch.stop()
        if self._batches.was_evaluated(None):
            self._sort_as_evaluation()
        was_training = self.has_gradients or self._is_amid_step
        if self.turns.has_begun:
            self._end_evaluation()
        self.turns.lengthen_last(self._scripts_time_since_update(last))
        self.turns.close()
        if is_cut_short and was_training:
            self._unsorted.add(last, self.running[-1] if self.running else None)
            self._sort_as_training()
            self.turns.add_unfinished(self._training)
            self.stopwatch.confirm_stalls()

    def _scripts_time_since_update(self, last: Lap) -> float:
        times = last, self._training.between_calls, self._unsorted.between_calls
        return sum(time.in_scripts_timers for time in times)

    def _has_worked(self) -> bool:
        if self.turns.has_begun or self._evaluation is not None:
            return True
        return bool({*self._training.calls, *self._unsorted.calls} - {DATA})

    def _drop_set_up(self) -> None:
        """One call and then a long pause, before any training, was a check of the model or data."""
        if self.turns.has_begun or self.has_gradients or self.running or self._calls > _TRIAL_CALLS:
            return
        if self.stopwatch.age() > _SET_UP and FORWARD in self._unsorted.calls:
            self._start_over()
            self._batches.forget()

    def _notice_scripts_timers(self) -> None:
        was_ours = STEP not in self._log.programs_names
        self._log.notice_running_timers(filter(None, [self.stopwatch.name]))
        if was_ours and STEP in self._log.programs_names:
            leave_step_to_script([flight.block for flight in _core.in_flight() if flight.block])
            self._training.leave_step()
            self._unsorted.leave_step()

    def _start_over(self) -> None:
        """Drop all that was timed so far, as the first step is yet to begin."""
        self.stopwatch.stop()
        self.stopwatch.stalls.clear()
        self._log.begin()
        self._training = Stretch()
        self._unsorted = Stretch()
        self._starting_loader = Time()

    def _may_go_on_evaluating(self) -> bool:
        return self._evaluation is not None and self._batches.dataset is None

    def _begin_training_call(self, phase: str) -> None:
        self._claim_for_training()
        self._is_amid_step = True
        self._begin_call(phase, self._training, self._training)

    def _claim_for_training(self) -> None:
        if self._batches.dataset is not None or not self._unsorted.is_empty:
            self._batches.note_training()
            self._sort_as_training()
        self._end_evaluation()

    def _sort_as_training(self) -> None:
        if not self._unsorted.is_empty:
            self._training.absorb(self._unsorted)
            self._unsorted = Stretch()
        self._batches.forget()

    def _sort_as_evaluation(self) -> Stretch:
        if self._evaluation is None:
            self._notice_scripts_timers()
        self.stopwatch.nesting.note_pause()
        evaluation = self._evaluation or Stretch()
        self._evaluation = evaluation
        evaluation.absorb(self._unsorted)
        evaluation.calls.clear()  # it has no phases
        self._unsorted = Stretch()
        self._batches.forget()
        return evaluation

    def _end_evaluation(self) -> None:
        evaluation = self._evaluation
        if evaluation is not None:
            self._evaluation = None
            whole = evaluation.between_calls
            whole.add(evaluation.in_calls)
            self.turns.record_pause(
                EVAL, sample_of(whole, NO_TIME, path_for(EVAL, evaluation.around))
            )

    def _begin_call(self, phase: str, target: Stretch, before: Stretch) -> None:
        """Its laps go to `target`, and the one that ends now to `before`."""
        if not self.turns.has_begun:
            self._notice_scripts_timers()
        lap = self.stopwatch.switch(EVAL if target is self._evaluation else phase)
        before.add(lap, self.running[-1] if self.running else None)
        self.running.append(phase)
        self._calls += 1
        self._target = target

    def _end_call(self, error: BaseException | None) -> Lap:
        self.running.pop()
        if self.running:
            self._target = self._training
            return self.stopwatch.switch(self.running[-1], error=error)
        # After an epoch or an evaluation, what the script times may well be no part of a step.
        nests = self._is_amid_step or (
            self._evaluation is None and not self._batches.is_between_epochs()
        )
        return self.stopwatch.switch(STEP, nests, error)
