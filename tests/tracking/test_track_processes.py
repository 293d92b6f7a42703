"""`track` in processes that die, fork and share a folder."""

import signal
import sys

import pytest

from asyncmon.runs import load

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs signals and fork")


@pytest.mark.parametrize(
    "moment",
    [
        "sigterm()",
        # Inside a handler, and inside the lock that closing the windows needs.
        "mon.register_event_handler(lambda event: sigterm(), match='x'); mon.emit('x')",
        "from asyncmon._metrics.series.cell import lock; lock.run(sigterm)",
        # In a C call that takes hours, and never returns to Python for a signal.
        "threading.Timer(0.1, sigterm).start(); hashlib.pbkdf2_hmac('sha1', b'', b'', 2**31 - 1)",
        # A library that sets a handler for a while, as Lightning does.
        "signal.signal(15, signal.signal(15, print)); sigterm()",
    ],
)
def test_sigterm_loses_nothing_and_still_kills(run_job, moment):
    done, run = run_job(f"""
        with mon.track("run", window_size="step"):
            train()
            {moment}
            print("survived", flush=True)
    """)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "", "")
    assert (run.status, run.summary("loss").count) == ("terminated", 6)
    assert "stopped by SIGTERM at step 4" in run.findings[0].message


def test_sigterm_ends_an_event_loop_too(run_job):
    done, run = run_job("""
        import asyncio
        async def main():
            async with mon.track("run"):
                train()
                threading.Timer(0.1, sigterm).start()
                await asyncio.Event().wait()
        asyncio.run(main())
    """)
    assert (done.returncode, run.status) == (-signal.SIGTERM, "terminated")
    assert run.summary("loss").count == 6


def test_a_sigterm_handler_of_the_hosts_is_left_alone(run_job):
    """Whether it is set before or inside the block, and even if it calls the one it replaced."""
    done, run = run_job("""
        def own(*args):
            print("own")
            if callable(replaced):
                replaced(*args)

        with mon.track("run"):
            replaced = signal.signal(signal.SIGTERM, own)
            sigterm()
        with mon.track("run"):
            sigterm()
        sigterm()
    """)
    assert (done.returncode, done.stdout.split()) == (0, ["own"] * 3)
    assert (run.status, run.attempts) == ("ok", 2)


def test_a_killed_process_is_unfinished_and_the_next_start_resumes(run_job):
    _, run = run_job("""
        with mon.track("run", window_size="step"):
            train()
            mon.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert run.status == "unfinished"
    assert "after step 4" in run.findings[0].message
    _, run = run_job("mon.track('run').__enter__(); train(); 1 / 0")
    assert (run.status, run.attempts) == ("failed", 2)  # though nothing left the block


def test_a_forked_child_neither_ends_the_run_nor_leaves_it_unfinished(run_job):
    done, run = run_job("""
        with mon.track("run"):
            if not (child := os.fork()):
                mon.record("in_child", 1)
                sys.exit(7)  # through the block
            os.waitpid(child, 0)
            if not (child := os.fork()):
                sigterm()
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            train()
    """)
    assert (done.returncode, done.stdout) == (0, "-15\n")
    assert (run.status, run.summary("loss").count, run.summary("in_child").count) == ("ok", 6, 1)


def test_what_a_forked_child_records_before_its_own_track_stays_with_the_parent(run_job, tmp_path):
    _, run = run_job("""
        with mon.track("run"):
            if not (child := os.fork()):
                mon.record("loss", 1)
                with mon.track("child"):
                    mon.record("loss", 10)
                os._exit(0)
            os.waitpid(child, 0)
    """)
    assert (run.summary("loss").sum, load(tmp_path / "child").summary("loss").sum) == (1, 10)


def test_processes_that_track_into_one_folder_together_are_one_attempt(run_job):
    done, run = run_job("""
        def actor(together):
            with mon.track("run", window_size="step"):
                train()
                together.wait()

        fork = multiprocessing.get_context("fork")
        for attempt in range(2):
            together = fork.Barrier(3)
            actors = [fork.Process(target=actor, args=(together,)) for _ in range(3)]
            [each.start() for each in actors]
            [each.join() for each in actors]
    """)
    assert (done.stderr, run.status, run.attempts, len(run.logs)) == ("", "ok", 2, 6)
    assert run.summary("loss").count == 3 * 6


def test_ranks_without_a_store_agree_through_the_folder(tmp_path, run_python):
    """Even if one has ended before the next begins."""
    run_python("""
        import os, asyncmon as mon
        track = mon.track
        for rank in (1, 0, 0, 1):
            if not (child := os.fork()):
                os.environ |= {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2"}
                with track("run"):
                    mon.record("rank", rank)
                os._exit(0)
            os.waitpid(child, 0)
    """)
    run = load(tmp_path / "run")
    names = sorted(log.name[:14] for log in (tmp_path / "run").glob("*.jsonl"))
    assert names == [f"attempt{attempt}-rank{rank}" for attempt in (1, 2) for rank in (0, 1)]
    assert run.summary("rank", rank=1).max == 1
