"""Reading logs: `read_events`, and `asyncmon report` with the memory that it takes.

The peer is the least that any Python reader does: `json.loads` on each line. Times are CPU times.
The report is the real command in a new process. On a smaller log its start-up would weigh too
much, so its ratio is for a million lines: the start-up once, and the rest scaled up.

Run: python benchmarks/report.py [--full] [KIND...], where --full reads the whole million.
"""

import argparse
import collections
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

import asyncmon as mon
from asyncmon.sinks import JsonlSink, read_events

MILLION, USUAL_LINES, READ_LINES = 1_000_000, 102_400, 20_000
READ_TARGETS = {"one_sample": 1.0}
REPORT_TARGETS = {"full_windows": 0.4, "ranks": 0.4}
GROWTH_TARGET = 1.2  # of peak memory, from half the log to all of it
BINS = 256
RANKS = 64
PER_STEP = 20  # lines
STEPS = 100  # that are really logged; the log repeats them with later steps and times
FIRST_SECOND = 1_767_225_600

# A process starts with its parent's peak memory as its own, so a small one has to start it.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
"""

rng = np.random.default_rng(0)


def plain(bus: mon.Bus) -> None:
    for route in range(PER_STEP):
        bus.emit(f"request{route}", seconds=rng.lognormal(-4), size=512, path="/items")


def one_sample(bus: mon.Bus) -> None:
    for index in range(PER_STEP):
        bus.record(f"loss{index}", rng.lognormal())


def full_windows(bus: mon.Bus) -> None:
    for index in range(PER_STEP):
        bus.get_stat(f"wait{index}", unit="s").add_many(rng.lognormal(-4, 0.3, 100))


KINDS = {"plain": plain, "one_sample": one_sample, "full_windows": full_windows}
KINDS["ranks"] = full_windows  # as timers, in a file for each rank of a tracked run


def logged(step: Callable[[mon.Bus], None], folder: Path) -> list[dict[str, object]]:
    bus, path = mon.Bus(), folder / "seed"
    bus.configure(window_size="step")
    with bus.register_event_handler(JsonlSink(path)):
        for number in range(STEPS):
            step(bus)
            bus.step(number)
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    path.unlink()
    return records


def templates(kind: str, folder: Path) -> list[str]:
    """Lines with room for a step, and for a time."""
    if kind == "structlog":
        records = [{"seconds": x, "status": 200, "path": "/items"} for x in rng.lognormal(size=999)]
        own = {"event": "request", "level": "info", "timestamp": "%(iso)s"}
        return [json.dumps(record | own) + "\n" for record in records]
    holes = {"step": "<step>", "time_ns": "<end>"}
    holes |= {} if kind == "plain" else {"start_ns": "<start>"}
    holes |= {"kind": "timer"} if kind == "ranks" else {}
    lines = [json.dumps(x | holes, separators=(",", ":")) for x in logged(KINDS[kind], folder)]
    return [line.replace('"<', "%(").replace('>"', ")d") + "\n" for line in lines]


def extend(logs: list[Path], lines: list[str], start: int, stop: int) -> None:
    """Bring the logs from `start` lines in all to `stop`, in whole steps."""
    steps = range(start // PER_STEP // len(logs), stop // PER_STEP // len(logs))
    for rank, path in enumerate(logs):
        with path.open("a") as file:
            if len(logs) > 1 and not start:
                first = {"asyncmon": 1, "event": "asyncmon.run.start", "time_ns": 0}
                file.write(json.dumps(first | {"run_id": "r", "attempt": 1, "rank": rank}) + "\n")
            for step in steps:
                second = FIRST_SECOND + step
                values = {"step": step, "start": (second - 1) * 10**9, "end": second * 10**9}
                values["iso"] = datetime.fromtimestamp(second + 0.25, UTC).isoformat()
                first = (step + rank) * PER_STEP
                file.writelines(lines[(first + i) % len(lines)] % values for i in range(PER_STEP))


def cpu_seconds(items: Iterable[object]) -> float:
    began = time.process_time()
    collections.deque(items, maxlen=0)
    return time.process_time() - began


def parse_only(logs: list[Path]) -> float:
    total = 0.0
    for path in logs:
        with path.open() as file:
            total += cpu_seconds(map(json.loads, file))
    return total


def command(*logs: Path) -> tuple[float, float, int]:
    """The seconds and peak megabytes of `asyncmon report`, and how many events it counted."""
    arguments = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "asyncmon", "report", *logs]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    seconds, peak = map(float, done.stderr.split())
    count = done.stdout.partition(" event")[0].split()[-1].replace(",", "")
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3), int(count)


def verdict(value: float, target: float | None) -> str:
    return (
        "" if target is None else f" (target {target}x, {'met' if value <= target else 'MISSED'})"
    )


def measure_reading(kind: str, folder: Path, lines: list[str]) -> None:
    log = folder / "read"
    extend([log], lines, 0, READ_LINES)
    rounds = [cpu_seconds(read_events(log)) / parse_only([log]) for _ in range(3)]
    ratio = statistics.median(rounds)
    print(f"read_events, {kind:13}{ratio:5.2f}x json.loads{verdict(ratio, READ_TARGETS.get(kind))}")
    log.unlink()


def measure_report(kind: str, folder: Path, lines: list[str], size: int) -> None:
    logs = [folder / f"{rank}.jsonl" for rank in range(RANKS if kind == "ranks" else 1)]
    # Start-up, and whatever else does not depend on the log's length.
    least = 4 * PER_STEP * len(logs)
    extend(logs, lines, 0, least)
    fixed, _, few = command(*logs)
    extend(logs, lines, least, size // 2)
    _, half, _ = command(*logs)
    extend(logs, lines, size // 2, size)
    seconds, whole, count = command(*logs)
    if count < size - PER_STEP * len(logs):
        raise SystemExit(f"the report counted {count:,} of {size:,} events")
    million = fixed + (seconds - fixed) * (MILLION - few) / (count - few)
    ratio = million / (parse_only(logs) * MILLION / count)
    # A series' curve grows until it has all its bins, which a short log does not reach.
    growth_target = GROWTH_TARGET if size // 2 // PER_STEP // len(logs) >= BINS else None
    print(
        f"report,      {kind:13}{ratio:5.2f}x json.loads{verdict(ratio, REPORT_TARGETS.get(kind))}"
        f", {million:.1f} s a million; {whole:.0f} MB, {whole / half:.2f}x that of half the log"
        f"{verdict(whole / half, growth_target)}",
        flush=True,
    )
    for log in logs:
        log.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--full", action="store_true")
    parser.add_argument("kinds", nargs="*", default=["structlog", *KINDS])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.kinds:
            seeds = templates(name, Path(scratch))
            if name != "ranks":
                measure_reading(name, Path(scratch), seeds)
            measure_report(name, Path(scratch), seeds, MILLION if options.full else USUAL_LINES)
