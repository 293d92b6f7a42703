"""A service that only writes logs gets latency quantiles, a durable log and a trace.

    python examples/log_pipeline.py [FOLDER]

It writes service.jsonl and trace.json into FOLDER, or into a new temporary one.
"""

import logging
import random
import sys
import tempfile
import time
from pathlib import Path

import anyio
import structlog

import asyncmon as mon
from asyncmon.sinks import ChromeTraceSink, EventProcessor, JsonlSink, StructlogSink, read_events

log = structlog.get_logger("service")


def configure_logging() -> None:
    """One chain for structlog's calls and the standard library's records."""
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        EventProcessor(durations={"seconds": "latency"}, labels=["route"]),
        structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    console = logging.StreamHandler(sys.stdout)
    console.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            structlog.dev.ConsoleRenderer(colors=sys.stdout.isatty()), foreign_pre_chain=shared
        )
    )
    logging.basicConfig(level=logging.INFO, handlers=[console])


async def serve(request_id: int, route: str) -> None:
    structlog.contextvars.bind_contextvars(request_id=request_id)
    start = time.perf_counter()
    with mon.timer("database"):
        await anyio.sleep(random.uniform(0.01, 0.1 if route == "/search" else 0.02))
    if request_id == 3:
        logging.getLogger("pool").warning("%d connections left", 1)
    log.info("served", route=route, seconds=round(time.perf_counter() - start, 4))


async def main(folder: Path) -> None:
    configure_logging()
    async with (
        mon.register_event_handler(StructlogSink()),
        mon.register_event_handler(JsonlSink(folder / "service.jsonl")),
        mon.register_event_handler(ChromeTraceSink(folder / "trace.json")),
        mon.running(),  # last, so that the windows it closes still reach the sinks
        anyio.create_task_group() as tasks,
    ):
        for number in range(8):
            tasks.start_soon(serve, number, ("/search", "/item")[number % 2], name=f"#{number}")


def summarise(path: Path) -> None:
    by_route: dict[str, list[mon.Summary]] = {}
    for event in read_events(path):
        if isinstance(event, mon.StatEvent) and event.stat == "latency":
            by_route.setdefault(event.labels["route"], []).append(event.summary)
    print(f"\nRead back from {path}:")
    for route, windows in sorted(by_route.items()):
        latency = mon.Summary.merge(windows)
        print(f"  {route:<8} {latency.count} requests, p99 {latency.quantile(0.99) * 1000:.0f} ms")


if __name__ == "__main__":
    output = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="asyncmon-"))
    anyio.run(main, output)
    summarise(output / "service.jsonl")
    print(f"Open {output / 'trace.json'} in Perfetto to see the requests overlap.")
