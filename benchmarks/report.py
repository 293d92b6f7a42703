"""`asyncmon report` on a million events of each kind: its time, and that its memory is flat.

Each log is read by the real command in a new process, start-up included. The peer is the least
that any Python reader does: `json.loads` on each line. Run: python benchmarks/report.py [KIND...]
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

import asyncmon as mon
from asyncmon.sinks import JsonlSink

EVENTS = 1_000_000
TARGET_SECONDS = 10
TARGET_GROWTH = 1.2  # of peak memory, from a fifth of the log to all of it
STEPS = 500  # that are really logged; the log repeats them with later steps and times
FIRST_SECOND = 1_767_225_600

# A process starts with its parent's peak memory as its own, so a small one has to start it.
LAUNCHER = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - began, peak, file=sys.stderr)
"""

rng = np.random.default_rng(0)


def plain(bus: mon.Bus) -> None:
    for route in range(20):
        bus.emit(f"request{route}", seconds=rng.lognormal(-4), size=512, path="/items")


def one_sample(bus: mon.Bus) -> None:
    for index in range(20):
        bus.record(f"loss{index}", rng.lognormal())


def training(bus: mon.Bus) -> None:
    """Of twenty events, twelve are single values, six are timers of 16 calls and two are plain."""
    for index in range(12):
        bus.record(f"loss{index}", rng.lognormal())
    for index in range(6):
        bus.get_stat(f"wait{index}", unit="s").add_many(rng.lognormal(-4, 0.3, 16))
    for _ in range(2):
        bus.emit("episode", reward=rng.normal(), length=200)


def full_windows(bus: mon.Bus) -> None:
    for index in range(20):
        bus.get_stat(f"wait{index}", unit="s").add_many(rng.lognormal(-4, 0.3, 100))


def logged(step: Callable[[mon.Bus], None], folder: Path) -> list[dict[str, object]]:
    bus, path = mon.Bus(), folder / "seed.jsonl"
    bus.configure(window_size="step")
    with bus.register_event_handler(JsonlSink(path), capacity=EVENTS):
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
    holes = {"step": "STEP", "time_ns": "TIME"}
    lines = [
        json.dumps(each | holes, separators=(",", ":")) for each in logged(KINDS[kind], folder)
    ]
    return [x.replace('"STEP"', "%(step)d").replace('"TIME"', "%(ns)d") + "\n" for x in lines]


def extend(path: Path, lines: list[str], start: int, stop: int) -> None:
    with path.open("a") as file:
        for step in range(start // 20, stop // 20):
            second = FIRST_SECOND + step
            iso = datetime.fromtimestamp(second + 0.25, UTC).isoformat()
            values = {"step": step, "ns": second * 10**9, "iso": iso}
            file.writelines(lines[(step * 20 + i) % len(lines)] % values for i in range(20))


def run(*args: str) -> tuple[float, float, str]:
    """Seconds, peak megabytes and output of a new interpreter."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, peak = map(float, done.stderr.split())
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3), done.stdout


def measure(kind: str, folder: Path) -> None:
    path, lines = folder / f"{kind}.jsonl", templates(kind, folder)
    command = "-m", "asyncmon", "report", str(path)
    extend(path, lines, 0, EVENTS // 5)
    _, small, _ = run(*command)
    extend(path, lines, EVENTS // 5, EVENTS)
    seconds, large, output = run(*command)
    assert output.startswith(f"{EVENTS:,} events")
    peer, _, _ = run("-c", f"import json\nfor line in open({str(path)!r}): json.loads(line)")
    met = seconds < TARGET_SECONDS and large < small * TARGET_GROWTH
    print(
        f"{kind:13}{path.stat().st_size / 1e6:7.0f} MB{seconds:8.1f} s{seconds / peer:13.2f}x"
        f"{small:10.0f} MB{large:6.0f} MB  {'met' if met else 'MISSED'}",
        flush=True,
    )
    path.unlink()


KINDS = {each.__name__: each for each in (plain, one_sample, training, full_windows)}

if __name__ == "__main__":
    print(f"Targets: {EVENTS:,} events in {TARGET_SECONDS} s; memory grows under {TARGET_GROWTH}x")
    print(f"{'log':13}{'size':>10}{'time':>10}{'/ json.loads':>14}{'at a fifth':>13}{'at all':>9}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or ["structlog", *KINDS]:
            measure(name, Path(scratch))
