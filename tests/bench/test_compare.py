"""The comparison's interval, by seeded simulation, and its verdicts on failing models."""

import itertools

import numpy as np
import pytest

from asyncmon._summary.inference import drifts, ratio_interval
from asyncmon.bench import compare, repeat

CALLS = 50


def steady(random, turn):
    return random.lognormal(0, 0.3, (*turn.shape, CALLS))


def drifting(random, turn):
    wander = np.exp(random.normal(0, 0.02, turn.size).cumsum())[turn]
    return steady(random, turn) * (wander * (1 + 0.3 * turn / turn.size))[..., None]


def two_humped(random, turn):
    """Whole repeats fall in either hump, as when a core is shared for a while."""
    return steady(random, turn) * random.choice([1, 1, 1, 3], (*turn.shape, 1))


def stalling(random, turn, chance=1 / 200):
    return steady(random, turn) + 50 * (random.random((*turn.shape, CALLS)) < chance)


def intervals(latencies, repeats, trials):
    """Of two sides that take turns as `compare`'s do."""
    random = np.random.default_rng(repeats)
    first = np.arange(repeats) * 2
    turn = np.array([first + first // 2 % 2, first + 1 - first // 2 % 2])
    for _ in range(trials):
        sums = latencies(random, turn).sum(axis=-1)
        old, new = (np.column_stack([side, np.full(repeats, CALLS)]) for side in sums)
        yield ratio_interval(old, new, paired=True)[1:]


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    monkeypatch.setattr("asyncmon._summary.inference._DRAWS", 1000)


@pytest.mark.parametrize("repeats", [3, 10, 30])
@pytest.mark.parametrize("latencies", [steady, drifting, two_humped, stalling])
def test_a_model_is_rarely_called_different_from_itself(latencies, repeats):
    """Scaling a side scales the interval, so this is also its coverage of any other ratio."""
    assert np.mean([low <= 1 <= high for low, high in intervals(latencies, repeats, 200)]) >= 0.97


@pytest.mark.parametrize("chance", [1 / 80, 1 / 250])
def test_the_interval_covers_a_regression_that_is_all_in_rare_stalls(chance):
    def only_new_stalls(random, turn):
        return np.array([steady(random, turn[0]), stalling(random, turn[1], chance)])

    truth = 1 + 50 * chance / np.exp(0.3**2 / 2)
    found = intervals(only_new_stalls, 30, 300)
    assert np.mean([low <= truth <= high for low, high in found]) >= 0.97


def test_the_interval_is_not_much_wider_than_it_must_be():
    widths = [high / low - 1 for low, high in intervals(steady, 30, 50)]
    assert np.mean(widths) < 1.25 * 2 * 2.576 * 0.307 * np.sqrt(2 / (30 * CALLS))


@pytest.fixture
def cycling(bench_of, virtual_time):
    """A model whose calls take these times over and over. None is a call that fails at once."""

    def make(*costs):
        costs = itertools.cycle(costs)
        return bench_of(lambda: virtual_time.spend(next(costs)))

    return make


def test_a_stall_in_one_call_of_eighty_is_found_by_more_repeats(cycling):
    sides = cycling(0.02), cycling(*[0.02] * 79, 1.02)
    options = {"duration": 0.2, "num_warmup_iters": 0}
    short = compare(*sides, repeats=30, **options)
    assert short.low < 1.625 < short.high
    assert short.verdict == "inconclusive"
    assert {"rare_stalls", "few_samples"} <= set(short.warnings)
    usual = compare(*sides, **options)
    assert (usual.verdict, len(usual.new.runs)) == ("slower", 60)
    assert usual.low < 1.625 < usual.high


def test_a_clear_comparison_stops_at_thirty_repeats(cycling):
    result = compare(cycling(0.01), cycling(0.01), num_iters=20)
    assert (result.verdict, len(result.old.runs)) == ("inconclusive", 30)
    assert "Stalls rarer than 1 call in 130 may" in str(result)


@pytest.mark.parametrize("costs", [(0.003, *[None] * 9), (0.005, None)])
def test_a_model_that_fails_more_is_never_faster(cycling, costs):
    result = compare(cycling(0.005), cycling(*costs), repeats=5, on_error="count")
    assert result.verdict == "slower"
    assert "against 0 of 500" in result.warnings["more_errors"]


def test_models_that_fail_alike_are_judged_by_their_times(cycling):
    result = compare(cycling(0.005, None), cycling(0.001, None), repeats=5, on_error="count")
    assert (result.verdict, "errors" in result.warnings) == ("faster", True)


def test_a_drift_across_saved_results_is_not_called_a_slowdown(bench_of, virtual_time):
    calls = itertools.count()
    bench = bench_of(lambda: virtual_time.spend(0.01 + next(calls) * 1e-6))
    result = compare(repeat(bench, 10), repeat(bench, 10))
    assert result.ratio > 1.09
    assert (result.verdict, "drift" in result.warnings) == ("inconclusive", True)


def test_noise_is_seldom_taken_for_drift():
    assert np.mean(list(map(drifts, np.random.default_rng(0).lognormal(size=(500, 10))))) < 0.025


def test_quantiles_a_bucket_apart_are_not_called_different(cycling):
    sides = (cycling(0.001, middle, middle, 1) for middle in (0.0156, 0.01563))
    result = compare(*sides, repeats=5, metric="p50")
    assert (result.ratio > 1.01, result.verdict) == (True, "inconclusive")


@pytest.mark.parametrize(
    ("metric", "ratio"), [("ttft", 2), ("ttft_p50", 2), ("tpot", 1), ("time_per_token", 21 / 11)]
)
def test_streams_are_compared_by_their_own_figures(bench_of, virtual_time, metric, ratio):
    def model(first):
        yield virtual_time.spend(first)
        yield virtual_time.spend(0.01)

    result = compare(bench_of(model, 0.1), bench_of(model, 0.2), repeats=2, metric=metric)
    assert result.ratio == pytest.approx(ratio)


def test_a_figure_of_streams_is_refused_for_other_models(cycling):
    with pytest.raises(ValueError, match=r"no ttft to compare.*no stream"):
        compare(cycling(1), cycling(1), repeats=2, metric="ttft")
