"""What asyncmon costs its host: at import, when idle, and in memory."""

import io
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import zipfile
from pathlib import Path

import asyncmon

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "fdda745"
DEPENDENCIES = "anyio, msgspec, numpy, structlog"
ROUNDS = 21


def verdict(value: float, target: float) -> str:
    return f"at most {target}: {'met' if value <= target else 'MISSED'}"


def import_ms(module: str, after: str, folder: Path = ROOT) -> float:
    """Once, from that folder. It caches the bytecode, which an installed package has too."""
    code = f"import time, {after}; t = time.perf_counter(); import {module}"
    command = [sys.executable, "-c", f"{code}; print(time.perf_counter() - t)"]
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPATH": str(folder)}
    return 1000 * float(subprocess.check_output(command, env=env, cwd=folder))


def unpack_first_release(folder: Path) -> bool:
    """False if git does not have it, as in a shallow clone."""
    command = ["git", "archive", "--format=zip", FIRST_RELEASE, "asyncmon"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return False
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    return True


def package_import() -> None:
    """In turns with the first release, so that noise hits both."""
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(scratch)
        folders = [ROOT, release] if unpack_first_release(release) else [ROOT]
        _, *rounds = [
            [import_ms("asyncmon", DEPENDENCIES, folder) for folder in folders]
            for _ in range(ROUNDS + 1)
        ]
    own, *released = map(statistics.median, zip(*rounds, strict=True))
    figure = f"import asyncmon, after its dependencies: {own:.1f} ms"
    if not released:
        print(f"{figure}, and no ratio, as git cannot give the first release ({FIRST_RELEASE})")
        return
    ratio = statistics.median(ours / theirs for ours, theirs in rounds)
    print(f"{figure}, the first release {released[0]:.1f} ms, {ratio:.2f}x  {verdict(ratio, 1.0)}")


def plugin_import() -> None:
    _, *runs = [import_ms("_asyncmon_pytest", after="pytest") for _ in range(10)]
    plugin = statistics.median(runs)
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
    package_import()
    plugin_import()
    many_stats()
    flood()
