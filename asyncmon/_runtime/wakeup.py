"""A condition variable without a lock, for threads and tasks alike.

Invariant: no wake-up is lost, because a waiter enlists before it looks at the state, and a
notifier changes the state before it looks for waiters.
"""

import asyncio
import functools
from collections.abc import Callable
from contextvars import copy_context

from asyncmon._runtime import greenlets, native, scheduler
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.late import anyio
from asyncmon._runtime.loops import require_loop
from asyncmon._runtime.threads import Thread

_GREENLET_POLL = 0.001  # seconds


class Wakeup:
    """Change some state, then `notify()`, which never waits and is safe from a signal handler."""

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: dict[Callable[[], object], None] = {}

    def notify(self) -> None:
        for wake in list(self.waiters):
            wake()
            self.waiters.pop(wake, None)

    def wait(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Block this thread until `ready()`. False if `timeout` seconds pass first."""
        deadline = Deadline(timeout)
        while not ready():
            if deadline.left != 0 and greenlets.can_yield():
                greenlets.yield_for(_GREENLET_POLL)
                continue
            doorbell = native.Doorbell()
            wake = doorbell.ring
            self.waiters[wake] = None
            try:
                if not ready() and not doorbell.wait(deadline.left):
                    return bool(ready())
            finally:
                self.waiters.pop(wake, None)
        return True

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """`wait` for a task. It does not yield to the loop if `ready()` holds already."""
        deadline = Deadline(timeout)
        while not ready():
            left = deadline.left
            if left == 0:
                return False
            woken = anyio.Event()
            wake = functools.partial(require_loop().call_soon, woken.set)
            self.waiters[wake] = None
            # Not the loop's timer: a test may have frozen that clock, or made it jump.
            alarm = None if left is None else scheduler.call_later(left, wake)
            try:
                if not ready():
                    await woken.wait()
            finally:
                self.waiters.pop(wake, None)
                if alarm is not None:
                    alarm.cancel()
        return True


class Flag:
    """A `threading.Event` that our threads can share with the host's, whatever it has patched."""

    def __init__(self) -> None:
        self._is_set = False
        self._changed = Wakeup()

    def set(self) -> None:
        self._is_set = True
        self._changed.notify()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None) -> bool:
        return self._changed.wait(lambda: self._is_set, timeout)


async def in_thread(
    work: Callable[[], object], on_cancel: Callable[[], object] = lambda: None
) -> None:
    """Wait for `work` on one of our threads, to its end even if the task is cancelled."""
    context = copy_context()
    ended = Wakeup()
    errors: list[BaseException | None] = []  # once the work has ended: what it raised, or None

    def run() -> None:
        try:
            context.run(work)
            errors.append(None)
        except BaseException as error:
            errors.append(error)
        ended.notify()

    Thread("asyncmon-task", run)
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not errors:
            try:
                await ended.until(errors.__len__)
            except (asyncio.CancelledError, KeyboardInterrupt) as error:  # these ignore the shield
                cancellation = error
                on_cancel()
    raised = errors[0] or cancellation
    if raised is not None:
        raise raised
