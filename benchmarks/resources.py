"""The share of a core that `watch_resources` takes at its default interval.

An otherwise idle process is watched, with a log, and its CPU time is set against the time that
passes. It is measured alone, and with eight forked children that share a gigabyte with it.
"""

import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import asyncmon as mon
from asyncmon.sinks import JsonlSink

TARGET = 0.003
SECONDS = 25.0


def share_of_a_core(log: Path) -> float:
    bus = mon.Bus()
    with bus.register_event_handler(JsonlSink(log)), mon.watch_resources(bus=bus):
        time.sleep(5)  # past the first window, which imports and sets up
        cpu, wall = time.process_time(), time.monotonic()
        time.sleep(SECONDS)
        return (time.process_time() - cpu) / (time.monotonic() - wall)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        shares = {"alone": share_of_a_core(Path(folder, "alone.jsonl"))}
        shared = b"x" * 2**30
        with multiprocessing.get_context("fork").Pool(8):
            shares["8 children, 1 GiB"] = share_of_a_core(Path(folder, "children.jsonl"))
        del shared
    for case, share in shares.items():
        verdict = "ok" if share < TARGET else "MISSED"
        print(f"watch_resources, {case}: {share:.3%} of a core (target {TARGET:.1%}) {verdict}")
    return int(max(shares.values()) >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
