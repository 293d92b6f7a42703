"""A call is over when its result is. Time is virtual, so that every figure is exact."""

import asyncio
import concurrent.futures
import functools
import itertools
import threading

import anyio
import numpy as np
import pytest

from asyncmon.bench import find_capacity, sweep


class SdkStream:
    """An async iterator that is no generator, as the SDKs return."""

    def __init__(self, chunks):
        self.chunks, self.closed = chunks, False

    def __aiter__(self):
        return self

    async def __anext__(self):
        for chunk in self.chunks:
            return chunk
        raise StopAsyncIteration

    async def close(self):
        self.closed = True


def streaming(form, chunks):
    async def generator(*args):
        for chunk in chunks(*args):
            yield chunk

    async def returning(make, *args):
        return make(*args)

    return {
        "generator": chunks,
        "iterator": lambda *args: map(lambda chunk: chunk, chunks(*args)),  # noqa: C417
        "async generator": generator,
        "plain function of an async generator": lambda *args: generator(*args),
        "coroutine of a generator": functools.partial(returning, chunks),
        "coroutine of an async generator": functools.partial(returning, generator),
        "sdk": lambda *args: returning(lambda: SdkStream(chunks(*args))),
    }[form]


@pytest.fixture
def timed_chunks(virtual_time):
    """Yields each text after its wait."""

    def chunks(script=((0.1, "a"), (0.01, "b"), (0.03, "c"))):
        for wait, text in script:
            virtual_time.spend(wait)
            yield text

    return chunks


@pytest.mark.parametrize(
    "form",
    [
        *("generator", "iterator", "async generator", "plain function of an async generator"),
        *("coroutine of a generator", "coroutine of an async generator", "sdk"),
    ],
)
def test_a_stream_of_any_form_is_read_to_its_end(bench_of, timed_chunks, form):
    stats = bench_of(streaming(form, timed_chunks)).benchmark(1, 2, 10)
    figures = stats.latency.mean, stats.ttft.mean, stats.tpot.mean, stats.itl.min, stats.itl.max
    assert figures == pytest.approx((0.14, 0.1, 0.02, 0.01, 0.03))
    assert (stats.num_tokens, stats.itl.count) == (30, 20)
    assert stats.tokens_per_second == pytest.approx(3 / 0.14)
    assert "\nttft      100 ms " in str(stats)


@pytest.mark.parametrize("form", ["generator", "sdk"])
def test_chunks_without_a_token_are_not_the_first_and_end_no_gap(bench_of, timed_chunks, form):
    script = [(0.01, ""), (0.09, "ab"), (0.01, ""), (0.02, "cde"), (0.01, "")]
    stats = bench_of(streaming(form, timed_chunks), script, tokens=len).benchmark(1, 0, 1)
    assert (stats.ttft.max, stats.itl.max, stats.itl.count) == (0.1, 0.03, 1)
    assert (stats.num_tokens, stats.tpot.max) == (5, 0.01)


def test_ttft_runs_from_the_scheduled_arrival(bench_of, timed_chunks):
    stats = bench_of(timed_chunks).benchmark(1, 0, arrivals=[0, 0])
    assert (stats.ttft.min, stats.ttft.max) == (0.1, 0.24)


def test_a_whole_result_has_tokens_but_no_ttft(bench_of, as_model):
    stats = bench_of(as_model(lambda: [1, 2, 3]), tokens=len).benchmark()
    assert (stats.num_tokens, stats.ttft.count) == (300, 0)


@pytest.mark.parametrize("count", [None, -1, 0.5, "a"])
def test_a_bad_token_count_is_never_taken_for_a_failed_call(bench_of, timed_chunks, count):
    with pytest.raises(TypeError, match="whole number"):
        bench_of(timed_chunks, tokens=lambda _: count).benchmark(on_error="count")


@pytest.mark.parametrize("callers", ["thread", "task"])
def test_a_future_is_waited_for(bench_of, virtual_time, callers):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        bench = bench_of(lambda: pool.submit(virtual_time.spend, 0.1))
        stats = bench.benchmark(1, 0, 5, callers=callers)
    assert (stats.latency.min, stats.latency.max) == (0.1, 0.1)


def test_a_task_that_a_coroutine_returns_is_awaited(bench_of):
    async def fail():
        raise KeyError

    async def model():
        return asyncio.create_task(fail())

    assert bench_of(model).benchmark(on_error="count").errors_by_kind == {"KeyError": 100}


@pytest.mark.parametrize("form", ["generator", "async generator"])
def test_a_stream_that_breaks_is_an_error_and_in_no_figure(bench_of, timed_chunks, form):
    scripts = [(0.1, "a"), (0.01, "b")], [(0.5, "a"), (0.5, "b"), (None, "c")]
    bench = bench_of(streaming(form, timed_chunks), *scripts)
    stats = bench.benchmark(1, 0, 4, order="sequential", on_error="count")
    assert (stats.errors_by_kind, stats.num_tokens) == ({"TypeError": 2}, 4)
    assert (stats.ttft.max, stats.itl.max) == (0.1, 0.01)


@pytest.mark.anyio
@pytest.mark.parametrize("form", ["generator", "sdk"])
async def test_cancellation_ends_a_stream_that_never_does(bench_of, form):
    def endless():
        began.set()
        yield from itertools.count()

    began = threading.Event()
    async with anyio.create_task_group() as group:
        group.start_soon(bench_of(streaming(form, endless)).abenchmark)
        assert await anyio.to_thread.run_sync(began.wait, 60)
        group.cancel_scope.cancel()


def test_a_stream_that_is_not_read_to_its_end_is_closed(bench_of):
    async def model():
        return stream

    stream = SdkStream(iter("abc"))
    with pytest.raises(ValueError, match="invalid literal"):
        bench_of(model, tokens=int).benchmark()
    assert stream.closed


def test_goodput_counts_the_calls_that_meet_every_objective(bench_of, timed_chunks):
    good, single = [(0.1, "a"), (0.01, "b")], [(0.1, "a"), (0.5, "")]
    missing = [[(0.3, "a"), (0.01, "b")], [(0.1, "a"), (0.05, "b")], [(0.01, "a")] * 101, []]
    bench = bench_of(timed_chunks, good, single, *missing, tokens=len)
    objectives = {"ttft": 0.2, "tpot": 0.02, "latency": 1}
    stats = bench.benchmark(1, 0, 6, order="sequential", objectives=objectives)
    assert (stats.num_over_limit, stats.goodput) == (4, 2 / stats.total_time_seconds)
    assert stats.warnings["no_tokens"].startswith("1 calls")


def test_capacity_is_bound_by_the_tightest_objective(bench_of, timed_chunks):
    options = {"quantile": 0.9, "arrivals": "constant"}
    bench = bench_of(timed_chunks)
    found = find_capacity(bench, objectives={"ttft": 0.11, "tpot": 0.03}, **options)
    assert found.rate <= 1 / 0.14 < found.failed_rate
    assert "within ttft 110 ms, tpot 30.0 ms" in str(found)
    assert "ttft p99" in str(found)
    assert find_capacity(bench, objectives={"ttft": 0.11, "tpot": 0.01}, **options).rate == 0
    with pytest.raises(TypeError, match="latency_limit, or objectives"):
        find_capacity(bench)


def test_the_figures_of_streams_are_in_the_events(bench_of, bus, timed_chunks, logged):
    calls = []
    bus.register_event_handler(lambda event: calls.append(event.data), match="bench.call")
    bench_of(timed_chunks).benchmark(1, 0, 3)
    assert [(call["ttft"], call["tpot"], call["tokens"]) for call in calls] == [(0.1, 0.02, 3)] * 3
    for data in logged("bench.latency")[-1], *logged("bench.finish"):
        figures = data["ttft_p99"], data["tpot_p50"], data["itl_mean"], data["tokens_per_second"]
        assert figures == pytest.approx((0.1, 0.02, 0.02, 3 / 0.14))


@pytest.mark.parametrize("no", [False, np.False_, 0], ids=repr)
def test_a_check_fails_a_call_by_returning_false_or_raising(bench_of, as_model, no):
    verdicts = {200: True, 204: None, 503: no}
    bench = bench_of(as_model(int), 200, 204, 503, 500, 500, check=verdicts.__getitem__)
    stats = bench.benchmark(1, 0, 10, order="sequential", on_error="count")
    assert (stats.num_iters, stats.errors_by_kind) == (4, {"KeyError": 4, "CheckFailed": 2})
    assert "4 × KeyError: 500; 2 × CheckFailed: check() returned" in stats.warnings["errors"]
    with pytest.raises(AssertionError, match="check"):
        bench.benchmark(1, 0, order="sequential")


def test_a_check_is_in_neither_the_latency_nor_the_throughput(bench_of, as_model, virtual_time):
    model = as_model(lambda: virtual_time.spend(0.01))
    bench = bench_of(model, check=lambda _: virtual_time.spend(0.05))
    stats = bench.benchmark()
    assert (stats.latency.max, stats.iters_per_second) == pytest.approx((0.01, 100))
    assert "slow_check" not in stats.warnings
    assert "slow_check" in bench.benchmark(arrivals=[0] * 10).warnings


def test_a_check_gets_the_chunks_of_a_stream(bench_of, timed_chunks):
    seen = []
    bench_of(timed_chunks, check=seen.append).benchmark(1, 0, 1)
    assert seen == [["a", "b", "c"]]


def test_an_async_check_is_awaited_or_refused(bench_of):
    async def never(_):
        return False

    assert bench_of(never, 0, check=never).benchmark(on_error="count").num_errors == 100
    with pytest.raises(TypeError, match="async check"):
        bench_of(int, check=never).benchmark(on_error="count")


def test_a_sweep_of_batch_sizes_counts_items(bench_of, virtual_time):
    def model(batch):
        sizes.add((batch["ids"].shape, len(batch["texts"]), batch["table"].shape))
        virtual_time.spend({1: 0.01, 8: 0.02, 32: 0.1}[len(batch["ids"])])

    sizes, batch = set(), {"ids": np.ones((2, 5)), "texts": ["a", "b"], "table": np.ones(7)}
    result = sweep(bench_of(model, batch), batch_size=[1, 8, 32], num_iters=10)
    assert sizes == {((size, 5), size, (7,)) for size in (1, 8, 32)}
    assert [run.items_per_second for run in result.runs] == pytest.approx([100, 400, 320])
    assert "items/s" in str(result)
    assert "best with batch_size=8," in str(result)
    assert len(batch["ids"]) == 2


def test_the_fixture_takes_a_check_and_a_token_count(asyncmon_bench):
    stats = asyncmon_bench(iter, ["ab", "c"], check=all, tokens=len, num_iters=2)
    assert stats.num_tokens == 6
