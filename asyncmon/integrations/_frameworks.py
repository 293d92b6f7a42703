"""What `asyncmon run` attaches to each framework, as soon as the program imports it."""

import functools
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _asyncmon_hook.imports import after_import
from asyncmon._runtime import patching
from asyncmon._runtime.warn import warn
from asyncmon._tracking import command

OLDEST = {"torch": "2.7", "transformers": "4.45", "lightning": "2.5", "pytorch_lightning": "2.5"}

_torch_hooks: Any = None  # once the program has imported torch


def install() -> None:
    hook("torch", _hook_torch)
    hook("transformers.trainer", _hook_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        hook(f"{package}.trainer.trainer", functools.partial(_hook_lightning, package))
    for writers in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        hook(writers, lambda module: _scalars().hook_tensorboard(module))
    hook("wandb.sdk.wandb_run", lambda module: _scalars().hook_wandb(module))
    hook("uvicorn.config", _hook_uvicorn)


def hook(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with that module once it is imported. Its failure is only a warning."""

    def act(module: ModuleType) -> None:
        try:
            action(module)
        except Exception as error:
            warn(f"asyncmon run cannot follow what {name} does: {error!r}")

    after_import(name, act)


@functools.cache
def _scalars() -> Any:
    from asyncmon.integrations._scalars import Scalars

    return Scalars()


def _is_recent(package: str) -> bool:
    """If it is not, say so in one line."""
    version = str(sys.modules[package].__version__)
    if _numbers(version) >= _numbers(OLDEST[package]):
        return True
    warn(f"asyncmon run times {package} from {OLDEST[package]} on, and this is {version}")
    return False


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _hook_torch(torch: ModuleType) -> None:
    global _torch_hooks
    if _is_recent("torch"):
        from asyncmon.integrations._step_log import before_trainers_step
        from asyncmon.integrations._torch_loop.hooks import TorchHooks

        _torch_hooks = TorchHooks()
        before_trainers_step.append(_leave_to_trainer)  # a spawned rank never calls `fit`


def _hook_uvicorn(module: ModuleType) -> None:
    """gunicorn's workers for ASGI load their app through it too."""

    def load(original: patching.Function, config: Any) -> None:
        original(config)
        job = command.current()
        assert job is not None
        try:
            from asyncmon.integrations.asgi._timing import timed_for_command

            config.loaded_app = timed_for_command(config.loaded_app, job.slow_after)
        except Exception as error:
            warn(f"asyncmon run cannot time this server's requests: {error!r}")

    patching.wrap(module.Config, "load", load)


def _hook_transformers(module: ModuleType) -> None:
    def add_callback(trainer: Any) -> None:
        from asyncmon.integrations.transformers import AsyncmonCallback

        callbacks = trainer.callback_handler.callbacks
        if not any(isinstance(callback, AsyncmonCallback) for callback in callbacks):
            trainer.add_callback(AsyncmonCallback())

    _before_training(module.Trainer, "train", "transformers", add_callback)


def _hook_lightning(package: str, module: ModuleType) -> None:
    def add_callback(trainer: Any) -> None:
        from asyncmon.integrations._lightning import LightningHooks, callback_for

        if not any(isinstance(callback, LightningHooks) for callback in trainer.callbacks):
            trainer.callbacks.append(callback_for(package))

    _before_training(module.Trainer, "fit", package.partition(".")[0], add_callback)


def _before_training(
    trainer_class: type, method: str, framework: str, add_callback: Callable[[Any], None]
) -> None:
    """Have this method first give its trainer the callback, which replaces the plain loop."""

    def train(original: patching.Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            if _torch_hooks is not None and _is_recent(framework):
                add_callback(trainer)
                _leave_to_trainer()
        except Exception as error:
            warn(f"asyncmon run cannot give the {framework} Trainer its callback: {error!r}")
        try:
            return original(trainer, *args, **kwargs)
        finally:
            if _torch_hooks is not None:
                _torch_hooks.resume()

    patching.wrap(trainer_class, method, train)


def _leave_to_trainer() -> None:
    """A trainer's callback times this process's steps from now on."""
    _torch_hooks.stop()
    _scalars().has_trainer = True
