"""What a thread still has to deliver, once it is out of a handler or a lock.

Invariant: handlers run only from `Backlog.run` or while `busy` is set, so they never nest on one
thread, and never run inside a lock.

Ctrl-C can land at any function's entry, after any call of a built-in, and at a loop's end. So an
entry stays at the head of its queue until its function takes it over, by `del queue[0]` right
beside the change that counts it, or returns. Whatever is interrupted before that is run again.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from asyncmon._runtime.lifecycle import Layer, after_fork

# A function, its argument, and how many handlers' calls in a row led to it.
Entry: TypeAlias = tuple[Callable[[Any, "Queue"], object], Any, int]
Queue: TypeAlias = deque[Entry]


class Backlog:
    __slots__ = ("busy", "depth", "events", "followers", "later")

    def __init__(self) -> None:
        self.events: Queue = deque()
        self.later: Queue = deque()  # each waits for `events`, and for what handlers add to that
        self.busy = False
        self.depth = 0  # of the entry that is running
        self.followers = 0  # events that have followed from one on this thread

    def call_later(self, action: Callable[[], object]) -> None:
        """Queue an action that is not to be run twice."""
        self.later.append((_call_once, action, self.depth))

    def has_work(self) -> bool:
        return bool(self.events or self.later)

    def run(self) -> None:
        """Work it off, unless an outer call on this thread will."""
        # The loop is for a signal handler that logs just as the work ends.
        while not self.busy and (self.events or self.later):
            try:
                self.busy = True
                self._work()
            except BaseException:
                self._work()  # Ctrl-C must not cost the other closed windows; a second one may
                raise
            finally:
                self.busy = False
                self.depth = self.followers = 0

    def _work(self) -> None:
        while queue := self.events or self.later:
            function, argument, self.depth = entry = queue[0]
            try:
                function(argument, queue)
            except Exception:  # it might only fail again
                if queue and queue[0] is entry:
                    del queue[0]
                raise
            if queue and queue[0] is entry:
                del queue[0]


def _call_once(action: Callable[[], object], queue: Queue) -> None:
    del queue[0]
    action()


class _FirstUse:
    """Makes a thread's backlog. With `_Local.__init__`, a finalizer could look before it is set."""

    def __get__(self, local: "_Local", owner: type) -> Backlog:
        backlog: Backlog = vars(local).setdefault("backlog", Backlog())
        return backlog


class _Local(threading.local):
    backlog = _FirstUse()


local = _Local()


def _reset_in_child() -> None:
    # A child that is forked inside a handler may never return from it.
    backlog = local.backlog
    backlog.events.clear()
    backlog.later.clear()
    backlog.busy = False


after_fork(Layer.RUNTIME, _reset_in_child)
