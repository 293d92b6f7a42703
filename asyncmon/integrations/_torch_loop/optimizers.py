"""The script's optimizers, and the modules that they train."""

import weakref
from typing import Any

import torch

from asyncmon.integrations._torch_loop.batches import Use

_MOST_MODULES = 1000


class Optimizers:
    """It knows them by their ids, as their classes may compare by value."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._is_trained: dict[int, bool] = {}  # by the id of a module

    def __len__(self) -> int:
        return len(self._alive)

    def add(self, optimizer: Any) -> bool:
        """Return whether it is new."""
        if id(optimizer) in self._alive:
            return False
        self._alive[id(optimizer)] = optimizer
        self._is_trained.clear()
        return True

    def use_of(self, module: torch.nn.Module) -> Use:
        """How it is being called now."""
        # Not so a teacher, a target network or a rollout.
        is_in_eval_mode = not getattr(module, "training", True) and self._trains(module)
        if torch.is_grad_enabled():
            return Use.IN_EVAL_MODE if is_in_eval_mode else Use.WITH_GRADIENTS
        return Use.EVALUATING if is_in_eval_mode else Use.WITHOUT_GRADIENTS

    def _trains(self, module: torch.nn.Module) -> bool:
        if id(module) not in self._is_trained:
            if len(self._is_trained) >= _MOST_MODULES:
                self._is_trained.clear()
            self._is_trained[id(module)] = self._has_trained_parameter(module)
        return self._is_trained[id(module)]

    def _has_trained_parameter(self, module: torch.nn.Module) -> bool:
        if not self._alive:
            return any(parameter.requires_grad for parameter in module.parameters())
        trained: set[int] = set()
        for optimizer in self._alive.values():
            trained.update(map(id, parameters(optimizer)))
        return not trained.isdisjoint(map(id, module.parameters()))


def parameters(optimizer: Any) -> list[torch.Tensor]:
    groups = getattr(optimizer, "param_groups", ())
    return [parameter for group in groups for parameter in group["params"]]


def has_gradients(optimizer: Any) -> bool:
    """Whether it has something to apply. torch's checkpoints make a step with no learning rate."""
    is_live = any(not _is_zero(group.get("lr")) for group in getattr(optimizer, "param_groups", ()))
    return is_live and any(parameter.grad is not None for parameter in parameters(optimizer))


def _is_zero(rate: object) -> bool:
    return isinstance(rate, int | float) and rate == 0  # a tensor may be on a device
