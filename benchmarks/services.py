"""What `AsyncmonMiddleware` adds to a request, beside what starlette-exporter adds.

Each FastAPI app is called directly, with no server, inside its lifespan, so the watchdog is on.
The apps take turns, the clock is the process's CPU time, which includes background threads, and
the figure is the median of the rounds' ratios. The requested route is the first of 20, where
starlette-exporter's search for it is shortest, and then the last.

It then overloads an app, and counts what the middleware logs and what its looks cost.
"""

import asyncio
import contextlib
import gc
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any
from unittest import mock

import prometheus_client
from fastapi import FastAPI, Response
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette_exporter import PrometheusMiddleware

import asyncmon as mon
from asyncmon._runtime import threads
from asyncmon.integrations.asgi import AsyncmonMiddleware

REQUESTS = 1000
ROUNDS = 25
ROUTES = 20
TARGET = 0.5
CLIENTS = 5000
OVERLOAD_SECONDS = 30
SCOPE = {"type": "http", "method": "GET", "scheme": "http", "root_path": ""}
SCOPE |= {"query_string": b"", "headers": [(b"host", b"localhost")]}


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


async def receive() -> dict[str, Any]:
    return {"type": "http.request"}


async def send(message: object) -> None:
    pass


async def microseconds(app: FastAPI, route: int) -> float:
    await asyncio.sleep(0)  # for the watchdog's ping
    start = time.process_time()
    for number in range(REQUESTS):
        await app(SCOPE | {"path": f"/route{route}/{number}"}, receive, send)
    return (time.process_time() - start) / REQUESTS * 1e6


@contextlib.contextmanager
def untapped() -> Iterator[None]:
    """The middleware wraps two of Starlette's classes, which must not slow the other apps."""
    with contextlib.ExitStack() as patches:
        for tapped in (ExceptionMiddleware, ServerErrorMiddleware):
            original = tapped.__call__.__wrapped__
            patches.enter_context(mock.patch.object(tapped, "__call__", original))
        yield


async def compare(case: str, route: int, bare: FastAPI, ours: FastAPI, theirs: FastAPI) -> None:
    rounds = []
    for _ in range(ROUNDS):
        own = await microseconds(ours, route)
        with untapped():
            base, peer = [await microseconds(app, route) for app in (bare, theirs)]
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


async def overload() -> None:
    """Each request queues for one of 50 connections, which it then holds for 20 ms."""
    bus = mon.Bus()
    app = FastAPI()
    app.add_middleware(AsyncmonMiddleware, bus=bus)
    connections = asyncio.Semaphore(50)
    ends = time.monotonic() + OVERLOAD_SECONDS

    @app.get("/")
    async def query() -> None:
        async with connections:
            await asyncio.sleep(0.02)

    async def client() -> None:
        while time.monotonic() < ends:
            await app(SCOPE | {"path": "/"}, receive, send)

    reports: list[mon.Event] = []
    with bus.register_event_handler(reports.append, match="asyncmon.request.slow"):
        async with lifespan(app):
            gc.disable()  # a collection counts for whichever thread it falls into
            began = time.monotonic(), looks_cpu_seconds()
            await asyncio.gather(*(client() for _ in range(CLIENTS)))
            share = (looks_cpu_seconds() - began[1]) / (time.monotonic() - began[0])
            gc.enable()
    slow = sum(1 + report.data["others"] for report in reports)
    firsts = [line for report in reports for line in report.data["lines"][:1]]
    named = sum(line["callee"] == "Semaphore.acquire" for line in firsts)
    print(
        f"{CLIENTS:,} clients  {slow:,} slow requests in {len(reports)} events, of which {named} "
        f"name the semaphore; the looks took {share:.2%} of a core"
    )


def looks_cpu_seconds() -> float:
    running = [one for one in threads._running.values() if one.name == "asyncmon-requests"]
    return sum(time.clock_gettime(one.cpu_clock) for one in running if one.cpu_clock)


async def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours = build(AsyncmonMiddleware, metrics_path="/metrics", shared_dir=folder)
        apps = build(), ours, build(PrometheusMiddleware)
        async with lifespan(ours):
            await compare("first route", 0, *apps)
            await compare("last route", ROUTES - 1, *apps)
        check_counts()
    await overload()


if __name__ == "__main__":
    asyncio.run(main())
