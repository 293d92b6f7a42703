"""A real process's state: while it runs, stands still, is frozen, and is gone."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from asyncmon import runs, timer, track
from asyncmon._probes import stacks
from asyncmon._probes.resources import limits
from asyncmon._runtime.loops import current_loop
from asyncmon._state import census
from asyncmon._state.presence import write_down_oom_kills
from asyncmon._tracking.folder import peers_in
from asyncmon.cli import main
from asyncmon.sinks import read_events
from tests.runs.real import codes

STEPS = """
    with mon.track("run"):
        for step in range(10**6):
            time.sleep(0.01)  # here
            mon.step(step)
"""
needs_gil = pytest.mark.skipif(not stacks.can_look_often(), reason="it has none")


def now(run):
    return run.to_dict()["now"]


def is_at_a_line(run):
    return any(row["line"] for row in now(run))


def test_a_run_is_running_from_its_first_moment_and_leaves_only_its_log(tmp_path):
    with track(tmp_path):
        inside = runs.load(tmp_path)
    assert (inside.status, inside.findings, inside.warnings) == ("running", [], [])
    assert [file.suffix for file in tmp_path.iterdir() if "claim" not in file.name] == [".jsonl"]


def test_a_running_job_says_where_it_is_and_a_killed_one_where_it_was(start):
    job = start(STEPS)
    run = job.until(lambda run: [row["line"] for row in now(run)] == [job.marked])
    assert (run.status, codes(run)) == ("running", [])
    assert str(run).startswith("run: running at step")
    assert str(run).index("Now") < str(run).index("No findings")
    run = job.ended(signal.SIGKILL)
    first = run.findings[0]
    assert (run.status, first.code, now(run)) == ("unfinished", "unfinished", [])
    assert (first.file, "after step" in first.message) == (
        str(job.folder.with_name("job.py")),
        True,
    )
    assert "OOM" not in first.message


def test_the_last_step_is_within_two_seconds_of_a_kill(start):
    job = start("""
        with mon.track("run"):
            for step in range(50):
                time.sleep(0.1)
                mon.step(step)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    ending = job.ended().to_dict()["ending"]
    assert ending.startswith("unfinished after step ")
    assert int(ending.split()[-1]) >= 49 - 20


def test_a_process_that_is_suspended_is_not_gone(start):
    job = start(STEPS.replace('"run"', '"run", stall_after=2'))
    job.until(lambda run: now(run))
    job.process.send_signal(signal.SIGSTOP)
    run = job.until(lambda run: "hang" in codes(run))
    assert (run.status, now(run)[0]["state"]) == ("running", "suspended")
    job.process.send_signal(signal.SIGCONT)
    job.until(lambda run: "hang" not in codes(run) and now(run)[0]["state"] != "suspended")


@needs_gil
def test_a_process_that_holds_the_gil_is_not_gone(start):
    job = start("""
        with mon.track("run"):
            ctypes.PyDLL(None).sleep(100)
    """)
    run = job.until(lambda run: "GIL" in now(run)[0]["state"])
    assert (run.status, codes(run)) == ("running", [])


def test_a_saturated_loop_does_not_starve_its_state(start):
    job = start("""
        async def spin():
            while True:
                sum(range(20_000))
                await asyncio.sleep(0)
        async def main():
            await asyncio.gather(*(spin() for _ in range(10)))
        with mon.track("run"):
            asyncio.run(main())
    """)
    job.until(is_at_a_line)
    [file] = job.folder.glob(".*.state")
    seen = set()
    for _ in range(60):
        seen.add(os.stat(file).st_mtime_ns)
        time.sleep(0.1)
    assert len(seen) >= 3


def test_a_hang_is_told_once_while_it_lasts_and_is_no_finding_once_it_is_over(start):
    job = start("""
        with mon.track("run", stall_after=2):
            signal.signal(signal.SIGUSR1, lambda *_: done.set())
            done = threading.Event()
            done.wait()  # here
    """)
    run = job.until(lambda run: job.told and codes(run) == ["hang"])
    assert (run.status, run.findings[0].line) == ("running", job.marked)
    assert run.to_dict()["ending"] == "hangs"
    time.sleep(2.5)
    run = job.ended(signal.SIGUSR1)
    [told] = job.told
    assert f"job.py:{job.marked}" in told
    assert (run.status, codes(run)) == ("ok", [])


def test_a_stall_is_told_once(start):
    job = start("""
        with mon.track("run", stall_after=0.2):
            for _ in range(2):
                with mon.timer("load"):
                    time.sleep(0.7)  # here
    """)
    job.ended()
    [told] = [line for line in job.told if "to hang" not in line]
    assert told.startswith("asyncmon: load has run for")
    assert told.endswith(f"job.py:{job.marked}.")


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_hung_job_that_is_stopped_names_its_cause_first_and_its_open_blocks(start, stop):
    job = start("""
        async def wait(lock):
            with mon.timer("lock_wait"):
                await lock.acquire()  # here
        async def main():
            async with mon.track("run"):
                lock = asyncio.Lock()
                await asyncio.gather(*(wait(lock) for _ in range(21)))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        asyncio.run(main())
    """)
    job.until(lambda run: any(row["seconds"] > 5 for row in now(run)))
    first = job.ended(stop).findings[0]
    assert (first.code, first.line) == ("hang", job.marked)
    assert "20 tasks wait" in first.message
    assert "Still open: 20 blocks of lock_wait" in first.message


def test_a_state_comes_back_after_the_program_has_cleared_its_folder_or_closed_all(start):
    job = start("""
        with mon.track("run"):
            for name in os.listdir("run"):
                os.remove(f"run/{name}")
            time.sleep(2.5)
            os.closerange(3, 2**16)
            mon.emit("again")
            time.sleep(2.5)
            os.abort()  # here
    """)
    first = job.ended().findings[0]
    assert (first.code, first.line) == ("crashed", job.marked)


def test_a_forks_thread_that_sleeps_does_not_run_on_after_os_exit(start):
    job = start("""
        from pathlib import Path
        from asyncmon._runtime import signals
        signals.shut_down_aside = lambda outcome: print("delayed", flush=True)
        with mon.track("run"):
            if not os.fork():
                threading.Timer(600, int).start()
                while not list(Path("run").glob(".*slot*.state")):
                    sum(range(10**5))
                os._exit(0)
            os.wait()
    """)
    assert (job.ended().status, job.stdout) == ("ok", "")


@pytest.mark.parametrize("window_size", ["10", "'step'"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_trainings_shares_and_rates_leave_out_its_start_up(start, window_size, is_killed):
    job = start(f"""
        with mon.track("run", window_size={window_size}):
            time.sleep(3)
            began = time.monotonic()
            for step in range(100):
                with mon.timer("train/step"):
                    time.sleep(0.02)
                mon.step(step)
            if {is_killed}:
                mon.configure(window_size=0.1)
                time.sleep(0.3)
                mon.flush()
            print(time.monotonic() - began, flush=True)
            if {is_killed}:
                os.kill(os.getpid(), signal.SIGKILL)
    """)
    run = job.ended()
    training = float(job.stdout)
    [row] = run.breakdown()
    [stat] = [stat for stat in run.to_dict()["stats"] if stat["name"] == "train/step"]
    assert row.total / row.share == pytest.approx(training, abs=1.5)
    assert row.count / stat["rate"] == pytest.approx(training, abs=1.5)


def test_steps_whose_window_a_kill_has_taken_lower_no_share(start):
    job = start("""
        with mon.track("run", window_size=10**8):
            for step in range(600):  # for longer than a default window
                with mon.timer("train/step"):
                    time.sleep(0.02)
                if step == 30:
                    mon.get_stat("train/step").close_window()
            mon.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    [row] = job.ended().breakdown()
    assert (row.count, row.share > 0.5) == (31, True)


def test_no_secret_and_no_variable_is_in_a_state(start):
    job = start("""
        async def call():
            raise ValueError("postgres://bob:hunter2hunter2@db/x")
        async def main():
            task = asyncio.create_task(call())
            await asyncio.sleep(100)
        with mon.track("run"):
            asyncio.run(main())
    """)
    job.until(lambda run: "task_failed" in codes(run))
    job.ended(signal.SIGTERM)
    [file] = job.folder.glob(".*.state")
    assert json.loads(file.read_text())["deaths"]
    assert not any("hunter2" in file.read_text() for file in job.folder.iterdir())
    assert "hunter2" not in "".join(job.told)


def test_untimed_time_counts_in_a_timers_share(tmp_path):
    with track(tmp_path, window_size=0.1):
        with timer("work"):
            time.sleep(0.2)
        time.sleep(1.4)
    [timing] = runs.load(tmp_path).breakdown()
    [end] = [event for event in read_events(*tmp_path.glob("*.jsonl")) if "duration" in event.data]
    assert timing.share == pytest.approx(timing.total / end.data["duration"])
    assert timing.share < 0.5


def test_an_oom_kill_that_was_seen_beside_the_job_is_kept_for_later_readers(start, monkeypatch):
    job = start(STEPS)
    job.until(lambda run: now(run)[0]["memory"])
    job.ended(signal.SIGKILL)
    [file] = job.folder.glob(".*.state")
    memory = json.loads(file.read_text())["memory"]
    if memory["cgroup"] is None:
        pytest.skip("no cgroup counts kills here")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "oom_kills", lambda cgroup: memory["oom_kills"] + 1)
        patch.setattr(limits, "oom_cgroup", lambda: Path(memory["cgroup"]))
        write_down_oom_kills([file])
    assert "counted 1 kill by the OOM killer" in runs.load(job.folder).findings[0].message


@needs_gil
def test_a_pool_whose_worker_was_killed_hangs_for_that_though_another_took_its_slot(start):
    job = start("""
        import multiprocessing
        def work(index):
            time.sleep(2)  # here
            if index == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        with mon.track("run", stall_after=2):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(work, range(2), 1)
    """)
    job.until(lambda run: list(job.folder.glob(".*.lost.state")))
    run = job.until(lambda run: "hang" in codes(run))
    assert (run.findings[0].line, "is gone" in run.findings[0].message) == (job.marked, True)


def test_an_earlier_crash_is_not_what_a_child_without_a_state_is_waited_for_over(start):
    job = start("""
        import multiprocessing
        with mon.track("run", stall_after=1, sample_interval=0):
            for work in (os.abort, lambda: [time.sleep(0.2) for _ in range(20)]):
                child = multiprocessing.get_context("fork").Process(target=work)
                child.start()
                child.join()
    """)
    assert (codes(job.ended()), len(job.told)) == (["crashed"], 1)


def test_a_job_that_has_gone_on_before_it_is_stopped_did_not_hang(start):
    job = start("""
        with mon.track("run"):
            time.sleep(6)
            ends = time.thread_time() + 1.3
            while time.thread_time() < ends:
                pass
            os.kill(os.getpid(), signal.SIGTERM)
    """)
    assert codes(job.ended()) == ["terminated"]


def test_a_copy_of_a_running_jobs_folder_does_not_hang(start, tmp_path):
    job = start(STEPS.replace('"run"', '"run", stall_after=1'))
    job.until(is_at_a_line)
    shutil.copytree(job.folder, tmp_path / "copy")
    time.sleep(3.2)
    assert codes(runs.load(tmp_path / "copy")) == []


def test_no_beat_brings_a_state_back_just_before_a_kill_that_was_prepared(run_python):
    done = run_python("""
        import glob, asyncmon as mon
        from asyncmon._tracking import keeper, session

        with mon.track("run"):
            kept = session.current()._witness._keeper
            keeper.BEAT = 100
            kept.pause({"status": "ok"})
            kept._post(kept._beat)
            assert kept._queue.wait(60)
            print(glob.glob("run/.*.state"))
    """)
    assert done.stdout == "[]\n"


def test_no_beat_replaces_the_last_words_before_an_exec(start):
    job = start("""
        from asyncmon._tracking import keeper

        def beat_and_tidy_up(self, keeps_state, tidy_up=keeper.Keeper.tidy_up):
            self._post(self._beat)
            assert self._queue.wait(60)
            tidy_up(self, keeps_state)

        with mon.track("run"):
            keeper.BEAT = 100
            keeper.Keeper.tidy_up = beat_and_tidy_up
            os.execv("/bin/true", ["true"])
    """)
    job.ended()
    [state] = job.folder.glob(".*.state")
    assert json.loads(state.read_text())["status"] == "terminated"


def test_a_job_whose_exec_failed_is_running_and_may_still_be_killed(start):
    job = start("""
        from asyncmon._tracking import keeper

        with mon.track("run"):
            keeper.BEAT = 100
            try:
                os.execv("/bin/true", ["true", "x" * 2**20])
            except OSError:
                while True: time.sleep(0.01)  # here
    """)
    run = job.until(lambda run: [row["line"] for row in now(run)] == [job.marked])
    assert run.status == "running"
    [peer] = peers_in(job.folder)
    assert peer.is_running_here()  # so that no other job resumes it
    assert job.ended(signal.SIGKILL).status == "unfinished"


def test_workers_that_were_idle_at_a_good_end_leave_no_state(start):
    job = start("""
        import multiprocessing
        def work(seconds):
            time.sleep(seconds)
        with mon.track("run"), multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(work, [1, 1], 1)
            time.sleep(5.5)
            open("run/.attempt1-slot9-abcdef.state", "x").close()  # as a kill can leave it
    """)
    assert (job.ended().status, list(job.folder.glob(".*.state"))) == ("ok", [])


@pytest.mark.parametrize(
    "first", ["pass", "threading.Thread(target=threading.Event().wait).start()"]
)
def test_a_plain_fork_that_only_computes_ends_its_log_and_leaves_no_state(start, first):
    job = start(f"""
        from pathlib import Path
        with mon.track("run"):
            if not os.fork():
                {first}
                while not list(Path("run").glob(".*slot*.state")):
                    sum(range(10**5))
                os._exit(0)
            os.wait()
    """)
    run = job.ended()
    assert (run.status, run.warnings, list(job.folder.glob(".*.state"))) == ("ok", [], [])


@needs_gil
@pytest.mark.parametrize("work", ["pass", "mon.emit('begun')"])
def test_the_first_thread_to_call_os_exit_gives_a_forks_status(start, work):
    job = start(f"""
        from pathlib import Path
        def exit_later(go):
            go.wait()
            time.sleep(0.001)
            os._exit(9)
        with mon.track("run"):
            if not os.fork():
                {work}
                while not list(Path("run").glob("*slot*.jsonl")):
                    sum(range(10**5))
                sys.setswitchinterval(100)
                go = threading.Event()
                threading.Thread(target=exit_later, args=[go]).start()
                go.set()
                os._exit(3)
            print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    job.ended()
    assert job.stdout == "3\n"


def test_following_a_job_shows_where_it_is_now(start):
    pty = pytest.importorskip("pty")
    pytest.importorskip("typer")
    job = start(STEPS)
    job.until(is_at_a_line)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "asyncmon", "report", "--follow", job.folder]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120", "LINES": "40"}
    row = rf"process {job.process.pid}\b.*job\.py:{job.marked} ".encode()
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=env) as follower:
        os.close(theirs)
        try:
            while not re.search(row, screen):
                screen += os.read(ours, 2**16)
        finally:
            follower.kill()
            os.close(ours)
    assert b"running at step" in screen


def test_the_report_is_of_the_newest_run_by_default(tmp_path, monkeypatch, capfd):
    pytest.importorskip("typer")
    monkeypatch.chdir(tmp_path)
    assert main(["report"]) == 2
    assert "there is no run in runs/" in capfd.readouterr().err
    for name in ("b", "c", "a"):
        with track(f"runs/{name}"):
            time.sleep(0.02)
    assert (main(["report"]), capfd.readouterr().out.partition("\n")[0]) == (0, "a: ok")


def test_our_own_threads_work_is_no_movement(start):
    job = start("""
        def compute(event):
            while True:
                sum(range(10**5))
        mon.register_event_handler(compute, threaded=True, match="go")
        with mon.track("run", stall_after=2):
            mon.emit("go")
            threading.Event().wait()
    """)
    assert job.until(lambda run: "hang" in codes(run)).status == "running"


def test_a_pool_is_as_it_was_and_a_worker_that_the_program_kills_is_no_finding(start):
    job = start("""
        import multiprocessing
        with mon.track("run"), multiprocessing.get_context("fork").Pool(1) as pool:
            pool._join_exited_workers([])
            pool.apply_async(time.sleep, [100])
            time.sleep(1)
            multiprocessing.active_children()[0].kill()
            pool.apply(int)
    """)
    run = job.ended()
    assert (run.status, codes(run), job.stderr) == ("ok", [], "")


def test_neither_a_udp_client_nor_a_time_out_of_none_hides_a_hang(start):
    job = start("""
        import socket
        client = socket.socket(type=socket.SOCK_DGRAM)
        def take(event, timeout=None):
            event.wait(timeout)  # here
        with mon.track("run", stall_after=1):
            while True:
                take(threading.Event())
    """)
    assert job.until(lambda run: "hang" in codes(run)).findings[0].line == job.marked


def test_a_task_may_go_on_and_free_its_future_in_the_middle_of_a_look():
    async def main():
        gate = asyncio.Event()
        waiter = asyncio.create_task(gate.wait())
        await asyncio.sleep(0)
        _, marks = census._marked([current_loop()])
        gate.set()
        await waiter
        return len(set(marks))

    assert asyncio.run(main()) == 2
