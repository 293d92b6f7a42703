"""A model and its inputs. torch is touched only if the program has imported it."""

import copy
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

from asyncmon._runtime.callables import is_async
from asyncmon.bench._callers.batches import with_batch_size

Input = tuple[tuple[Any, ...], dict[str, Any]]
"""The `args` and `kwargs` of one call."""


def torch_loaded() -> bool:
    return sys.modules.get("torch") is not None


def require_torch(feature: str) -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ImportError(f"{feature} needs torch: install asyncmon's 'torch' extra") from error


def capture_torch_state() -> Callable[[], AbstractContextManager[object]]:
    """A context manager factory that gives another thread this thread's torch state."""
    if not torch_loaded():
        return nullcontext
    from asyncmon._torch.thread_state import ThreadState

    return ThreadState.capture().applied


@dataclass
class Workload:
    """What callers need to make a call and to judge its result."""

    model: Any
    inputs: list[Input] = field(default_factory=list)
    check: Callable[[Any], object] | None = None
    tokens: Callable[[Any], int] | None = None
    call: Callable[..., Any] = field(init=False)
    """The model itself, or the entry point of a scripted or exported one."""

    def __post_init__(self) -> None:
        self.call = self.model
        if torch_loaded():
            from asyncmon._torch.models import entry_point

            self.call = entry_point(self.model)
        if not callable(self.call):
            raise TypeError(
                "the model must be an nn.Module, a ScriptModule with a forward method, an "
                f"ExportedProgram or another callable, not {type(self.model).__name__}"
            )
        for name, function in (("check", self.check), ("tokens", self.tokens)):
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {type(function).__name__}")

    @property
    def is_async(self) -> bool:
        entries = self.call, getattr(self.call, "forward", None), type(self.call).__call__
        return any(is_async(entry) or inspect.isasyncgenfunction(entry) for entry in entries)

    @property
    def uses_torch(self) -> bool:
        if not torch_loaded():
            return False
        from asyncmon._torch.models import is_model, tensors_of

        return is_model(self.model) or any(True for _ in tensors_of(self.model, self.inputs))

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch_loaded():
            from asyncmon._torch.models import check_input

            check_input(self.model, args, kwargs)
        self.inputs.append((args, kwargs))

    def snapshot(self, batch_size: int | None = None) -> Self:
        """A copy that inputs added during a run do not reach."""
        twin = copy.copy(self)
        twin.inputs = self.inputs[:]
        if batch_size:
            twin.inputs = [with_batch_size(arguments, batch_size) for arguments in self.inputs]
        return twin

    def device_wait(self) -> Callable[[], None] | None:
        """What waits for the model's accelerator, if it has one."""
        if not torch_loaded():
            return None
        from asyncmon._torch.devices import device_wait
        from asyncmon._torch.models import tensors_of

        return device_wait(tensors_of(self.model, self.inputs))
