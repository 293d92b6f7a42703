"""What `AsyncmonMiddleware` adds to a request, beside what starlette-exporter adds.

Each FastAPI app is called directly, with no server, inside its lifespan, so the watchdog is on.
The apps take turns, the clock is the process's CPU time, which includes background threads, and
the figure is the median of the rounds' ratios. The requested route is the first of 20, where
starlette-exporter's search for it is shortest, and then the last.
"""

import asyncio
import contextlib
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from typing import Any

import prometheus_client
from fastapi import FastAPI, Response
from starlette_exporter import PrometheusMiddleware

import asyncmon as mon
from asyncmon.integrations.asgi import AsyncmonMiddleware

REQUESTS = 1000
ROUNDS = 25
ROUTES = 20
TARGET = 0.5


def build(middleware: Any = None, **options: object) -> FastAPI:
    async def item() -> Response:
        return Response(b"ok")

    app = FastAPI()
    for number in range(ROUTES):
        app.get(f"/route{number}/{{id}}")(item)
    if middleware is not None:
        app.add_middleware(middleware, **options)
    return app


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    to_app: asyncio.Queue[Any] = asyncio.Queue()
    from_app: asyncio.Queue[Any] = asyncio.Queue()
    task = asyncio.create_task(app({"type": "lifespan", "state": {}}, to_app.get, from_app.put))
    await to_app.put({"type": "lifespan.startup"})
    await from_app.get()
    yield
    await to_app.put({"type": "lifespan.shutdown"})
    await task


async def microseconds(app: FastAPI, route: int) -> float:
    async def receive() -> dict[str, Any]:
        return {"type": "http.request"}

    async def send(message: object) -> None:
        pass

    scope = {"type": "http", "method": "GET", "scheme": "http", "root_path": ""}
    scope |= {"query_string": b"", "headers": [(b"host", b"localhost")]}
    await asyncio.sleep(0)  # for the watchdog's ping
    start = time.process_time()
    for number in range(REQUESTS):
        await app(scope | {"path": f"/route{route}/{number}"}, receive, send)
    return (time.process_time() - start) / REQUESTS * 1e6


async def compare(case: str, route: int, bare: FastAPI, ours: FastAPI, theirs: FastAPI) -> None:
    rounds = []
    for _ in range(ROUNDS):
        base, own, peer = [await microseconds(app, route) for app in (bare, ours, theirs)]
        rounds.append((base, own - base, peer - base))
    ratio = statistics.median(own / peer for _, own, peer in rounds)
    base, own, peer = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{case:<13}{base:5.1f} µs bare; adds {own:5.1f} µs against starlette-exporter's "
        f"{peer:5.1f} µs: {ratio:.2f}× (target {TARGET}×, {'met' if ratio <= TARGET else 'MISSED'})"
    )


def check_counts() -> None:
    ours = sum(each.summary.count for each in mon.collect() if each.name == "http/request")
    samples = [each for family in prometheus_client.REGISTRY.collect() for each in family.samples]
    theirs = sum(each.value for each in samples if each.name == "starlette_requests_total")
    if not ours == theirs == 2 * ROUNDS * REQUESTS:
        raise SystemExit(f"asyncmon counted {ours} requests, and starlette-exporter {theirs}")


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours = build(AsyncmonMiddleware, metrics_path="/metrics", shared_dir=folder)
        apps = build(), ours, build(PrometheusMiddleware)
        async with lifespan(ours):
            await compare("first route", 0, *apps)
            await compare("last route", ROUTES - 1, *apps)
        check_counts()


if __name__ == "__main__":
    asyncio.run(main())
