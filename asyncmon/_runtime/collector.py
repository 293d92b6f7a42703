"""Watching Python's garbage collector: whether it runs, and for how long.

Invariant: our callbacks run no Python code. Python would handle a pending Ctrl-C in such code, and
it discards what a callback raises, so that Ctrl-C would be lost. So each action is a C function,
or the `__next__` of an iterator that is made of those alone.
"""

import functools
import gc
import itertools
import operator
import time
from collections import deque
from collections.abc import Callable
from threading import get_native_id  # gevent replaces `get_ident` with Python code

Action = Callable[[], object]


class _Phases:
    """The collector calls `getattr(phases, phase, info)`, where the phase is "start" or "stop"."""

    start = property(operator.methodcaller("on_start"))
    stop = property(operator.methodcaller("on_stop"))

    def __init__(self, on_start: Action, on_stop: Action) -> None:
        self.on_start = on_start
        self.on_stop = on_stop


class CollectorHook:
    """Runs an action when a collection starts, and another when it stops. Both must be C code."""

    def __init__(self, on_start: Action, on_stop: Action) -> None:
        self.callback = functools.partial(getattr, _Phases(on_start, on_stop))

    def install(self) -> None:
        gc.callbacks.append(self.callback)

    def remove(self) -> None:
        if self.callback in gc.callbacks:
            gc.callbacks.remove(self.callback)


class GcTime:
    """The time that collections take, until `close`."""

    def __init__(self) -> None:
        began = deque([time.perf_counter()], maxlen=1)
        self._total = deque([0.0], maxlen=1)
        self._taken = 0.0
        now = iter(time.perf_counter, None)
        pauses = map(operator.sub, now, map(began.__getitem__, itertools.repeat(0)))
        note_start = map(began.append, now)
        add_pause = map(self._total.append, itertools.accumulate(pauses))
        self._hook = CollectorHook(note_start.__next__, add_pause.__next__)
        self._hook.install()

    def take(self) -> float:
        """The seconds since the last call."""
        before = self._taken
        self._taken = self._total[0]
        return self._taken - before

    def close(self) -> None:
        self._hook.remove()


_collectors: set[int] = set()  # the thread that runs a collection, while it does
_note_collector = map(_collectors.add, iter(get_native_id, None))
_do_nothing: Action = tuple
# These two go around all other callbacks, which are part of the collection.
_first = CollectorHook(_note_collector.__next__, _do_nothing).callback
_last = CollectorHook(_do_nothing, _collectors.clear).callback


def is_collecting() -> bool:
    """Whether this thread runs a collection, with its finalizers and the host's own callbacks."""
    callbacks = gc.callbacks
    if callbacks and callbacks[0] is _first and callbacks[-1] is _last:
        if not _collectors:
            return False
    elif not (watch_collections() or _collectors):
        return True  # one runs outside our callbacks, so this thread cannot be ruled out
    return bool(_collectors) and get_native_id() in _collectors


def watch_collections() -> bool:
    """Make our callbacks the first and the last. False if a collection is in the way."""
    callbacks = gc.callbacks
    before = gc.get_stats()
    gc.collect(0)  # which does nothing while any thread collects
    if gc.get_stats() == before:
        return False
    others = [callback for callback in callbacks if callback not in (_first, _last)]
    callbacks[:] = [_first, *others, _last]
    _collectors.discard(get_native_id())  # it is left over if the host had removed `_last`
    return True
