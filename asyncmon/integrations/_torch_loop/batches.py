"""Whether a loader's batch was trained on, evaluated or skipped. Only what follows it tells."""

import enum
import weakref
from collections import deque
from typing import Any

import torch

from asyncmon.integrations._step_log import first_tensor


class Use(enum.IntEnum):
    """How a module was called. Each is a surer sign of an evaluation than the one before."""

    NONE = enum.auto()
    WITH_GRADIENTS = enum.auto()
    WITHOUT_GRADIENTS = enum.auto()
    IN_EVAL_MODE = enum.auto()  # it is the trained model, in `eval` mode, with gradients
    EVALUATING = enum.auto()  # the same, without


class Batches:
    """Follows the batches that have come since the last backward pass."""

    def __init__(self) -> None:
        self.dataset: int | None = None
        """The id of the latest one's. None if there is no such batch."""
        self._iterator: weakref.ref[Any] | None = None
        self._use = Use.NONE
        self._training_sets: set[int] = set()
        self._training_iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self._first_tensors: deque[weakref.ref[torch.Tensor]] = deque(maxlen=2)
        self._is_skipping = False
        # Whether the model has run as in an evaluation while a batch waited: in this step, and in
        # the last. If it does so in each, it makes labels or rollouts for the training.
        self._has_labelled = False
        self._labels_each_step = False

    def note_batch(self, iterator: object, dataset: int, batch: object) -> None:
        self.dataset = dataset
        self._iterator = weakref.ref(iterator)
        self._use = Use.NONE if torch.is_grad_enabled() else Use.WITHOUT_GRADIENTS
        if not self._training_sets and (first := first_tensor(batch)) is not None:
            self._first_tensors.append(weakref.ref(first))

    def note_use(self, use: Use) -> None:
        self._use = max(self._use, use)
        self._has_labelled |= use is Use.EVALUATING and self._may_feed_training()
        self._first_tensors.clear()
        self._is_skipping = False

    def note_update(self) -> None:
        self._labels_each_step = self._has_labelled
        self._has_labelled = False

    def note_training(self) -> None:
        if self.dataset is not None:
            self._training_sets.add(self.dataset)
            if (iterator := self._iterator and self._iterator()) is not None:
                self._training_iterators.add(iterator)
        self.forget()

    def forget(self) -> None:
        self.dataset = None
        self._iterator = None

    def may_be_trained_on(self) -> bool:
        """Whether a call that looks like an evaluation may serve the batch that is waiting."""
        return self.dataset is not None and (self._labels_each_step or not self._is_for_training())

    def _may_feed_training(self) -> bool:
        is_known = self.dataset in self._training_sets or not self._training_sets
        return self.dataset is not None and is_known

    def _is_for_training(self) -> bool:
        """Whether the latest comes from an iterator whose earlier batches were trained on."""
        return self._iterator is not None and self._iterator() in self._training_iterators

    def is_between_epochs(self) -> bool:
        """Whether the training draws from loaders, and has used up or left all their iterators."""
        return bool(self._training_sets) and not self._training_iterators

    def note_end_of(self, iterator: object) -> None:
        self._training_iterators.discard(iterator)

    def was_evaluated(self, next_dataset: int | None) -> bool:
        """Ask when the next batch is wanted, with no backward pass since the latest."""
        if self.dataset is None or self._is_for_training():
            return False
        if self._use is Use.EVALUATING:
            return True
        is_left = self._iterator is not None and self._iterator() is None
        if next_dataset != self.dataset and not is_left:  # a step may draw from two loaders
            return False
        is_held_out = bool(self._training_sets) and self.dataset not in self._training_sets
        return self._use >= Use.WITHOUT_GRADIENTS or (self._use > Use.NONE and is_held_out)

    def are_skipped(self) -> bool:
        """Whether the script throws batches away before its first step, as when it resumes.

        Batches that are fetched ahead are still there.
        """
        if len(self._first_tensors) == 2 and self._first_tensors[0]() is None:
            self._is_skipping = True
        return self._is_skipping and not self._training_sets
