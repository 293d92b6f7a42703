"""What the callback for Lightning does. `asyncmon run` mixes it with one package's `Callback`."""

import functools
import importlib
from typing import Any

import torch

from asyncmon.integrations._step_log import harmless
from asyncmon.integrations._steps import StepTimers, uncompiled


class LightningHooks:
    def __init__(self) -> None:
        self._timers = StepTimers()
        self._is_training = False
        self._step = 0  # the number of the last one
        self._optimizer_steps = 0  # the trainer's `global_step` when that one ended
        self._after_optimizer: Any = None  # the handle of our hook on the optimizer
        self._has_updated = False  # in this batch, by an optimizer that Lightning does not count
        self._on_update: list[Any] = []  # the handles of the hooks that tell of that
        self._recorded: dict[str, Any] = {}  # the last value of each name that the module logs

    @harmless
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # No hook tells that a checkpoint is written, except the one that comes after its writer's.
        # So this callback goes last.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is self)
        self._timers = StepTimers(trainer.strategy.root_device)

    @harmless
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._optimizer_steps = trainer.global_step
        self._is_training = True
        if not pl_module.automatic_optimization:
            hooked = [getattr(one, "register_step_post_hook", None) for one in trainer.optimizers]
            self._on_update = [register(self._note_update) for register in filter(None, hooked)]
        self._step = max(_last_step(trainer), 0)
        self._timers.enter("train/data")  # an epoch that is resumed has no start

    @harmless
    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._rest(trainer)
        self._timers.enter("train/data")

    @harmless
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, *index: Any) -> None:
        # Only now are the last step's values complete: the module's hooks follow the callbacks'.
        if not self._timers.has_work and self._record(trainer):
            self._timers.publish(self._step)
        self._timers.enter("train/forward")
        self._timers.count(batch)

    @uncompiled  # a compiled `training_step` may call `manual_backward`
    @harmless
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        if self._timers.has_work:
            self._timers.enter("train/backward")

    @uncompiled
    @harmless
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._timers.has_work:
            self._between_passes(pl_module)

    @uncompiled
    @harmless
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._timers.has_work:
            self._timers.enter("train/optimizer")
            self._remove_hook()
            self._after_optimizer = optimizer.register_step_post_hook(
                lambda *_: self._between_passes(pl_module)
            )

    @harmless
    def on_train_batch_end(self, trainer: Any, pl_module: Any, *batch: Any) -> None:
        if not pl_module.automatic_optimization and not _holds_gradients(pl_module):
            self._has_updated = True  # no later batch can add to this one
        self._finish_step(trainer)
        self._timers.idle()
        if not self._timers.has_work:
            self._timers.publish(self._step)
        self._timers.enter("train/data")

    @harmless
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            self._rest(trainer)
            self._timers.pause("train/eval")

    @harmless
    def on_validation_batch_start(self, trainer: Any, *batch: Any, **index: Any) -> None:
        if not trainer.sanity_checking:
            self._timers.pause("train/eval")

    @harmless
    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        self._timers.idle()
        # A value that ends in `_step` is now that of one batch of the evaluation.
        news = self._news(trainer)
        self._timers.record({name: news[name] for name in news if not name.endswith("_step")})
        if not self._is_training:
            self._step = max(_last_step(trainer), 0)
        if not self._timers.has_work:
            self._timers.publish(self._step)
        if self._is_training:
            self._timers.enter("train/data")

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start
    on_test_end = on_validation_end

    @harmless
    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        if self._is_training:
            self._finish_step(trainer)
            self._timers.pause("train/checkpoint")

    @harmless
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._timers.idle()

    @harmless
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._rest(trainer)
        self._abandon()

    @harmless
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._timers.phase == "train/data" and not self._timers.has_work:
            self._rest(trainer)
        self._timers.cut_short(self._open_step(trainer), self._has_stepped(trainer))
        self._abandon()

    @uncompiled
    @harmless
    def _between_passes(self, pl_module: Any) -> None:
        self._timers.enter(None if pl_module.automatic_optimization else "train/forward")

    def _note_update(self, *hooks_arguments: object) -> None:
        self._has_updated = True

    def _has_stepped(self, trainer: Any) -> bool:
        """Whether an optimizer has, in the open step."""
        return bool(trainer.global_step != self._optimizer_steps or self._has_updated)

    def _open_step(self, trainer: Any) -> int:
        """The number that it would have got."""
        if trainer.lightning_module.automatic_optimization and not self._has_stepped(trainer):
            return _last_step(trainer) + 1
        return _last_step(trainer)

    def _finish_step(self, trainer: Any) -> None:
        self._remove_hook()
        if self._has_stepped(trainer):
            self._has_updated = False
            self._step = _last_step(trainer)
            self._optimizer_steps = trainer.global_step
            self._timers.finish()

    def _rest(self, trainer: Any) -> None:
        """End what is running, and publish what came after the last step."""
        was_saving = self._timers.phase == "train/checkpoint"
        self._timers.idle()
        if self._timers.has_work:
            self._news(trainer)  # values of a part of a step, which no logger gets either
        elif self._is_training and (self._record(trainer) or was_saving):
            self._timers.publish(self._step)

    def _record(self, trainer: Any) -> bool:
        """Record what was logged since the last look. Returns whether there was any."""
        news = self._news(trainer)
        self._timers.record(news)
        return bool(news)

    def _news(self, trainer: Any) -> dict[str, Any]:
        """The values that were logged since the last call.

        Lightning keeps each name's last value. A new one has new memory, as we hold the old.
        """
        news = {
            name: value
            for name, value in trainer.logged_metrics.items()
            if _identity(value) != _identity(self._recorded.get(name))
        }
        self._recorded |= news
        return news

    def _remove_hook(self) -> None:
        if self._after_optimizer is not None:
            self._after_optimizer.remove()
            self._after_optimizer = None

    def _abandon(self) -> None:
        self._is_training = False
        self._remove_hook()
        while self._on_update:
            self._on_update.pop().remove()
        self._timers.drop()


def callback_for(package: str) -> Any:
    """One for that package's `Trainer` alone, so that the other package is not imported."""
    return _class_for(package)()


@functools.cache
def _class_for(package: str) -> type:
    bases = LightningHooks, importlib.import_module(package).Callback
    # A spawned rank gets a copy of the Trainer.
    return type("AsyncmonCallback", bases, {"__reduce__": lambda _: (callback_for, (package,))})


def _holds_gradients(module: torch.nn.Module) -> bool:
    return any(parameter.grad is not None for parameter in module.parameters())


def _last_step(trainer: Any) -> int:
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step) - 1
    return int(trainer.fit_loop.total_batch_idx)  # `global_step` counts each optimizer's steps


def _identity(value: object) -> int:
    return value.data_ptr() if isinstance(value, torch.Tensor) else id(value)
