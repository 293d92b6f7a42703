"""Arrivals, overload and warnings, on virtual time, so that every figure is exact."""

import itertools
import threading
from dataclasses import replace

import anyio
import numpy as np
import pytest

from asyncmon import Summary
from asyncmon.bench import sweep
from asyncmon.bench._callers.totals import CallTotals
from asyncmon.bench._engine.warnings import Evidence, warnings_for


@pytest.fixture
def serving(bench_of, virtual_time):
    """Run a model whose calls take these times, and the last of them from then on."""

    def run(*costs, **options):
        costs = itertools.chain(costs, itertools.repeat(costs[-1]))
        return bench_of(lambda: virtual_time.spend(next(costs))).benchmark(1, 0, **options)

    return run


def test_a_duration_ends_the_run_with_the_call_that_crosses_it(bench_of, as_model, virtual_time):
    stats = bench_of(as_model(lambda: virtual_time.spend(0.3))).benchmark(duration=1)
    assert (stats.num_iters, stats.total_time_seconds) == (4, 1.2)


def test_constant_arrivals_keep_to_an_absolute_schedule(bench_of, virtual_time):
    begins, start, virtual_time.oversleep = [], virtual_time.ns, 0.002
    bench = bench_of(lambda: begins.append(virtual_time.ns - start))
    stats = bench.benchmark(1, 0, rate=100, arrivals="constant", duration=30)
    assert begins[1:] == [i * 10_000_000 + 2_000_000 for i in range(1, 3000)]
    assert stats.iters_per_second == 100


def test_poisson_arrivals_are_exponential_and_seeded(bench_of, virtual_time):
    def gaps(seed):
        begins = []
        bench_of(lambda: begins.append(virtual_time.ns)).benchmark(1, 0, 9000, rate=50, seed=seed)
        return np.diff(begins) / 1e9

    assert gaps(1).tolist() == gaps(1).tolist() != gaps(2).tolist()
    assert (gaps(1).mean(), gaps(1).std()) == pytest.approx((0.02, 0.02), rel=0.05)


def test_mean_latency_is_what_queueing_theory_says(serving):
    stats = serving(0.005, rate=100, duration=300)
    assert stats.latency.mean == pytest.approx(0.0075, rel=0.02)  # M/D/1 at half load.
    assert stats.queue_time.mean + stats.service_time.mean == pytest.approx(stats.latency.mean)
    assert stats.latency_avg_ms == pytest.approx(stats.latency.mean * 1e3)
    assert not stats.warnings


def test_a_stall_shows_in_the_tail_and_is_not_overload(serving):
    stats = serving(*[0.005] * 500, 1, 0.005, rate=100, duration=10)
    assert stats.latency.quantile(0.99) > 0.8
    assert stats.service_time.quantile(0.99) == pytest.approx(0.005, rel=0.01)
    assert not stats.overloaded


@pytest.mark.parametrize("length", [{"duration": 10**6}, {"num_iters": 10**12}])
@pytest.mark.parametrize("rate", [1000, 1e15])
def test_heavy_overload_gives_up_once_the_queue_is_too_old(serving, rate, length):
    stats = serving(0.01, rate=rate, max_queue_time=2, **length)
    assert stats.overloaded
    assert "overload" in stats.warnings
    assert 2 <= stats.total_time_seconds < 2.5
    assert stats.iters_per_second == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(("rate", "overloaded"), [(50, False), (90, False), (115, True)])
def test_overload_is_reported_even_if_every_call_was_served(serving, rate, overloaded):
    stats = serving(0.01, rate=rate, num_iters=1000)
    assert (stats.num_iters, stats.overloaded) == (1000, overloaded)


def test_a_burst_in_a_short_run_is_seldom_taken_for_overload(serving):
    def share_overloaded(rate):
        return np.mean([serving(0.01, rate=rate, seed=seed).overloaded for seed in range(100)])

    assert share_overloaded(85) <= 0.02
    assert share_overloaded(140) >= 0.98


@pytest.mark.parametrize("callers", ["thread", "task"])
def test_one_caller_that_gives_up_ends_the_run_for_all(bench_of, bus, virtual_time, callers):
    calls, one_left, second_arrival = itertools.count(), threading.Event(), virtual_time.ns + 10**9
    together = threading.Barrier(2, lambda: virtual_time.spend(6.5), timeout=60)
    bus.register_event_handler(lambda _: one_left.set(), match="bench.caller.finish")

    def model():
        """Two calls stall until 7.5 s: too long for the arrival at 2 s, not for that at 3 s."""
        if (call := next(calls)) == 0:
            virtual_time.ns = second_arrival
        if call < 2 and together.wait():
            one_left.wait(60)

    async def on_a_thread():
        await anyio.to_thread.run_sync(model)

    load = {"rate": 1, "arrivals": "constant", "interval": 1000}
    stats = bench_of(model if callers == "thread" else on_a_thread).benchmark(2, 0, 8, **load)
    assert (stats.overloaded, stats.num_iters) == (True, 2)


def test_a_run_in_which_nothing_arrives_still_prints(serving):
    stats = serving(0.01, rate=1e-9, duration=1)
    assert (stats.num_iters, stats.iters_per_second) == (0, 0)
    assert "\nlatency     - " in str(stats)


def test_no_caller_begins_before_its_arrival_on_the_real_clock(bench_of, as_model):
    load = {"rate": 500, "arrivals": "constant", "duration": 0.1, "max_queue_time": 1000}
    stats = bench_of(as_model(int)).benchmark(3, **load)
    assert stats.num_iters == stats.queue_time.count == 50
    assert stats.queue_time.min >= 0


def test_goodput_counts_the_calls_within_the_limit(serving):
    stats = serving(*[0.03] * 25, 0.01, latency_limit=0.01)
    assert (stats.num_over_limit, stats.goodput) == (25, 75 / 1.5)
    assert serving(0.01).goodput is None


def test_errors_can_be_counted_instead(bench_of, as_model, logged):
    calls = itertools.count()

    def model():
        if next(calls) % 4 == 0:
            raise ValueError("bad\x1b[2J")

    stats = bench_of(as_model(model)).benchmark(1, 4, on_error="count")
    assert (stats.num_iters, stats.num_errors) == (75, 25)
    assert "25 of 100 calls failed: 25 × ValueError: bad\\x1b[2J" in str(stats)
    assert logged("bench.finish")[0]["errors"] == 25


def test_a_model_that_always_fails_still_ends_on_time(bench_of, as_model, virtual_time):
    model = as_model(lambda: virtual_time.spend(0.25) + 1)
    stats = bench_of(model).benchmark(duration=1, on_error="count")
    assert (stats.num_iters, stats.num_errors) == (0, 4)


def test_a_p99_needs_459_calls(serving):
    assert "p99 needs 459" in serving(0.001, num_iters=458).warnings["few_samples"]
    assert "few_samples" not in serving(0.001, num_iters=459).warnings


def test_a_late_generator_is_told_apart_from_a_queue(serving, virtual_time):
    assert "late_generator" not in serving(0.009, rate=100).warnings
    virtual_time.oversleep = 0.004
    assert "late_generator" in serving(0.001, rate=10).warnings


@pytest.mark.parametrize("server", [False, True])
def test_a_late_loop_delays_a_servers_first_token_more_than_once(serving, server):
    times = Summary.of([0.106])
    stats = replace(serving(0.1, rate=1), latency=times, ttft=times)
    evidence = Evidence(CallTotals(latency_if_on_time=Summary.of([0.1])), 1, (), 0, False, server)
    assert ("late_generator" in warnings_for(stats, evidence)) == server


def test_a_rate_at_which_a_server_refuses_calls_is_not_the_best(bench_of, virtual_time):
    free_ns = 0

    def server():
        nonlocal free_ns
        if virtual_time.ns < free_ns:
            raise OSError("503")
        free_ns = virtual_time.ns + 10**7

    load = {"arrivals": "constant", "duration": 3, "on_error": "count"}
    result = sweep(bench_of(server), rate=[50, 90, 400], **load)
    assert result.runs[2].steady_rate > 90 == result.best.offered_rate


@pytest.mark.parametrize(
    ("rates", "warns"), [([100, 105, 109], False), ([100, 105, 111], True), ([100, 200], False)]
)
def test_throughput_is_unsettled_if_three_intervals_differ_by_a_tenth(serving, rates, warns):
    evidence = Evidence(CallTotals(), 1, rates, 0.0, uses_torch=False, calls_a_server=False)
    assert ("unsettled" in warnings_for(serving(0.001), evidence)) == warns


def test_a_model_that_keeps_slowing_down_is_unsettled(bench_of, bus, virtual_time):
    costs, reported = iter([1, 2, 3, 4, 0]), threading.Semaphore(0)
    bus.register_event_handler(lambda e: e.data["count"] and reported.release(), match="bench.lat*")

    def model():
        cost = next(costs)
        while cost != 1 and not reported.acquire(timeout=0.005):
            virtual_time.spend(0.001)  # Let an interval pass, so that the last call is reported.
        virtual_time.spend(cost)

    assert "unsettled" in bench_of(model).benchmark(1, 0, 5, interval=0.001).warnings


def test_more_threads_than_cores_is_a_warning(bench_of, monkeypatch):
    monkeypatch.setattr("asyncmon.bench._engine.environment._cores", lambda: 2)
    assert "oversubscribed" not in bench_of(int).benchmark(2).warnings
    assert "oversubscribed" in bench_of(int).benchmark(3).warnings
