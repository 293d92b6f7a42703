"""What every way of delivery has in common."""

import contextvars
import inspect
from typing import Any

from asyncmon._events.dispatch import local
from asyncmon._events.event import Event
from asyncmon._events.ledger import Ledger
from asyncmon._events.matching import Patterns
from asyncmon._runtime import lifecycle
from asyncmon._runtime.beacon import Beacon
from asyncmon._runtime.callables import member
from asyncmon._runtime.complaints import complain_at_exit
from asyncmon._runtime.loops import Task

# Lit when a flush is answered or a handler ends. Both are rare, so one beacon serves all.
progress = Beacon()


class Flush:
    """A request to a target. `succeeded` is None until it is answered."""

    def __init__(self, succeeded: bool | None = None, due: int = 0) -> None:
        self.succeeded = succeeded
        self.due = due  # the count of taken events that covers all that came before it


class Call:
    """A queued handler's call. Events logged in it find it in their context."""

    def __init__(self) -> None:
        self.depth = 0  # of the chain of calls that led to it
        self.ended_ns: int | None = None
        self.is_flushing = False


current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar(
    "asyncmon_call", default=None
)


def inside_handler() -> bool:
    call = current_call.get()
    return local.turn.busy or (call is not None and call.ended_ns is None)


class Target:
    """A place on a route. As it stands, one with no handler to wait for."""

    call: Call | None = None
    is_retired = False  # unregistering it has run to its end
    handler: Any = None

    def __init__(self, patterns: Patterns, ledger: Ledger) -> None:
        self.patterns = patterns
        self.ledger = ledger
        self.accepting = True
        self._inherited = False
        self._warned_late = False

    def accept(self, event: Event) -> None:
        """Take one event. It never waits, and never raises because of a handler."""
        raise NotImplementedError

    def request_flush(self, blocking: bool) -> Flush:
        """Ask for what came so far to be written. `blocking`: the caller's thread will wait."""
        return Flush(succeeded=True)

    def stop(self) -> None:
        """Accept no more, and begin to finish. It does not wait."""
        self.accepting = False

    def is_idle(self) -> bool:
        """After `stop`: whether nothing is left that this thread could wait for."""
        return True

    def abandon(self, why: str | None) -> None:
        """After `stop`: give up on whatever is not yet delivered."""

    def consumer(self) -> Task | None:
        """The task that makes room in its mailbox, or True for a thread."""
        return None

    def after_fork(self) -> None:
        """Forget what belongs to the parent."""
        self._inherited = True
        self.ledger.reset()

    def _refuse(self) -> None:
        if lifecycle.exited and not self._warned_late:
            self._warned_late = True
            complain_at_exit(f"{self.ledger.owner} missed events logged after the shutdown")

    def _hook(self, name: str) -> Any:
        # In a forked child that never used it, the handler's buffers and files are the parent's.
        if self._inherited and not self.ledger.accepted.value:
            return None
        hook = member(self.handler, name)
        return hook if callable(hook) else None

    def _run_hook(self, name: str) -> bool:
        """Call the handler's `flush` or `close`, if it has one. False if that fails."""
        try:
            if hook := self._hook(name):
                refuse_coroutine(hook())
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.ledger.fail(0, error, name)
            return False
        return True


def refuse_coroutine(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{result.__qualname__} is async, and no task is there to await it; make the handler "
            "an `async def`, without threaded=True, and register it with `async with`"
        )
