"""ASGI's lifespan protocol, with work of our own between the server's messages and the app's."""

from collections.abc import Awaitable, Callable

from asyncmon._runtime.warn import warn
from asyncmon.integrations.asgi._types import App, Message, Receive, Scope, Send

STARTING = "lifespan.startup"
STARTED = "lifespan.startup.complete"
STOPPING = "lifespan.shutdown"
ENDS = ("lifespan.startup.failed", "lifespan.shutdown.complete", "lifespan.shutdown.failed")


class Lifespan:
    """Passes the messages on, and answers the server itself where the app does not.

    `before` is called with the type of each message, before the other side gets it.
    """

    def __init__(
        self, receive: Receive, send: Send, before: Callable[[str], Awaitable[None]]
    ) -> None:
        self._from_server = receive
        self._to_server = send
        self._before = before
        self._last = ""  # the type of the last message
        self._took_it_for_http = False  # whether the app did, and sent a response

    async def run(self, app: App, scope: Scope) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:
            if self._last not in ("", STARTING):
                raise  # it has said that its start-up failed, or its shutdown has
            # By the spec, this is how an app, such as Django's, says that it has no lifespan.
            if self._last and not self._took_it_for_http:
                warn("the app raised at lifespan.startup, and so is served with no lifespan", error)
        while self._last not in ENDS:
            if self._last in ("", STARTED):
                await self._receive()
            else:
                await self._send({"type": f"{self._last}.complete"})

    async def _receive(self) -> Message:
        message = await self._from_server()
        self._last = message["type"]
        await self._before(self._last)
        return message

    async def _send(self, message: Message) -> None:
        if message["type"] not in (STARTED, *ENDS):
            self._took_it_for_http = True
            raise RuntimeError(f"{message['type']!r} is no answer to a lifespan message")
        self._last = message["type"]
        await self._before(self._last)
        await self._to_server(message)
