"""The endpoint that Prometheus scrapes."""

import gzip

import anyio

from asyncmon.integrations.asgi._types import Scope, Send
from asyncmon.sinks import PrometheusCollector


class ScrapeEndpoint:
    """prometheus_client's own ASGI app would render the page on the event loop, and block it."""

    def __init__(self, collector: PrometheusCollector) -> None:
        from prometheus_client import CollectorRegistry

        self._registry = CollectorRegistry()
        self._registry.register(collector)
        # Not the shared limiter: a scrape must not queue behind an overloaded app's sync routes.
        self._limiter = anyio.CapacityLimiter(1)

    async def answer(self, scope: Scope, send: Send) -> None:
        headers, body = await anyio.to_thread.run_sync(self._render, scope, limiter=self._limiter)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send(
            {"type": "http.response.body", "body": body if scope["method"] == "GET" else b""}
        )

    def _render(self, scope: Scope) -> tuple[list[tuple[bytes, bytes]], bytes]:
        from prometheus_client.exposition import choose_encoder, gzip_accepted

        encode, content_type = choose_encoder(_header(scope, b"accept"))
        headers, body = [(b"content-type", content_type.encode())], encode(self._registry)
        if gzip_accepted(_header(scope, b"accept-encoding")):
            headers.append((b"content-encoding", b"gzip"))
            body = gzip.compress(body, compresslevel=1)
        return [*headers, (b"content-length", b"%d" % len(body))], body


def _header(scope: Scope, name: bytes) -> str:
    values = [value for key, value in scope.get("headers", ()) if key == name]
    return b",".join(values).decode("latin-1")
