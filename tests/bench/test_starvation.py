"""A benchmark that the machine gives only a part of a core."""

from dataclasses import replace

import pytest

from asyncmon._summary.summary import Summary
from asyncmon.bench import Repeats, compare
from asyncmon.bench._gate import reason_not_to_judge, reason_to_fail
from asyncmon.bench._starvation import is_starved, lost_share


@pytest.fixture(autouse=True)
def _never_starved():
    """These tests give each run its wait."""


@pytest.fixture
def run_of(bench_of):
    """A run of 1,000 calls that computed, waited for a core and slept for so many seconds."""
    run = bench_of(int).benchmark()

    def make(computed, waited=0.0, slept=0.0, callers=1):
        seconds = computed + waited + slept
        times = Summary.of([seconds / 1000] * 1000)
        return replace(
            run,
            total_time_seconds=seconds / callers,
            latency=times,
            service_time=times,
            cpu_time=computed,
            core_wait=waited,
            environment={"cores": 2},
            warnings={},
        )

    return make


def test_the_share_is_what_others_took_from_the_calls(run_of):
    assert lost_share([run_of(1, waited=2)]) == pytest.approx(2 / 3)
    assert is_starved([run_of(1, waited=2)])
    assert not is_starved([run_of(0.1, waited=0.2, slept=10)])
    assert not is_starved([run_of(4, waited=4, callers=4)])  # They wait for one another.
    assert not is_starved([run_of(0.001, waited=0.004)])


@pytest.mark.parametrize("source", ["the scheduler", "a quota"])
def test_a_run_says_that_it_got_no_core(bench_of, as_model, virtual_time, monkeypatch, source):
    waited = 0.0

    def model():
        nonlocal waited
        waited += 2
        virtual_time.spend(3)

    def take_ready_ns(_):
        return {1: round(waited * 1e9) if source == "the scheduler" else 0}

    usage = "asyncmon.bench._callers.usage"
    monkeypatch.setattr(f"{usage}.Cores.take_ready_ns", take_ready_ns)
    monkeypatch.setattr(
        f"{usage}.limits.throttled_seconds", lambda _: waited * (source == "a quota")
    )
    stats = bench_of(as_model(model)).benchmark(1, 0, 5)
    assert stats.core_wait == 10
    assert "got no core for 67% of its time" in stats.warnings["cpu_starved"]


@pytest.mark.parametrize(
    ("old", "new", "metric", "fails"),
    [
        ((1, 0), (1, 2), None, False),
        ((1, 0), (1.03, 2.06), None, False),
        ((1, 0), (2, 4), None, True),
        ((1, 0), (1.03, 2.06), "p99", False),
        ((1, 0), (2, 4), "p99", True),
        ((1, 2), (2, 4), None, True),
        ((1, 2), (2, 4), "p99", True),
    ],
)
def test_a_gate_fails_only_for_what_the_wait_does_not_explain(run_of, old, new, metric, fails):
    sides = [Repeats((run_of(*side),) * 5) for side in (old, new)]
    comparison = compare(*sides, metric=metric)
    assert bool(reason_to_fail(comparison, 0.05)) == fails
    assert "short of cores" in reason_not_to_judge(comparison, 0.05)  # so it does not pass
    assert "new for 67%" in comparison.warnings["cpu_starved"]


def test_a_starved_old_side_does_not_make_the_new_one_faster(run_of):
    assert (
        compare(Repeats((run_of(1, 2),) * 5), Repeats((run_of(1),) * 5)).verdict == "inconclusive"
    )


def test_a_tail_that_the_wait_may_explain_is_not_the_models(run_of):
    tail = Summary.of([0.001] * 900 + [0.05] * 100)
    old = Repeats((run_of(1),) * 5)
    new = Repeats((replace(run_of(2, 4), latency=tail),) * 5)
    assert compare(old, new, metric="p99").verdict == "inconclusive"
