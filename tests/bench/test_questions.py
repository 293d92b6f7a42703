import itertools
from dataclasses import replace

import numpy as np
import pytest

from asyncmon._summary.inference import binomial_cdf, ratio_interval, samples_needed, t_critical
from asyncmon.bench import (
    Repeats,
    acompare,
    afind_capacity,
    arepeat,
    asweep,
    compare,
    find_capacity,
    repeat,
    sweep,
)


@pytest.fixture
def taking(bench_of, virtual_time):
    """A benchmark of a model that takes so many seconds, give or take a share."""

    def make(seconds, noise=0.0):
        random = np.random.default_rng(round(seconds * 1e6))
        return bench_of(lambda: virtual_time.spend(seconds * (1 + noise * random.normal())))

    return make


def test_a_sweep_runs_each_value_and_tags_its_events(bench_of, logged):
    result = sweep(bench_of(int), num_calling_threads=np.array([1, 3]), num_iters=7)
    assert (result.parameter, result.values) == ("num_calling_threads", (1, 3))
    assert [run.num_iters for run in result.runs] == [7, 7]
    for name in ("bench.start", "bench.finish"):
        first, second = logged(name)
        assert first["sweep_id"] == second["sweep_id"]
        tags = [second[key] for key in ("parameter", "value", "run_index", "run_count")]
        assert tags == ["num_calling_threads", 3, 1, 2]


def test_the_best_rate_is_not_an_overloaded_one(taking):
    result = sweep(taking(0.01), rate=[20, 60, 300], num_iters=500)
    assert result.best is result.runs[1]
    assert str(result).splitlines()[6].endswith("overloaded")
    assert "best with rate=60," in str(result)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rate": 5}, "exactly one"),
        ({"rate": [1], "num_calling_threads": [1]}, "exactly one"),
        ({"rate": []}, "one or more"),
        ({"rate": [1, -2]}, "rate.*-2"),
        ({"rate": [1], "profiler_output_path": "trace.json"}, "overwrite"),
    ],
)
def test_a_bad_sweep_fails_before_its_first_run(bench_of, events, options, words):
    with pytest.raises(ValueError, match=words):
        sweep(bench_of(int), **options)
    assert not events


def test_a_bare_model_is_told_what_to_wrap_it_in():
    with pytest.raises(TypeError, match="ThroughputBenchmark"):
        sweep(int, rate=[1])


@pytest.mark.parametrize("start_rate", [None, 7, 700])
def test_capacity_under_constant_arrivals_is_the_service_rate(taking, start_rate):
    found = find_capacity(taking(0.01), 0.011, arrivals="constant", start_rate=start_rate)
    assert found.rate <= 100 < found.failed_rate <= found.rate * 1.05


def test_capacity_doubles_then_bisects_and_needs_three_independent_passes(taking):
    found = find_capacity(taking(0.01), 0.05, start_rate=10)
    configs = [run.benchmark_config for run in found.runs]
    rates = [config.rate for config in configs]
    assert [rate for rate, _ in itertools.groupby(rates)][:5] == [10, 20, 40, 80, 60]
    assert rates.count(found.rate) == 3
    marks = {words[0]: words[-1] for words in map(str.split, str(found).splitlines()) if words}
    assert (marks["40"], marks["80"]) == ("passed", "failed")
    assert len({config.seed for config in configs}) == len(configs)
    assert 30 < found.rate < 56  # In M/D/1, the p99 reaches five service times at 0.56.


def test_a_model_a_thousand_times_slower_has_a_thousandth_of_the_capacity(taking):
    fast = find_capacity(taking(0.01), 0.05, start_rate=10)
    slow = find_capacity(taking(10), 50, start_rate=0.01)
    assert slow.rate == pytest.approx(fast.rate / 1000)


def test_an_unreachable_limit_gives_no_capacity_quickly(taking):
    found = find_capacity(taking(0.01), 0.005)
    assert (found.rate, len(found.runs)) == (0, 1)
    assert "no rate" in str(found)


def test_failed_calls_count_against_capacity(bench_of, virtual_time):
    calls = itertools.count()
    bench = bench_of(lambda: (virtual_time.spend(0.01), 1 / (next(calls) % 20)))
    assert find_capacity(bench, 100, on_error="count").rate == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [({"quantile": 99}, "0.99"), ({"rate": 5}, "start_rate"), ({"num_iters": 458}, "459")],
)
def test_a_search_that_cannot_work_is_refused(bench_of, options, words):
    with pytest.raises(ValueError, match=words):
        find_capacity(bench_of(int), 1, **options)


def test_two_models_take_turns_and_the_interval_holds_the_true_ratio(taking, logged):
    result = compare(taking(0.01, noise=0.1), taking(0.011, noise=0.1), repeats=10)
    assert [data["value"] for data in logged("bench.start")][:4] == ["old", "new", "new", "old"]
    assert 1 < result.low < 1.1 < result.high
    assert (result.verdict, result.metric, result.warnings) == ("slower", "time_per_call", {})


def test_the_interval_comes_from_repeats_not_from_single_calls(bench_of, taking, virtual_time):
    speeds = itertools.chain.from_iterable([cost] * 1000 for cost in (0.008, 0.015, 0.011))
    drifting = bench_of(lambda: virtual_time.spend(next(speeds)))
    result = compare(taking(0.01), drifting, repeats=3, num_iters=1000, num_warmup_iters=0)
    assert (result.ratio > 1.09, result.verdict) == (True, "inconclusive")


def test_saved_results_are_compared_by_path(taking, tmp_path):
    for name, seconds in (("old", 0.01), ("new", 0.005)):
        repeat(taking(seconds, noise=0.1), 5, rate=1).save(tmp_path / name)
    result = compare(tmp_path / "old", str(tmp_path / "new"))
    assert (result.verdict, result.metric) == ("faster", "mean")
    assert list(compare(result.old, result.new, metric="p99").warnings) == ["few_samples"]


def test_a_different_machine_or_load_is_a_warning(taking):
    old, new = repeat(taking(0.01), 2), repeat(taking(0.01), 2, rate=5)
    moved = [replace(run, environment=run.environment | {"cpu": "Z80"}) for run in new.runs]
    warnings = compare(old, Repeats(tuple(moved))).warnings
    assert "became 'Z80'" in warnings["machine"]
    assert "rate None became 5.0" in warnings["load"]


def test_what_cannot_be_compared_is_explained(bench_of):
    bench = bench_of(int)
    repeats = repeat(bench, 2)
    with pytest.raises(ValueError, match=r"repeat\(\)"):
        compare(repeats.runs[0], repeats)
    with pytest.raises(TypeError, match="two ThroughputBenchmarks"):
        compare(bench, repeats)
    with pytest.raises(TypeError, match="duration has no effect"):
        compare(repeats, repeats, duration=1)
    with pytest.raises(ValueError, match="'p42'"):
        compare(repeats, repeats, metric="p42")
    with pytest.raises(ValueError, match="no call succeeded"):
        compare(bench, bench_of(lambda: 1 / 0), repeats=2, on_error="count")


@pytest.mark.anyio
async def test_each_question_has_an_async_twin(taking):
    bench = taking(0.01)
    assert (await asweep(bench, rate=[1, 2])).values == (1, 2)
    assert [run.benchmark_config.seed for run in (await arepeat(bench, 2, seed=5)).runs] == [5, 6]
    assert (await acompare(bench, taking(0.02), repeats=2)).ratio == pytest.approx(2)
    assert 0 < (await afind_capacity(bench, 0.05, quantile=0.5, tolerance=0.5)).rate < 110


def test_the_distributions_agree_with_scipy():
    stats = pytest.importorskip("scipy.stats")
    for freedom in (1, 1.5, 2, 9, 17.3, 1000):
        assert t_critical(freedom) == pytest.approx(stats.t.ppf(0.995, freedom), rel=1e-3)
    for case in ((0, 459, 0.01), (3, 918, 0.01), (9900, 10**6, 0.01), (50, 50, 0.5)):
        assert binomial_cdf(*case) == pytest.approx(stats.binom.cdf(*case), rel=1e-6)
    old, new = np.random.default_rng(0).lognormal(size=(2, 4))
    welch = stats.ttest_ind(new / new.mean(), old / old.mean(), equal_var=False)
    expected = new.mean() / old.mean() * np.exp(welch.confidence_interval(0.99))
    sides = (np.column_stack([values, np.ones(4)]) for values in (old, new))
    assert ratio_interval(*sides, paired=False)[1:] == pytest.approx(expected, rel=1e-3)


def test_the_fewest_samples_are_the_fewest_that_can_pass():
    assert binomial_cdf(0, samples_needed(0.99), 0.01) < 0.01 < binomial_cdf(0, 458, 0.01)
