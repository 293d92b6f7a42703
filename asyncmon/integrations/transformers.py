"""A callback for the Hugging Face `Trainer`."""

import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

try:
    import torch
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError(
        f"{error.name} is missing; install asyncmon's 'transformers' extra"
    ) from error

from asyncmon._runtime import patching
from asyncmon._runtime.callables import is_async
from asyncmon.integrations._step_log import harmless
from asyncmon.integrations._steps import StepTimers, uncompiled

__all__ = ["AsyncmonCallback"]

_Callback: Any = TrainerCallback  # its annotations differ between versions
_wrappers: weakref.WeakSet[patching.Function] = weakref.WeakSet()  # those of `_wrap`


class AsyncmonCallback(_Callback):  # type: ignore[misc]
    """Times a `Trainer`'s steps, and records what it logs. Pass it in `callbacks`, inside `track`.

    The timers are `train/step`, for each optimizer step, and inside it `train/data`,
    `train/forward`, `train/backward` and `train/optimizer`; `train/eval` and `train/checkpoint`.
    The counters are `train/samples` and `train/tokens`. Steps are numbered as `global_step` is.
    It never waits for a GPU, and never raises.
    """

    def __init__(self) -> None:
        self._timers = StepTimers()
        self._hooks: list[Any] = []  # the handles of ours on the model
        self._is_in_epoch = False
        self._step = 0  # the number of the latest that has begun
        self._has_stepped = False  # the optimizer, in that step
        self._has_counted = False  # the samples of the current batch
        self._thread: int | None = None  # the one that trains
        self._follow_errors_of(Trainer)

    @harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._abandon()  # a loop outside the trainer's methods may have raised unseen
        self._timers = StepTimers(args.device)
        if args.eval_on_start:
            self._timers.pause("train/eval")

    @harmless
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_in_epoch = True
        self._drop_checkpoint()
        self._timers.enter("train/data")

    @harmless
    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The Trainer has fetched all batches of the step by now."""
        self._step = state.global_step + 1
        self._has_stepped = False
        self._drop_checkpoint()
        self._begin_batch()
        # No callback comes between the forward and the backward pass. These hooks are there only
        # within a step, so that no saved or copied model has them.
        self._remove_hooks()
        model = kwargs["model"]
        self._thread = threading.get_ident()
        self._hooks = [
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            model.register_forward_hook(self._after_forward),
        ]

    @harmless
    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin_batch()

    @harmless
    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._remove_hooks()
        self._timers.enter("train/optimizer")

    @harmless
    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._has_stepped = True
        self._timers.enter(None)

    @harmless
    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._timers.finish()
        if not control.should_log:  # otherwise `on_log` follows at once
            self._go_on(state, control)

    @harmless
    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._timers.record(kwargs.get("logs") or {})
        if self._timers.phase is None:
            self._go_on(state, control)
        elif self._timers.phase != "train/eval" and not self._timers.has_work:
            self._timers.publish(state.global_step)

    @harmless
    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._drop_checkpoint()
        self._timers.pause("train/eval")

    @harmless
    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._timers.idle()
        # Whether this model is the best so far is decided only after this call.
        may_save = args.save_strategy == "best" and self._is_in_epoch
        self._go_on(state, control, may_save)

    @harmless
    def on_predict(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._timers.drop_phase()
        self._go_on(state, control)

    @harmless
    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._timers.idle()
        self._go_on(state, control)

    @harmless
    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._abandon()
        self._go_on(state, control)

    @harmless
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._abandon()

    def _go_on(self, state: Any, control: Any, may_save: bool = False) -> None:
        """Publish the step so far, and begin what the Trainer does next. It tells only of ends."""
        if not self._timers.has_work:
            self._timers.publish(state.global_step)
        if control.should_evaluate:
            self._timers.pause("train/eval")
        elif control.should_save or may_save:
            self._timers.pause("train/checkpoint")
        elif self._is_in_epoch:
            self._timers.enter("train/data")

    def _drop_checkpoint(self) -> None:
        """Forget a checkpoint that `on_save` has not ended, as it was never written."""
        if self._timers.phase == "train/checkpoint":
            self._timers.drop_phase()

    def _begin_batch(self) -> None:
        self._has_counted = False
        self._timers.enter("train/forward")

    @uncompiled
    @harmless
    def _before_forward(self, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._is_training_pass():
            self._timers.enter("train/forward")  # a loss may call the model twice
            if not self._has_counted:
                self._has_counted = True
                self._timers.count(kwargs or args)

    @uncompiled
    @harmless
    def _after_forward(self, model: object, args: object, output: object) -> None:
        if self._is_training_pass():
            self._timers.enter("train/backward")

    def _is_training_pass(self) -> bool:
        # DataParallel's copies of the model run on threads of their own, and have its hooks.
        return torch.is_grad_enabled() and threading.get_ident() == self._thread

    def _remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @staticmethod
    @harmless
    def _follow_errors_of(trainer_class: type[Any]) -> None:
        """The Trainer tells no callback of an error, so its loops, or a subclass's, are wrapped."""
        # `train` is not enough, as `asyncmon run` makes its callback when that call has begun.
        for method in ("train", "_inner_training_loop"):
            _on_error_in(trainer_class, method, AsyncmonCallback._on_training_error)
        for method in ("evaluate", "predict", "evaluation_loop"):
            _on_error_in(trainer_class, method, AsyncmonCallback._on_evaluation_error)

    @harmless
    def _on_training_error(self) -> None:
        self._timers.cut_short(self._step, self._has_stepped)
        self._abandon()

    @harmless
    def _on_evaluation_error(self) -> None:
        self._timers.drop_phase()

    def _abandon(self) -> None:
        self._is_in_epoch = False
        self._remove_hooks()
        self._timers.drop()


def _on_error_in(
    trainer_class: type, method: str, tell: Callable[[AsyncmonCallback], None]
) -> None:
    """Wrap it in the class that defines it, so that `super()` finds what it found before."""

    def loop(original: patching.Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(trainer, *args, **kwargs)
        except BaseException:
            for callback in _ours_in(trainer):
                tell(callback)
            raise

    owner = next(base for base in trainer_class.__mro__ if method in vars(base))
    function = vars(owner)[method]
    runs_later = is_async(function) or inspect.isgeneratorfunction(function)
    if inspect.isfunction(function) and not runs_later and function not in _wrappers:
        _wrap(owner, method, loop)


def _wrap(owner: type, method: str, around: patching.Function) -> None:
    signature = inspect.signature(vars(owner)[method])
    patching.wrap(owner, method, around)
    wrapper = vars(owner)[method]
    wrapper.__signature__ = signature  # `getfullargspec` does not look behind a wrapper
    _wrappers.add(wrapper)


def _ours_in(trainer: Any) -> list[AsyncmonCallback]:
    handler = getattr(trainer, "callback_handler", None)  # a mixin may serve others too
    callbacks = getattr(handler, "callbacks", ())
    return [callback for callback in callbacks if isinstance(callback, AsyncmonCallback)]


def _give(original: patching.Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """A callback never learns its trainer's class, so the ways to give it one are wrapped."""
    original(trainer, *args, **kwargs)
    if _ours_in(trainer):
        AsyncmonCallback._follow_errors_of(type(trainer))  # noqa: SLF001


# Now, as `trainer.add_callback(AsyncmonCallback())` looks the method up before it makes one.
_wrap(Trainer, "__init__", _give)
_wrap(Trainer, "add_callback", _give)
