"""The steps and phases of a plain torch loop, told from what torch reports of it.

A step is numbered, and so logged, only when the next one begins. What the script records after
its optimizer's step then belongs to that step. Logging costs more than timing, so short steps are
logged several at a time.
"""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from asyncmon._bus import core_of
from asyncmon.integrations._steps import StepTimers, harmless

_LOGGED_SINGLY = 50  # steps at the start, so that a short run has enough windows for a diagnosis
_SHORTEST_WINDOW = 0.5  # seconds, after those

_core = core_of(None)


class PlainLoop:
    """Drives the step timers. `TorchHooks` calls a method for each thing that the script does.

    `watch_forward(True)` asks for a call of `forward`, and returns whether one will come.
    """

    has_stepped_unseen: ClassVar[bool] = False  # a compiled optimizer can report no more than this

    def __init__(self, watch_forward: Callable[[bool], bool]) -> None:
        self._watch_forward = watch_forward
        self._timers = StepTimers()
        self._thread = threading.get_ident()  # the one that trains
        # A weak reference to a parameter of the model, which tells its device.
        self._parameter: Callable[[], torch.Tensor | None] = lambda: None

        self._finished = 0  # steps, with those before a resume
        self._numbered = 0  # of those, the steps that have got their number
        self._published = 0  # of those, the steps that are logged
        self._published_at = 0.0
        self._windows = 0  # how often steps were logged

        self._has_forward = False  # in the open step, as are the next two
        self._has_gradients = False
        self._is_in_optimizer = False

        self._dataset: int | None = None  # the id of the last batch's
        self._training_sets: set[int | None] = set()  # the ids of those that led to a backward pass
        self._epoch: weakref.ref[Any] | None = None  # the iterator that training draws from
        self._doubted: Any = None  # a batch that is taken to be an evaluation's

    def optimizer_made(self, parameters: list[torch.Tensor]) -> None:
        if parameters:
            self._parameter = weakref.ref(parameters[0])
        self._watch_forward(True)

    @harmless
    def fetch_begins(self, dataset: int | None) -> None:
        self._watch_forward(False)
        self._catch_up()
        self._dataset = dataset
        self._is_in_optimizer = False
        # A step may draw from two loaders. Otherwise, a set that was never trained on is held out.
        is_amid_step = self._timers.phase in ("train/data", "train/forward")
        is_known = not self._training_sets or dataset in self._training_sets
        if torch.is_grad_enabled() and (is_known or is_amid_step):
            self._timers.enter("train/data")
        else:
            self._timers.pause("train/eval")

    @harmless
    def fetch_ends(self, iterator: object, batch: object) -> None:
        if self._timers.phase == "train/eval":
            self._doubted = batch
            return
        self._timers.count(batch)
        if self._epoch is None or self._epoch() is not iterator:
            self._epoch = weakref.ref(iterator, self._epoch_is_left)
        if not self._watch_forward(True):
            self._timers.enter("train/forward")

    @harmless
    def loader_ends(self) -> None:
        if self._timers.phase != "train/eval":
            self._epoch = None
        if not self._has_gradients and self._timers.has_work:  # it was an evaluation after all
            self._timers.drop()
            self._timers.forget_batches()
        self._timers.idle()
        self._doubted = None
        self._watch_forward(True)

    @harmless
    def forward(self, is_training: bool) -> None:
        if is_training or self._timers.phase == "train/data":
            self._watch_forward(False)
            self._catch_up()
            self._timers.enter("train/forward")
            self._has_forward = True  # the gradients may come from `torch.autograd.grad`

    @harmless
    def backward_begins(self) -> None:
        self._watch_forward(False)
        self._thread = threading.get_ident()
        self._catch_up()
        if self._doubted is not None:  # so it was a new training set
            self._timers.drop_phase()
            self._timers.count(self._doubted)
            self._doubted = None
        self._has_gradients = True
        self._training_sets.add(self._dataset)
        self._timers.enter("train/backward")

    @harmless
    def backward_ends(self) -> None:
        self._timers.enter("train/optimizer" if self._is_in_optimizer else None)
        self._watch_forward(True)

    @harmless
    def optimizer_begins(self, optimizer: Any) -> None:
        if not self._finished:  # after a resume, Adam and its like know how far the training is
            state: Any = next(iter(optimizer.state.values()), None)
            done = int(state.get("step", 0)) if state else 0
            self._finished = done
            self._numbered = done
            self._published = done
        self._is_in_optimizer = True  # it may call a closure
        self._timers.enter("train/optimizer")

    @harmless
    def optimizer_ends(self) -> None:
        self._is_in_optimizer = False
        if self._has_gradients or self._has_forward:
            self._finish_step()
        else:  # a second optimizer, for other parameters, whose time goes to the next step
            self._timers.enter(None)
            self._timers.has_work = False
        if self._epoch is not None:  # a batch will follow, so what comes first is part of its step
            self._timers.enter(None)
        elif self._watch_forward(True):
            self._timers.idle()
        else:  # nothing will tell where the next step begins
            self._timers.enter("train/forward")

    def close(self, is_cut_short: bool) -> "PlainLoop":
        """End with the run. Returns a loop for the next, which may use the same optimizer."""
        self._catch_up()
        if self._published < self._finished:
            self._publish()
        if is_cut_short:
            self._timers.cut_short()
        elif self._timers.phase == "train/eval":
            self._timers.idle()
        self._timers.drop()
        following = PlainLoop(self._watch_forward)
        self._epoch = None
        parameter = self._parameter()
        following.optimizer_made([] if parameter is None else [parameter])
        return following

    def _finish_step(self) -> None:
        self._timers.finish()
        self._finished += 1
        self._has_forward = False
        self._has_gradients = False

    def _catch_up(self) -> None:
        """Number the steps that have finished, and log them if that is due."""
        if PlainLoop.has_stepped_unseen:
            PlainLoop.has_stepped_unseen = False
            if self._has_gradients:
                self._finish_step()
        if self._numbered < self._finished:
            self._numbered = self._finished
            if self._is_due():
                self._publish()
            elif not _core.steps.is_programs:  # so that events have their step all the same
                _core.steps.move_to(self._finished - 1)
        if not self._windows:  # the model may have been moved since its optimizer was made
            self._follow_device()

    def _is_due(self) -> bool:
        return (
            self._windows < _LOGGED_SINGLY
            or time.monotonic() - self._published_at >= _SHORTEST_WINDOW
            or _core.rank is not None  # all ranks must end the same steps
            or _core.steps.is_programs
        )

    def _publish(self) -> None:
        self._published_at = time.monotonic()
        self._published = self._finished
        self._windows += 1
        self._timers.publish(self._finished - 1)
        self._follow_device()

    def _follow_device(self) -> None:
        parameter = self._parameter()
        if parameter is not None:
            self._timers.use_device(parameter.device)

    @harmless
    def _epoch_is_left(self, iterator: object) -> None:
        """Called when the epoch's iterator is freed before its end, as after a `break`."""
        self._epoch = None
        if threading.get_ident() == self._thread and self._timers.phase is None:
            self._timers.idle()
