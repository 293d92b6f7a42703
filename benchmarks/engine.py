"""The benchmark engine beside torch's ThroughputBenchmark.

python benchmarks/engine.py [overhead] [growth] [mlp]
"""

import argparse
import os
import statistics
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

# `torch.set_num_threads` does not reach the threads of torch's benchmark, whose matrix products
# would then spin on every core. These are read when torch is imported.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"

import torch

from asyncmon.bench import ThroughputBenchmark


def report(label: str, figures: str, ratio: float, *, most: float = 0, least: float = 0) -> None:
    target = "no target"
    if most or least:
        met = ratio <= most if most else ratio >= least
        target = f"at most {most}x" if most else f"at least {least}x"
        target += ": met" if met else ": MISSED"
    print(f"{label:<46}{figures:<34}{ratio:6.2f}x  ({target})", flush=True)


def throughput(kind: Any, model: Any, example: torch.Tensor, **options: Any) -> float:
    bench = kind(model)
    bench.add_input(example)
    return float(bench.benchmark(num_warmup_iters=200, **options).iters_per_second)


ours = partial(throughput, ThroughputBenchmark)
theirs = partial(throughput, torch.utils.ThroughputBenchmark)


def plain_loop(model: Any, example: torch.Tensor, num_iters: int) -> float:
    began = time.perf_counter()
    for _ in range(num_iters):
        model(example)
    return num_iters / (time.perf_counter() - began)


def in_turns(rounds: int, *runs: Callable[[], float]) -> list[float]:
    """Each run's median. Taking turns spreads the machine's drift over all of them."""
    results = [[run() for run in runs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def overhead() -> None:
    given = torch.nn.Identity(), torch.ones(1)
    a, b = in_turns(25, *(partial(run, *given, num_iters=10_000) for run in (ours, theirs)))
    figures = f"{1e6 / a:.2f} us, torch {1e6 / b:.2f} us"
    report("identity nn.Module, per iteration", figures, b / a, most=0.25)


def growth() -> None:
    run = partial(ours, torch.nn.Identity(), torch.ones(1))
    few, many = in_turns(15, partial(run, num_iters=20_000), partial(run, num_iters=200_000))
    figures = f"{1e6 / many:.2f} us, against {1e6 / few:.2f} us"
    report("time per iteration, 10x the iterations", figures, few / many, most=1.1)

    def peak_bytes(iterations: int) -> int:
        tracemalloc.start()
        # A report adds a fixed amount for a moment, and only the long run would live to see one.
        run(num_iters=iterations, interval=3600)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    few, many = peak_bytes(20_000), peak_bytes(200_000)
    figures = f"{many / 1024:.0f} KiB, against {few / 1024:.0f} KiB"
    report("peak memory, 10x the iterations", figures, many / few, most=1.5)


def mlp() -> None:
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64)
    eager, example = torch.nn.Sequential(*layers).eval(), torch.randn(16, 64)
    for kind, model, least in (("eager", eager, 1.5), ("scripted", torch.jit.script(eager), 0.85)):

        def show(label: str, a: float, b: float, least: float = 0, kind: str = kind) -> None:
            report(f"MLP, {kind}, {label}", f"{a:,.0f}/s, torch {b:,.0f}/s", a / b, least=least)

        our_run, their_run = (partial(run, model, example) for run in (ours, theirs))
        one = {"num_iters": 5_000}
        show("1 thread", *in_turns(5, partial(our_run, **one), partial(their_run, **one)), least)
        if kind == "scripted":  # the most that any caller in Python could reach
            bare = partial(plain_loop, model.forward, example, **one)
            show("a bare Python loop", *in_turns(5, bare, partial(their_run, **one)))
        two = {"num_calling_threads": 2, "num_iters": 20_000}
        processes, threads, peer = in_turns(
            3,
            partial(our_run, callers="process", **two),
            partial(our_run, **two),
            partial(their_run, **two),
        )
        show("2 threads", threads, peer)
        show("2 processes against 2 threads", processes, peer, 1.5)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (overhead, growth, mlp)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help="all, unless named")
    names = parser.parse_args().checks or list(checks)
    if unknown := set(names) - set(checks):
        parser.error(f"unknown check {unknown.pop()!r}: choose from {', '.join(checks)}")
    with torch.no_grad():
        for name in names:
            checks[name]()
