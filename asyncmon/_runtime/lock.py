"""Mutual exclusion that a signal handler, a GC callback or `__del__` cannot deadlock.

Invariant: operations run one at a time. One that cannot get the lock, because its own thread was
interrupted while holding it or because the holder is stuck, is left for the holder to run. What
an operation adds to its thread's backlog is delivered after the lock is released.

See `backlog.py` for the rules on Ctrl-C and re-entrancy.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

from asyncmon._runtime import native
from asyncmon._runtime.backlog import local
from asyncmon._runtime.lifecycle import Layer, after_fork

T = TypeVar("T")
Args = TypeVarTuple("Args")
_Deferred = tuple[Callable[..., object], tuple[Any, ...]]  # an operation and its arguments

# Past this, the holder is taken to be inside a finalizer that waits for something of the caller's.
_PATIENCE = 1.0
_CHUNK = 2048  # items
_PAUSE = 1e-4  # seconds between two chunks


class DeferringLock:
    """A lock that is given operations to run, so that a caller who cannot have it need not wait.

    Make it at a module's top level: it is kept for ever, to be reset in forked children.
    """

    def __init__(self) -> None:
        self._reset()
        after_fork(Layer.RUNTIME, self._reset)

    def _reset(self) -> None:
        self._lock = native.RLock()
        self._holder: object = None  # its backlog
        self._deferred: deque[_Deferred] = deque()

    def run(self, operation: Callable[[*Args], object], *args: *Args) -> None:
        """Run `operation` now or, if the lock cannot be had, before its holder lets go."""
        if not self._try(operation, args):
            self._deferred.append((operation, args))

    def run_in_chunks(
        self, operation: Callable[[list[T], *Args], object], items: list[T], *args: *Args
    ) -> None:
        """`run` on a few items at a time, letting others in between. Deliveries come last."""
        if len(items) <= _CHUNK:
            self.run(operation, items, *args)
            return
        backlog = local.backlog
        was_busy = backlog.busy
        try:
            backlog.busy = True
            for start in range(0, len(items), _CHUNK):
                self.run(operation, items[start : start + _CHUNK], *args)
                native.sleep(_PAUSE)  # or this thread would always be first to take the lock again
        finally:
            backlog.busy = was_busy
            backlog.run()

    def afterwards(self, action: Callable[[], object]) -> None:
        """From an operation: call `action` once this thread is outside all locks and handlers."""
        local.backlog.call_later(action)

    def read(self, look: Callable[[], T]) -> T:
        """Return `look()`, which must be safe anywhere, with the lock held if at all possible."""
        seen: list[T] = []
        if self._try(lambda: seen.append(look()), ()):
            return seen[0]
        return look()

    def _try(self, operation: Callable[..., object], args: tuple[Any, ...]) -> bool:
        """Run `operation`, and then the deferred ones. False if the lock cannot be had."""
        backlog = local.backlog
        lock = self._lock
        if self._holder is backlog:
            return False
        was_busy = backlog.busy
        try:
            backlog.busy = True
            if not lock.acquire(True, _PATIENCE):
                return False
            self._holder = backlog
            operation(*args)
            while self._deferred:
                operation, args = self._deferred.popleft()
                operation(*args)
        finally:
            # Ctrl-C can land anywhere above, so ask the lock whether it was taken.
            if self._holder is backlog:
                self._holder = None
            try:
                lock.release()
            except RuntimeError:
                pass
            finally:
                backlog.busy = was_busy
            if backlog.later or backlog.events:
                backlog.run()
        if self._deferred:  # it came after the loop above
            self._try(lambda: None, ())
        return True
