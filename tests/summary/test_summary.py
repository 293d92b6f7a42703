import json
import math
import pickle
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncmon import Summary

seeded = settings(max_examples=80, derandomize=True, deadline=None, database=None)
QUANTILES = (0, 0.001, 0.25, 0.5, 0.9, 0.99, 0.999, 1)
SHAPES = {
    "heavy-tailed": lambda rng, n: rng.pareto(0.5, n),
    "negative": lambda rng, n: -rng.lognormal(0, 5, n),
    "signed, with zeros": lambda rng, n: rng.integers(-3, 4, n) * rng.lognormal(0, 1, n),
    "constant": lambda rng, n: np.full(n, rng.normal()),
    "far from zero": lambda rng, n: rng.normal(1e9, 1, n),
    "extreme": lambda rng, n: 10.0 ** rng.uniform(-300, 150, n),
}


@st.composite
def samples(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    values = SHAPES[draw(st.sampled_from(list(SHAPES)))](rng, draw(st.integers(1, 3000)))
    return values, (rng.integers(1, 50, len(values)) / 4 if draw(st.booleans()) else None)


def assert_like_numpy(summary, values, weights):
    shares = np.ones(len(values)) if weights is None else weights
    mean, scale = np.average(values, weights=shares), np.abs(values).max()
    deviation = math.sqrt(np.average((values - mean) ** 2, weights=shares))
    assert (summary.count, summary.weight) == (len(values), shares.sum())
    assert (summary.min, summary.max) == (values.min(), values.max())
    assert summary.mean == pytest.approx(mean, rel=0, abs=scale * 1e-13)
    assert summary.sum == pytest.approx(values @ shares, rel=0, abs=scale * shares.sum() * 1e-13)
    assert summary.stddev == pytest.approx(deviation, rel=1e-6, abs=scale * 1e-15)
    order = np.argsort(values)
    ranks = np.searchsorted(np.cumsum(shares[order]), np.multiply(QUANTILES, shares.sum()))
    found = [summary.quantile(q) for q in QUANTILES]
    assert found == pytest.approx(values[order][ranks], rel=0.0055, abs=0)


@seeded
@given(samples())
def test_a_summary_agrees_with_numpy(data):
    summary = Summary.of(*data)
    assert_like_numpy(summary, *data)
    assert summary.last == data[0][-1]


def test_a_long_list_may_grow_while_it_is_read():
    class Appender:
        def __float__(self):
            values.append(1.0)
            return 1.0

    values = [1.0, Appender(), *[1.0] * 20_000]
    summary = Summary.of(values)
    assert summary.count == summary.sum == 20_003


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("weighted", [False, True])
def test_a_long_list_agrees_with_numpy(shape, weighted):
    values = SHAPES[shape](np.random.default_rng(0), 200_001)
    values[:70_000] = np.nan
    weights = np.where(np.arange(len(values)) < 150_000, 1, 2.5) if weighted else None
    summary = Summary.of(values.tolist(), weights)
    assert_like_numpy(summary, values[70_000:], weights[70_000:] if weighted else None)
    assert (summary.nonfinite, summary.last, summary.weighted) == (70_000, values[-1], weighted)


@seeded
@given(samples(), st.randoms(use_true_random=True))
def test_merging_in_any_order_and_grouping_gives_the_summary_of_all(data, random):
    values, weights = data
    edges = [0, *sorted(random.randint(0, len(values)) for _ in range(8)), len(values)]
    parts = [
        Summary.of(values[a:b], None if weights is None else weights[a:b])
        for a, b in zip(edges, edges[1:], strict=False)  # noqa: RUF007
    ]
    while len(parts) > 1:
        random.shuffle(parts)
        size = random.randint(2, len(parts))
        parts[:size] = [Summary.merge(parts[:size])]
    assert_like_numpy(parts[0], values, weights)
    assert parts[0].buckets == Summary.of(values, weights).buckets


@seeded
@given(st.lists(st.floats()))
def test_any_floats_round_trip(values):
    summary = Summary.of(values)
    assert summary.count + summary.nonfinite == len(values)
    text = json.dumps(summary.to_dict())
    assert json.dumps(Summary.from_dict(json.loads(text)).to_dict()) == text
    assert json.dumps(pickle.loads(pickle.dumps(summary)).to_dict()) == text


def test_means_are_weighted_by_their_counts():
    merged = Summary.merge([Summary.of([0.8] * 100), Summary.of([0.6] * 200)])
    assert round(merged.mean, 4) == 0.6667
    assert merged.last == 0.6


def test_nonfinite_samples_are_counted_and_poison_nothing():
    summary = Summary.of([math.nan, 1, math.inf, 5, -math.inf])
    assert (summary.sum, summary.min, summary.max, summary.last) == (6, 1, 5, 5)
    assert (summary.count, summary.nonfinite) == (2, 3)
    assert Summary.merge([summary, Summary.of([math.nan])]).nonfinite == 4


def test_an_empty_summary_makes_up_no_numbers():
    empty = Summary.merge([])
    assert empty == Summary() == Summary.of([])
    assert (empty.count, empty.sum, empty.weight) == (0, 0, 0)
    assert np.isnan([empty.mean, empty.min, empty.max, empty.stddev, empty.quantile(0.5)]).all()


def test_the_constructor_takes_no_samples():
    with pytest.raises(TypeError):
        Summary([1, 2])


@pytest.mark.parametrize("name", ["count", "sum", "min", "weight", "anything_else"])
def test_a_summary_cannot_be_changed(name):
    summary = Summary.of([1, 2])
    with pytest.raises(AttributeError):
        setattr(summary, name, 5)
    assert summary == Summary.of([1, 2])


def test_summaries_differ_only_if_they_are_not_equal():
    summary = Summary.of([1, 2])
    assert (summary != Summary.of([1, 2])) is False
    assert summary != Summary.of([1, 3])
    assert summary != 3


def test_merge_takes_whatever_a_for_loop_does():
    class Indexed:
        def __getitem__(self, index):
            return [Summary.of([1]), Summary.of([2])][index]

    assert Summary.merge(Indexed()) == Summary.merge(iter(Indexed())) == Summary.of([1, 2])


def test_constant_samples_have_no_deviation():
    summary = Summary.merge([Summary.of([0.1] * 3), Summary.of([0.1] * 7)])
    assert (summary.mean, summary.stddev, summary.quantile(0.5)) == (0.1, 0, 0.1)


def test_buckets_are_opentelemetrys():
    buckets = Summary.of([1, 1.001, 2, 0, -4, -4]).buckets
    assert buckets == (6, {127: 2}, 1, {-1: 1, 0: 1, 63: 1})
    assert Summary.of([2]).buckets.positive == {63: 1}
    with pytest.raises(TypeError):
        buckets.positive[0] = 5


def test_the_extremes_of_float64_fit():
    summary = Summary.from_dict(Summary.of([5e-324, 1.79e308, -1.79e308]).to_dict())
    assert summary.quantile(0.9) == pytest.approx(1.79e308, rel=0.0055)


@pytest.mark.parametrize("mask", [[1, 1, 0, 0], [True, True, False, False]])
def test_a_sample_of_weight_zero_is_in_no_figure(mask):
    assert Summary.of([1, 3, -100, math.nan], mask) == Summary.of([1, 3])
    assert Summary.of([1], [0]) == Summary()


@pytest.mark.parametrize("sign", [1, -1])
def test_quantiles_of_small_whole_numbers_are_exact(sign):
    assert Summary.of([0, 1, 1, 1]).quantile(0.5) == 1
    for number in range(1, 93):
        parts = [Summary.of([sign * each] * 3) for each in (0, number, 1000)]
        assert Summary.from_dict(Summary.merge(parts).to_dict()).quantile(0.5) == sign * number


@pytest.mark.parametrize("weights", [None, [2, 1, 3]])
def test_the_lowest_and_highest_samples_are_exact(weights):
    summary = Summary.of([0.1234, 0.5, 0.9876], weights)
    assert (summary.quantile(0.1), summary.quantile(0.99)) == (0.1234, 0.9876)


@pytest.mark.parametrize(
    "values",
    [range(4), iter([0, 1, 2, 3]), [[0, 1], [2, 3]], [0.0, True, Decimal(2), np.float16(3)]],
)
def test_any_iterable_of_numbers_will_do(values):
    assert Summary.of(values) == Summary.of([0.0, 1.0, 2.0, 3.0])


GOOD = Summary.of([1, 2]).to_dict()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Summary.of([2.0, "1"]), TypeError, "real number, not '1'"),
        (lambda: Summary.of([1.0, None]), TypeError, "real number, not None"),
        (lambda: Summary.of([1j]), TypeError, "real number, not 1j"),
        (lambda: Summary.of([1, 2], [1, 2, 3]), ValueError, r"shape \(3,\) do not fit"),
        (lambda: Summary.of([1, 2], [1, -1]), ValueError, "0 or more, not -1"),
        (lambda: Summary.of([1]).quantile(99), ValueError, "such as 0.99.*not 99"),
        (lambda: Summary.merge([1]), TypeError, "iterable of Summary"),
        (lambda: Summary.from_dict({}), ValueError, "it lacks 'version'"),
        (lambda: Summary.from_dict(GOOD | {"version": 2}), ValueError, "upgrade asyncmon"),
        (lambda: Summary.from_dict(GOOD | {"count": 3}), ValueError, "do not add up"),
        (
            lambda: Summary.from_dict(GOOD | {"positive": {"indexes": [10**9], "weights": [2]}}),
            ValueError,
            "a bucket is out of range",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_masked_array_keeps_its_mask():
    values = np.ma.array([1, 99, 3], mask=[False, True, False])
    assert (Summary.of(values).sum, Summary.of(values, [1, 1, 2]).sum) == (4, 7)
