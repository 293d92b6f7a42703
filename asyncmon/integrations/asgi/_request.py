"""One HTTP request, from its arrival to its last byte."""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from asyncmon._core import Core
from asyncmon._events.names import UNMATCHED_ROUTE
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime.loops import Loop, current_loop, current_task, loop_of
from asyncmon._runtime.native import get_ident
from asyncmon.integrations.asgi._routes import Routes
from asyncmon.integrations.asgi._trail import Trail
from asyncmon.integrations.asgi._tree import Tree
from asyncmon.integrations.asgi._types import Message, Receive, Scope, Send

# These two go by the id of a scope. In the scope itself, the app would see and copy them.
being_served: dict[int, tuple["Request", ...]] = {}
"""The outermost first."""
unanswered: dict[int, list["Request"]] = {}
"""Those that have raised. It has the scopes for which something further out may yet answer."""

_BODY = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})
_CLIENT_LEFT = 499  # nginx's status for a request that was given up before it had an answer
_BEFORE_ROUTING = "(before routing)"

OnEnd = Callable[["Request", int | None, BaseException | None], None]


class Request:
    """Follows its messages, and calls `on_end` once, with its status and its error.

    The status is None if it is not to be recorded.
    """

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
        self._status: int | None = None  # as the client got it
        self._error: BaseException | None = None  # that the app has raised, before the last byte
        self._has_left = False  # whether the client has
        self._has_trailers = False
        self._is_uploading = True
        self._is_cut_off = False  # its stream has failed, though a last byte may follow
        self.has_ended = False
        self.trail: Trail | None = None
        self.task = current_task()
        self._trios_loop = None if hasattr(self.task, "get_loop") else current_loop()
        self._thread_id = get_ident()
        greenlet = sys.modules.get("greenlet")
        self.greenlet: Any = greenlet and greenlet.getcurrent()
        self.timer = timer.__enter__()
        self.labels = timer.labels
        self.labels["route"] = self
        self.tree = Tree(timer, self._title)

    def __str__(self) -> str:
        """Its route. A label becomes text when it is read, so a stall's report has that too."""
        return self._routes.template_of(self.scope)

    @functools.cached_property
    def loop(self) -> Loop | None:
        """Few requests need it, and asyncio's can be found later."""
        is_asyncios = hasattr(self.task, "get_loop")
        return loop_of(self.task, self._thread_id) if is_asyncios else self._trios_loop

    def is_excluded(self) -> bool:
        """False for as long as a route may yet be found."""
        if not self._routes.has_exclusions:
            return False
        route = str(self)
        is_known = route != UNMATCHED_ROUTE or self._status is not None
        return is_known and self._routes.excludes(route, self.scope)

    def drop(self) -> None:
        """Record nothing of it."""
        if not self.has_ended:
            self.has_ended = True
            self.tree.settle(None)
            self._on_end(self, None, None)

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_uploading = message.get("more_body", False)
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

    def call_to_server_in(self, frames: list[FrameType]) -> int | None:
        """The index of the frame that sends or reads. After the body, a read only listens."""
        calls = (self.send, self.receive) if self._is_uploading else (self.send,)
        codes = [call.__code__ for call in calls]
        return next((index for index, frame in enumerate(frames) if frame.f_code in codes), None)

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
        elif self._status is None and id(self.scope) in unanswered:
            self._error = error
            unanswered[id(self.scope)].append(self)
        else:
            self._end(500, error)

    def give_up(self) -> None:
        self._end(500, self._error)

    def _note_last_byte(self) -> None:
        if self._is_cut_off and not self._has_left:
            self.give_up()
        elif self._status == 500:
            # An error page is sent from an `except` block, which raises only afterwards.
            self._end(500, self._error or sys.exception())
        elif (self._status or 0) > 500:
            self._end(self._status, self._error)
        else:
            self._end(self._status, None)

    def _title(self) -> str | None:
        route = str(self)
        if route == UNMATCHED_ROUTE:
            return _BEFORE_ROUTING
        return None if self.is_excluded() else f"{self.labels['method']} {route}"

    def _end(self, status: int | None, error: BaseException | None) -> None:
        if self.has_ended:
            return
        self._error = None
        route = self._routes.template_of(self.scope)
        if self._routes.has_exclusions and self._routes.excludes(route, self.scope):
            self.drop()
            return
        self.has_ended = True
        self.labels["route"] = route
        self.tree.settle(f"{self.labels['method']} {route}")
        self._on_end(self, int(status or _CLIENT_LEFT), error)
