"""What `asyncmon run` makes of plain torch loops. They share a process, as torch loads slowly."""

import importlib.util
import json
import operator
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncmon.runs import load

STEP = "train/step"
PASSES = ("forward", "backward", "optimizer")
STEPS_OF = {
    "by_hand": 5,
    "with_closure": 5,
    "adversarial": 5,
    "off_policy": 10,
    "two_stages": 30,
    "scaled": 6,
    "functional": 5,
    "like_nanogpt": 6,
    "prefetching": 5,
    "skipping": 5,
    "on_rollouts": 96,
    "resumed": 100,
    "compiled_backward": 5,
    "compiled_model": 5,
    "compiled_step": 5,
    "exporting": 1,
    "replayed": 40,
    "flat": 75,
    "twice_a_batch": 10,
    "loaded_first": 10,
    "labelling_itself": 5,
    "attacked": 10,
    "checked_first": 5,
    "step_raising": 5,
    "in_backward": 5,  # late, as its optimizers are never freed
    "work_afterwards": 5,
    "stalling": 5,
}
LOOPS = [*STEPS_OF, "accumulating", "slow", "without_loader", "two_optimizers", "own_timers"]
LOOPS += ["failing", "diverging", "only_running", "captured", "with_timers", "stopped_afterwards"]

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="it needs torch"),
    pytest.mark.timeout(300),
]


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    from filelock import FileLock  # torch brings it

    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # its workers would each run them all
        shared = shared.parent
    folder = shared / "loops"
    folder.mkdir(exist_ok=True)

    def run(name, *before):
        printed = folder / f"{name}.json"
        if not printed.exists():
            script = Path(__file__).with_name("plain_loops.py")
            command = [sys.executable, *before, script, *LOOPS, "resumed_again"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
            printed.write_text(done.stdout)
        return json.loads(printed.read_text())

    with FileLock(folder / "lock"):
        plain, ours = run("plain"), run("ours", "-m", "asyncmon", "run")
    return SimpleNamespace(plain=plain, ours=ours, **{name: load(folder / name) for name in LOOPS})


def counts(run):
    return {" ".join(each.path).replace("train/", ""): each.count for each in run.breakdown()}


def test_the_weights_are_bit_identical_and_the_compiler_has_no_more_work(loops):
    for name, (weights, compiles, _) in loops.plain.items():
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


@pytest.mark.parametrize("name", STEPS_OF)
def test_a_step_is_one_turn_of_the_loop(loops, name):
    run = getattr(loops, name)
    assert run.summary(STEP).count == STEPS_OF[name]
    assert f"up to step {STEPS_OF[name] - 1}" in str(run)
    assert run.warnings == []


@pytest.mark.parametrize("name", [*STEPS_OF, "accumulating", "failing"])
def test_the_self_times_of_the_rows_add_up_to_the_whole(loops, name):
    rows = getattr(loops, name).breakdown()
    whole = sum(row.total for row in rows if len(row.path) == 1)
    assert sum(row.self_time for row in rows) == pytest.approx(whole)


def test_the_rows_hold_all_of_the_loops_time_and_a_phase_only_that_of_its_calls(loops):
    run = loops.like_nanogpt
    rows = {row.path[-1]: row for row in run.breakdown()}
    whole = sum(rows[name].total for name in (STEP, "train/eval", "train/checkpoint"))
    assert whole == pytest.approx(loops.ours["like_nanogpt"][2], rel=0.05)
    assert (rows["train/eval"].count, rows["train/checkpoint"].count) == (2, 1)
    assert rows["train/eval"].total >= 4 * 0.03
    assert rows[STEP].self_time >= 6 * 0.05
    assert rows["train/forward"].count == 6


def test_a_compiled_model_has_a_forward_pass_and_grad_is_a_backward_pass(loops):
    assert counts(loops.compiled_model)["step forward"] == 5
    assert counts(loops.functional)["step backward"] == 5


def test_batches_that_are_skipped_or_fetched_by_another_thread_are_no_wait_for_data(loops):
    assert counts(loops.skipping)["step data"] == 5
    assert loops.skipping.summary("train/samples").sum == 20
    assert "step data" not in counts(loops.prefetching)


def test_an_evaluation_is_told_from_the_models_work_for_a_step(loops):
    assert (counts(loops.attacked)["eval"], loops.attacked.summary("train/samples").sum) == (2, 40)
    assert "eval" not in counts(loops.labelling_itself)


def test_the_time_after_a_first_check_of_the_model_is_no_step(loops):
    assert counts(loops.checked_first)["step forward"] == 5


def test_the_scripts_timers_lie_inside_the_step_only_where_that_is_true(loops):
    phases = [f"compute {phase}" for phase in PASSES]
    inside = {f"epoch step {name}": 10 for name in ("data", "compute", "log", *phases)}
    beside = {"epoch": 2, "epoch step": 10, "epoch validate": 2, "epoch validate eval": 2}
    assert counts(loops.with_timers) == inside | beside
    rows = loops.with_timers.breakdown()
    assert sum(row.self_time for row in rows) == pytest.approx(rows[0].total, rel=0.1)


def test_what_the_script_records_after_an_update_has_that_step(loops):
    rows = loops.loaded_first.frame().query("stat == 'number'")
    assert list(rows["step"]) == list(rows["sum"]) == list(range(10))


def test_a_nan_is_found_at_its_step_in_the_objective_and_in_the_scripts_own_scalars(loops):
    run = loops.diverging
    first, second = (finding.message for finding in run.findings if finding.code == "nonfinite")
    assert "train/objective was NaN or infinite in 10 of 80 samples, first at step 70." in first
    assert "charts/loss was NaN or infinite in 10 of 80 samples, first at step 70,000." in second
    assert run.summary("charts/loss").sum == pytest.approx(run.summary("train/objective").sum)
    assert run.to_dict()["last_step"] == 79


def test_where_torch_worked_and_no_step_was_seen_the_report_says_so(loops):
    assert "no steps were seen" in loops.only_running.warnings[0]
    assert loops.only_running.breakdown() == []
    assert "captured in a graph, and no steps were seen" in loops.captured.warnings[0]


def test_a_long_wait_is_a_stall_between_two_steps_and_none_after_the_last(loops):
    def timers_that_stalled(run):
        stalls = run.to_dict()["stalls"]
        return [stall["timer"] for stall in stalls if "heard.wait()" in stall["latest"]["stack"]]

    assert timers_that_stalled(loops.stalling) == [STEP]
    assert timers_that_stalled(loops.work_afterwards) == []
    assert timers_that_stalled(loops.stopped_afterwards) == []


def test_a_step_that_fails_is_recorded_with_its_parts(loops):
    found = counts(loops.failing)
    assert (found["step"], found["step backward"], found["step optimizer"]) == (4, 4, 3)
    assert "failed at step 2" in str(loops.failing)


def test_a_scripts_own_timers_counters_and_steps_are_not_doubled(loops):
    run = loops.own_timers
    assert (run.summary(STEP).count, run.summary("train/samples").sum) == (5, 20)
    assert counts(run) == dict.fromkeys(["data", "step", *(f"step {name}" for name in PASSES)], 5)
    assert "up to step 104" in str(run)
