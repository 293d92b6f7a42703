"""Which event loop each of the program's threads runs, from look to look."""

from types import FrameType

from asyncmon._probes.running_loops import is_over, loop_in
from asyncmon._probes.sampling.interrupts import interrupts
from asyncmon._probes.sampling.traces import Trace
from asyncmon._runtime import signals
from asyncmon._runtime.loops import Loop


def follow_loop(
    loops: dict[int, Loop], thread_id: int, trace: Trace, frames: list[FrameType]
) -> Loop | None:
    """Bring a thread's entry in `loops` up to date, and return it."""
    loop = loops.get(thread_id)
    if loop is None or is_over(loop):
        loop = loop_in(frames, thread_id) if trace.has_driver else None
    if loop is None and thread_id == signals.main_thread_id():
        loop = interrupts.uvloop()
    if loop is None:
        loops.pop(thread_id, None)
    else:
        loops[thread_id] = loop
    return loop
