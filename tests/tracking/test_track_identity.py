"""Which processes are one run, one attempt and one rank."""

import os
import subprocess
import sys

import pytest

from asyncmon.runs import load
from asyncmon.sinks import read_events
from tests.runs.real import codes

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs fork")

ONE_TASK = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "0",
    "SLURM_STEP_NUM_TASKS": "1",
}
SECOND_OF_TWO = ONE_TASK | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}


@pytest.fixture
def launcher(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_variables


def starts(folder):
    return [next(iter(read_events(log))).data for log in sorted(folder.glob("*.jsonl"))]


@pytest.mark.parametrize("variables", [ONE_TASK, SECOND_OF_TWO, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_each_experiment_of_one_launch_gets_a_default_folder(tmp_path, launcher, variables):
    launcher(variables)
    (tmp_path / "t.py").write_text("import sys, asyncmon; asyncmon.record('x', int(sys.argv[1]))")
    for value in ("100", "1"):
        command = [sys.executable, "-m", "asyncmon", "run", "--quiet", "t.py", value]
        subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    sums = [load(folder).summary("x").sum for folder in (tmp_path / "runs").iterdir()]
    assert sorted(sums) == [1, 100]


TOGETHER = """
    def job(config, together):
        with mon.track("run", config=config, window_size="step"):
            together.wait()
            train(config["loss"])
            together.wait()

    def run_together(method, *configs):
        context = multiprocessing.get_context(method)
        together = context.Barrier(len(configs))
        jobs = [context.Process(target=job, args=[config, together]) for config in configs]
        for process in jobs:
            process.start()
        for process in jobs:
            process.join()

    if __name__ == "__main__":
"""


def test_jobs_with_different_configs_in_one_folder_are_runs_that_each_resume(run_script, tmp_path):
    done = run_script(f"""{TOGETHER}
        for attempt in range(2):
            run_together("fork", {{"loss": 100}}, {{"loss": 1}})
    """)
    found = {
        (start["config"]["loss"], start["attempt"]): start["run_id"]
        for start in starts(tmp_path / "run")
    }
    assert set(found) == {(100, 1), (100, 2), (1, 1), (1, 2)}
    assert done.stderr.count("holds another job's run") == len(done.stderr.splitlines()) == 1
    assert found[100, 1] == found[100, 2] != found[1, 1] == found[1, 2]


def run_at_once(folder, *jobs):
    """Each job is a script's name, its argument, and Slurm's id for it. Returns the runs' ids."""
    source = "import asyncmon\nwith asyncmon.track('run'): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": folder}
    processes = []
    for script, argument, job_id in jobs:
        (folder / script).write_text(source)
        variables = os.environ | {"SLURM_JOB_ID": job_id}
        process = subprocess.Popen([sys.executable, script, argument], env=variables, **pipes)
        process.stdout.readline()
        processes.append(process)
    for process in processes:
        process.communicate(b"\n", timeout=60)
    return {start["run_id"] for start in starts(folder / "run")}


@pytest.mark.parametrize("other", [("t.py", "--lr=2", "7"), ("t.py", "--lr=1", "8")])
def test_jobs_with_different_commands_or_slurm_ids_are_different_runs(tmp_path, other):
    assert len(run_at_once(tmp_path, ("t.py", "--lr=1", "7"), other)) == 2


def test_a_requeued_member_of_an_array_resumes_its_own_run(tmp_path):
    run_at_once(tmp_path, ("t.py", "0", "101"), ("t.py", "0", "102"))
    run_at_once(tmp_path, ("t.py", "0", "101"))
    assert len({(start["allocation"], start["run_id"]) for start in starts(tmp_path / "run")}) == 2


def test_a_changed_command_resumes_the_run_of_its_script(tmp_path):
    both = run_at_once(tmp_path, ("train.py", "0", "7"), ("evaluate.py", "0", "7"))
    assert run_at_once(tmp_path, ("train.py", "--resume", "8")) == both
    [resumed] = [start for start in starts(tmp_path / "run") if start["attempt"] == 2]
    assert [s["script"] for s in starts(tmp_path / "run") if s["run_id"] == resumed["run_id"]] == [
        "train.py"
    ] * 2


def test_a_ranks_subprocess_that_tracks_elsewhere_is_not_that_rank(run_script, launcher):
    launcher(ONE_TASK)
    done = run_script("""
        with mon.track(f"run{len(sys.argv)}") as tracking:
            print(tracking.rank, flush=True)
            if len(sys.argv) == 1:
                subprocess.run([sys.executable, *sys.argv, "child"])
    """)
    assert done.stdout.split() == ["0", "None"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_ranks_children_do_not_claim_its_rank(run_job, launcher, tmp_path, method):
    launcher(ONE_TASK)
    done, run = run_job(f"""{TOGETHER}
        run_together("{method}", {{"loss": 1}}, {{"loss": 1}})
    """)
    assert (done.stderr, run.attempts, run.summary("loss").count) == ("", 1, 12)
    assert [start["rank"] for start in starts(tmp_path / "run")] == [None, None]


def test_a_script_that_starts_itself_again_inside_one_task_is_one_attempt(run_job, launcher):
    """As Lightning does for its further devices."""
    launcher(ONE_TASK)
    done, run = run_job("""
        with mon.track("run", window_size="step"):
            train()
            if "LOCAL_RANK" not in os.environ:
                subprocess.run([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": "1"})
    """)
    assert (done.stderr, run.attempts, run.summary("loss").count) == ("", 1, 12)


def test_a_watchdog_by_itself_knows_its_rank(run_script, launcher):
    launcher(SECOND_OF_TWO)
    done = run_script("""
        import queue
        reports = queue.Queue()
        mon.register_event_handler(reports.put, match="asyncmon.stall")
        with mon.watchdog(stall_after=0.01), mon.timer("wait"):
            print(reports.get().data["rank"])
    """)
    assert done.stdout == "1\n"


TWO_RANKS = """
    import torch.distributed as dist
    rank = int(os.fork() == 0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
"""
needs_gloo = pytest.mark.skipif(sys.platform != "linux", reason="it names the loopback device")


@needs_gloo
@pytest.mark.parametrize("tracking_rank", [0, 1])
def test_a_rank_does_not_wait_for_one_that_does_not_track(run_job, tracking_rank):
    pytest.importorskip("torch")
    done, run = run_job(f"""{TWO_RANKS}
    from asyncmon._tracking import attempt
    attempt._PATIENCE = attempt._DEFERENCE = 1000
    if rank == {tracking_rank}:
        with mon.track("run", rank_timeout=1000):
            train()
    dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        os.wait()
    """)
    assert (done.returncode, done.stderr, run.summary("loss").count) == (0, "", 6)
    assert (run.status, codes(run)) == ("ok", [])
    assert run.warnings == ["There are logs of only 1 of 2 ranks."]


@needs_gloo
def test_after_exit_zero_rank_0_still_merges_a_slower_rank(run_job, tmp_path):
    pytest.importorskip("torch")
    done, run = run_job(f"""{TWO_RANKS}
    try:
        with mon.track("run", window_size="step"):
            dist.barrier()
            time.sleep(2 * rank)
            train()
            sys.exit(0)
    finally:
        dist.destroy_process_group()
        if rank == 0:
            os.wait()
    """)
    [log] = (tmp_path / "run").glob("*rank0*")
    windows = [event for event in read_events(log) if getattr(event, "stat", None) == "loss"]
    assert sum(window.summary.count for window in windows if window.merged) == 12
    assert (done.stderr, run.status) == ("", "ok")


@needs_gloo
def test_ranks_agree_on_a_run_after_one_of_them_tracked_alone(run_job):
    pytest.importorskip("torch")
    done, run = run_job(f"""{TWO_RANKS}
    if rank == 0:
        with mon.track("prepare"):
            mon.record("rows", 1)
    dist.barrier()
    with mon.track("run", window_size="step"):
        train()
        dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        os.wait()
    """)
    assert (done.stderr, run.attempts, run.summary("loss").count) == ("", 1, 12)
