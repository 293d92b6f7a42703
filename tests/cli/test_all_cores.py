"""A large run is read by several processes, to the same report."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import asyncmon as mon
from asyncmon.runs._read import incidents, reading, workers
from asyncmon.runs._read.router import Router

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture
def taken(monkeypatch):
    """Any two logs are large from now on. It lists each that a worker's reading stood for."""
    found = []
    take_in = Router.take_in
    monkeypatch.setattr(Router, "take_in", lambda *both: found.append(1) or take_in(*both))
    monkeypatch.setattr(workers, "_BYTES_A_WORKER", 1)
    monkeypatch.setattr(workers, "cpu_limit", lambda: 2)
    return found


class WorkersHere(workers.Workers):
    """Quicker to start, and as strict about what can be sent."""

    def start(self, count):
        self.count = count

    def take(self, number):
        if not self.count:
            return None
        job = pickle.loads(pickle.dumps(self._jobs[number]))
        return pickle.loads(pickle.dumps(job(lambda position: None)))


@pytest.fixture
def both_ways(cli, taken, monkeypatch):
    """Check that a report is the same on one core and on two."""

    def rounded(done):
        assert done.code == 0, done.err
        return json.loads(done.out, parse_float=lambda text: f"{float(text):.9g}")

    def check(*args, processes=False):
        with monkeypatch.context() as patch:
            patch.setattr(workers, "cpu_limit", lambda: 1)
            alone = rounded(cli("report", "--json", *args))
        assert not taken
        if not processes:
            monkeypatch.setattr(reading, "Workers", WorkersHere)
        assert rounded(cli("report", "--json", *args)) == alone
        return alone

    return check


def event(name, second, **data):
    made = mon.Event(name, data=data)
    made.time_ns = (1_767_225_600 + second) * 10**9
    return made


@pytest.fixture
def ranks(write, window, tmp_path):
    """Two attempts of three ranks, with something of each kind that a run gathers."""
    for attempt, steps in ((1, range(30)), (2, range(20, 50))):
        for rank in range(3):
            when = steps[0] + rank
            events = [event("asyncmon.run.start", when, run_id="r", attempt=attempt, rank=rank)]
            place = {"timer": "train/step", "file": "a.py", "line": 1}
            lines = [{"file": "a.py", "line": rank % 2, "function": "f", "seconds": 1.0}]
            events += [
                event("asyncmon.stall", 9 - rank, age=5.0 + rank, **place),
                event("asyncmon.stall.end", 10, duration=9.0 - rank, **place),
                event("asyncmon.dropped", when, handler="h", count=rank + 1),
                event("asyncmon.ranks.missing", when, ranks=[rank + 5]),
                event("asyncmon.task.failed", when, kind="task", error="KeyError"),
                event("asyncmon.request.slow", when, route="/", duration=2.0 + when, lines=lines),
                event("bench.finish", when, run_id=f"{attempt} {rank}", status="ok"),
            ]
            for step in steps:
                events.append(window("train/step", [1 + rank, 2], step, unit="s"))
                events.append(event("batch", step, size=step + rank, step=step))
            events.append(event("asyncmon.run.end", steps[-1], status="ok"))
            write(events, f"run/attempt{attempt}-rank{rank}-abcdef.jsonl")
    return tmp_path / "run"


def test_real_workers_give_the_same_report_and_run_nothing_from_the_folder(both_ways, taken, ranks):
    Path("pickle.py").write_text("open('was run', 'w')")
    before = set(psutil.Process().children())
    assert both_ways(ranks, processes=True)["count"] > 300
    assert len(taken) == 6
    assert set(psutil.Process().children()) <= before
    assert not Path("was run").exists()


@pytest.mark.parametrize(
    "options", [["--attempt", 1], ["--match", "*size"], ["--steps", "5:25"], ["--group-by", "rank"]]
)
def test_so_they_do_with_options(both_ways, taken, ranks, options):
    both_ways(ranks, *options)
    assert len(taken) == 6


def test_alike_stacks_of_two_processes_are_one(both_ways, taken):
    [log] = (SAMPLES / "run-v1-stacks").glob("*.jsonl")
    for pid in (1, 2):
        Path(f"{pid}.jsonl").write_text(log.read_text().replace('"pid":13178', f'"pid":{pid}'))
    assert both_ways(".")["hotspots"]
    assert len(taken) == 2


def test_a_copy_of_a_log_counts_once(both_ways, taken, ranks):
    (ranks / "copy.jsonl").write_bytes(next(ranks.iterdir()).read_bytes())
    assert "counts once" in str(both_ways(ranks)["warnings"])
    assert len(taken) == 6


def test_caps_hold_for_the_whole_run(both_ways, write):
    for log in "ab":
        names = (f"{log}{number}" for number in range(incidents.MOST - 1))
        write([event(name, 0) for name in names], f"{log}.jsonl")
    assert "left out 1,998 records" in str(both_ways(".")["warnings"])


def test_an_error_is_told_as_on_one_core(cli, taken, ranks):
    (ranks / "later.jsonl").write_text('{"asyncmon":99,"event":"e","time_ns":1}\n')
    assert "later.jsonl:1: it is in asyncmon log format 99" in cli("report", ranks).error


def test_the_logs_of_a_worker_that_is_killed_are_read_all_the_same(both_ways, ranks, monkeypatch):
    def killed():
        process = new_process()
        process.kill()
        return process

    new_process = workers._new_process
    monkeypatch.setattr(workers, "_new_process", killed)
    assert both_ways(ranks, processes=True)["count"] > 300


ENDLESS = """
import itertools, os, pathlib

def job(note):
    pathlib.Path(f"{os.getpid()}.pid").touch()
    for megabytes in itertools.count():
        note(megabytes * 2**20)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command(tmp_path, number):
    (tmp_path / "endless.py").write_text(ENDLESS)
    code = (
        "import contextlib, endless; from asyncmon.runs._read.workers import Workers\n"
        "with contextlib.closing(Workers([endless.job])) as workers:\n"
        "    workers.start(1); list(workers.wait_for(0))"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path) as command:
        try:
            while not (pids := list(tmp_path.glob("*.pid"))):
                assert command.poll() is None
                time.sleep(0.01)
            worker = psutil.Process(int(pids[0].stem))
            os.kill(command.pid, number)
            assert command.wait() == -number
        finally:
            command.kill()
    deadline = time.monotonic() + 60
    with contextlib.suppress(psutil.NoSuchProcess):
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.mark.parametrize(
    ("megabytes", "count"),
    [
        ([], 0),
        ([900], 0),
        ([900, 1, 1], 0),
        ([4] * 4, 0),
        ([20, 20], 2),
        ([1] * 70, 5),
        ([99] * 64, 8),
    ],
)
def test_only_a_large_run_gets_workers_and_one_for_each_core(monkeypatch, megabytes, count):
    monkeypatch.setattr(workers, "cpu_limit", lambda: 7.5)
    assert workers.worth_starting([size * 2**20 for size in megabytes]) == count
