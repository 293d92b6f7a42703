"""Mutual exclusion that a signal handler, a GC callback or `__del__` cannot deadlock."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")
_Call = tuple[Callable[..., object], tuple[Any, ...]]

# Past this, the holder is taken to be inside a finalizer that waits for something of the caller's.
_PATIENCE = 1.0


class Gate:
    """Runs operations one at a time. One that cannot get in is left for the holder to run."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start afresh, in a forked child."""
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._postponed: deque[_Call] = deque()
        self._afterwards: list[_Call] = []

    def run(self, operation: Callable[[*Args], object], *args: *Args) -> None:
        """Run `operation` now or, if this thread was interrupted inside the gate, right after."""
        if not self._enter(operation, args):
            self._postponed.append((operation, args))

    def read(self, look: Callable[[], T]) -> T:
        """Return `look()`, which must be safe anywhere, from inside the gate if at all possible."""
        seen: list[T] = []
        return seen[0] if self._enter(lambda: seen.append(look()), ()) else look()

    def afterwards(self, action: Callable[[*Args], object], *args: *Args) -> None:
        """From an operation: call `action` on this thread once it has left the gate."""
        self._afterwards.append((action, args))

    def _enter(self, operation: Callable[..., object], args: tuple[Any, ...]) -> bool:
        me, lock = threading.get_ident(), self._lock
        if self._holder == me:
            return False
        afterwards: list[_Call] = []
        try:
            if not lock.acquire(True, _PATIENCE):
                return False
            self._holder = me
            self._afterwards = afterwards
            operation(*args)
            while self._postponed:
                operation, args = self._postponed.popleft()
                operation(*args)
        finally:
            # Ctrl-C can land anywhere above, so ask the lock whether it was taken.
            if self._holder == me:
                self._holder = None
            try:  # noqa: SIM105 (suppress() would give Ctrl-C one more place to land)
                lock.release()
            except RuntimeError:
                pass
            _call_all(iter(afterwards))
        if self._postponed:  # it came after the loop above
            self._enter(lambda: None, ())
        return True


def _call_all(calls: Iterator[_Call]) -> None:
    try:
        for action, args in calls:
            action(*args)
    except BaseException:  # such as Ctrl-C, which must not cost the other closed windows
        _call_all(calls)
        raise
