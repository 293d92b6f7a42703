"""What a thread or a task waits for, by the standard library's variables and none of the user's."""

from collections.abc import Mapping
from types import FrameType
from typing import Any

from asyncmon._probes import stacks
from asyncmon._runtime import threads
from asyncmon._runtime.frames import module_of

_MODULES = ("asyncio.tasks", "multiprocessing.synchronize", "threading")
_DEPTH = 2  # frames; before Python 3.13, `join` waits in a helper


def threads_joined_in(frames: list[FrameType]) -> list[int]:
    """Their ids. As Python exits, it joins all that are no daemons."""
    if (variables := _variables_of("Thread.join", frames)) is not None:
        return [getattr(variables.get("self"), "_ident", 0)]
    if _variables_of("_shutdown", frames) is not None:
        hosts = threads.hosts_threads().copy()
        return [thread_id for thread_id, thread in hosts.items() if not thread.daemon]
    return []


def may_time_out_in(frames: list[FrameType]) -> bool:
    variables = _variables_of("Condition.wait", frames)
    if variables is None:  # from Python 3.12, what `wait_for` awaits is below it
        variables = _variables_of("wait_for", frames, depth=len(frames))
    return variables is not None and variables.get("timeout") is not None


def _variables_of(
    function: str, frames: list[FrameType], depth: int = _DEPTH
) -> Mapping[str, Any] | None:
    """None unless the thread is in that function."""
    for frame in reversed(frames[-depth:]):
        if frame.f_code.co_qualname == function and module_of(frame) in _MODULES:
            return stacks.variables_of(frame)
    return None
