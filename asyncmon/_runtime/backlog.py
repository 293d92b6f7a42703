"""What a thread still has to deliver, once it is out of a handler or a lock.

Invariant: handlers run only from `Backlog.run` or while `busy` is set, so they never nest on one
thread, and never run inside a lock.

The rules below hold for the whole library. Other files point here.

Where we can be interrupted
---------------------------
Python runs a signal handler at three kinds of point: at a function's entry, just after a call of a
built-in, and where a loop jumps back. It runs none at an assignment, a `del`, a test, an operator
on built-in values, or the step with which a `for` gets its next item from an iterator written in C.
A finalizer can run at the same points, and wherever an object is made or freed.

The interruption either raises, as Ctrl-C does, or uses the library again on top of our own frame.
Programs go on after both, so neither may lose an event, count one twice, or leave a lock held.

If it uses the library again
----------------------------
It cannot wait for a lock or a handler that its own thread is in the middle of. So `busy` is set
for as long as the thread is in either. Whoever finds it set adds their deliveries to the backlog
and returns, and the outer call works them off on its way out. `DeferringLock` does the same for
changes of state. A handler that logs an event is just one more case of this.

If it raises
------------
Changes that belong together have none of those points between them. These idioms see to that:

- Work it out, then store it. All calls come first, and the stores follow each other with no call
  in between. They may stand on separate lines. Only the last change may be a call of a built-in,
  such as `append`, as Ctrl-C lands after that has done its work.

- A `for` over a counter. After `next(counter)`, Ctrl-C could land with an event counted and not
  queued. A `for` takes the same number without a call:

      for number in counter:
          waiting.append(item)
          break

  To count `n` at once, it goes over `islice(counter, n - 1, n)`, which has a single item.

- `waiting += (item,)`, where another change must follow. Unlike `append`, it is no call.

- Taking over the head of a queue. An entry stays at the head while its function runs, so one that
  is interrupted is run again. The function gets the queue, and does `del queue[0]` right beside the
  change that must not happen twice. If it returns without that, `Backlog` removes the entry.

- `try` first. A flag is set, or a lock taken, inside the `try` whose `finally` undoes it. A context
  manager written in Python would not do: Ctrl-C can land at the entry of its `__exit__`.

`tests/runtime/test_interrupts.py` raises at each call on the recording paths in turn, and
`test_reentrancy.py` beside it records from code that interrupts the library.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

from asyncmon._runtime.lifecycle import Layer, after_fork

# A function, its argument, and how many handlers' calls in a row led to it.
Delivery: TypeAlias = tuple[Callable[[Any, "Queue"], object], Any, int]
Queue: TypeAlias = deque[Delivery]


class Backlog:
    """One thread's deliveries. Get it from `local.backlog`."""

    __slots__ = ("busy", "depth", "events", "followers", "later")

    def __init__(self) -> None:
        self.events: Queue = deque()
        self.later: Queue = deque()  # each waits for `events`, and for what handlers add to that
        self.busy = False  # the thread is in a handler or a lock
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
                self.depth = 0
                self.followers = 0

    def _work(self) -> None:
        while queue := self.events or self.later:
            entry = queue[0]
            function, argument, self.depth = entry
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
