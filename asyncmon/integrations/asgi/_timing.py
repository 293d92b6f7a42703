"""Timing the HTTP requests of an ASGI app, and explaining the slow ones."""

from collections.abc import Awaitable
from contextvars import ContextVar

from asyncmon._bus import Bus, core_of, default_bus
from asyncmon._events.names import REQUEST_TIMER
from asyncmon._runtime.frames import without_our_frames
from asyncmon.integrations.asgi import _starlette
from asyncmon.integrations.asgi._labels import UsersLabels
from asyncmon.integrations.asgi._looks import looks
from asyncmon.integrations.asgi._request import Request, being_served, unanswered
from asyncmon.integrations.asgi._routes import Routes
from asyncmon.integrations.asgi._slowest import slowest_of
from asyncmon.integrations.asgi._trail import gap_for
from asyncmon.integrations.asgi._types import App, Receive, Scope, Send

_METHODS = frozenset(
    {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
)

# The id of the scope that `asyncmon run` times. A middleware may pass on a copy of that scope.
_commands_scope: ContextVar[int] = ContextVar("asyncmon_scope", default=0)


class Timing:
    """`slow_ns` is None for no reports of slow requests."""

    def __init__(
        self, bus: Bus, slow_ns: int | None, routes: Routes, labels: UsersLabels | None
    ) -> None:
        self._bus = bus
        self._core = core_of(bus)
        self._slow_ns = slow_ns
        needs_looks = slow_ns is not None or routes.has_exclusions
        self._gap_ns = gap_for(slow_ns) if needs_looks else None
        self._routes = routes
        self._labels = labels
        self.active = 0
        """Requests that the app has not returned from."""
        _starlette.tap()

    async def serve(self, app: App, scope: Scope, receive: Receive, send: Send) -> None:
        """For a scope of the type "http"."""
        key = id(scope)
        request = self._begin(scope, receive, send)
        around = being_served.get(key, ())
        being_served[key] = (*around, request)
        self.active += 1
        try:
            await app(scope, request.receive, request.send)
        except BaseException as error:
            request.note_return(error)
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise
        else:
            if not request.has_ended:
                request.note_return(None)
        finally:
            self.active -= 1
            if around:
                being_served[key] = around
            else:
                being_served.pop(key, None)

    def _begin(self, scope: Scope, receive: Receive, send: Send) -> Request:
        core = self._core
        for failed in unanswered.get(id(scope), ()):  # a middleware further out tries again
            failed.give_up()
        if not core.nests_timers():
            core.watch_blocks(Timing, "nesting")  # for good, as there may be no lifespan
        method = scope["method"] if scope["method"] in _METHODS else "other"
        timer = self._bus.timer(REQUEST_TIMER, labels={"method": method})
        request = Request(scope, receive, send, core, timer, self._routes, self._finish)
        if self._gap_ns is not None:
            looks.add(request, self._gap_ns)
        return request

    def _finish(self, request: Request, status: int | None, error: BaseException | None) -> None:
        looks.requests.remove(request)
        timer = request.timer
        if status is None:
            timer.cancel()
            timer.__exit__()
            return
        labels = request.labels
        labels["status"] = str(status)
        if self._labels is not None:
            labels |= self._labels.of(request.scope, labels)
        timer.__exit__(None if error is None else type(error), error)
        if self._slow_ns is not None and timer.elapsed * 1e9 > self._slow_ns:
            slowest_of(self._core).add(request, self._slow_ns)


def timed_for_command(app: App, slow_ns: int | None) -> App:
    """For `asyncmon run`. It leaves the lifespan alone, as the run has its own watchdog and end."""
    timing = Timing(default_bus, slow_ns, Routes(), None)

    def timed(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return app(scope, receive, send)
        _commands_scope.set(id(scope))
        return timing.serve(app, scope, receive, send)

    return timed


def take_over_from_command(scope: Scope) -> None:
    """The program's own middleware has this request, and times it with its own options."""
    requests = being_served.get(_commands_scope.get())
    if requests and requests[0].scope["path"] == scope["path"]:  # or the app has made its own
        requests[0].drop()
