"""The few slowest requests of each route and window, as events."""

import weakref
from contextvars import copy_context
from typing import Any, NamedTuple

import msgspec

from asyncmon._core import Core
from asyncmon._events.event import Event
from asyncmon._events.names import REQUEST_TIMER, SLOW_REQUEST
from asyncmon._metrics.series.samples import PathTotals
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


class _Merit(NamedTuple):
    """In a crowd, not all requests are followed. The report of one that was says more."""

    is_explained: bool
    seconds: float


class _OfRoute(msgspec.Struct):
    kept: list[tuple[_Merit, Event]] = []  # the slowest first, and then by their merit
    count: int = 0

    def wants(self, merit: _Merit) -> bool:
        kept = self.kept
        return len(kept) < _FEW or merit > kept[-1][0] or merit.seconds > kept[0][0].seconds

    def keep(self, merit: _Merit, event: Event) -> None:
        slowest, *others = sorted([*self.kept, (merit, event)], key=lambda one: -one[0].seconds)
        self.kept = [slowest, *sorted(others, key=lambda one: one[0], reverse=True)][:_FEW]


class Slowest:
    """Those of one bus. It holds them for a window's length, or until the last windows close."""

    def __init__(self, core: Core) -> None:
        self._find_core = core.weak_ref()
        self._routes: dict[object, _OfRoute] = {}
        self._closing = Periodic(self._close, self._window, follows_clock=True)

    def add(self, request: Request, slow_ns: int) -> None:
        labels = request.labels
        route: object = labels["method"], labels["route"]
        if route not in self._routes and len(self._routes) >= _MOST_ROUTES:
            route = None
        seconds = request.timer.elapsed
        merit = _Merit(request.trail is not None and request.trail.explains(seconds), seconds)
        event = None
        if self._routes.get(route, _OfRoute()).wants(merit):
            event = _event_of(request, slow_ns)
        _lock.run(self._add, route, merit, event)
        self._closing.start()

    def take(self) -> list[Event]:
        taken: list[_OfRoute] = []
        _lock.read(lambda: taken.extend(self._take()))
        events = []
        for route in taken:
            for _, event in route.kept[:1]:
                event.data["others"] = route.count - len(route.kept)
            events += [event for _, event in route.kept]
        return sorted(events, key=lambda event: event.time_ns)

    def _add(self, route: object, merit: _Merit, event: Event | None) -> None:
        of_route = self._routes.setdefault(route, _OfRoute())
        of_route.count += 1
        if event is not None:
            of_route.keep(merit, event)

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


def _event_of(request: Request, slow_ns: int) -> Event:
    trail = request.trail or Trail(0, 0, 0)
    labels = dict(request.labels)
    timers = [PathTotals((), 1, request.timer.elapsed, request.tree.self_time)]
    timers += sorted(request.tree.inside.copy().values(), key=lambda totals: totals.path)
    data: dict[str, Any] = {name: labels.pop(name) for name in ("method", "route")}
    data["status"] = int(labels.pop("status"))
    data["duration"] = request.timer.elapsed
    data["lines"] = trail.lines(request.timer.elapsed)
    data["timers"] = [
        msgspec.structs.asdict(totals) | {"path": [REQUEST_TIMER, *totals.path]}
        for totals in timers
    ]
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
