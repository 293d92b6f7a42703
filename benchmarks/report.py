"""A run's size on disk, and reading logs: `read_events`, and `asyncmon report` with its memory.

The peer is the least that any Python reader does: `json.loads` on each line, on one core. The
report is the real command in a new process, on a million lines. It may use all cores, so it is
given both by the clock, which its targets are for, and as the CPU time of all its processes.

Run: python benchmarks/report.py [KIND...]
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
from typing import NamedTuple

import numpy as np

import asyncmon as mon
from asyncmon.sinks import JsonlSink, read_events

LINES = 1_000_000
READ_LINES = 20_000
READ_TARGETS = {"one_sample": 1.0}
REPORT_TARGETS = {"plain": 1.5, "full_windows": 0.4, "ranks": 0.4}
BYTES_TARGET = 60  # on disk, for a window of one sample
GROWTH_TARGET = 1.2  # of peak memory, from half the log to all of it
RANKS = 64
PER_STEP = 20  # lines
STEPS = 100  # that are really logged; the log repeats them with later steps and times
FIRST_SECOND = 1_767_225_600

# A process starts with its parent's peak memory as its own, so a small one has to start it.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.monotonic()
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - began, used.ru_utime + used.ru_stime, used.ru_maxrss, file=sys.stderr)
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


class Report(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # the peak of its largest process
    events: int


def command(*logs: Path) -> Report:
    arguments = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "asyncmon", "report", *logs]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    seconds, cpu, peak = map(float, done.stderr.split())
    count = done.stdout.partition(" event")[0].split()[-1].replace(",", "")
    return Report(seconds, cpu, peak / (1e6 if sys.platform == "darwin" else 1e3), int(count))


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


def measure_report(kind: str, folder: Path, lines: list[str]) -> None:
    logs = [folder / f"{rank}.jsonl" for rank in range(RANKS if kind == "ranks" else 1)]
    extend(logs, lines, 0, LINES // 2)
    half = command(*logs)
    extend(logs, lines, LINES // 2, LINES)
    rounds = [(command(*logs), parse_only(logs)) for _ in range(3)]
    whole, peer = sorted(rounds, key=lambda both: both[0].seconds / both[1])[1]
    if whole.events < LINES - PER_STEP * len(logs):
        raise SystemExit(f"the report counted {whole.events:,} of {LINES:,} events")
    ratio = whole.seconds / peer
    growth = whole.megabytes / half.megabytes
    print(
        f"report,      {kind:13}{ratio:5.2f}x json.loads{verdict(ratio, REPORT_TARGETS.get(kind))}"
        f", {whole.cpu_seconds / peer:.2f}x in CPU time, {whole.seconds:.1f} s; "
        f"{whole.megabytes:.0f} MB in a process, {growth:.2f}x that of half the log"
        f"{verdict(growth, GROWTH_TARGET)}",
        flush=True,
    )
    for log in logs:
        log.unlink()


def measure_size(folder: Path) -> None:
    """Of a whole run's folder: five timers, five counters and forty numbers in each step."""
    with mon.track(folder, window_size="step"):
        for step in range(LINES // 50):
            with mon.timer("train/step"):
                for phase in ("data", "forward", "backward", "optimizer"):
                    with mon.timer(f"train/{phase}"):
                        pass
            for index in range(5):
                mon.counter(f"count/c{index}").inc(32)
            mon.record_many({f"metrics/m{index}": rng.random() for index in range(40)}, step=step)
            if step % 100 == 0:
                mon.flush()
    [log] = folder.glob("*.jsonl")
    windows = sum(isinstance(event, mon.StatEvent) for event in read_events(log))
    each = sum(file.stat().st_size for file in folder.iterdir()) / windows
    outcome = "met" if each <= BYTES_TARGET else "MISSED"
    print(f"on disk: {each:.0f} bytes a window, of {windows:,} (target {BYTES_TARGET}, {outcome})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("kinds", nargs="*", default=["size", "structlog", *KINDS])
    for name in parser.parse_args().kinds:
        with tempfile.TemporaryDirectory() as scratch:
            if name == "size":
                measure_size(Path(scratch))
                continue
            seeds = templates(name, Path(scratch))
            if name != "ranks":
                measure_reading(name, Path(scratch), seeds)
            measure_report(name, Path(scratch), seeds)
