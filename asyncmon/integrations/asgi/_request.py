"""One HTTP request, from its arrival to its last byte."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from asyncmon._core import Core
from asyncmon._metrics.series.samples import Path, PathTotals
from asyncmon._metrics.timers.flights import give_owner
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime.loops import Loop, current_loop, current_task, loop_of
from asyncmon._runtime.native import get_ident
from asyncmon.integrations.asgi._routes import UNMATCHED, Routes
from asyncmon.integrations.asgi._trail import Trail
from asyncmon.integrations.asgi._types import Message, Receive, Scope, Send

REQUESTS = "asyncmon.requests"
"""The scope's key for its `Request` objects, one for each bus."""
UNANSWERED = "asyncmon.unanswered"
"""The scope's key for those that have raised, while something further out may answer for them."""

_BODY = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})
_CLIENT_LEFT = 499  # nginx's status for a request that was given up before it had an answer
_BEFORE_ROUTING = "(before routing)"
_MOST_PATHS = 100

OnEnd = Callable[["Request", int, BaseException | None], None]


class Request:
    """Follows its messages, and calls `on_end` once, with its status and its error."""

    def __init__(
        self,
        scope: Scope,
        receive: Receive,
        send: Send,
        core: Core,
        timer: Timer,
        routes: Routes,
        on_end: OnEnd,
    ) -> None:
        """It starts the timer."""
        self.core = core
        self.scope = scope
        self._receive = receive
        self._send = send
        self._routes = routes
        self._on_end = on_end
        self._route: str | None = None  # once it is final
        self._status: int | None = None  # as the client got it
        self._error: BaseException | None = None  # that the app has raised, before the last byte
        self._has_left = False  # whether the client has
        self._has_trailers = False
        self._is_cut_off = False  # its stream has failed, though a last byte may follow
        self.has_ended = False
        self.timers: dict[Path, PathTotals] = {}
        """Those inside it, by their paths from there."""
        self.self_time = 0.0
        self.trail: Trail | None = None
        self.task = current_task()
        self._trios_loop = None if hasattr(self.task, "get_loop") else current_loop()
        self._thread_id = get_ident()
        greenlet = sys.modules.get("greenlet")
        self.greenlet: Any = greenlet and greenlet.getcurrent()
        self.timer = timer.__enter__()
        self.labels = timer.labels
        self.labels["route"] = self
        self.method: str = self.labels["method"]
        self._depth = give_owner(timer, self)

    def __str__(self) -> str:
        """Its route. A label becomes text when it is read, so a stall's report has that too."""
        return self._route or self._routes.template_of(self.scope)

    @functools.cached_property
    def loop(self) -> Loop | None:
        """Few requests need it, and asyncio's can be found later."""
        is_asyncios = hasattr(self.task, "get_loop")
        return loop_of(self.task, self._thread_id) if is_asyncios else self._trios_loop

    def is_excluded(self) -> bool:
        return self._routes.excludes(str(self), self.scope)

    def drop_if_excluded(self) -> None:
        if self.is_excluded():
            self.give_up()

    def place(self, path: Path, seconds: float, self_time: float) -> Path:
        """Note a block that has ended inside it, and return its path with the route in that."""
        if len(path) <= self._depth and self.has_ended:  # its own
            self.self_time = self_time
            return (*path, f"{self.method} {self._route}")
        around = path[: self._depth]
        inside = path[self._depth :]
        if (totals := self.timers.get(inside)) is not None:
            totals.count += 1
            totals.total += seconds
            totals.self_time += self_time
        elif len(self.timers) < _MOST_PATHS:
            self.timers[inside] = PathTotals(inside, 1, seconds, self_time)
        route = str(self)
        if self._routes.excludes(route, self.scope):
            return around[:-1] + inside
        if route == UNMATCHED and not self.has_ended:
            return (*around, _BEFORE_ROUTING, *inside)
        self._route = route
        return (*around, f"{self.method} {route}", *inside)

    async def receive(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            self._has_left = True
        return message

    async def send(self, message: Message) -> None:
        try:
            await self._send(message)
        except OSError:  # how a server tells of a closed connection, from ASGI 2.4 on
            self._has_left = True
            raise
        self.note_sent(message)

    def note_sent(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            if not self._has_left:
                self._status = message["status"]
            self._has_trailers = bool(message.get("trailers"))
        elif self._has_trailers:
            if kind == "http.response.trailers" and not message.get("more_trailers"):
                self._note_last_byte()
        elif kind in _BODY and not message.get("more_body"):
            self._note_last_byte()

    def note_error(self, error: BaseException, is_midway: bool) -> None:
        """The route has raised. A middleware on the way here may hide that."""
        if isinstance(error, Exception) and not self.has_ended:
            self._error = error
            self._is_cut_off = is_midway

    def note_return(self, error: BaseException | None) -> None:
        """The app is done. If it has sent no last byte, the client left or the app failed."""
        if self.has_ended:
            return
        if self._has_left:
            self._end(self._status, None)
        elif error is None:
            self.give_up()
        elif not isinstance(error, Exception):
            self._end(self._status, error)  # cancelled, as some servers do when the client leaves
        elif self._status is None and UNANSWERED in self.scope:
            self._error = error
            self.scope[UNANSWERED].append(self)
        else:
            self._end(500, error)

    def give_up(self) -> None:
        self._end(500, self._error)

    def _note_last_byte(self) -> None:
        if self._is_cut_off and not self._has_left:
            self.give_up()
        elif (self._status or 0) >= 500:
            # An error page is sent from an `except` block, which raises only afterwards.
            self._end(self._status, self._error or sys.exception())
        else:
            self._end(self._status, None)

    def _end(self, status: int | None, error: BaseException | None) -> None:
        if self.has_ended:
            return
        self.has_ended = True
        self._error = None
        self._route = str(self)
        self._on_end(self, int(status or _CLIENT_LEFT), error)
