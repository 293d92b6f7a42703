"""What `asyncmon run` changes in the process. Nothing else in the library patches a framework."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from asyncmon._bus import core_of
from asyncmon._core import Core
from asyncmon._runtime import patching
from asyncmon._runtime.warn import warn
from asyncmon._tracking.session import Session
from asyncmon.integrations._imports import Action, after_import
from asyncmon.remote._ranks.merge import before_merging

_torch_hooks: Any = None  # once the script has imported torch


def install(session: Session) -> None:
    """Hook each framework as soon as the script imports it."""
    before_merging.append(functools.partial(_give_way_to_own_merge, session))
    actions: dict[str, Action] = {
        "torch": _hook_torch,
        "transformers.trainer": _hook_transformers,
    }
    for package in ("lightning.pytorch", "pytorch_lightning"):
        actions[f"{package}.trainer.trainer"] = _hook_lightning
        launcher = f"{package}.strategies.launchers.subprocess_script"
        actions[launcher] = functools.partial(_track_lightnings_ranks, session)
    after_import(actions)


def _give_way_to_own_merge(session: Session, core: Core) -> None:
    if core == core_of(None):
        session.stop_merging()


def _hook_torch(torch: ModuleType) -> None:
    global _torch_hooks
    # Only now: a step that the script ended before it had torch was not one of the training.
    core_of(None).steps.offer_to_program()
    from asyncmon.integrations._torch_loop.hooks import TorchHooks

    _torch_hooks = TorchHooks()


def _hook_transformers(module: ModuleType) -> None:
    def add_callback(trainer: Any) -> None:
        from asyncmon.integrations.transformers import AsyncmonCallback

        callbacks = trainer.callback_handler.callbacks
        if not any(isinstance(callback, AsyncmonCallback) for callback in callbacks):
            trainer.add_callback(AsyncmonCallback())

    _before_training(module.Trainer, "train", "transformers", add_callback)


def _hook_lightning(module: ModuleType) -> None:
    def add_callback(trainer: Any) -> None:
        from asyncmon.integrations.lightning import AsyncmonCallback

        if not any(isinstance(callback, AsyncmonCallback) for callback in trainer.callbacks):
            trainer.callbacks.append(AsyncmonCallback())

    _before_training(module.Trainer, "fit", "lightning", add_callback)


def _before_training(
    trainer_class: type, method: str, framework: str, add_callback: Callable[[Any], None]
) -> None:
    """Have this method first give its trainer the callback, which replaces the plain loop."""

    def train(original: patching.Function, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            add_callback(trainer)
            if _torch_hooks is not None:
                _torch_hooks.stop()
        except Exception as error:
            warn(f"asyncmon run cannot give the {framework} Trainer its callback", error)
        return original(trainer, *args, **kwargs)

    patching.wrap(trainer_class, method, train)


def _track_lightnings_ranks(session: Session, launcher: ModuleType) -> None:
    """Have the script run under this command too when Lightning starts it for another device."""

    def command(original: patching.Function) -> list[str]:
        python, *script = original()
        options = [f"--dir={session.folder}", f"--name={session.name}", "--quiet"]
        return [python, "-m", "asyncmon", "run", *options, *script]

    patching.wrap(launcher, "_basic_subprocess_cmd", command)
