"""What asyncmon costs its host: at import, when idle, and in memory."""

import logging
import os
import statistics
import subprocess
import sys
import threading
import time
import tracemalloc

import asyncmon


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
    own = import_ms("asyncmon", after="anyio, msgspec, numpy, structlog")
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


if __name__ == "__main__":
    imports()
    many_stats()
    flood()
