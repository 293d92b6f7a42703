"""Registering a handler: choosing its way of delivery, and ending it."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, Self

from asyncmon._events.delivery.accounting import DeliveryCounts, HandlerStatistics
from asyncmon._events.delivery.inline import InlineTarget
from asyncmon._events.delivery.mailbox import Overflow, check_mailbox
from asyncmon._events.delivery.target import Target, inside_handler, stopping
from asyncmon._events.delivery.tasks import TaskTarget
from asyncmon._events.delivery.threaded import ThreadTarget
from asyncmon._events.draining import DRAIN_TIMEOUT, GRACE, aflush, stop_tasks
from asyncmon._events.event import Event
from asyncmon._events.matching import UNLESS_OWN, Match, Patterns
from asyncmon._events.router import Router
from asyncmon._runtime.callables import is_async, member, name_of
from asyncmon._runtime.checks import brief
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.late import anyio
from asyncmon._runtime.loops import require_loop
from asyncmon._runtime.warn import until_warned, wait_for_warnings, warn


class BatchHandler(Protocol):
    def handle_batch(self, events: list[Event], /) -> object: ...


Handler = Callable[[Event], object] | BatchHandler

_SINK_MEMBERS = ("handle_batch", "flush", "close", "threaded")


class EventHandlerHandle:
    """A registered handler. Leaving it as a context manager drains and unregisters it."""

    __module__ = "asyncmon"

    def __init__(
        self,
        router: Router,
        handler: Handler,
        match: Match,
        exclude: Match,
        threaded: bool | None,
        capacity: int,
        overflow: Overflow,
    ) -> None:
        check_mailbox(capacity, overflow)
        runs_as_task = is_async(_function_of(handler))
        threaded = _is_threaded(handler, threaded)
        if threaded and runs_as_task:
            raise ValueError(f"{name_of(handler)} is async and runs as a task; drop threaded=True")
        patterns = Patterns(_match_of(handler, match), exclude)
        counts = DeliveryCounts(f"handler {name_of(handler)}", router.losses)

        self._router = router
        self._new_task_target = functools.partial(
            TaskTarget, handler, patterns, counts, capacity, overflow
        )
        self._promoted: dict[None, TaskTarget] = {}  # a dict, for its atomic `setdefault`
        self._target: Target
        if runs_as_task:
            self._target = self._new_task_target()
        elif threaded:
            self._target = ThreadTarget(handler, patterns, counts, capacity, overflow)
            self._target.start()
        else:
            self._target = InlineTarget(handler, patterns, counts, self._turn_async)
        if _is_sink(self._target):
            for listener in router.on_new_sink:
                listener(self._target)
        router.add(self._target)

    def statistics(self) -> HandlerStatistics:
        """What became of the events that it accepted, in this process."""
        return self._target.counts.statistics()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        unregister(self._router, self._target)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if inside_handler():
            self.__exit__()
            return
        target = self._target
        loop = require_loop()
        deadline = Deadline(DRAIN_TIMEOUT)
        with anyio.CancelScope(shield=True), self._router.standing_in():
            try:
                if _is_sink(target):
                    self._router.close_windows(heard_by=target)
                    await self._router.dispatcher.until_done(deadline.left)
                await self._router.device_reader.until_done(deadline.left)
                if isinstance(target, TaskTarget):
                    target.is_draining = True
                    await aflush(self._router, deadline, only=target)
                _stop(self._router, target)
                await stopping.until(target.is_idle, deadline.left)
                if isinstance(target, TaskTarget):
                    await stop_tasks([target], loop, deadline)
            finally:
                _stop(self._router, target)
                is_behind = not target.is_idle() or target.counts.statistics().pending > 0
                _retire(target, is_behind)
                _report(target, is_behind)
            await until_warned(deadline)

    def __repr__(self) -> str:
        return f"<EventHandlerHandle of {self._target.counts.owner}>"

    def _turn_async(self, started: Coroutine[Any, Any, object]) -> None:
        """A plain callable, such as a lambda, returned a coroutine: it is async from now on."""
        target = self._promoted.setdefault(None, self._new_task_target())
        target.adopt(started)
        if self._target.accepting:
            self._target = target
            self._router.add(target)
        else:
            started.close()
            target.abandon(None)


def unregister(router: Router, target: Target) -> None:
    """Let a target catch up, stop it, and tell of what it has missed."""
    if target.is_retired:
        return
    if inside_handler():  # which must not wait, as it may be this very one
        _stop(router, target)
        _retire(target, is_behind=False)
        target.counts.report_totals()
        return
    deadline = Deadline(DRAIN_TIMEOUT)
    try:
        if _is_sink(target) and not isinstance(target, TaskTarget):  # that could not take them
            router.close_windows(heard_by=target)
            router.dispatcher.wait(deadline.left)
        router.device_reader.wait(deadline.left)  # closed windows may still wait for their device
    finally:
        _stop(router, target)
    is_behind = not stopping.wait(target.is_idle, deadline.left)
    _retire(target, is_behind)
    if is_behind:
        stopping.wait(target.is_idle, GRACE)
    _report(target, is_behind)
    wait_for_warnings()


def _function_of(handler: Handler) -> object:
    """What is called with its events."""
    function = member(handler, "handle_batch") or handler
    if not callable(function) or isinstance(handler, type):
        raise TypeError(
            f"a handler is a function of one event, or an object with __call__ or "
            f"handle_batch, not {brief(handler)}"
        )
    return function


def _is_threaded(handler: Handler, threaded: bool | None) -> bool:
    """As the caller says, or else as the handler does."""
    if threaded is None:
        return member(handler, "threaded") is True
    if not isinstance(threaded, bool):
        raise TypeError(f"threaded must be True, False or None, not {brief(threaded)}")
    return threaded


def _match_of(handler: Handler, match: Match) -> Match:
    """The caller's globs, or else the handler's own."""
    if match is UNLESS_OWN:
        own = member(handler, "match")
        if isinstance(own, str | list | tuple):
            return own
    return match


def _is_sink(target: Target) -> bool:
    """Whether it keeps a record, which would be incomplete without the open windows."""
    members = [member(target.handler, name) for name in _SINK_MEMBERS]
    return target.accepting and any(found is not None for found in members)


def _stop(router: Router, target: Target) -> None:
    router.losses.announce()
    router.remove(target)
    target.stop()


def _retire(target: Target, is_behind: bool) -> None:
    target.is_retired = True
    if is_behind:  # a warning now would lack the events of its current call
        target.counts.hold_back_drops()
    target.abandon("it was unregistered before it had caught up")


def _report(target: Target, was_behind: bool) -> None:
    counts = target.counts
    totals = counts.statistics()
    if was_behind and totals.delivered < totals.accepted:
        counts.report_unhandled()
    elif was_behind and not target.is_idle():
        warn(f"{counts.owner} was unregistered while its flush() or close() had not returned")
    else:
        counts.report_totals()
