"""The few slowest requests of each route and window, as events."""

import weakref
from contextvars import copy_context
from typing import Any

import msgspec

from asyncmon._core import Core
from asyncmon._events.event import Event
from asyncmon._events.names import SLOW_REQUEST
from asyncmon._probes.tasks import context_of
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.lock import DeferringLock
from asyncmon._runtime.periodic import Periodic
from asyncmon.integrations.asgi._request import Request
from asyncmon.integrations.asgi._trail import Trail

_FEW = 3
_MOST_ROUTES = 100  # in one window; further ones share a place
_WINDOW_WITH_STEPS = 10.0  # seconds

_lock = DeferringLock()
_by_bus: weakref.WeakKeyDictionary[object, "Slowest"] = weakref.WeakKeyDictionary()


class _OfRoute(msgspec.Struct):
    events: list[Event] = []  # the slowest first
    count: int = 0


class Slowest:
    """Those of one bus. It holds them for a window's length, or until the last windows close."""

    def __init__(self, core: Core) -> None:
        self._find_core = core.weak_ref()
        self._routes: dict[object, _OfRoute] = {}
        self._closing = Periodic(self._close, self._window, follows_clock=True)

    def add(self, request: Request, slow_ns: int) -> None:
        labels = request.timer.labels
        route: object = labels["method"], labels["route"]
        if route not in self._routes and len(self._routes) >= _MOST_ROUTES:
            route = None
        events = self._routes.get(route, _OfRoute()).events.copy()
        event = None
        if len(events) < _FEW or request.timer.elapsed > _duration_of(events[-1]):
            event = _event_of(request, slow_ns)
        _lock.run(self._add, route, event)
        self._closing.start()

    def take(self) -> list[Event]:
        taken: list[_OfRoute] = []
        _lock.read(lambda: taken.extend(self._take()))
        events = []
        for route in taken:
            for event in route.events[:1]:
                event.data["others"] = route.count - len(route.events)
            events += route.events
        return sorted(events, key=lambda event: event.time_ns)

    def _add(self, route: object, event: Event | None) -> None:
        of_route = self._routes.setdefault(route, _OfRoute())
        of_route.count += 1
        if event is not None:
            of_route.events = sorted([*of_route.events, event], key=_duration_of)[::-1][:_FEW]

    def _take(self) -> list[_OfRoute]:
        routes = self._routes
        self._routes = {}
        return list(routes.values())

    def _window(self) -> float | None:
        core = self._find_core()
        if core is None or not self._routes:
            return None
        length = core.window_of()
        return _WINDOW_WITH_STEPS if length == "step" else length / 1e9

    def _close(self) -> None:
        self._closing.stop()
        if (core := self._find_core()) is not None:
            core.publish_later(self.take())


def slowest_of(core: Core) -> Slowest:
    if (known := _by_bus.get(core.weak_key)) is None:
        known = _by_bus.setdefault(core.weak_key, Slowest(core))
        core.log_with_last_windows(known.take)
    return known


def _duration_of(event: Event) -> float:
    seconds: float = event.data["duration"]
    return seconds


def _event_of(request: Request, slow_ns: int) -> Event:
    trail = request.trail or Trail(0, 0)
    labels = dict(request.timer.labels)
    timers = sorted(request.timers.copy().values(), key=lambda totals: totals.path)
    data: dict[str, Any] = {name: labels.pop(name) for name in ("method", "route", "status")}
    data["duration"] = request.timer.elapsed
    data["lines"] = trail.lines(request.timer.elapsed)
    data["timers"] = [msgspec.structs.asdict(one) | {"path": list(one.path)} for one in timers]
    data |= {"looks": trail.looks, "slow_after": slow_ns / 1e9, "others": 0}
    if labels:
        data["labels"] = labels
    # Behind `@app.middleware("http")`, what the route has bound is in a task of its own.
    is_elsewhere = trail.task not in (None, request.task)
    context = context_of(trail.task) if is_elsewhere else copy_context()
    return request.core.own_event(SLOW_REQUEST, data, context)


def _forget_parents() -> None:
    for slowest in _by_bus.values():
        slowest.take()


after_fork(Layer.FEATURES, _forget_parents)
