"""Middleware for FastAPI, Starlette and any other ASGI app."""

import contextlib
import os
import sys
from collections.abc import AsyncIterator
from datetime import timedelta
from functools import partial

import anyio

import asyncmon
from asyncmon import Bus, Timer
from asyncmon._bus import core_of, resolve_bus
from asyncmon.integrations.asgi._lifespan import ENDS, STARTED, STOPPING, Lifespan
from asyncmon.integrations.asgi._routes import Templates
from asyncmon.integrations.asgi._scrape import ScrapeEndpoint
from asyncmon.integrations.asgi._types import App, Message, Receive, Scope, Send, path_below
from asyncmon.sinks import PrometheusCollector

__all__ = ["AsyncmonMiddleware"]

_METHODS = frozenset(
    {"CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "QUERY", "TRACE"}
)
_BODY = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})
_CLIENT_LEFT = 499  # nginx's status for a request that was given up before it had an answer
_UNWIND_TIMEOUT = 1.0  # seconds, for the requests that the server cancels as it stops


class AsyncmonMiddleware:
    """Times each HTTP request as `http/request`, by `method`, `route` and `status`.

    Add it with `app.add_middleware(AsyncmonMiddleware)`, or wrap any ASGI app in it. For the app's
    lifespan it hosts async handlers and runs the watchdog, and at shutdown it writes the last
    windows. Websockets pass through.

    `metrics_path`, such as "/metrics", is where it answers Prometheus. With `shared_dir`, a folder
    for this service alone, that answer covers all the workers. Both need the `prometheus` extra.
    `stall_after` and `blocked_after` are the watchdog's limits; None turns that report off.
    A bad argument raises `TypeError` or `ValueError`.
    """

    def __init__(
        self,
        app: App,
        *,
        metrics_path: str | None = None,
        shared_dir: str | os.PathLike[str] | None = None,
        stall_after: timedelta | float | None = 60.0,
        blocked_after: timedelta | float | None = 0.5,
        bus: Bus | None = None,
    ) -> None:
        if not callable(app):
            raise TypeError(f"app must be an ASGI app, such as FastAPI(), not {app!r}")
        is_path = isinstance(metrics_path, str) and metrics_path.startswith("/")
        if metrics_path is not None and not is_path:
            raise ValueError(
                f"metrics_path={metrics_path!r} is no path; use one such as '/metrics'"
            )
        self.app = app
        self._new_watchdog = partial(asyncmon.watchdog, stall_after, blocked_after, bus=bus)
        self._new_watchdog()  # which checks those three arguments now
        self._bus = resolve_bus(bus)
        # In the scope, so that a mounted app's own middleware does not count the request again.
        self._mark = f"asyncmon.timed.{id(self._bus)}"
        self._templates = Templates()
        self._active = 0  # requests that the app has not returned from
        self._metrics_path = metrics_path
        self._collector: PrometheusCollector | None = None
        if metrics_path is not None or shared_dir is not None:
            self._collector = PrometheusCollector(bus=bus, shared_dir=shared_dir)
            self._scrapes = ScrapeEndpoint(self._collector)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._serve_lifespan(scope, receive, send)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if self._metrics_path and self._is_scrape(scope):
            return await self._scrapes.answer(scope, send)
        if self._mark in scope:
            return await self.app(scope, receive, send)

        method = scope["method"] if scope["method"] in _METHODS else "other"
        timer = self._bus.timer("http/request", labels={"method": method}).start()
        request = _Request(scope, receive, send, timer, self._templates)
        scope[self._mark] = True
        self._active += 1
        try:
            await self.app(scope, request.receive, request.send)
        except BaseException as error:
            request.cut_short(error)
            raise
        else:
            request.cut_short(None)
        finally:
            self._active -= 1
            scope.pop(self._mark, None)
        return None

    def _is_scrape(self, scope: Scope) -> bool:
        path = path_below(scope.get("root_path"), scope)
        return path == self._metrics_path and scope["method"] in ("GET", "HEAD")

    async def _serve_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def before(message: str) -> None:
            if message == STARTED:  # no sooner, as loading a model may well block the loop
                serving.enter_context(self._new_watchdog())
            elif message == STOPPING:
                # Close the windows while the sinks of the app's own lifespan are still there.
                await self._let_requests_unwind()
                await serving.aclose()
            elif message in ENDS:
                await serving.aclose()
                await last_writes.aclose()

        async with (
            contextlib.AsyncExitStack() as last_writes,
            contextlib.AsyncExitStack() as serving,
        ):
            last_writes.push_async_callback(self._write_the_rest)
            await serving.enter_async_context(self._running())
            await Lifespan(receive, send, before).run(self.app, scope)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        """Host the async handlers. Leaving it closes the windows and drains the handlers."""
        async with self._bus.running():
            try:
                yield
            finally:
                # `running()` leaves that to an outer one, which never ends after SIGTERM.
                core_of(self._bus).close_windows()

    async def _write_the_rest(self) -> None:
        """Write what the app's shutdown recorded. uvicorn then dies of SIGTERM, with no atexit."""
        with anyio.CancelScope(shield=True):
            async with self._running():
                pass
            if self._collector is not None:
                limiter = anyio.CapacityLimiter(1)  # stuck routes may hold every shared token
                await anyio.to_thread.run_sync(self._collector.flush, limiter=limiter)

    async def _let_requests_unwind(self) -> None:
        with anyio.move_on_after(_UNWIND_TIMEOUT):
            while self._active:
                await anyio.sleep(0.01)


class _Request:
    """Follows one request's messages, and stops its timer once: at the last byte, or at its end."""

    __slots__ = ("_has_left", "_receive", "_scope", "_send", "_status", "_templates", "_timer")

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, timer: Timer, templates: Templates
    ) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._templates = templates
        self._timer: Timer | None = timer  # until it is stopped
        self._status: int | None = None  # as the client got it
        self._has_left = False  # whether the client has
        # A label becomes text when it is read. So a stall report and `in_flight` name the route,
        # which the app finds only after this.
        timer.labels["route"] = self

    def __str__(self) -> str:
        return self._templates.of(self._scope)

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._has_left = True
        return message

    async def send(self, message: Message) -> None:
        kind = message["type"]
        try:
            await self._send(message)
        except OSError:  # how a server tells of a closed connection, from ASGI 2.4 on
            self._has_left = True
            raise
        if kind == "http.response.start" and not self._has_left:
            self._status = message["status"]
        elif kind in _BODY and not message.get("more_body"):
            # Starlette sends its error page from an `except` block, and raises only afterwards.
            error = sys.exception() if self._status == 500 else None
            self._stop(self._status, error)

    def cut_short(self, error: BaseException | None) -> None:
        """The app is done. If it has sent no last byte, the client left or the app failed."""
        if self._has_left:
            self._stop(self._status, None)
        elif error is None or isinstance(error, Exception):
            self._stop(500, error)
        else:
            self._stop(self._status, error)  # cancelled, as some servers do when the client leaves

    def _stop(self, status: int | None, error: BaseException | None) -> None:
        timer = self._timer
        if timer is None:
            return
        self._timer = None
        try:
            timer.labels.update(route=str(self), status=status or _CLIENT_LEFT)
        finally:
            timer.__exit__(None if error is None else type(error), error)
