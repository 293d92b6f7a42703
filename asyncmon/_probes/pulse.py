"""A look from inside an event loop, ten times a second.

It notes that the loop turns and, if the loop is busy, makes way for our threads.
"""

import asyncio
import sys
import time
from collections.abc import Callable
from contextvars import Context

from asyncmon._runtime import clock
from asyncmon._runtime.loops import Loop
from asyncmon._runtime.threads import make_way

_EVERY_NS = 100_000_000
_BUSY = 0.25  # of a core; below it, the loop leaves the GIL free often enough


class LoopPulse:
    """Use it on the loop's thread. It ends by itself once it is not wanted."""

    def __init__(self, loop: Loop, is_wanted: Callable[[], bool]) -> None:
        self.loop = loop
        self.last_ns = clock.real_ns()
        """When the loop was last seen to turn."""
        self._is_wanted = is_wanted
        self._cpu_ns = time.thread_time_ns()  # at the last look
        self._is_following = False

    def follow(self) -> None:
        """Arrange for the next look, unless one is coming."""
        if self._is_following or not self._is_wanted():
            return
        self._is_following = True
        if isinstance(self.loop.native, asyncio.AbstractEventLoop):
            self.loop.native.call_later(_EVERY_NS / 1e9, self._on_timer, context=Context())
        else:  # a sleeping task would make trio's mock clock jump
            sys.modules["trio"].lowlevel.add_instrument(self)

    def after_io_wait(self, timeout: float) -> None:
        """trio calls this at each turn."""
        if not self._is_wanted():
            sys.modules["trio"].lowlevel.remove_instrument(self)
        elif clock.real_ns() - self.last_ns >= _EVERY_NS:
            self._look()

    def _on_timer(self) -> None:
        self._is_following = False
        # A test's loop may skip ahead to its next timer, and would do so for ever.
        if clock.real_ns() - self.last_ns >= _EVERY_NS / 2:
            self._look()
            self.follow()

    def _look(self) -> None:
        cpu_ns = time.thread_time_ns()
        passed_ns = clock.real_ns() - self.last_ns
        is_busy = cpu_ns - self._cpu_ns > _BUSY * passed_ns
        self._cpu_ns = cpu_ns
        self.last_ns = clock.real_ns()
        if is_busy:
            make_way()
