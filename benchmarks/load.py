"""Open-loop latency beside queueing theory and MLPerf LoadGen, and how often `compare` is right.

python benchmarks/load.py [queue] [stall] [same] [slower] [--seconds 60] [--trials 20]
"""

import argparse
import itertools
import queue
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from asyncmon.bench import ThroughputBenchmark, compare

RATE = 100
SERVICE = 0.005


def report(label: str, figures: str, target: str, met: bool) -> None:
    print(f"{label:<34}{figures:<44}({target}: {'met' if met else 'MISSED'})", flush=True)


def benchmark_of(model: Callable[[], object]) -> ThroughputBenchmark:
    bench = ThroughputBenchmark(model)
    bench.add_input()
    return bench


def serve() -> None:
    time.sleep(SERVICE)


def loadgen_mean_latency(seconds: float) -> float:
    """LoadGen's Server scenario, with one thread that serves a queue."""
    import mlperf_loadgen as loadgen

    waiting: queue.SimpleQueue[int | None] = queue.SimpleQueue()

    def issue(samples: list[loadgen.QuerySample]) -> None:
        for sample in samples:
            waiting.put(sample.id)

    def work() -> None:
        for query in iter(waiting.get, None):
            serve()
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])

    settings = loadgen.TestSettings()
    settings.scenario = loadgen.TestScenario.Server
    settings.mode = loadgen.TestMode.PerformanceOnly
    settings.server_target_qps = RATE
    settings.min_duration_ms = round(seconds * 1000)
    settings.min_query_count = 1
    system = loadgen.ConstructSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    with tempfile.TemporaryDirectory() as folder:
        logs = loadgen.LogSettings()
        logs.log_output.outdir = folder
        logs.enable_trace = False
        loadgen.StartTestWithLogSettings(system, library, settings, logs)
        summary = Path(folder, "mlperf_log_summary.txt").read_text()
    waiting.put(None)
    worker.join()
    loadgen.DestroyQSL(library)
    loadgen.DestroySUT(system)
    [nanoseconds] = re.findall(r"Mean latency \(ns\)\s*: (\d+)", summary)
    return int(nanoseconds) / 1e9


def check_queue(seconds: float) -> None:
    stats = benchmark_of(serve).benchmark(rate=RATE, duration=seconds)
    mean, service = stats.latency.mean, stats.service_time.mean
    busy = RATE * service
    theory = service + busy * service / (2 * (1 - busy))
    for peer, theirs in (("M/D/1", theory), ("LoadGen", loadgen_mean_latency(seconds))):
        figures = f"{mean * 1e3:.3f} ms against {theirs * 1e3:.3f} ms, {mean / theirs:.3f}x"
        report(f"mean latency beside {peer}", figures, "within 10%", abs(mean / theirs - 1) <= 0.1)


def check_stall() -> None:
    calls = itertools.count()
    bench = benchmark_of(lambda: time.sleep(1 if next(calls) == 500 else SERVICE))
    stats = bench.benchmark(rate=RATE, duration=10)
    p99, service_p99 = stats.latency.quantile(0.99), stats.service_time.quantile(0.99)
    figures = f"{p99:.3f} s (of service time alone, {service_p99:.3f} s)"
    report("p99 with one 1 s stall", figures, "over 0.8 s", p99 > 0.8)


def verdicts(extra_work: float) -> Iterator[str]:
    """Compare real computation, so that the machine's noise is in the repeats."""
    old = benchmark_of(lambda: sum(range(1000, 3000)))
    new = benchmark_of(lambda: sum(range(1000, 3000 + round(2000 * extra_work))))
    return (compare(old, new, seed=1000 * trial).verdict for trial in range(arguments.trials))


def check_same() -> None:
    wrong = sum(verdict != "inconclusive" for verdict in verdicts(0))
    figures = f"different in {wrong} of {arguments.trials}"
    report("a model against itself", figures, "at most 1", wrong <= 1)


def is_caught(slowdown: float) -> bool:
    """Nine times in ten. It stops at the miss that settles it."""
    misses = (verdict for verdict in verdicts(slowdown) if verdict != "slower")
    return next(itertools.islice(misses, arguments.trials // 10, None), None) is None


def check_slower() -> None:
    smallest = next(filter(is_caught, (0.02, 0.03, 0.05, 0.1, 0.2)), 1)
    if smallest == 0.02 and is_caught(0.01):
        smallest = 0.01
    figures = f"{smallest:.0%}" if smallest < 1 else "over 20%"
    figures += f", in {arguments.trials} trials each"
    report("least slowdown caught 9 in 10", figures, "at most 2%", smallest <= 0.02)


if __name__ == "__main__":
    checks = {
        "queue": lambda: check_queue(arguments.seconds),
        "stall": check_stall,
        "same": check_same,
        "slower": check_slower,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help="all, unless named")
    parser.add_argument("--seconds", type=float, default=60, help="of each side of `queue`")
    parser.add_argument("--trials", type=int, default=20, help="of `same` and `slower`")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(checks):
        parser.error(f"unknown check {unknown.pop()!r}: choose from {', '.join(checks)}")
    for name in arguments.checks or checks:
        checks[name]()
