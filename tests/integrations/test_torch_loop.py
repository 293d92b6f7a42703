"""What `asyncmon run` makes of plain torch loops. They share a process, as torch loads slowly."""

import importlib.util
import json
import operator
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncmon.runs import load

STEP = "train/step"
LOOPS = ["accumulating", "slow", "without_loader", "two_optimizers"]
LOOPS += ["compiled_model", "compiled_step", "own_timers", "failing"]

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="it needs torch"),
    pytest.mark.timeout(300),
]


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")

    def run(*before):
        command = [sys.executable, *before, Path(__file__).with_name("plain_loops.py"), *LOOPS]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
        return json.loads(done.stdout)

    plain, ours = run(), run("-m", "asyncmon", "run")
    return SimpleNamespace(plain=plain, ours=ours, **{name: load(folder / name) for name in LOOPS})


def counts(run):
    return {" ".join(each.path).replace("train/", ""): each.count for each in run.breakdown()}


def test_the_weights_are_bit_identical_and_the_compiler_has_no_more_work(loops):
    for name, (weights, compiles) in loops.plain.items():
        assert loops.ours[name][0] == weights, name
        assert all(map(operator.le, loops.ours[name][1], compiles)), name
    assert loops.plain["compiled_step"][1][2] > 0


def test_a_step_is_an_optimizer_step_and_evaluation_lies_outside_it(loops):
    batches = dict.fromkeys(["step data", "step forward", "step backward"], 12)
    assert counts(loops.accumulating) == {"step": 6, "step optimizer": 6, "eval": 2} | batches
    assert loops.accumulating.summary("train/samples").sum == 44
    [samples] = loops.accumulating.frame().query("stat == 'train/samples' and step == 0")["sum"]
    assert samples == 8


def test_a_slow_dataset_is_named_and_a_break_leaves_no_step_open(loops):
    assert "input_bound" in [each.code for each in loops.slow.findings]
    assert set(counts(loops.slow).values()) == {16}


def test_a_loop_without_a_loader_has_its_other_timers(loops):
    names = ["step", "step forward", "step backward", "step optimizer"]
    assert counts(loops.without_loader) == dict.fromkeys(names, 75)
    assert "up to step 74" in str(loops.without_loader)


def test_two_optimizers_and_a_checkpointed_layer_make_one_step(loops):
    found = counts(loops.two_optimizers)
    assert (found["step"], found["step backward"]) == (5, 5)


def test_a_compiled_loop_has_its_steps(loops):
    for run in (loops.compiled_model, loops.compiled_step):
        found = counts(run)
        assert (found["step"], found["step forward"], found["step backward"]) == (5, 5, 5)


def test_a_step_that_fails_is_recorded_with_its_parts(loops):
    found = counts(loops.failing)
    assert (found["step"], found["step backward"], found["step optimizer"]) == (4, 4, 3)
    assert "failed at step 2" in str(loops.failing)


def test_a_scripts_own_timers_counters_and_steps_are_not_doubled(loops):
    run = loops.own_timers
    assert (run.summary(STEP).count, run.summary("train/samples").sum) == (5, 20)
    assert run.summary("train/backward").count == 5
    assert "up to step 104" in str(run)
