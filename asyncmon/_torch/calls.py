"""The places inside torch through which a training loop's calls pass."""

from typing import Any, NamedTuple

import torch
from torch.utils.data import dataloader

# `backward` and `grad` both end in it. TorchScript and the compiler know those two by their
# identity, so they stay as they are.
RUN_BACKWARD = "_engine_run_backward"

_TRACED = ("FakeTensor", "FunctionalTensor")


class Backward(NamedTuple):
    """One call of `RUN_BACKWARD`."""

    output: object  # the first, which may be no tensor
    accumulates: bool  # it is `backward`, and not `grad`
    creates_graph: bool

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Backward":
        outputs, _, _, creates_graph, *_ = args
        output = outputs[0] if outputs else None
        return Backward(output, kwargs["accumulate_grad"], bool(creates_graph))

    @property
    def is_traced(self) -> bool:
        """Whether the compiler makes it, on tensors without values."""
        return type(self.output).__name__ in _TRACED


def loaders_iterator() -> type:
    iterator: type = vars(dataloader)["_BaseDataLoaderIter"]
    return iterator


def graph_classes() -> list[type]:
    found = [torch.cuda.CUDAGraph, getattr(torch.xpu, "XPUGraph", None)]
    return [graph for graph in found if graph is not None]


def keep_scriptable(wrapper: object, operator: str) -> None:
    """Have TorchScript take a wrapper for the operator that the function inside it stands for."""
    torch.jit._builtins._register_builtin(wrapper, operator)  # noqa: SLF001
