"""What `asyncmon run` changes in the process. Nothing else in the library patches a framework."""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import asyncmon
import asyncmon.training
from asyncmon._bus import default_bus
from asyncmon._runtime.imports import Action, after_import
from asyncmon._runtime.untraced import untraced
from asyncmon._runtime.warn import warn
from asyncmon._tracking.session import Session

_plain_loop: Any = None


def install(session: Session) -> None:
    _notice_own_steps()
    _give_way_to_own_merge(session)
    actions: dict[str, Action] = {"torch": _hook_torch, "transformers.trainer": _hook_transformers}
    for package in ("lightning.pytorch", "pytorch_lightning"):
        actions[f"{package}.trainer.trainer"] = _hook_lightning
        launcher = f"{package}.strategies.launchers.subprocess_script"
        actions[launcher] = functools.partial(_track_lightnings_ranks, session)
    after_import(actions)


def _notice_own_steps() -> None:
    """From the script's first `step` on, the timers leave the numbering to it."""
    end_step = default_bus.step

    @untraced
    @functools.wraps(end_step)
    def step(*args: Any, **kwargs: Any) -> None:
        steps = sys.modules.get("asyncmon.integrations._steps")
        if steps is not None and sys._getframe(1).f_globals is not vars(steps):
            steps.StepTimers.ends_steps = False
        end_step(*args, **kwargs)

    vars(default_bus)["step"] = asyncmon.step = step  # `record_many` calls the first


def _give_way_to_own_merge(session: Session) -> None:
    original = asyncmon.training.merge_ranks

    @functools.wraps(original)
    def merge_ranks(**options: Any) -> Any:
        if options.get("bus") in (None, default_bus):
            session.stop_merging()
        return original(**options)

    asyncmon.training.merge_ranks = merge_ranks


def _hook_torch(torch: ModuleType) -> None:
    global _plain_loop
    from asyncmon.integrations._torch_loop.torch_hooks import TorchHooks

    _plain_loop = TorchHooks()


def _hook_transformers(module: ModuleType) -> None:
    def add(trainer: Any, kind: type) -> None:
        if not any(isinstance(each, kind) for each in trainer.callback_handler.callbacks):
            trainer.add_callback(kind())

    _add_callback_before(module.Trainer, "train", "transformers", add)


def _hook_lightning(module: ModuleType) -> None:
    def add(trainer: Any, kind: type) -> None:
        if not any(isinstance(each, kind) for each in trainer.callbacks):
            trainer.callbacks.append(kind())

    _add_callback_before(module.Trainer, "fit", "lightning", add)


def _add_callback_before(
    owner: type, method: str, integration: str, add: Callable[[Any, type], None]
) -> None:
    original = getattr(owner, method)

    @functools.wraps(original)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            module = importlib.import_module(f"asyncmon.integrations.{integration}")
            add(self, module.AsyncmonCallback)
            if _plain_loop is not None:
                _plain_loop.stop()
        except Exception as error:
            warn(f"asyncmon run cannot give the {integration} Trainer its callback", error)
        return original(self, *args, **kwargs)

    setattr(owner, method, call)


def _track_lightnings_ranks(session: Session, launcher: ModuleType) -> None:
    """Without torchrun, Lightning starts the script again for each further device."""
    original = vars(launcher)["_basic_subprocess_cmd"]

    def command() -> list[str]:
        python, *script = original()
        options = [f"--dir={session.folder}", f"--name={session.name}", "--quiet"]
        return [python, "-m", "asyncmon", "run", *options, *script]

    vars(launcher)["_basic_subprocess_cmd"] = command
