"""`allow_blocking`: code that may hold the loop.

An allowance pauses this thread's timers for the rest of the turn in which it is entered. Later
turns, of its own task or of those that it starts, find it in their context. A server on another
thread inherits no context, so one that is entered outside any loop is also found by its thread.
"""

from contextvars import Context, ContextVar
from threading import get_ident

from asyncmon._runtime.clock import real_ns
from asyncmon._runtime.loops import current_loop
from asyncmon.testing._guards.turns import Listener, listeners_here

_allowances: ContextVar[tuple["Allowance", ...]] = ContextVar("allowances")
_outside_loops: dict[int, "Allowance"] = {}  # the latest of each thread


class Allowance:
    """What `allow_blocking()` returns."""

    def __init__(self) -> None:
        self.is_open = False
        self._paused: tuple[Listener, ...] = ()
        self._closed_by = 0  # a thread
        self._closed_at = 0  # nanoseconds

    def __enter__(self) -> None:
        outer = [allowance for allowance in _allowances.get(()) if allowance.is_open]
        _allowances.set((*outer, self))
        self.is_open = True
        if outer:
            return
        if current_loop() is None:
            _outside_loops[get_ident()] = self
        self._paused = listeners_here()
        for listener in self._paused:
            listener.pause()

    def __exit__(self, *exc_info: object) -> None:
        self._closed_by = get_ident()
        self._closed_at = real_ns()
        self.is_open = False
        for listener in self._paused:
            if listener in listeners_here():
                listener.resume()
        self._paused = ()

    def covers(self, thread_id: int, began: int) -> bool:
        """Another thread's turn may hand over its result, and end only after this has closed."""
        return self.is_open or (self._closed_by != thread_id and self._closed_at > began)


def allow_blocking() -> Allowance:
    """Let the code in a `with` block hold the event loop, whatever `max_blocking` is.

    The block may await. Until it ends, it covers its own task, and the tasks and callbacks that
    it starts, but no others. In a test that is not async, it covers every loop of every thread.
    Without a guard it does nothing.
    """
    return Allowance()


def allowances_for(context: Context, tests_thread: int) -> list[Allowance]:
    """Those that may cover a turn in this context."""
    allowances = list(context.get(_allowances, ()))
    if tests_thread in _outside_loops:
        allowances.append(_outside_loops[tests_thread])
    return allowances
