"""What `asyncmon run` changes in the process. Nothing else in the library patches a framework."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from asyncmon._bus import core_of
from asyncmon._core import Core
from asyncmon._runtime import patching
from asyncmon._runtime.imports import Action, after_import
from asyncmon._runtime.warn import warn
from asyncmon._tracking.session import Session
from asyncmon.remote._ranks.merge import before_merging

_plain_loop: Any = None


def install(session: Session) -> None:
    core_of(None).steps.offer_to_program()
    before_merging.append(functools.partial(_give_way_to_own_merge, session))
    actions: dict[str, Action] = {"torch": _hook_torch, "transformers.trainer": _hook_transformers}
    for package in ("lightning.pytorch", "pytorch_lightning"):
        actions[f"{package}.trainer.trainer"] = _hook_lightning
        launcher = f"{package}.strategies.launchers.subprocess_script"
        actions[launcher] = functools.partial(_track_lightnings_ranks, session)
    after_import(actions)


def _give_way_to_own_merge(session: Session, core: Core) -> None:
    if core is core_of(None):
        session.stop_merging()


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
    def call(original: patching.Function, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            module = importlib.import_module(f"asyncmon.integrations.{integration}")
            add(self, module.AsyncmonCallback)
            if _plain_loop is not None:
                _plain_loop.stop()
        except Exception as error:
            warn(f"asyncmon run cannot give the {integration} Trainer its callback", error)
        return original(self, *args, **kwargs)

    patching.wrap(owner, method, call)


def _track_lightnings_ranks(session: Session, launcher: ModuleType) -> None:
    """Without torchrun, Lightning starts the script again for each further device."""

    def command(original: patching.Function) -> list[str]:
        python, *script = original()
        options = [f"--dir={session.folder}", f"--name={session.name}", "--quiet"]
        return [python, "-m", "asyncmon", "run", *options, *script]

    patching.wrap(launcher, "_basic_subprocess_cmd", command)
