"""A condition variable without a lock, for threads and tasks alike."""

import functools
import queue
import threading
from collections.abc import Callable

import anyio

from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.loops import require_loop


class Beacon:
    """Change some state, then `notify()`, which never waits and is safe from a signal handler.

    No wake-up is lost: a waiter enlists before it looks at the state, and a notifier changes the
    state before it looks for waiters.
    """

    __slots__ = ("waiters",)

    def __init__(self) -> None:
        self.waiters: set[Callable[[], object]] = set()

    def notify(self) -> None:
        for wake in self.waiters.copy():
            wake()
            self.waiters.discard(wake)

    def wait(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """Block this thread until `ready()`. False if `timeout` seconds pass first."""
        deadline = Deadline(timeout)
        while not ready():
            inbox: queue.SimpleQueue[None] = queue.SimpleQueue()
            wake = functools.partial(inbox.put, None)
            self.waiters.add(wake)
            try:
                if not ready():
                    inbox.get(timeout=deadline.left)
            except queue.Empty:
                return bool(ready())
            finally:
                self.waiters.discard(wake)
        return True

    async def until(self, ready: Callable[[], object], timeout: float | None = None) -> bool:
        """`wait` for a task. It does not yield to the loop if `ready()` holds already."""
        if timeout is None or ready():
            await self._until(ready)
            return True
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self.notify()

        # Not the loop's timer: a test may have frozen that clock, or made it jump.
        alarm = threading.Timer(Deadline(timeout).left or 0.0, expire)
        alarm.name, alarm.daemon = "asyncmon-timeout", True
        alarm.start()
        try:
            await self._until(lambda: ready() or expired.is_set())
        finally:
            alarm.cancel()
        return bool(ready())

    async def _until(self, ready: Callable[[], object]) -> None:
        while not ready():
            woken = anyio.Event()
            wake = functools.partial(require_loop().call_soon, woken.set)
            self.waiters.add(wake)
            try:
                if not ready():
                    await woken.wait()
            finally:
                self.waiters.discard(wake)
