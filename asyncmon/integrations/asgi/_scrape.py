"""The endpoint that Prometheus scrapes."""

import gzip
from pathlib import Path

import anyio

from asyncmon._bus import Bus, core_of
from asyncmon._runtime import identity
from asyncmon._runtime.checks import StrPath, check_path
from asyncmon._runtime.warn import warn
from asyncmon.integrations.asgi._types import Scope, Send
from asyncmon.remote._shared_dir.servers import servers_folder
from asyncmon.sinks import PrometheusCollector


class ScrapeEndpoint:
    """Renders the page on a thread. prometheus_client's own ASGI app would block the loop."""

    def __init__(self, bus: Bus, shared_dir: StrPath | None) -> None:
        self._bus = bus
        self._shared_dir = None if shared_dir is None else check_path(shared_dir).resolve()
        self._collect_with(self._shared_dir)
        self._joined_by: str | None = None  # the token of that process
        # Not the shared limiter: a scrape must not queue behind an overloaded app's sync routes.
        self._limiter = anyio.CapacityLimiter(1)

    def join_workers(self) -> None:
        """Call it as the app is called. With `--preload`, it was made in the server's master."""
        if self._joined_by == identity.token():
            return
        self._joined_by = identity.token()
        try:
            self._collect_with(self._shared_dir or servers_folder(core_of(self._bus)))
        except (OSError, NotImplementedError) as error:
            warn(f"a scrape may show only the worker that answers it: {error}")

    async def flush(self) -> None:
        limiter = anyio.CapacityLimiter(1)  # a scrape may be stuck
        await anyio.to_thread.run_sync(self._collector.flush, limiter=limiter)

    async def answer(self, scope: Scope, send: Send) -> None:
        headers, body = await anyio.to_thread.run_sync(self._render, scope, limiter=self._limiter)
        if scope["method"] == "HEAD":
            body = b""
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _collect_with(self, folder: Path | None) -> None:
        self._collector = PrometheusCollector(bus=self._bus, shared_dir=folder)

    def _render(self, scope: Scope) -> tuple[list[tuple[bytes, bytes]], bytes]:
        from prometheus_client.exposition import choose_encoder, gzip_accepted

        encode, content_type = choose_encoder(_header(scope, b"accept"))
        headers = [(b"content-type", content_type.encode())]
        body = encode(self._collector)
        if gzip_accepted(_header(scope, b"accept-encoding")):
            headers.append((b"content-encoding", b"gzip"))
            body = gzip.compress(body, compresslevel=1)
        headers.append((b"content-length", b"%d" % len(body)))
        return headers, body


def _header(scope: Scope, name: bytes) -> str:
    values = [value for key, value in scope.get("headers", ()) if key == name]
    return b",".join(values).decode("latin-1")
