"""Where a plain torch loop is seen to save a checkpoint, and to resume from one."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from _asyncmon_hook.imports import after_import
from asyncmon._torch import calls
from asyncmon.integrations._step_log import harmless
from asyncmon.integrations._torch_loop.loop import PlainLoop
from asyncmon.integrations._torch_loop.observing import Args, End, Kwargs, observe
from asyncmon.integrations._torch_loop.resuming import Resuming

FindLoop = Callable[[], PlainLoop | None]


class Checkpoints:
    """Patches torch. `present` gives the loop, and `observed` only if this thread's call counts."""

    def __init__(self, present: FindLoop, observed: FindLoop) -> None:
        self._present = present
        self._observed = observed
        self.resuming = Resuming()
        observe(torch.optim.Optimizer, "load_state_dict", self._load_state)
        observe(torch.optim.Optimizer, "state_dict", self._read_state)
        observe(torch, "load", self._load)
        observe(torch, "save", self._save)
        calls.keep_scriptable(torch.save, "aten::save")
        after_import("safetensors.torch", lambda module: observe(module, "save_file", self._save))

    @harmless
    def _save(self, args: Args, kwargs: Kwargs) -> End | None:
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        file = _file_of(target)
        loop = self._observed()
        if file is None or loop is None or not loop.turns.has_begun:
            return None
        loop.checkpoint_begins()
        return functools.partial(self._save_ends, loop, file)

    @harmless
    def _save_ends(self, loop: PlainLoop, file: str, result: object, error: Any) -> None:
        if loop is self._present():
            loop.checkpoint_ends(error)
            self.resuming.note_save(file, loop.turns.count)

    @harmless
    def _load(self, args: Args, kwargs: Kwargs) -> None:
        file = _file_of(args[0] if args else kwargs.get("f"))
        loop = self._present()
        may_resume = loop is None or not loop.turns.has_begun
        if file is not None and may_resume:
            self.resuming.note_load(file)

    @harmless
    def _read_state(self, args: Args, kwargs: Kwargs) -> None:
        self.resuming.note_state_dict()

    @harmless
    def _load_state(self, args: Args, kwargs: Kwargs) -> None:
        loop = self._present()
        if loop is not None and not loop.turns.has_begun:
            state = args[1] if len(args) > 1 else kwargs["state_dict"]
            loop.turns.resume_at(self.resuming.steps_in(state))


def _file_of(target: Any) -> str | None:
    """The path of what `torch.save` or `torch.load` is given. None for a buffer in memory."""
    if not isinstance(target, str | os.PathLike):
        target = getattr(target, "name", None)
    return os.fspath(target) if isinstance(target, str | os.PathLike) else None
