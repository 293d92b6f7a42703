"""What every way of delivery has in common."""

import contextvars
import inspect
from collections.abc import Callable
from typing import Any

from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._runtime import greenlets, lifecycle
from asyncmon._runtime.backlog import Queue, local
from asyncmon._runtime.callables import member
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.wakeup import Wakeup
from asyncmon._runtime.warn import warn_on_stderr

MAX_CHAIN_DEPTH = 100  # events that each came from handling the one before
CHAIN_TOO_LONG = "handlers keep logging events in answer to their own; narrow their `match`"

# Notified when a handler that is being stopped gets on. That is rare, so one serves all.
stopping = Wakeup()
after_fork(Layer.EVENTS, stopping.waiters.clear)


class Flush:
    """A request to a target. `succeeded` is None until it is answered."""

    def __init__(self, succeeded: bool | None = None, due: int = 0) -> None:
        self.succeeded = succeeded
        self.due = due  # the number of events that had been accepted when it was made
        self.answered = Wakeup()

    def is_answered(self) -> bool:
        return self.succeeded is not None


class Call:
    """A queued handler's call. Whatever logs in it finds it in its context."""

    def __init__(self) -> None:
        self.depth = 0  # of the chain of calls that led to it
        self.is_running = True  # a task that it starts inherits its context, and may outlive it
        self.is_flushing = False


current_call: contextvars.ContextVar[Call | None] = contextvars.ContextVar(
    "asyncmon_call", default=None
)


def inside_handler() -> bool:
    call = current_call.get()
    return local.backlog.busy or (call is not None and call.is_running)


class Target:
    """Base class of event receivers. By default, flushing succeeds at once."""

    call: Call | None = None  # the queued handler's call that is under way
    is_retired = False  # unregistering it has run to its end
    handler: Any = None
    _calls_host = True  # its handler may take the host's locks

    def __init__(self, patterns: Patterns, counts: DeliveryCounts) -> None:
        self.patterns = patterns
        self.counts = counts
        self.accepting = True
        self.is_inherited = False  # from the parent, by a fork
        self._warned_late = False
        greenlets.notice_host()

    def accept(self, event: Event, queue: Queue | None = None) -> None:
        """Take one event, and with it the head of `queue`. It never raises because of a handler."""
        raise NotImplementedError

    def accept_reusable(self, event: Event, queue: Queue) -> None:
        """`accept`, for an event that its maker may change and log again."""
        self.accept(event, queue)

    def request_flush(self, blocking: bool) -> Flush:
        """Ask for what came so far to be written. `blocking`: the caller's thread will wait."""
        return Flush(succeeded=True)

    def withdraw(self, flush: Flush) -> None:
        """Forget a request, so that a stuck handler does not collect them."""

    def stop(self) -> None:
        """Accept no more, and begin to finish. It does not wait."""
        self.accepting = False

    def is_idle(self) -> bool:
        """After `stop`: whether nothing is left that this thread could wait for."""
        return True

    def abandon(self, why: str | None) -> None:
        """After `stop`: give up on whatever is not yet delivered."""

    def after_fork(self) -> None:
        """Forget what belongs to the parent."""
        self.is_inherited = True
        self.counts.reset()

    def _refuse(self) -> None:
        if lifecycle.exited and not self._warned_late:
            self._warned_late = True
            warn_on_stderr(f"{self.counts.owner} missed events logged after the shutdown")

    def _hook(self, name: str) -> Any:
        # In a forked child that never used it, the handler's buffers and files are the parent's.
        if self.is_inherited and not self.counts.accepted.value:
            return None
        hook = member(self.handler, name)
        return hook if callable(hook) else None

    def _as_host(self, function: Callable[[], object]) -> object:
        if self._calls_host:
            return greenlets.call_host(function)
        return function()

    def _run_hook(self, name: str) -> bool:
        """Call the handler's `flush` or `close`, if it has one. False if that fails."""
        try:
            if hook := self._hook(name):
                refuse_coroutine(self._as_host(hook))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self.counts.fail_in(name, error)
            return False
        return True


def refuse_coroutine(result: object) -> None:
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            f"{result.__qualname__} is async, and no task is there to await it; make the handler "
            "an `async def`, without threaded=True, and register it with `async with`"
        )
