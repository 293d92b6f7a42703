"""Connections on which every failure is the server's. Importing this needs aiohttp.

A request is never sent twice, as that would hide a server that drops requests. So none may go out
on a connection that the server is just closing, which would look the same. Some servers, such as
llama.cpp, promise to keep a connection and then close it right after their answer. Connections are
therefore reused only once the server has passed a trial, in which one of them is left idle.
"""

import asyncio
from collections import Counter
from functools import partial
from typing import Any, Literal, Self
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection

_TRIAL_SECONDS = 0.1
# Servers close an idle connection after 2 s (gunicorn), 5 s (uvicorn, llama.cpp) or more.
_LONGEST_IDLE = 1.5
_LONGEST_IDLE_WITH_TLS = 4.0  # Handshakes are slow, and gunicorn mostly leaves them to a proxy.

Trials = Counter[Literal["kept", "closed"]]
"""What a server did with the connections that were left idle, or used again."""


class Unanswered(aiohttp.ClientError):
    """Carries, as its cause, an error after which aiohttp would send the request again."""


class Client:
    """A session with one server. It adds to `trials`, which outlast it."""

    def __init__(self, trials: Trials, *, has_tls: bool) -> None:
        self._trials = trials
        self._connector = _Connector(trials, _LONGEST_IDLE_WITH_TLS if has_tls else _LONGEST_IDLE)
        self.session = aiohttp.ClientSession(
            connector=self._connector,
            response_class=_Response,
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def await_first_trial(self) -> None:
        if self._connector.has_trial and not self._trials:
            await asyncio.sleep(_TRIAL_SECONDS)

    def note_unanswered(self) -> None:
        """A server that was just slow to close may have passed its one trial, so have another."""
        if self._trials == {"kept": 1}:
            self._trials["closed"] += 1

    async def close(self) -> None:
        self._connector.end_trial()
        await self.session.close()


class _Response(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> Self:
        try:
            await super().start(connection)
        except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
            raise Unanswered from error
        return self


class _Connector(aiohttp.TCPConnector):
    """One connection at a time is on trial, as an idle one may take up a server's thread."""

    def __init__(self, trials: Trials, longest_idle: float) -> None:
        super().__init__(limit=0, keepalive_timeout=longest_idle)  # A queue would be latency.
        self._trials = trials
        # A `Connection` stands for one use. Its protocol lasts as long as the socket.
        self._used: WeakSet[object] = WeakSet()
        self._on_trial: object = None  # a protocol
        self._verdict: asyncio.TimerHandle | None = None
        self._set_aside: Connection | None = None  # the one on trial, if the pool has offered it

    @property
    def has_trial(self) -> bool:
        return self._on_trial is not None

    @property
    def _may_reuse(self) -> bool:
        return self._trials["kept"] > self._trials["closed"]

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        while True:
            connection = await super().connect(*args, **kwargs)
            if connection.protocol is self._on_trial:
                self._set_aside = connection
            elif self._may_reuse:
                if connection.protocol in self._used:
                    connection.add_callback(partial(self._note_reuse, connection))
                self._used.add(connection.protocol)
                return connection
            elif connection.protocol in self._used:
                connection.close()
            else:
                self._used.add(connection.protocol)
                connection.add_callback(partial(self._begin_trial, connection))
                return connection

    def _note_reuse(self, released: Connection) -> None:
        if released.protocol is not None and not released.protocol.should_close:
            self._trials["kept"] += 1

    def _begin_trial(self, released: Connection) -> None:
        protocol = released.protocol
        if self.has_trial or protocol is None or protocol.should_close:
            return
        if not self._may_reuse:
            self._on_trial = protocol
            loop = asyncio.get_running_loop()
            self._verdict = loop.call_later(_TRIAL_SECONDS, self._judge, released.transport)

    def _judge(self, transport: asyncio.Transport | None) -> None:
        is_open = transport is not None and not transport.is_closing()
        self._trials["kept" if is_open else "closed"] += 1
        self.end_trial()

    def end_trial(self) -> None:
        if self._verdict:
            self._verdict.cancel()
        if self._set_aside:
            self._set_aside.close()
        self._on_trial = None
        self._set_aside = None
