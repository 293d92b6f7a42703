"""Secrets that are planted at random in real jobs turn up in no file and on no page."""

import json
import os
import random
import string
import subprocess
import sys

import pytest

from asyncmon.cli import main

NAMES = ["password", "passwd", "secret", "api_key", "hub_token", "authorization", "credentials"]
ARGUMENTS = [
    ["--{name}", "{secret}"],
    ["--{name}={secret}"],
    ["--env={name}={secret}"],
    ["--model_args", "a=b,{name}={secret},c=d"],
    ["--json", '{{"a": [{{"{name}": "{secret}"}}]}}'],
    ["--header", "Authorization: Bearer {secret}"],
    ["--db", "postgres://bob:{secret}@db/x"],
    ["--data", "https://example.com/a?v=1&X-Amz-Signature={secret}"],
]
JOB = """
import contextlib, json, subprocess, threading
import structlog
import asyncmon as mon

with open("../plan.json") as file:
    plan = json.load(file)
stalled = threading.Event()
mon.register_event_handler(lambda event: stalled.set(), match="asyncmon.stall")
structlog.contextvars.bind_contextvars(**plan["context"])
with mon.track("run", config=plan["config"]) if plan["tracks"] else contextlib.nullcontext():
    mon.configure(window_size="step")
    for step in range(30):
        with mon.timer("train/step"):
            pass
        mon.step(step)
    with mon.watchdog(0.01, None), mon.timer("upload"):
        dict(password="IN_SOURCE", done=stalled.wait(60))
    try:
        raise subprocess.CalledProcessError(1, plan["failing"])
    except Exception as error:
        raise OSError(f"refused: {plan['quoted']}") from error
"""


class Planter:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.planted = []

    def secret(self):
        length = self.random.randint(8, 30)
        self.planted.append(
            "".join(self.random.choices(string.ascii_letters + "0123456789", k=length))
        )
        return self.planted[-1]

    def name(self):
        spell = self.random.choice([str.lower, str.upper, str.title])
        return self.random.choice(["", "db_", "my-"]) + spell(self.random.choice(NAMES))

    def command(self):
        words = []
        for argument in self.random.sample(ARGUMENTS, len(ARGUMENTS)):
            filling = {"name": self.name(), "secret": self.secret()}
            words += [word.format(**filling) for word in argument]
        return [*words, "--eos_token", "kept-in-sight"]

    def config(self):
        config = {self.name(): self.secret()}
        for _ in range(self.random.randint(0, 4)):
            config = {"inner": self.random.choice([config, [config]]), self.name(): self.secret()}
        return config | {"argv": self.command()}


def run_job(planter, folder, tracks):
    """What `asyncmon run` printed. The job's own stderr is not ours to mask."""
    folder.mkdir()
    first = len(planter.planted)
    variable = planter.secret()
    plan = {"tracks": tracks, "context": {planter.name(): planter.secret()}}
    command = planter.command()
    if tracks:
        plan["config"] = planter.config()
    plan["failing"] = planter.command()
    plan["quoted"] = " ".join(planter.planted[first:])
    (folder.parent / "plan.json").write_text(json.dumps(plan))
    (folder.parent / "job.py").write_text(JOB.replace("IN_SOURCE", planter.secret()))
    options = [] if tracks else ["--dir", "run"]
    done = subprocess.run(
        [sys.executable, "-m", "asyncmon", "run", *options, "../job.py", *command],
        cwd=folder,
        env=os.environ | {"SERVICE_TOKEN": variable},
        capture_output=True,
        text=True,
        timeout=90,
    )
    return done.stdout + done.stderr.rpartition(plan["quoted"])[2]


@pytest.mark.parametrize("seed", range(3))
def test_no_planted_secret_is_in_any_file_or_page(seed, tmp_path, capfd):
    pytest.importorskip("plotly")
    planter = Planter(seed)
    jobs = tmp_path / "jobs"
    jobs.mkdir()
    shown = {
        name: run_job(planter, jobs / name, name == "tracked") for name in ("plain", "tracked")
    }
    old = str(jobs / "plain/run")
    new = str(jobs / "tracked/run")
    for command in (
        ["report", old],
        ["report", new],
        ["report", old, "--json"],
        ["report", new, "--json"],
        ["report", old, new, "--html", str(jobs / "plain/page.html")],
        ["compare", old, new],
        ["compare", old, new, "--json"],
    ):
        assert main(command) == 0
        shown[" ".join(command)] = "".join(capfd.readouterr())
    shown |= {str(path): path.read_text() for path in jobs.glob("*/**/*") if path.is_file()}
    leaks = [
        (where, secret) for where in shown for secret in planter.planted if secret in shown[where]
    ]
    assert leaks == []
    for evidence in ("kept-in-sight", "refused: [redacted]", "stalled.wait"):
        assert evidence in shown[str(jobs / "plain/page.html")]
