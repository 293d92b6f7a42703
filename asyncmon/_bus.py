"""The bus: events and metrics behind one object."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from typing import Any, SupportsFloat

from asyncmon._events import draining
from asyncmon._events.backpressure import wait_for_room
from asyncmon._events.dispatch import dispatch, local
from asyncmon._events.event import Emitted, Event
from asyncmon._events.handle import EventHandlerHandle, Handler
from asyncmon._events.mailbox import DEFAULT_CAPACITY, Overflow
from asyncmon._events.matching import UNLESS_OWN, Match, Patterns
from asyncmon._events.subscription import Subscription
from asyncmon._events.values import MAX_FIELDS, MAX_TEXT, SCALARS, capture
from asyncmon._metrics import registry
from asyncmon._metrics.aggregation import Aggregation, check_aggregations
from asyncmon._metrics.options import (
    Labels,
    Options,
    WindowSize,
    check_unit,
    check_window,
    label_key,
)
from asyncmon._metrics.stat import Stat, find
from asyncmon._metrics.timer import Timer
from asyncmon._metrics.totals import Series
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief, check_int, check_name, check_timeout
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.untraced import untraced


class Bus:
    """Handlers and stats of its own. The module's functions are the default bus's methods."""

    __module__ = "asyncmon"

    def __init__(self) -> None:
        self._attach(registry.Registry())

    def _attach(self, stats: registry.Registry) -> None:
        self._registry = stats
        self._router = stats.router
        self._unlabelled = stats.unlabelled

    def __reduce__(self) -> tuple[Any, ...]:
        return _bus_of, (self._registry,)

    @untraced
    def emit(self, name: str, /, **data: object) -> None:
        """Log an event. It never waits, and never raises because of a handler or a value."""
        router = self._router
        try:
            route = router.routes.known[name]
        except (KeyError, TypeError):
            route = router.routes[check_name(name)]
        if not route:
            return
        value: Any
        for value in data.values():
            kind = type(value)
            if kind is float or kind is int:
                continue
            if (len(value) > MAX_TEXT) if kind is str else (kind not in SCALARS):
                data = capture(data, name)
                break
        else:
            if len(data) > MAX_FIELDS:
                data = capture(data, name)
        event = Emitted()
        event.name = name
        event._data = data
        event._time_ns = clock.wall.time_ns()
        event._bus_step = router.step
        event._origin = copy_context()
        turn = local.turn
        if turn.busy or turn.backlog:
            dispatch(route, event)
            return
        try:  # what `dispatch` comes to in the usual case, without its queue
            turn.busy = True
            for target in route:
                target.accept(event)
        finally:
            turn.busy = False
        if turn.backlog:
            turn.catch_up()

    async def aemit(self, name: str, /, **data: object) -> None:
        """`emit`, but wait for room in each full mailbox that another task or thread empties."""
        event = self._router.own_event(check_name(name), capture(data, name))
        event._awaited = await wait_for_room(self._router.routes[name])
        self._router.publish(event)

    @untraced
    def log_event(self, event: Event) -> None:
        """Log an `Event`. Inline handlers get that object, and the others a copy of it."""
        if not isinstance(event, Event):
            raise TypeError(f"log_event takes an Event, not {brief(event)}; or use emit(name, ...)")
        check_name(event.name)
        if local.turn.busy:  # it waits its turn, and may be the event that others are yet to see
            is_new = event._restamp and event._origin is None
            event = event._snapshot()
            event._restamp = is_new
        event._stamp(self._router.step)
        self._router.publish(event)

    def register_event_handler(
        self,
        callback: Handler,
        *,
        match: Match = UNLESS_OWN,
        threaded: bool | None = None,
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "drop_oldest",
    ) -> EventHandlerHandle:
        """Call `callback` with each event whose name matches one of the globs in `match`.

        A plain callable runs inline, or on a thread of its own if `threaded`. An async one runs
        as a task inside `running()`. For those two, up to `capacity` events wait their turn.
        """
        return EventHandlerHandle(self._router, callback, match, threaded, capacity, overflow)

    def unregister_event_handler(self, handler: EventHandlerHandle) -> None:
        """Stop a handler; no call starts afterwards. A threaded one gets 5 s to catch up first."""
        if not isinstance(handler, EventHandlerHandle):
            raise TypeError(
                f"pass the handle that register_event_handler returned, not {brief(handler)}"
            )
        handler._unregister()

    def subscribe(
        self,
        match: Match = "*",
        *,
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "drop_oldest",
    ) -> Subscription:
        """Receive events in a task: `async with subscribe() as events`, then `async for`."""
        return Subscription(self._router, match, capacity, overflow)

    def running(self, drain_timeout: float | None = 5.0) -> AbstractAsyncContextManager[None]:
        """Host async handlers on this loop. Leaving drains; the last to leave closes windows."""
        timeout = check_timeout(drain_timeout, "drain_timeout")
        return draining.Running(self._router, timeout)

    def flush(self, timeout: float | None = 5.0) -> bool:
        """Wait until what was logged so far is handled and written. False if it is not."""
        return draining.flush(self._router, Deadline(check_timeout(timeout)))

    async def aflush(self, timeout: float | None = 5.0) -> bool:
        """`flush` for a task. It also runs async handlers that no `running()` hosts."""
        return await draining.aflush(self._router, Deadline(check_timeout(timeout)))

    @untraced
    def record(
        self,
        name: str,
        value: SupportsFloat,
        *,
        weight: SupportsFloat | None = None,
        labels: Labels | None = None,
    ) -> None:
        """Add a sample to the stat of this name and labels, which is made on first use."""
        stat = self._unlabelled.get(name) if labels is None and type(name) is str else None
        if stat is None:
            stat = self._find(name, labels)
        stat.add(value, weight)

    @untraced
    def timer(self, name: str, *, labels: Labels | None = None) -> Timer:
        """Time a block or a function, in seconds, into the stat of this name and labels."""
        stat = self._unlabelled.get(name) if labels is None and type(name) is str else None
        if stat is None:
            stat = self._find(name, labels)
        return stat.time()

    def _find(self, name: str, labels: Labels | None) -> Stat:
        return find(self._registry, check_name(name), label_key(labels))

    @untraced
    def get_stat(
        self,
        name: str,
        *,
        labels: Labels | None = None,
        aggregations: Iterable[Aggregation] | None = None,
        window_size: WindowSize | None = None,
        unit: str | None = None,
    ) -> Stat:
        """The stat that `record` and `timer` use. Options hold for the name, with any labels."""
        declared = Options(
            None if aggregations is None else check_aggregations(aggregations),
            None if window_size is None else check_window(window_size),
            check_unit(unit),
        )
        return find(self._registry, check_name(name), label_key(labels), declared)

    def configure(self, *, window_size: WindowSize) -> None:
        """Set the window of the stats found by name that declare none. At first it is 10 s."""
        self._registry.set_window_size(check_window(window_size))

    @untraced
    def step(self, n: int, *, match: Match = "*") -> None:
        """Step `n` is over: close the `"step"` windows of the stats whose names match."""
        step = n if type(n) is int else check_int(n, "the step", -(2**63))
        self._registry.end_step(step, None if match == "*" else Patterns(match))

    def collect(self) -> list[Series]:
        """Each series' samples so far, its open window included, and its timers in flight."""
        return self._registry.collect()


def _bus_of(stats: registry.Registry) -> Bus:
    bus = Bus.__new__(Bus)
    bus._attach(stats)
    return bus


default_bus = _bus_of(registry.default)


def resolve_bus(bus: Bus | None) -> Bus:
    """The bus that a `bus=` argument means."""
    registry.registry_of(bus)
    return default_bus if bus is None else bus
