"""Telling `torch.compile` to leave code alone."""

from types import CodeType

from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]


def run_eagerly(code: CodeType) -> None:
    """Compile neither this code nor anything that it calls."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def skip_frame(code: CodeType) -> None:
    """Do not compile this code by itself. What it calls may be compiled."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
