import itertools
import json

import numpy as np
import pytest

from asyncmon import runs
from tests.runs.planted import DATA, OPTIMIZER, STEP, Job, paced, start, timer, window, write


def test_it_finds_the_slowdown_its_timer_and_the_settings_that_differ(tmp_path):
    old = Job(identity={"config": {"seed": 1, "loader": {"workers": 4}}})
    new = Job(
        extra=lambda name, step, rank: 0.1 * (name == DATA and step % 5 == 0),
        identity={"config": {"seed": 1, "loader": {"workers": 0}, "amp": True}},
    )
    found = runs.compare(old.run(tmp_path / "old"), runs.load(new.run(tmp_path / "new", 1)))
    assert (found.verdict, found.cause, found.stat) == ("slower", DATA, STEP)
    assert found.low < 1.2 < found.high < 1.3
    assert found.timers[DATA] == pytest.approx((0.006, 0.026), rel=0.05)
    assert found.config == {"loader.workers": (4, 0), "amp": (None, True)}
    assert str(found).startswith("NEW is slower than OLD")
    assert "train/data accounts for +" in str(found)
    assert json.loads(json.dumps(found.to_dict()))["ratio"] == found.ratio
    assert runs.compare(tmp_path / "new", tmp_path / "old").verdict == "faster"


def test_a_change_between_the_steps_counts_but_hides_no_slower_step(tmp_path):
    def job(name, between, more=0.0):
        made = Job(untimed=lambda *_: between, extra=lambda part, *_: more * (part == OPTIMIZER))
        return made.run(tmp_path / name, ord(name))

    quick, waits, slow_steps = job("a", 0), job("b", 0.1), job("c", 0, 0.02)
    found = runs.compare(quick, waits)
    assert (found.verdict, found.stat, found.cause) == ("slower", None, None)
    assert found.ratio == pytest.approx(2, rel=0.05)
    assert "by the clock" in found.warnings[0]
    assert runs.compare(waits, quick).verdict == "faster"
    found = runs.compare(waits, slow_steps)
    assert (found.verdict, found.stat, found.cause) == ("slower", STEP, OPTIMIZER)


def test_a_longer_warm_up_is_no_slowdown(tmp_path):
    found = runs.compare(Job().run(tmp_path / "a"), Job(warm_up=30).run(tmp_path / "b", 1))
    assert (found.verdict, found.cause) == ("inconclusive", None)


def test_the_interval_allows_for_neighbouring_steps_being_alike(tmp_path):
    """An interval that took the steps for independent would miss in about half of these pairs."""
    rng, loaded = np.random.default_rng(0), []
    for index in range(24):
        wander, lines = rng.normal(0, 0.1), []
        for step in range(400):
            wander = 0.9 * wander + rng.normal(0, 0.1 * (1 - 0.9**2) ** 0.5)
            lines.append(timer(STEP, [np.exp(wander)], step))
        loaded.append(runs.load(write(tmp_path / str(index), lines)))
    verdicts = [runs.compare(a, b).verdict for a, b in itertools.pairwise(loaded)]
    assert verdicts.count("inconclusive") >= 22


def test_without_a_step_timer_the_clock_times_the_steps(tmp_path):
    def log(name, seconds):
        spans = [(n * seconds, (n + 1) * seconds) for n in range(30)]
        lines = [timer(OPTIMIZER, [seconds - 1], n, span=span) for n, span in enumerate(spans)]
        return write(tmp_path / name, lines)

    found = runs.compare(log("a", 2), log("b", 3))
    assert (found.stat, found.verdict, found.cause) == (None, "slower", OPTIMIZER)
    assert found.step_time == pytest.approx((2, 3))


def test_a_run_with_too_few_steps_is_refused_with_the_fix(tmp_path):
    none = write(tmp_path / "none", [start(), window("x", [1])])
    with pytest.raises(ValueError, match="r has no steps to compare: time each with"):
        runs.compare(paced(tmp_path / "some", 0.1), none)
    one = Job(steps=50, steps_in_window=50).run(tmp_path / "one")
    with pytest.raises(ValueError, match=r"1 window of steps .* window_size='step'"):
        runs.compare(one, one)


def test_steps_of_other_sizes_are_compared_by_the_time_for_the_same_work(tmp_path):
    old = paced(tmp_path / "old", 0.1)
    found = runs.compare(old, paced(tmp_path / "half", 0.08, batch=16))
    assert (found.verdict, found.cause, found.ratio) == ("slower", None, pytest.approx(1.6))
    assert found.to_dict()["throughput"] == {"train/samples": pytest.approx([320, 200])}
    assert "throughput fell from 320 to 200 train/samples a second" in str(found)
    assert runs.compare(old, paced(tmp_path / "double", 0.15, batch=64)).verdict == "faster"


def test_work_that_only_varies_from_step_to_step_changes_no_ratio(tmp_path):
    rng = np.random.default_rng(0)
    folders = [paced(tmp_path / name, 0.1, lambda _: rng.integers(1, 500)) for name in "abcdef"]
    for old, new in itertools.pairwise(folders):
        found = runs.compare(old, new)
        assert (found.ratio, found.throughput) == (pytest.approx(1), {})


def test_work_that_is_counted_every_tenth_step_changes_no_ratio(tmp_path):
    old, new = (
        paced(tmp_path / str(steps), 0.1, lambda step: 320 * (step % 10 == 0), steps=range(steps))
        for steps in (61, 70)
    )
    assert runs.compare(old, new).throughput == {}


def test_a_short_last_attempt_is_compared_and_a_later_evaluation_is_not(tmp_path):
    old = paced(tmp_path / "old", 0.1)
    new = paced(tmp_path / "new", 0.1)
    paced(new, 1.0, steps=range(100, 125), attempt=2)
    write(new / "3.jsonl", [start(attempt=3), *(window("score", [1], n) for n in range(9))])
    assert runs.compare(old, new).ratio == pytest.approx(10)
    paced(new, 1.0, steps=range(125, 127), attempt=4)
    with pytest.raises(ValueError, match="attempt 4 of r has 2 windows"):
        runs.compare(old, new)
