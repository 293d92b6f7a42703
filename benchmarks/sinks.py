"""What the durable log costs: writing, beside structlog's JSONRenderer, and reading it back.

Writing is timed end to end, from the first call until every line is in the file. The two writers
take turns, and the figure is the median of the rounds' ratios.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import structlog

import asyncmon as mon
from asyncmon.sinks import JsonlSink, read_events

EVENTS = 20_000
ROUNDS = 7
WRITE_TARGET = 0.5
READ_TARGET = 10.0  # seconds for a million events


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


def write_windows(path: Path) -> None:
    bus = mon.Bus()
    bus.configure(window_size="step")
    with bus.register_event_handler(JsonlSink(path)):
        for step in range(EVENTS):
            bus.record("loss", 1 / (step + 3))
            bus.step(step)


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


def compare_reading(case: str, path: Path) -> None:
    def parse_only() -> int:
        with path.open() as lines:
            return sum(1 for _ in map(json.loads, lines))

    def read() -> int:
        return sum(1 for _ in read_events(path))

    rounds = [(seconds(read), seconds(parse_only)) for _ in range(ROUNDS)]
    ratio = statistics.median(own / peer for own, peer in rounds)
    million = statistics.median(own for own, _ in rounds) / EVENTS * 1e6
    verdict = "met" if million <= READ_TARGET else "MISSED"
    print(
        f"read, {case:<23}{ratio:5.2f}× json.loads alone: "
        f"{million:.1f} s a million (target {READ_TARGET:.0f} s, {verdict})"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs, windows = (Path(folder, name) for name in ("ours", "theirs", "windows"))
        compare_writing("no context", ours, theirs)
        with structlog.contextvars.bound_contextvars(run="r1", worker=3):
            compare_writing("2 context variables", ours, theirs)
        time_writing(write_windows, windows)
        compare_reading("events", ours)
        compare_reading("step windows", windows)
        compare_reading("structlog's lines", theirs)


if __name__ == "__main__":
    main()
