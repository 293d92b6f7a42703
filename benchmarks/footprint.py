"""What asyncmon costs its host: at import, when idle, in memory, and in a training step."""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import asyncmon
from asyncmon.sinks import JsonlSink


def verdict(value: float, target: float) -> str:
    return f"at most {target}: {'met' if value <= target else 'MISSED'}"


def import_ms(module: str, after: str) -> float:
    """With cached bytecode, as an installed package has. The first run writes it."""
    code = f"import time, {after}; t = time.perf_counter(); import {module}"
    command = [sys.executable, "-c", f"{code}; print(time.perf_counter() - t)"]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = [float(subprocess.check_output(command, env=env)) for _ in range(10)]
    return 1000 * statistics.median(runs[1:])


def imports() -> None:
    own = import_ms("asyncmon", after="anyio, numpy, structlog")
    print(f"import asyncmon, after its dependencies: {own:.1f} ms  {verdict(own, 30)}")
    plugin = import_ms("_asyncmon_pytest", after="pytest")
    print(f"loading the pytest plugin: {plugin:.1f} ms  {verdict(plugin, 50)}")


def many_stats() -> None:
    bus = asyncmon.Bus()
    bus.configure(window_size=2)
    tracemalloc.start()
    stats = [bus.get_stat(f"stat{number}") for number in range(10_000)]
    empty = tracemalloc.get_traced_memory()[0]
    for stat in stats:
        stat.add_many([1.0 + n for n in range(100)])
        stat.close_window()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(f"10,000 stats: {empty / 1e6:.1f} MB new, {used / 1e6:.1f} MB after 100 samples each")
    time.sleep(5)  # for the last windows to end
    cpu, wall = time.process_time(), time.perf_counter()
    time.sleep(5)
    share = (time.process_time() - cpu) / (time.perf_counter() - wall)
    print(f"10,000 stats, idle: {share:.4%} of a core")


def flood() -> None:
    """Every event has a new name and goes to a handler that is stuck."""
    bus, resume, blocks = asyncmon.Bus(), threading.Event(), []
    logging.getLogger("asyncmon").disabled = True  # it would report the drops
    with bus.register_event_handler(lambda event: resume.wait(), threaded=True):
        for million in range(10):
            for number in range(million * 10**6, (million + 1) * 10**6):
                bus.emit(f"name{number}")
                bus.record("x", number * 0.5)
            blocks.append(sys.getallocatedblocks())
        resume.set()
    print(
        f"allocated blocks over ten million events and samples: {blocks[0]:,} after a million, "
        f"{blocks[-1]:,} at last, {max(blocks):,} at most"
    )


def overhead(report: Callable[[int], None], work: Callable[[], None]) -> tuple[float, float]:
    """The median seconds in a step, and the mean seconds in the report that follows each."""
    bare, extra = [], []
    for step in range(512):
        start = time.perf_counter()
        work()
        middle = time.perf_counter()
        report(step)
        extra.append(time.perf_counter() - middle)
        bare.append(middle - start)
    return statistics.median(bare), statistics.fmean(extra)


def slowdown(report: Callable[[int], None], work: Callable[[], None], bus: asyncmon.Bus) -> float:
    """The seconds that a step gains in all, with the sink's thread competing for the GIL."""

    def run(after_step: Callable[[int], None]) -> float:
        start = time.perf_counter()
        for step in range(32):
            work()
            after_step(step)
        bus.flush()
        return (time.perf_counter() - start) / 32

    return statistics.median(run(report) - run(lambda step: None) for _ in range(61))


def training_step() -> None:
    """The calls are timed right after a real step, so they meet the caches as it leaves them."""
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(128, 256)
    names = [f"value{number}" for number in range(10)]

    def work() -> None:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    def measure(title: str, bus: asyncmon.Bus) -> None:
        def report(step: int) -> None:
            for name in names:
                bus.record(name, 0.5)
            for name in ("load", "forward", "backward"):
                with bus.timer(name):
                    pass
            bus.step(step)

        report(0)
        seconds, extra = overhead(report, work)
        extra -= overhead(lambda step: None, work)[1]  # the measurement's own cost
        percent = extra / 0.005 * 100
        print(
            f"10 records, 3 timers and step(), {title}: {extra * 1e6:.0f} us after a "
            f"{seconds * 1e3:.1f} ms step, {percent:.2f}% of 5 ms  {verdict(percent, 1)}"
        )
        print(f"  the whole step takes {slowdown(report, work, bus) * 1e6:.0f} us longer")

    with tempfile.TemporaryDirectory() as folder:
        for window, logged in ((10, True), ("step", False), ("step", True)):
            bus = asyncmon.Bus()
            bus.configure(window_size=window)  # type: ignore[arg-type]
            sink = JsonlSink(Path(folder, "run.jsonl"))
            with bus.register_event_handler(sink, match="*" if logged else "nothing"):
                measure(f"windows of {window!r}, {'a JsonlSink' if logged else 'no sink'}", bus)


if __name__ == "__main__":
    imports()
    many_stats()
    training_step()
    flood()
