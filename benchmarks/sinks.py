"""What writing the durable log costs, beside structlog's JSONRenderer.

Writing is timed end to end, from the first call until every line is in the file. The two writers
take turns, and the figure is the median of the rounds' ratios.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import structlog

import asyncmon as mon
from asyncmon.sinks import JsonlSink

EVENTS = 20_000
ROUNDS = 7
WRITE_TARGET = 0.5


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def call(log: Callable[..., object]) -> None:
    for number in range(EVENTS):
        log("request", path="/predict", status=200, number=number, seconds=0.0123)


def write_with_asyncmon(path: Path) -> None:
    bus = mon.Bus()
    with bus.register_event_handler(JsonlSink(path)):
        call(bus.emit)


def write_with_structlog(path: Path) -> None:
    """structlog's fast set-up, with what a line of the sink has too: the time and the context."""
    with path.open("w") as file:
        logger = structlog.wrap_logger(
            structlog.WriteLogger(file),
            wrapper_class=structlog.make_filtering_bound_logger(0),
            processors=[
                structlog.contextvars.merge_contextvars,
                structlog.processors.TimeStamper(fmt="iso"),
                structlog.processors.JSONRenderer(),
            ],
        )
        call(logger.bind().info)


def time_writing(write: Callable[[Path], None], path: Path) -> float:
    path.unlink(missing_ok=True)
    elapsed = seconds(lambda: write(path))
    if (lines := path.read_bytes().count(b"\n")) != EVENTS:
        raise SystemExit(f"{write.__name__} wrote {lines} of {EVENTS} lines")
    return elapsed


def compare_writing(case: str, ours: Path, theirs: Path) -> None:
    rounds = [
        (time_writing(write_with_asyncmon, ours), time_writing(write_with_structlog, theirs))
        for _ in range(ROUNDS)
    ]
    ratio = statistics.median(own / peer for own, peer in rounds)
    own, peer = (statistics.median(each) / EVENTS * 1e6 for each in zip(*rounds, strict=True))
    verdict = "met" if ratio <= WRITE_TARGET else "MISSED"
    print(
        f"write, {case:<22}{own:5.2f} µs against structlog's {peer:5.2f} µs: "
        f"{ratio:.2f}× (target {WRITE_TARGET}×, {verdict})"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
        compare_writing("no context", ours, theirs)
        with structlog.contextvars.bound_contextvars(run="r1", worker=3):
            compare_writing("2 context variables", ours, theirs)


if __name__ == "__main__":
    main()
