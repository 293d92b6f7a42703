"""A FastAPI service that suggests standard modules for a misspelt name, with metrics and logs.

    cd examples
    METRICS_DIR=$(mktemp -d) uvicorn fastapi_service:app --workers 3
    curl localhost:8000/suggest/asinkio
    curl localhost:8000/metrics

Any worker's /metrics shows all three. Each worker logs its windows and stalls as JSON lines.
"""

import contextlib
import difflib
import functools
import os
import sys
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


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    """It runs in each worker, also under gunicorn's --preload."""
    cached = mon.gauge("cached_names", lambda: closest.cache_info().currsize)
    async with mon.register_event_handler(StructlogSink(), exclude="asyncmon.loop.lag"):
        yield
    cached.close()


async def bind_request_id() -> None:
    structlog.contextvars.bind_contextvars(request_id=uuid.uuid4().hex)


app = FastAPI(lifespan=lifespan, dependencies=[Depends(bind_request_id)])
app.add_middleware(
    AsyncmonMiddleware, metrics_path="/metrics", shared_dir=os.environ.get("METRICS_DIR")
)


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
