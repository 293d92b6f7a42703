"""What a script gives to its loggers goes into its run. The loggers here are stand-ins."""

import json
import subprocess
import sys

import pytest

from asyncmon.runs import load

LOGGERS = {
    "tensorboardX/__init__.py": "from tensorboardX.writer import SummaryWriter",
    "tensorboardX/writer.py": """
class SummaryWriter:
    def __init__(self, logdir):
        self.logdir = logdir

    def add_scalar(self, tag, scalar_value, global_step=None, walltime=None):
        pass

    def add_scalars(self, main_tag, tag_scalar_dict, global_step=None):
        pass
""",
    "wandb/__init__.py": "from wandb.sdk.wandb_run import Run",
    "wandb/sdk/__init__.py": "",
    "wandb/sdk/wandb_run.py": """
class Run:
    starting_step = 7

    def log(self, data, step=None, commit=None):
        pass
""",
    "job.py": """
import asyncmon, wandb
from asyncmon.sinks import TensorboardEventHandler
from tensorboardX import SummaryWriter

heard = []
asyncmon.register_event_handler(lambda event: heard.append(event.stat), match="t*.Stat")
training, validation = SummaryWriter("train"), SummaryWriter("val")
asyncmon.register_event_handler(TensorboardEventHandler(training))
for step in (100, 200):
    training.add_scalar("loss", step / 100, step)
    validation.add_scalar("loss", scalar_value=9, global_step=step)
    training.add_scalars("rates", {"low": 1}, step)
    training.add_scalar("own", 5, step)
    asyncmon.record("own", 5)

run = wandb.Run()
run.log({"reward": 1, "table": "no number", "loss": 50, "env": {"length": 3}})
run.log({"reward": 2}, commit=False)
run.log({"other": 1})
run.log({"reward": 3}, step=20)
run.log({"reward": 4})
run.log({"reward": 5})
assert "loss" not in heard
""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scalars")
    for name, source in LOGGERS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    command = [sys.executable, "-m", "asyncmon", "run", "--dir=run", "job.py"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "run"


def points(folder, name):
    [log] = folder.glob("*.jsonl")
    lines = [line for line in map(json.loads, log.open()) if line.get("stat") == name]
    return [(line["labels"]["logger"], line["step"], line["mean"]) for line in lines]


def test_each_writers_scalars_keep_their_names_and_steps(folder):
    assert sorted(points(folder, "loss")) == [
        ("tensorboard", 100, 1),
        ("tensorboard", 200, 2),
        ("tensorboard 2", 100, 9),
        ("tensorboard 2", 200, 9),
    ]
    assert [step for _, step, _ in points(folder, "rates/low")] == [100, 200]


def test_wandbs_steps_are_counted_as_it_does(folder):
    rewards = [(step, mean) for _, step, mean in points(folder, "reward")]
    assert rewards == [(7, 1), (8, 2), (20, 3.5), (21, 5)]
    assert points(folder, "env/length") == [("wandb", 7, 3)]


def test_what_the_script_records_itself_or_our_sink_writes_is_there_once(folder):
    run = load(folder)
    assert run.summary("own").count == 2
    assert not [row["name"] for row in run.to_dict()["stats"] if row["name"].endswith(".mean")]
