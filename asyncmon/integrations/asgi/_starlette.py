"""Two things that Starlette hides from any middleware, read at both ends of its stack.

Its error page lies outside all that `add_middleware` adds. And `@app.middleware("http")` ends a
stream that has failed as if it were whole. An app builds its stack only at its first call, and may
be in that call already, so it is the classes that are tapped.
"""

import functools
import sys
from collections.abc import Awaitable, Callable
from typing import Any

from asyncmon._runtime import patching
from asyncmon._runtime.frames import without_our_frames
from asyncmon.integrations.asgi._request import Request, being_served, unanswered
from asyncmon.integrations.asgi._types import Message, Receive, Scope, Send

_Call = Callable[[Any, Scope, Receive, Send], Awaitable[None]]


def tap() -> None:
    """It does nothing unless the program uses Starlette, or FastAPI."""
    outermost = getattr(sys.modules.get("starlette.middleware.errors"), "ServerErrorMiddleware", 0)
    innermost = getattr(
        sys.modules.get("starlette.middleware.exceptions"), "ExceptionMiddleware", 0
    )
    if outermost and innermost:
        _tap(outermost, innermost)


@functools.cache
def _tap(outermost: type, innermost: type) -> None:
    patching.replace(outermost, "__call__", _noting_answers)
    patching.replace(innermost, "__call__", _noting_errors)


def _noting_answers(original: _Call) -> _Call:
    async def call(self: Any, scope: Scope, receive: Receive, send: Send) -> None:
        def noting(message: Message) -> Awaitable[None]:
            return answer(message) if failed else send(message)

        async def answer(message: Message) -> None:
            await send(message)
            for request in failed:
                request.note_sent(message)

        key = id(scope)
        failed: list[Request] = []
        is_outermost = scope["type"] == "http" and unanswered.setdefault(key, failed) is failed
        try:
            await original(self, scope, receive, noting if is_outermost else send)
        except BaseException as error:
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise
        finally:
            if is_outermost:
                del unanswered[key]
            while failed:
                failed.pop().give_up()

    return call


def _noting_errors(original: _Call) -> _Call:
    async def call(self: Any, scope: Scope, receive: Receive, send: Send) -> None:
        is_midway = False

        def noting(message: Message) -> Awaitable[None]:
            nonlocal is_midway
            is_midway = message["type"] == "http.response.start" or bool(message.get("more_body"))
            return send(message)

        requests = being_served.get(id(scope), ())
        try:
            await original(self, scope, receive, noting if requests else send)
        except BaseException as error:
            for request in requests:
                request.note_error(error, is_midway)
            error.__traceback__ = without_our_frames(error.__traceback__)
            raise

    return call
