"""`allow_blocking`: code that may hold the loop.

An allowance pauses this thread's watches for the rest of the turn in which it is entered. Later
turns, of its own task or of those that it starts, find it in their context.
"""

from contextvars import Context, ContextVar
from threading import get_ident

from asyncmon.testing._guards.turns import Listener, listeners

_allowances: ContextVar[tuple["Allowance", ...]] = ContextVar("allowances")


class Allowance:
    """What `allow_blocking()` returns."""

    def __init__(self) -> None:
        self.is_open = False
        self._paused: tuple[Listener, ...] = ()

    def __enter__(self) -> None:
        outer = [allowance for allowance in _allowances.get(()) if allowance.is_open]
        _allowances.set((*outer, self))
        self.is_open = True
        # Only the outermost pauses the watches.
        self._paused = () if outer else listeners.get(get_ident(), ())
        for watch in self._paused:
            watch.pause()

    def __exit__(self, *exc_info: object) -> None:
        self.is_open = False
        for watch in self._paused:
            if watch in listeners.get(get_ident(), ()):
                watch.resume()
        self._paused = ()


def allow_blocking() -> Allowance:
    """Let the code in a `with` block hold the event loop, whatever `max_blocking` is.

    The block may await. Until it ends, it covers its own task, and the tasks and callbacks that
    it starts, but no others. Without a guard it does nothing.
    """
    return Allowance()


def is_allowed(context: Context) -> bool:
    """Whether code that runs in this context may hold the loop."""
    return any(allowance.is_open for allowance in context.get(_allowances, ()))
