"""The endpoint that Prometheus scrapes."""

import gzip

import anyio

from asyncmon.integrations.asgi._types import Scope, Send
from asyncmon.sinks import PrometheusCollector


class ScrapeEndpoint:
    """Renders the page on a thread. prometheus_client's own ASGI app would block the loop."""

    def __init__(self, collector: PrometheusCollector) -> None:
        from prometheus_client import CollectorRegistry

        self._registry = CollectorRegistry()
        self._registry.register(collector)
        # Not the shared limiter: a scrape must not queue behind an overloaded app's sync routes.
        self._limiter = anyio.CapacityLimiter(1)

    async def answer(self, scope: Scope, send: Send) -> None:
        headers, body = await anyio.to_thread.run_sync(self._render, scope, limiter=self._limiter)
        if scope["method"] == "HEAD":
            body = b""
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _render(self, scope: Scope) -> tuple[list[tuple[bytes, bytes]], bytes]:
        from prometheus_client.exposition import choose_encoder, gzip_accepted

        encode, content_type = choose_encoder(_header(scope, b"accept"))
        headers = [(b"content-type", content_type.encode())]
        body = encode(self._registry)
        if gzip_accepted(_header(scope, b"accept-encoding")):
            headers.append((b"content-encoding", b"gzip"))
            body = gzip.compress(body, compresslevel=1)
        headers.append((b"content-length", b"%d" % len(body)))
        return headers, body


def _header(scope: Scope, name: bytes) -> str:
    values = [value for key, value in scope.get("headers", ()) if key == name]
    return b",".join(values).decode("latin-1")
