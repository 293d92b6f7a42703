"""The bus: events and metrics behind one object."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from typing import Any, SupportsFloat, TypeVar

from asyncmon._core import Core
from asyncmon._events import draining
from asyncmon._events.delivery.backpressure import wait_for_room
from asyncmon._events.delivery.dispatch import Accept, dispatch
from asyncmon._events.delivery.mailbox import DEFAULT_CAPACITY, Overflow
from asyncmon._events.event import Event
from asyncmon._events.handle import EventHandlerHandle, Handler
from asyncmon._events.matching import UNLESS_OWN, Match, Patterns
from asyncmon._events.subscription import Subscription
from asyncmon._events.values import MAX_FIELDS, MAX_TEXT, SCALARS
from asyncmon._metrics import registry
from asyncmon._metrics.collecting import collect
from asyncmon._metrics.instruments.counter import Counter, find_counter
from asyncmon._metrics.instruments.gauge import Gauge, find_gauge
from asyncmon._metrics.instruments.handle import handle_of
from asyncmon._metrics.instruments.stat import Stat
from asyncmon._metrics.mappings import numbers_in
from asyncmon._metrics.registry import BAD_KEY
from asyncmon._metrics.series.info import (
    MergeRule,
    SeriesInfo,
    WindowSize,
    check_unit,
    check_window,
)
from asyncmon._metrics.series.labels import Labels, label_key
from asyncmon._metrics.series.totals import Series
from asyncmon._metrics.timers.timed import timed_iterable
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime import clock
from asyncmon._runtime.backlog import local
from asyncmon._runtime.checks import DefaultText, brief, check_name, check_step, check_timeout
from asyncmon._runtime.clock import Deadline
from asyncmon._runtime.untraced import untraced
from asyncmon._summary.aggregation import Aggregation, check_aggregations

Items = TypeVar("Items")

_unchecked_event = Event._unchecked  # `emit` would spend 3% of its time on looking it up

_SUM: Any = DefaultText("sum")  # unlike a "sum" that is passed, it gives way to an earlier rule


class Bus:
    """Handlers and stats of its own. The module's functions are the default bus's methods."""

    __module__ = "asyncmon"

    def __init__(self) -> None:
        self.__setstate__(registry.Registry())

    def __getstate__(self) -> registry.Registry:
        return self._registry

    def __setstate__(self, stats: registry.Registry) -> None:
        self._registry = stats
        self._router = stats.router
        self._windows = stats.windows
        self._cells = stats.known_cells
        self._timers = stats.known_timers

    @untraced
    def emit(self, name: str, /, **data: object) -> None:
        """Log an event. It never waits, and never raises because of a handler or a value."""
        # This is the hottest path of the library, and a Python call is a good part of its cost.
        # So it is written out, and must stay equal in effect to:
        #
        #     if route := router.routes[check_name(name)]:
        #         dispatch(route, router.users_event(name, data))
        #
        # The short cut is for the usual case: all values are plain, so `capture` would only copy
        # them, and the thread is in no handler, so `dispatch` would deliver at once.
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
            if kind is float or kind is int or (kind is str and len(value) <= MAX_TEXT):
                continue
            if kind not in SCALARS or "exc_info" in data:
                break
        else:  # all values are plain
            backlog = local.backlog
            if not (backlog.busy or router.is_secret or len(data) > MAX_FIELDS):
                origin = copy_context() or None  # an empty one is only work for the collector
                event = _unchecked_event(
                    name, data, clock.wall.time_ns(), router.steps.latest, origin
                )
                try:  # before the flag is set: see `_runtime/backlog.py` on Ctrl-C
                    backlog.busy = True
                    for target in route:
                        target.accept(event)
                finally:
                    backlog.busy = False
                if backlog.events or backlog.later:  # what the handlers have logged
                    backlog.run()
                return
        dispatch(route, router.users_event(name, data))

    async def aemit(self, name: str, /, **data: object) -> None:
        """`emit`, but wait for room in each full mailbox that another task or thread empties."""
        event = self._router.users_event(check_name(name), data)
        waited_for = await wait_for_room(self._router.routes[name])
        awaited: dict[object, Accept] = {target: target.accept_awaited for target in waited_for}
        if route := self._router.routes[name]:  # which may have changed during the wait
            accepts = [awaited.get(target, target.accept) for target in route]
            dispatch(route, event, accepts)

    @untraced
    def log_event(self, event: Event) -> None:
        """Log an `Event`. Inline handlers get that object, and the others a copy of it."""
        if not isinstance(event, Event):
            raise TypeError(f"log_event takes an Event, not {brief(event)}; or use emit(name, ...)")
        check_name(event.name)
        router = self._router
        # Inside a handler it has to wait, and may be the event that others are yet to see.
        if local.backlog.busy or router.is_secret:
            event = event._snapshot(to_log=True)
        event._stamp(router.steps.latest, router.is_secret)
        if route := router.routes[event._topic()]:
            dispatch(route, event, [target.accept_reusable for target in route])

    def register_event_handler(
        self,
        callback: Handler,
        *,
        match: Match = UNLESS_OWN,
        exclude: Match = (),
        threaded: bool | None = None,
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "drop_oldest",
    ) -> EventHandlerHandle:
        """Call `callback` with each event that a glob in `match` names, and none in `exclude`.

        A plain callable runs inline, or on a thread of its own if `threaded`. An async one runs
        as a task inside `running()`. For those two, up to `capacity` events wait their turn.
        """
        return EventHandlerHandle(
            self._router, callback, match, exclude, threaded, capacity, overflow
        )

    def unregister_event_handler(self, handler: EventHandlerHandle) -> None:
        """Stop a handler; no call starts afterwards. A threaded one gets 5 s to catch up first."""
        if not isinstance(handler, EventHandlerHandle):
            raise TypeError(
                f"pass the handle that register_event_handler returned, not {brief(handler)}"
            )
        handler.__exit__()

    def subscribe(
        self,
        match: Match = "*",
        *,
        exclude: Match = (),
        capacity: int = DEFAULT_CAPACITY,
        overflow: Overflow = "drop_oldest",
    ) -> Subscription:
        """Receive events in a task: `async with subscribe() as events`, then `async for`."""
        return Subscription(self._router, Patterns(match, exclude), capacity, overflow)

    def running(self, drain_timeout: float | None = 5.0) -> AbstractAsyncContextManager[None]:
        """Host async handlers on this loop. Leaving drains; the last to leave closes windows."""
        timeout = check_timeout(drain_timeout, "drain_timeout")
        return draining.Running(self._router, timeout)

    def flush(self, timeout: float | None = 5.0) -> bool:
        """Wait until what was logged so far is handled and written.

        False if the time runs out, or if a threaded or async handler has raised `OSError` since
        the last flush, as on a full disk.
        """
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
        try:
            cell = self._cells.get(name if labels is None else (name, *labels.items()))
        except BAD_KEY:
            cell = None
        if cell is None:
            cell = self._registry.cell(name, labels)
        cell.add(value, weight)

    @untraced
    def record_many(
        self, values: Mapping[Any, Any], *, labels: Labels | None = None, step: int | None = None
    ) -> None:
        """`record` each number in a dict, and with `step` then end that step.

        Nested keys join with "/". What is not a number is skipped, with one warning for each key.
        A key that cannot be a stat's name raises `ValueError`, once the others are recorded.
        """
        if not isinstance(values, Mapping):
            raise TypeError(f"values must be a dict such as {{'loss': 0.5}}, not {brief(values)}")
        if step is not None:
            step = check_step(step)
        label_key(labels)  # bad labels raise before anything is recorded
        refused = None
        for name, value in numbers_in(values):
            try:
                self._registry.cell(name, labels, scalar=True).add(value)
            except ValueError as error:
                refused = refused or error
        if step is not None:
            self._windows.step_marks.note_names(values)
            self.step(step)
        if refused:
            raise refused

    @untraced
    def timer(self, name: str, *, labels: Labels | None = None) -> Timer:
        """Time a block or a function, in seconds, into the stat of this name and labels."""
        try:
            series = self._timers.get(name if labels is None else (name, *labels.items()))
        except BAD_KEY:
            series = None
        return Timer(series or self._registry.timer_series(name, labels))

    def timed(self, name: str, iterable: Items, *, labels: Labels | None = None) -> Items:
        """Yield the items of a sync or async iterable, and time each wait for one.

        The result keeps `len()`, and can be iterated again if `iterable` can.
        """
        wrapped: Items = timed_iterable(iterable, self._registry.timer_series(name, labels))
        return wrapped

    @untraced
    def counter(
        self, name: str, *, labels: Labels | None = None, unit: str | None = None
    ) -> Counter:
        """The counter of this name and labels. Raises `ValueError` if the name has another kind."""
        return find_counter(self._registry, name, labels, unit)

    @untraced
    def gauge(
        self,
        name: str,
        read: Callable[[], SupportsFloat] | None = None,
        *,
        labels: Labels | None = None,
        unit: str | None = None,
        merge: MergeRule = _SUM,
    ) -> Gauge:
        """The gauge of this name and labels. Raises `ValueError` if the name has another kind.

        `read` is called for its value on a background thread, ten times a second and at each
        `collect()`, until `close()`. `merge` joins the values of live processes: "sum", "mean",
        "min" or "max".
        """
        declared_merge = None if merge is _SUM else merge
        return find_gauge(self._registry, name, read, labels, unit, declared_merge)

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
        name = check_name(name)
        declared = None if aggregations is None else check_aggregations(aggregations)
        length = None if window_size is None else check_window(window_size)
        wanted = SeriesInfo(
            name, declared_aggregations=declared, window_size=length, unit=check_unit(unit)
        )
        key = label_key(labels)
        return handle_of(Stat, self._registry, self._registry.family(wanted), key)

    def configure(
        self, *, window_size: WindowSize | None = None, redact: Match | None = None
    ) -> None:
        """Change the settings that are given.

        `window_size` is the window of the series found by name that declare none; at first 10 s.
        `redact` has globs for keys, in any letter case and at any depth, whose values no handler
        sees in an event's data or context. It replaces the earlier globs, and adds to the secrets
        that are masked by default.
        """
        length = None if window_size is None else check_window(window_size)
        if redact is not None:
            self._router.redact(redact)
        if length is not None:
            self._windows.set_default_length(length)

    @untraced
    def step(self, n: int, *, match: Match = "*") -> None:
        """Step `n` is over: close the `"step"` windows of the stats whose names match."""
        step = n if type(n) is int else check_step(n)
        self._router.steps.note_programs_step()
        patterns = None if match == "*" else Patterns(match)
        self._windows.end_step(step, patterns)

    def collect(self) -> list[Series]:
        """Each series' samples so far, its open window included, and its timers in flight."""
        return collect(self._registry)


default_bus = Bus.__new__(Bus)
default_bus.__setstate__(registry.default)


def resolve_bus(bus: Bus | None) -> Bus:
    """The bus that a `bus=` argument means."""
    registry.registry_of(bus)  # it raises for what is no bus
    return default_bus if bus is None else bus


def core_of(bus: Bus | None) -> Core:
    """The library's own interface to the bus that a `bus=` argument means."""
    return Core(registry.registry_of(bus))
