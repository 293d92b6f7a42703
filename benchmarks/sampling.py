"""Whether sampling is right, and what it costs.

    python benchmarks/sampling.py [shares] [cost]

`shares`: programs time their two parts themselves, and are sampled for 10 s: on a
quiet machine, and beside a spinning process for each core.
`cost`: the CPU time of sampling, once its first seconds at the full rate are over, and the bytes
that it logs. A busy program's is that of the sampler's thread plus that of its signals.
"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import psutil

import asyncmon as mon
from asyncmon import runs
from asyncmon._probes.sampling import kernel, main_thread
from asyncmon._runtime import scheduler

MOST_ERROR = 0.05
MOST_CPU = 0.005
MOST_BYTES_AN_HOUR = 5e6
SECONDS = 10  # which are 500 times the default interval

truth: Counter[str] = Counter()
matrix = np.ones((500, 500))


def spin(seconds: float) -> Callable[[], object]:
    def work() -> None:
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass

    return work


def count(seconds: float) -> Callable[[], object]:
    """A fixed amount of work, of roughly that length. Unlike `spin`, no wait for a core ends it."""

    def work() -> None:
        for _ in range(int(seconds * 3e7)):
            pass

    return work


def sleep(seconds: float) -> Callable[[], object]:
    return lambda: time.sleep(seconds)


def first(work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    truth["first"] += time.perf_counter() - began


def second(work: Callable[[], object]) -> None:
    began = time.perf_counter()
    work()
    truth["second"] += time.perf_counter() - began


def in_turn(one: Callable[[], object], other: Callable[[], object]) -> Callable[[], None]:
    def program() -> None:
        while truth.total() < SECONDS:
            first(one)
            second(other)

    return program


def on_a_loop(
    burst: float, work: Callable[[float], Callable[[], object]] = spin
) -> Callable[[], None]:
    async def main() -> None:
        while truth.total() < SECONDS:
            first(work(0.7 * burst))
            await asyncio.sleep(0)
            second(work(0.3 * burst))
            await asyncio.sleep(0)

    return lambda: asyncio.run(main())


PROGRAMS = {
    "bursts of 0.4 ms on a loop": on_a_loop(0.0004),
    "bursts of 2 ms on a loop": on_a_loop(0.002),
    "bursts of 20 ms on a loop": on_a_loop(0.02),
    "two sleeps": in_turn(sleep(0.007), sleep(0.003)),
    "computing and a sleep": in_turn(spin(0.004), sleep(0.003)),
    "a long call that keeps the GIL": in_turn(lambda: sum(range(5_000_000)), spin(0.03)),
    "a call of a few ticks": in_turn(lambda: sum(range(350_000)), spin(0.005)),
    "an operator that lets go of it": in_turn(lambda: matrix @ matrix, spin(0.003)),
    "a period of 20 ms": in_turn(spin(0.014), spin(0.006)),
    "fixed work of 0.4 ms on a loop": on_a_loop(0.0004, count),
    "fixed work of 2 ms on a loop": on_a_loop(0.002, count),
    "a call of a few ticks, and fixed work": in_turn(lambda: sum(range(350_000)), count(0.005)),
    "an operator, and fixed work": in_turn(lambda: matrix @ matrix, count(0.003)),
}


def error_of(program: Callable[[], None]) -> float:
    """The sampled share of `first`, less its true share."""
    truth.clear()
    events: list[mon.Event] = []
    with mon.register_event_handler(events.append, match="asyncmon.stacks"), mon.sample_stacks():
        program()
    seen: Counter[bool] = Counter()
    for event in events:
        for state, _, seconds, frames, *_ in event.data["samples"]:
            functions = {event.data["frames"][index][2] for index in frames}
            if state != "awaiting" and functions & {"first", "second"}:
                seen["first" in functions] += seconds
    return seen[True] / seen.total() - truth["first"] / truth.total()


@contextlib.contextmanager
def loaded() -> Iterator[None]:
    command = [sys.executable, "-c", "while True: pass"]
    spinners = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def shares() -> bool:
    errors = []
    for name, program in PROGRAMS.items():
        quiet = error_of(program)
        with loaded():
            busy = error_of(program)
        errors.append(max(abs(quiet), abs(busy)))
        verdict = "ok" if errors[-1] <= MOST_ERROR else "MISSED"
        print(f"{name}: off by {quiet * 100:+.1f} points, loaded {busy * 100:+.1f} {verdict}")
    return max(errors) <= MOST_ERROR


async def with_tasks(number: int, seconds: float) -> None:
    """Ten of them work, and the others wait for their turn."""
    slots = asyncio.Semaphore(10)

    async def work() -> None:
        while True:
            async with slots:
                await asyncio.sleep(0.05)

    tasks = [asyncio.create_task(work()) for _ in range(number)]
    await asyncio.wait(tasks, timeout=seconds)


async def busy(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        spin(0.0004)()
        await asyncio.sleep(0)


def train(seconds: float) -> None:
    import torch

    torch.set_num_threads(1)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        model(torch.randn(8, 32, 64)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def cost_of(program: Callable[[float], object], folder: Path) -> tuple[float, float]:
    """The share of a core, and the bytes an hour."""
    handling = [0.0]
    on_interrupt = main_thread.MainThread.on_interrupt

    def timed(*args: object) -> None:
        began = time.thread_time()
        on_interrupt(*args)
        handling[0] += time.thread_time() - began + main_thread._DELIVERY_NS / 1e9

    def reading() -> tuple[float, float]:
        return time.monotonic(), (kernel.cpu_ns_of(sampler) or 0) / 1e9 + handling[0]

    main_thread.MainThread.on_interrupt = timed
    readings = []
    before = {thread.id for thread in psutil.Process().threads()}
    with mon.sample_stacks():
        time.sleep(0.1)
        [sampler] = {thread.id for thread in psutil.Process().threads()} - before
        with mon.track(folder, resource_interval=None):
            scheduler.call_later(30, lambda: readings.append(reading()))
            scheduler.call_later(90, lambda: readings.append(reading()))
            program(92)
    main_thread.MainThread.on_interrupt = on_interrupt
    assert runs.load(folder).bottleneck is not None
    (began, cpu_before), (ended, cpu) = readings
    [log] = folder.glob("*.jsonl")
    lines = [line for line in log.read_text().splitlines() if '"asyncmon.stacks"' in line]
    steady = lines[-3:-1]
    an_hour = sum(map(len, steady)) / sum(json.loads(line)["seconds"] for line in steady) * 3600
    return (cpu - cpu_before) / (ended - began), an_hour


def cost() -> bool:
    is_met = True
    for name, program in {
        "10 tasks": lambda seconds: asyncio.run(with_tasks(10, seconds)),
        "10,000 tasks": lambda seconds: asyncio.run(with_tasks(10_000, seconds)),
        "a busy loop": lambda seconds: asyncio.run(busy(seconds)),
        "training a transformer": train,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            share, an_hour = cost_of(program, Path(folder))
        is_ok = share < MOST_CPU and an_hour < MOST_BYTES_AN_HOUR
        is_met &= is_ok
        verdict = "ok" if is_ok else "MISSED"
        print(f"{name}: {share:.2%} of a core, {an_hour / 1e6:.1f} MB an hour {verdict}")
    return is_met


if __name__ == "__main__":
    parts = {"shares": shares, "cost": cost}
    are_met = [parts[name]() for name in sys.argv[1:] or parts]
    sys.exit(int(not all(are_met)))
