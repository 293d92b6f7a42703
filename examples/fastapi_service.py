"""A FastAPI service with metrics and logs, and a query that is slow for one customer in fifty.

    cd examples
    uvicorn fastapi_service:app --workers 3
    curl localhost:8000/suggest/asinkio
    curl 'localhost:8000/balance/[1-50]'
    curl localhost:8000/metrics

Any worker's /metrics shows all three. Each worker logs its windows, stalls and slow requests as
JSON lines.
"""

import contextlib
import difflib
import functools
import sqlite3
import sys
import tempfile
import uuid
from collections.abc import AsyncIterator
from typing import Annotated

import structlog
from fastapi import Depends, FastAPI, HTTPException, Path, Request
from fastapi.responses import StreamingResponse

import asyncmon as mon
from asyncmon.integrations.asgi import AsyncmonMiddleware
from asyncmon.sinks import EventProcessor, StructlogSink

MODULES = sorted(name for name in sys.stdlib_module_names if not name.startswith("_"))
BIG_CUSTOMER = 7
# It adds up all earlier orders anew for each order.
HIGHEST_BALANCE = """
    SELECT max((SELECT sum(amount) FROM orders WHERE customer = this.customer AND id <= this.id))
    FROM orders AS this WHERE customer = ?
"""

mon.configure(redact=["authorization", "cookie", "*token"])
structlog.configure(
    processors=[
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        EventProcessor(count="log/lines", labels=["level"], events=False),
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.JSONRenderer(),
    ],
    logger_factory=structlog.WriteLoggerFactory(),  # one write a line, so workers' lines never mix
)
log = structlog.get_logger()


@functools.lru_cache(maxsize=1000)
def closest(name: str) -> list[str]:
    with mon.timer("search"):
        return difflib.get_close_matches(name, MODULES)


def fill(database: str) -> None:
    customers = [*range(1, 51)] * 10 + [BIG_CUSTOMER] * 4000
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("CREATE TABLE orders (id INTEGER PRIMARY KEY, customer, amount)")
        connection.execute("CREATE INDEX by_customer ON orders (customer)")
        connection.executemany("INSERT INTO orders VALUES (NULL, ?, 5)", zip(customers))


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """It runs in each worker, also under gunicorn's --preload."""
    cached = mon.gauge("cached_names", lambda: closest.cache_info().currsize)
    with tempfile.TemporaryDirectory() as folder:
        app.state.database = f"{folder}/orders.db"
        fill(app.state.database)
        async with mon.register_event_handler(StructlogSink(), exclude="asyncmon.loop.lag"):
            yield
    cached.close()


async def bind_request_id() -> None:
    structlog.contextvars.bind_contextvars(request_id=uuid.uuid4().hex)


app = FastAPI(lifespan=lifespan, dependencies=[Depends(bind_request_id)])
app.add_middleware(AsyncmonMiddleware, metrics_path="/metrics", slow_after=0.1)


@app.get("/balance/{customer}")
def highest_balance(customer: int) -> int | None:
    with contextlib.closing(sqlite3.connect(app.state.database)) as connection:
        return connection.execute(HIGHEST_BALANCE, [customer]).fetchone()[0]


@app.get("/suggest/{name}")
def suggest(name: Annotated[str, Path(max_length=100)], request: Request) -> list[str]:
    if not (found := closest(name)):
        log.warning("no suggestion", name=name)
        mon.emit("miss", headers=request.headers)  # with the request's id, and no credentials
        raise HTTPException(404, "No module has a name like that")
    mon.counter("suggestions").inc(len(found))
    return found


@app.get("/modules")
def modules() -> StreamingResponse:
    """A stream is timed to its last line."""
    return StreamingResponse((f"{name}\n" for name in MODULES), media_type="text/plain")
