"""Arrivals that do not wait for the model, and who is to blame when they pile up."""

import heapq
import time
from dataclasses import replace

import anyio
import numpy as np
import pytest

from asyncmon.bench import BenchmarkConfig, Repeats, bursts, compare, find_capacity, load, ramp
from asyncmon.bench._callers.unfinished import UnfinishedCalls


def served(due, services, slots):
    """When each call ends, at a server that has so many slots."""
    free, ends = [0.0] * slots, []
    for arrival, service in zip(due, services, strict=True):
        ends.append(max(arrival, heapq.heappop(free)) + service)
        heapq.heappush(free, ends[-1])
    return np.array(ends)


def shared(due, services, slots):
    """At a server that batches: beyond `slots`, all calls in flight slow down alike."""
    now, progress, running, ends = 0.0, 0.0, [], np.zeros(len(due))
    for index, arrival in enumerate([*due, np.inf]):
        while running:
            speed = min(1, slots / len(running))
            step = min(arrival - now, (running[0][0] - progress) / speed)
            now, progress = now + step, progress + step * speed
            if now >= arrival:
                break
            ends[heapq.heappop(running)[1]] = now
        if index < len(due):
            now = arrival
            heapq.heappush(running, (progress + services[index], index))
    return ends


@pytest.mark.parametrize(
    ("server", "slots", "service", "spread", "rate", "seconds", "overloaded"),
    [
        (served, 4, 0.04, 0, 200, 2, True),
        (served, 4, 0.04, 0.5, 130, 5, True),
        (served, 200, 2, 0, 125, 20, True),
        (shared, 4, 0.04, 0, 200, 2, True),
        (shared, 16, 0.5, 0.5, 50, 20, True),
        (served, 4, 0.04, 0, 80, 2, False),
        (served, 1, 0.01, 1, 70, 2, False),
        (shared, 16, 0.5, 0.5, 24, 20, False),
        (shared, 16, 0.2, 0, 70, 1.5, False),
        (served, 10**4, 2, 0, 50, 3, False),
        (served, 10**4, 1, 1, 500, 3, False),
    ],
)
def test_overload_is_seen_inside_a_server(
    server, slots, service, spread, rate, seconds, overloaded
):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(40):
        due = np.sort(random.uniform(0, seconds, random.poisson(rate * seconds)))
        services = service * random.lognormal(-(spread**2) / 2, spread, len(due))
        unfinished = UnfinishedCalls(BenchmarkConfig(rate=rate, duration=seconds))
        unfinished.add(due * 1e9, server(due, services, slots) * 1e9)
        verdicts.append(unfinished.keeps_growing())
    assert np.mean(np.equal(verdicts, overloaded)) >= 0.95


@pytest.mark.parametrize(("slots", "overloaded"), [(6, True), (11, False)])
def test_three_bursts_are_enough_to_show_overload(slots, overloaded):
    due = np.array(bursts(100, every=1, duration=3))
    unfinished = UnfinishedCalls(BenchmarkConfig(arrivals=due, duration=3))
    unfinished.add(due * 1e9, served(due, [0.1] * 300, slots) * 1e9)
    assert unfinished.keeps_growing() == overloaded


@pytest.mark.parametrize("callers", [512, None])
def test_a_server_is_overloaded_though_callers_are_free(bench_of, callers):
    slot = anyio.Lock()

    async def server():
        async with slot:
            await anyio.sleep(0.01)

    stats = bench_of(server).benchmark(callers, 0, 120, rate=1000, arrivals="constant")
    assert (stats.overloaded, stats.num_iters) == (True, 120)


@pytest.mark.anyio
@pytest.mark.parametrize("timeout", [None, 1000])
async def test_as_many_calls_are_in_flight_as_the_schedule_needs(bench_of, timeout, tmp_path):
    inside, full = [], anyio.Event()

    async def model():
        inside.append(1)
        if len(inside) == 200:
            full.set()
        await full.wait()

    load_options = {"rate": 1e5, "timeout": timeout, "max_queue_time": 1000}
    stats = await bench_of(model).abenchmark(None, 0, 200, **load_options)
    assert (stats.num_iters, stats.benchmark_config.num_calling_threads) == (200, None)
    stats.save(tmp_path / "run.json")
    assert load(tmp_path / "run.json") == stats


def test_callers_are_added_only_up_to_the_cap(bench_of, monkeypatch, logged):
    for module in ("_callers.tasks", "_engine.warnings"):
        monkeypatch.setattr(f"asyncmon.bench.{module}.MOST_CALLERS", 5)
    monkeypatch.setattr("asyncmon.bench._callers.usage.BUSY", np.inf)
    stats = bench_of(anyio.sleep, 0.001).benchmark(None, 0, arrivals=[0] * 30, max_queue_time=1000)
    assert (stats.num_iters, len(logged("bench.caller.start"))) == (30, 5)
    assert "All 5 callers were busy" in stats.warnings["few_callers"]


def test_too_few_callers_are_named_and_not_the_model(bench_of, virtual_time, monkeypatch):
    async def sleep_until(_, due):
        virtual_time.ns = due

    async def server():
        virtual_time.spend(0.02)

    monkeypatch.setattr("asyncmon.bench._callers.tasks._TaskCaller._sleep_until", sleep_until)
    stats = bench_of(server).benchmark(rate=100)
    assert "The only caller was busy" in stats.warnings["overload"]
    assert "Lower the rate" not in str(stats)
    found = find_capacity(bench_of(server), 0.05, quantile=0.9)
    assert "raise num_calling_threads" in found.warnings["few_callers"]
    assert "few_callers" not in bench_of(server).benchmark(rate=10, arrivals="constant").warnings


def test_a_client_without_spare_cpu_is_named(bench_of, monkeypatch):
    # Time that a virtual machine's host takes away counts as idle.
    monkeypatch.setattr("asyncmon.bench._callers.usage.BUSY", 0.3)

    async def client():
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass
        await anyio.sleep(0)

    stats = bench_of(client).benchmark(None, 0, rate=2000, max_queue_time=1000)
    assert "The client is the limit" in stats.warnings["busy_client"]
    assert "Lower the rate" not in str(stats)


def test_a_client_that_is_the_limit_for_a_part_of_the_run_is_named(
    bench_of, bus, virtual_time, monkeypatch
):
    """As it is between the filling and the drain of a run of long streams."""
    busy, reports = 0, []
    monkeypatch.setattr("asyncmon.bench._callers.usage._thread_busy_seconds", lambda: busy)
    bus.register_event_handler(reports.append, match="bench.latency")

    async def client(use):
        nonlocal busy
        busy, before = busy + use, len(reports)
        virtual_time.spend(1)
        while len(reports) == before:
            await anyio.sleep(0.001)

    def warnings(*uses):
        load = {"arrivals": range(len(uses)), "order": "sequential", "interval": 0.01}
        return bench_of(client, *uses).benchmark(1, 0, **load).warnings

    assert "fully busy for 50% of the run" in warnings(0.5, 1, 1, 0.5)["busy_client"]
    assert "busy_client" not in warnings(0.8, 0.8, 0.8, 0.8)


def test_a_run_that_is_mostly_drain_claims_no_steady_rate(bench_of, virtual_time):
    """A server that batches ends all these calls together, be it slow or overloaded."""
    inside, full, end_ns = [], anyio.Event(), virtual_time.ns + 10 * 10**9

    async def server():
        inside.append(virtual_time.spend(0.02))
        if len(inside) == 50:
            full.set()
        await full.wait()
        virtual_time.ns = end_ns

    stats = bench_of(server).benchmark(None, 0, rate=50, arrivals="constant", duration=1)
    assert stats.steady_rate == stats.iters_per_second == 5
    assert stats.warnings.keys() & {"too_short", "drain"} == {"too_short"}
    assert "went on for 9.00 s after the last arrival" in stats.warnings["too_short"]
    assert "too_short" in compare(*[Repeats((stats, stats))] * 2).warnings


def test_the_drain_is_explained_and_the_steady_rate_given(bench_of, virtual_time):
    stats = bench_of(lambda: virtual_time.spend(2)).benchmark(1, 0, arrivals=[0, 2, 4])
    assert (stats.drain_seconds, stats.steady_rate) == (0, 0.5)

    inside, full = [], anyio.Event()

    async def model():
        inside.append(virtual_time.ns)
        virtual_time.spend(0.02 if len(inside) < 150 else 0)
        if len(inside) == 150:
            full.set()
        await full.wait()
        virtual_time.ns = inside.pop(0) + 3 * 10**9

    load_options = {"rate": 50, "arrivals": "constant", "duration": 3, "latency_limit": 4}
    stats = bench_of(model).benchmark(None, 0, **load_options)
    assert (stats.overloaded, stats.goodput) == (False, pytest.approx(150 / 5.98))
    assert (stats.steady_rate, stats.steady_goodput) == pytest.approx((50, 50))
    assert "steady rate was 50 a second, and goodput 50" in stats.warnings["drain"]
    assert replace(stats, overloaded=True).steady_rate == stats.iters_per_second


def test_lateness_is_a_warning_only_where_it_changes_a_figure(bench_of, virtual_time):
    def warns(**options):
        oversleeps = iter([0, 0, 0, 0.008] + [0] * 16)

        def model():
            virtual_time.oversleep = next(oversleeps)
            virtual_time.spend(0.01)

        stats = bench_of(model).benchmark(1, 0, 20, rate=5, arrivals="constant", **options)
        return "late_generator" in stats.warnings

    assert not warns()
    assert warns(latency_limit=0.015)


@pytest.mark.parametrize("callers", [2, None])
def test_a_frozen_clock_does_not_hang_a_run(bench_of, callers):
    async def model():
        pass

    bench = bench_of(model)
    with pytest.importorskip("freezegun").freeze_time("2020-01-01"):
        assert anyio.run(lambda: bench.abenchmark(callers, rate=200, num_iters=10)).num_iters == 10
        assert bench_of(int).benchmark(rate=200, num_iters=10).num_iters == 10
        stuck = bench_of(anyio.sleep_forever).benchmark(1, 0, 1, timeout=0.01, on_error="count")
    assert stuck.num_errors == 1


def test_a_list_of_arrivals_is_replayed_with_the_inputs_in_order(bench_of, virtual_time, logged):
    start, seen, times = virtual_time.ns, [], np.arange(2500) * 0.13
    bench = bench_of(lambda value: seen.append((value, virtual_time.ns - start)), *"abcde")
    stats = bench.benchmark(1, 2, arrivals=times, order="sequential")
    assert [value for value, _ in seen] == list("ed" + "abcde" * 500)
    assert [ns / 1e9 for _, ns in seen[2:]] == pytest.approx(times)
    assert stats.offered_rate == pytest.approx(1 / 0.13)
    assert logged("bench.start")[0]["arrivals"] == "replay"
    assert bench.benchmark(arrivals=times, duration=1).num_iters == 8


@pytest.mark.parametrize(("start", "end"), [(0, 2000), (1500, 500), (1000, 1000), (2000, 0)])
def test_a_ramps_rate_moves_evenly(start, end):
    times = ramp(start, end, 10)
    assert times == sorted(times) == ramp(start, end, 10) != ramp(start, end, 10, seed=1)
    expected = [2.5 * (start + (end - start) * middle / 8) for middle in (1, 3, 5, 7)]
    assert np.histogram(times, 4, (0, 10))[0] == pytest.approx(expected, rel=0.1)


def test_bursts_come_at_once_until_the_duration():
    assert bursts(2, 0.5, 1.2) == [0, 0, 0.5, 0.5, 1, 1]
    assert len(bursts(1, 0.3, 2.1)) == 7
    for too_many in (lambda: bursts(10**6, 1e-3, 60), lambda: ramp(1, 1e12, 60)):
        with pytest.raises(ValueError, match="10,000,000"):
            too_many()
