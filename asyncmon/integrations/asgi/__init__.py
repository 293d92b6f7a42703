"""Middleware for FastAPI, Starlette and any other ASGI app."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from datetime import timedelta
from functools import partial

import anyio

import asyncmon
from asyncmon import Bus
from asyncmon._bus import core_of, default_bus, resolve_bus
from asyncmon._runtime.checks import check_duration
from asyncmon.integrations.asgi._labels import UsersLabels
from asyncmon.integrations.asgi._lifespan import ENDS, STARTED, STOPPING, Lifespan
from asyncmon.integrations.asgi._routes import Routes
from asyncmon.integrations.asgi._scrape import ScrapeEndpoint
from asyncmon.integrations.asgi._timing import Timing, take_over_from_command
from asyncmon.integrations.asgi._types import App, Receive, Scope, Send, path_below

__all__ = ["AsyncmonMiddleware"]

_UNWIND_TIMEOUT = 1.0  # seconds, for the requests that the server cancels as it stops


class AsyncmonMiddleware:
    """Times each HTTP request as `http/request`, by `method`, `route` and `status`.

    Add it with `app.add_middleware(AsyncmonMiddleware)`, or wrap any ASGI app in it. For the app's
    lifespan it hosts async handlers and runs the watchdog, and at shutdown it writes the last
    windows. Websockets pass through.

    Of the requests that take over `slow_after`, the slowest of each route are logged as
    `asyncmon.request.slow`, with their timers and the lines where they waited. `exclude` is globs
    of routes not to time. `labels(scope)` gives further labels, as a request ends.

    `metrics_path`, such as "/metrics", is where it answers Prometheus, for all the workers of a
    uvicorn, gunicorn, Hypercorn or Granian server. Other processes can share a `shared_dir`. Both
    need the `prometheus` extra. `stall_after` and `blocked_after` are the watchdog's limits. None
    turns a report off. A bad argument raises `TypeError` or `ValueError`.
    """

    def __init__(
        self,
        app: App,
        *,
        metrics_path: str | None = None,
        shared_dir: str | os.PathLike[str] | None = None,
        slow_after: timedelta | float | None = 1.0,
        exclude: str | Iterable[str] = (),
        labels: Callable[[Scope], Mapping[str, object] | None] | None = None,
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
        slow_ns = None if slow_after is None else check_duration(slow_after, "slow_after")
        users_labels = None if labels is None else UsersLabels(labels)
        self._timing = Timing(self._bus, slow_ns, Routes(exclude), users_labels)
        self._metrics_path = metrics_path
        self._scrapes: ScrapeEndpoint | None = None
        if metrics_path is not None or shared_dir is not None:
            self._scrapes = ScrapeEndpoint(self._bus, shared_dir)
        # In the scope, so that a mounted app's own middleware does not count the request again.
        self._mark = f"asyncmon.timed.{id(self._bus)}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._scrapes is not None:
            self._scrapes.join_workers()
        if scope["type"] == "lifespan":
            return await self._serve_lifespan(scope, receive, send)
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if self._bus is default_bus:
            take_over_from_command(scope)
        may_be_scrape = self._metrics_path and scope.get("path", "").endswith(self._metrics_path)
        if may_be_scrape and self._scrapes is not None and self._is_scrape(scope):
            return await self._scrapes.answer(scope, send)
        if self._mark in scope:
            return await self.app(scope, receive, send)
        scope[self._mark] = True
        try:
            return await self._timing.serve(self.app, scope, receive, send)
        finally:
            scope.pop(self._mark, None)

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
            if self._scrapes is not None:
                await self._scrapes.flush()

    async def _let_requests_unwind(self) -> None:
        with anyio.move_on_after(_UNWIND_TIMEOUT):
            while self._timing.active:
                await anyio.sleep(0.01)
