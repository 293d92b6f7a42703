"""Which timer a sample lies in, and which timed blocks a time-out has cancelled.

asyncio's cancellations do not say why they came. So its time-outs are patched to leave a note.
"""

import asyncio
import contextvars
import sys
import weakref
from collections import Counter
from typing import Any

from asyncmon._core import Core
from asyncmon._probes import stacks
from asyncmon._probes.sampling.window import TimedOut
from asyncmon._runtime import native, patching
from asyncmon._runtime.loops import current_task

_MOST_PLACES = 20

_Place = tuple[str, str | None, int | None, str | None]  # a timer, a file, a line and a function

# For each task that one has cancelled: a weak reference to its `asyncio.Timeout`, or None.
_expired: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Timers:
    """Those of the buses that are sampled for."""

    def __init__(self) -> None:
        self.cores: tuple[Core, ...] = ()
        self._timed_out: Counter[_Place] = Counter()
        self._patches = patching.Patches()

    def watch(self, cores: tuple[Core, ...]) -> None:
        """These, and no others."""
        for core in set(self.cores) - set(cores):
            core.unwatch_blocks(self)
            core.on_block_error(None)
        for core in cores:
            core.watch_blocks(self, "innermost")
            core.on_block_error(self._on_error)
        self.cores = cores
        if cores and not self._patches:
            self._patches.wrap(asyncio.Timeout, "_on_timeout", _on_timeout)
            if sys.version_info < (3, 12):
                self._patches.wrap(asyncio.tasks, "_cancel_and_wait", _on_wait_for)
        if not cores:
            self._patches.undo()

    def step(self) -> int | None:
        """The last to end, on the first bus."""
        cores = self.cores
        return cores[0].steps.latest if cores else None

    def are_used(self) -> bool:
        return any(map(Core.has_timers, self.cores))

    def innermost(self, context: contextvars.Context | None, thread_id: int = 0) -> str | None:
        for core in self.cores:
            if name := core.innermost_timer(context, thread_id):
                return name
        return None

    def here(self) -> str | None:
        if not self.are_used():
            return None
        context = None if current_task() is None else contextvars.copy_context()
        return self.innermost(context, native.get_ident())

    def take_timed_out(self) -> list[TimedOut]:
        counts = self._timed_out
        self._timed_out = Counter()
        commonest = counts.copy().most_common(_MOST_PLACES)
        return [TimedOut(place[0], count, *place[1:]) for place, count in commonest]

    def _on_error(self, timer: str, error: BaseException) -> None:
        if not _is_time_out(error):
            return
        line = stacks.users_line(stacks.of_error(error))
        if line is None:
            self._timed_out[timer, None, None, None] += 1
        else:
            self._timed_out[timer, line.file, line.number, line.function] += 1


def _is_time_out(error: BaseException) -> bool:
    if not isinstance(error, asyncio.CancelledError):
        is_trios = isinstance(error, getattr(sys.modules.get("trio"), "Cancelled", ()))
        return is_trios and getattr(error, "source", None) == "deadline"
    if error.args and "deadline exceeded" in str(error.args[0]):  # anyio's words
        return True
    task = current_task()
    if task is None or task not in _expired:
        return False
    timeout = _expired[task]
    return timeout is None or "expiring" in repr(timeout())


def _on_timeout(original: patching.Function, timeout: Any) -> None:
    _expired[vars(timeout)["_task"]] = weakref.ref(timeout)
    original(timeout)


def _on_wait_for(original: patching.Function, future: object, *args: Any, **options: Any) -> Any:
    """In Python 3.11, `wait_for` cancels its task with this: at a time-out, or when cancelled."""
    waiter = asyncio.current_task()
    if waiter is not None and not waiter.cancelling():
        _expired[future] = None
    return original(future, *args, **options)
