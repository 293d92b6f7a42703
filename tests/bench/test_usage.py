import time

import numpy as np
import pytest


def test_peak_memory_is_the_runs_own_and_includes_a_brief_peak(run_python):
    done = run_python("""
        import mmap
        from asyncmon.bench import ThroughputBenchmark

        def touch():
            with mmap.mmap(-1, size) as pages:  # which no allocator keeps for later
                pages[::4096] = bytes(len(range(0, size, 4096)))

        for size in (1, 100_000_000, 1):
            bench = ThroughputBenchmark(touch)
            bench.add_input()
            print(bench.benchmark(1, 0, 1).peak_memory)
    """)
    before, during, after = map(int, done.stdout.split())
    assert np.subtract([during, after], before) == pytest.approx([1e8, 0], abs=1e7)


def test_cpu_time_is_that_of_the_measured_calls(bench_of, as_model):
    def model():
        until = time.thread_time() + 0.01
        while time.thread_time() < until:
            pass

    before = time.process_time()
    stats = bench_of(as_model(model)).benchmark(1, 5, 5)
    assert 0.05 <= stats.cpu_time <= time.process_time() - before - 0.05
    assert stats.cpu_use == stats.cpu_time / stats.total_time_seconds
