"""Both callbacks, beside each trainer's own log. A trainer loads slowly, so tests share jobs."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from asyncmon import StatEvent
from asyncmon.runs import load
from asyncmon.sinks import read_events

STEP = "train/step"
PARTS = ("train/data", "train/forward", "train/backward", "train/optimizer")
pytestmark = pytest.mark.timeout(300)


def run_job(framework, folder, *args):
    if importlib.util.find_spec(framework) is None:
        pytest.skip(f"{framework} is not installed")
    script = Path(__file__).with_name(f"{framework}_job.py")
    done = subprocess.run(
        [sys.executable, "-m", "asyncmon", "run", "--dir=run", script, *args],
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "timings may be missing" not in done.stderr, done.stderr
    own = json.loads(done.stdout.splitlines()[-1])
    return SimpleNamespace(framework=framework, folder=folder, own=own, stderr=done.stderr)


@pytest.fixture(scope="module", params=["transformers", "lightning"])
def job(request, tmp_path_factory):
    return run_job(request.param, tmp_path_factory.mktemp(request.param))


def counts(folder):
    return {each.path: each.count for each in load(folder).breakdown()}


def expected(steps, batches, **pauses):
    inside = dict(zip(PARTS, (steps, batches, batches, steps), strict=True))
    return {(STEP,): steps, **{(STEP, name): count for name, count in inside.items()}} | {
        (f"train/{name}",): count for name, count in pauses.items()
    }


def values(rows, ignored=("step", "epoch")):
    """Each value with its name and step, in the trainer's own log."""
    return sorted((name, row["step"], row[name]) for row in rows for name in row.keys() - ignored)


def recorded(folder, names, logs="*.jsonl"):
    events = [event for log in folder.glob(logs) for event in read_events(log)]
    windows = [each for each in events if isinstance(each, StatEvent) and not each.merged]
    return sorted((w.stat, w.step, w.summary.sum) for w in windows if w.stat in names)


def losses(rows):
    return [each for each in values(rows) if "loss" in each[0]]


def test_a_step_is_an_optimizer_step_and_evaluation_lies_outside_it(job):
    wanted = expected(6, 12, eval=3, checkpoint=2)
    if job.framework == "lightning":  # which fetches each batch by itself
        wanted = expected(8, 16, eval=4, checkpoint=2) | {(STEP, "train/data"): 16}
    assert counts(job.folder / "usual") == wanted
    assert job.own["left_running"] == []


def test_samples_and_tokens_are_counted_with_the_short_last_batch(job):
    run = load(job.folder / "usual")
    if job.framework == "lightning":
        assert run.summary("train/samples").sum == 60
    else:
        assert (run.summary("train/samples").sum, run.summary("train/tokens").sum) == (44, 44 * 8)


def test_the_losses_are_bit_identical(job):
    assert losses(job.own["usual"]) == losses(job.own["without"]) != []


def test_logged_values_are_the_trainers_own_at_the_same_steps(job):
    for way in {"usual", "by_epoch", "manual"} & job.own.keys():
        own = values(job.own[way])
        assert recorded(job.folder / way, {name for name, _, _ in own}) == own, way


def test_a_resumed_run_goes_on_at_the_trainers_step_and_counts_each_once(job):
    name = "loss_step" if job.framework == "lightning" else "loss"
    first_step = 4 if job.framework == "lightning" else 5
    own = [each for each in values(job.own["second"]) if each[0] == name and each[1] >= first_step]
    assert recorded(job.folder / "resumed", {name}, "attempt2*") == own != []
    assert counts(job.folder / "resumed")[STEP,] == counts(job.folder / "usual")[STEP,]


def test_other_schedules_keep_the_steps_whole(job):
    if job.framework == "transformers":
        assert counts(job.folder / "by_epoch") == expected(6, 12, eval=2, checkpoint=2)
        return
    amid = counts(job.folder / "amid_step")
    assert (amid[STEP,], amid[STEP, "train/eval"], amid["train/eval",]) == (8, 2, 2)
    manual = counts(job.folder / "manual")
    assert (manual[STEP,], manual[STEP, "train/optimizer"]) == (16, 32)
    assert [counts(job.folder / name)[STEP,] for name in ("own_step", "no_step")] == [16, 16]
    assert "up to step 10" in str(load(job.folder / "then_plain"))


def test_a_slow_dataset_is_named(job):
    assert "input_bound" in [each.code for each in load(job.folder / "slow").findings]


def test_under_the_command_a_trainer_gets_its_callback_by_itself(job):
    assert counts(job.folder / "automatic") == counts(job.folder / "usual")
    assert losses(job.own["automatic"]) == losses(job.own["without"])


@pytest.mark.parametrize("way", ["error", "automatic_error"])
def test_an_error_ends_the_step_so_that_later_work_lies_outside_it(job, way):
    assert job.own[way] == []
    found = counts(job.folder / way)
    assert (found[STEP,], found["later",]) == (2, 1)
    first, failed = [step for _, step, _ in recorded(job.folder / way, [STEP])]
    assert failed == first + 1
    assert [step for _, step, _ in recorded(job.folder / way, ["train/samples"])] == [first]


@pytest.mark.parametrize("job", ["transformers"], indirect=True)
@pytest.mark.parametrize("stat", [STEP, "train/samples"])
def test_an_error_as_a_step_ends_is_put_at_that_step(job, stat):
    assert [step for _, step, _ in recorded(job.folder / "diverged", [stat])] == [1, 2]


@pytest.mark.parametrize("job", ["transformers"], indirect=True)
def test_an_attempt_that_fails_in_its_first_step_replaces_nothing(job):
    assert load(job.folder / "restarted").summary("loss").count == 6


@pytest.mark.parametrize("job", ["transformers"], indirect=True)
def test_a_subclasses_methods_stay_what_they_were(job):
    assert job.own["changes"] == []


@pytest.mark.parametrize("job", ["transformers"], indirect=True)
@pytest.mark.parametrize("way", ["own_loop", "own_train", "mixed_in", "automatic_own_loop"])
def test_an_error_in_a_subclasses_own_loop_ends_the_step(job, way):
    assert job.own[way] == []
    found = counts(job.folder / way)
    assert (found[STEP,], found["later",]) == (2, 1)


@pytest.mark.parametrize("job", ["transformers"], indirect=True)
@pytest.mark.parametrize(
    "way", ["evaluate_error", "predict_error", "own_evaluation_loop", "own_evaluate"]
)
def test_an_error_ends_an_evaluation_outside_the_training(job, way):
    assert job.own[way] == []
    assert counts(job.folder / way) == {("later",): 1}


def test_the_ranks_that_lightning_starts_join_the_run(tmp_path):
    printed = run_job("lightning", tmp_path, "ddp").stderr
    run = load(tmp_path / "run")
    assert (run.status, run.attempts, printed.count("Stored in run")) == ("ok", 1, 1)
    assert [run.summary(STEP, rank=rank).count for rank in (0, 1)] == [4, 4]
    assert run.summary("train/samples").sum == 60
