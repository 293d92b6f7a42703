"""`asyncmon run` with any command: it becomes that, and follows each Python that it starts."""

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from _asyncmon_hook.tally import Tally, mailbox_for
from asyncmon._probes import stacks
from asyncmon.runs import load
from tests.runs.real import codes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs exec, a shell and /proc")
needs_gil = pytest.mark.skipif(not stacks.can_look_often(), reason="it reads other threads' frames")

RUN = [sys.executable, "-m", "asyncmon", "run"]
COUNT = "import asyncmon; asyncmon.counter('items').inc()"


@pytest.fixture
def start(tmp_path):
    """Write these files, and start the command beside them, with this Python first on the path."""

    def run(*words, files=None, **variables):
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(textwrap.dedent(text))
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with subprocess.Popen(
            [*RUN, "--dir=run", *words],
            cwd=tmp_path,
            env=os.environ | {"PATH": path} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            process.out, process.err = process.communicate(timeout=100)
        return process

    return run


def test_the_command_becomes_the_program_and_passes_on_no_ignored_signal(start):
    done = start("sh", "-c", "echo $$; grep SigIgn /proc/$$/status; exit 7")
    bare = subprocess.run(["grep", "SigIgn", "/proc/self/status"], capture_output=True, text=True)
    assert (done.returncode, done.out) == (7, f"{done.pid}\n{bare.stdout}")
    assert done.err == "asyncmon: nothing was tracked, as sh started no Python that has asyncmon\n"


@pytest.mark.parametrize(
    ("word", "code", "message"),
    [
        ("no-such-command", 127, "there is no command or file 'no-such-command'"),
        ("missing.py", 2, "there is no file 'missing.py'"),
        ("plain.sh", 126, "'plain.sh' is not executable; put bash before it, or use chmod +x"),
        ("./broken", 127, "cannot start './broken': No such file or directory; check its #! line"),
    ],
)
def test_what_cannot_start_gets_one_line_and_a_shells_code(start, tmp_path, word, code, message):
    (tmp_path / "broken").write_text("#!/no/such/shell\n")
    (tmp_path / "broken").chmod(0o755)
    done = start(word, files={"plain.sh": "true"})
    assert (done.returncode, done.err) == (code, f"asyncmon: {message}\n")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "launcher", ["", "-m torch.distributed.run --standalone --local-addr=127.0.0.1"]
)
def test_a_script_may_make_the_folders_that_the_command_has_made_for_it(tmp_path, launcher):
    if launcher:
        pytest.importorskip("torch")
    twice = "import os; os.mkdir('runs'); print('made'); os.mkdir('runs')"
    (tmp_path / "job.py").write_text(twice)
    command = [*RUN, *launcher.split(), "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, "FileExistsError" in done.stderr) == ("made\n", True)


def test_a_shell_scripts_pythons_are_one_attempt_in_a_few_files_with_one_summary(start, tmp_path):
    done = start("bash", "job.sh", files={"job.sh": f'python -c "{COUNT}"\n' * 4 + "exit 5"})
    run = load(tmp_path / "run")
    assert (done.returncode, run.attempts, run.summary("items").sum) == (5, 1, 4)
    assert (len(run.logs), done.err.count("Stored in run.")) == (2, 1)
    assert "not how bash itself ended" in done.err
    assert run.config == {"command": ["bash", "job.sh"]}


def test_a_job_that_sets_its_own_pythonpath_is_followed(start, tmp_path):
    start("sh", "-c", f'PYTHONPATH=. python -c "{COUNT}"')
    assert load(tmp_path / "run").summary("items").sum == 1


def test_a_python_without_asyncmon_runs_as_if_nothing_were_there(start, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    source = "import sys; print(sys.path, 'sitecustomize' in sys.modules); sys.exit(4)"
    words = [str(tmp_path / "other/bin/python"), "-c", source]
    bare = subprocess.run(
        words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""}
    )
    done = start(*words, PYTHONPATH="")
    assert (done.returncode, done.out) == (4, bare.stdout)
    assert done.err.startswith("asyncmon: nothing was tracked")


def test_the_users_sitecustomize_runs_and_modules_of_the_script_come_first(start, tmp_path):
    files = {
        "site/sitecustomize.py": "MARK = 'site'",
        "code/queue.py": "MARK = 'queue'",
        "code/job.py": """
            import sys, queue, statistics
            print(sys.modules["sitecustomize"].MARK, queue.MARK, statistics.MARK)
        """,
        "code/statistics.py": "MARK = 'statistics'",
        "statistics.py": "raise AssertionError",
    }
    done = start("code/job.py", files=files, PYTHONPATH=str(tmp_path / "site"))
    assert done.out == "site queue statistics\n"
    assert done.err.startswith("\nrun: ok")


def test_numpy_is_not_imported_until_the_program_imports_it_or_asyncmon(start, tmp_path):
    source = """
        import asyncio, sys
        summaries = sys.modules["asyncmon._metrics.series.samples"]
        asyncio.run(asyncio.sleep(1.1))  # for a second reading of the resources
        many = [float(number) for number in range(300)]
        folded = summaries.fold(many), summaries.fold([(value, 2.0) for value in many])
        print(summaries.summarise(many).summary.sum, *(part.summary.sum for [part] in folded))
        print([name for name in ("asyncmon", "numpy", "torch") if name in sys.modules])
        import asyncmon.remote
        print(asyncmon.remote.Outbox.__name__, "numpy" in sys.modules)
    """
    done = start("job.py", files={"job.py": source})
    assert done.out == "44850.0 44850.0 89700.0\n[]\nOutbox True\n", done.err


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("raise SystemExit(3)", "failed (SystemExit: 3"),
        ("import sys\nsys.exit('why')", "failed (SystemExit: why, job.py:2)"),
        ("import sys\ntry: sys.exit(3)\nexcept SystemExit as error: assert error.code == 3", "ok"),
        ("import sys\ntry: {}[1]\nexcept KeyError: sys.exit(1)", "failed (KeyError: 1, job.py:2)"),
        ("import code\ncode.InteractiveInterpreter().runsource('1 / 0')", "ok"),
        ("import os\nos.kill(os.getpid(), 9)", "unfinished"),
        ("import os, sys\nos.execv(sys.executable, [sys.executable, '-c', ''])", "ok"),
    ],
)
def test_the_summary_says_how_the_real_python_ended(start, source, status):
    done = start("python", "job.py", files={"job.py": source})
    assert f"\nrun: {status}" in done.err
    assert done.err.count("Stored in run.") == 1


def test_a_script_that_python_cannot_find_is_a_failure(start):
    done = start("python", "missing.py")
    assert (done.returncode, "run: failed (FileNotFoundError" in done.err) == (2, True)


def test_a_python_program_ends_only_after_its_summary(tmp_path):
    with (tmp_path / "stderr").open("w") as stderr:
        subprocess.run([*RUN, "-m", "this"], cwd=tmp_path, stderr=stderr, stdout=stderr, check=True)
    assert "\nthis: ok" in (tmp_path / "stderr").read_text()


def test_subprocesses_and_pools_count_and_only_those_that_need_it_load_asyncmon(start, tmp_path):
    source = f"""
        import multiprocessing, subprocess, sys

        class Result:
            pass

        def work(number):
            {COUNT}
            return Result()

        if __name__ == "__main__":
            for code in ({COUNT!r}, "import sys; print('asyncmon._bus' in sys.modules)", "1 / 0"):
                subprocess.run([sys.executable, "-c", code], stderr=subprocess.DEVNULL)
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    assert {{type(result) for result in pool.map(work, range(10))}} == {{Result}}
    """
    done = start("job.py", files={"job.py": source})
    run = load(tmp_path / "run")
    assert (done.out, run.status, codes(run)) == ("False\n", "ok", []), done.err
    assert (run.summary("items").sum, done.err.count("Stored in")) == (31, 1)


def test_a_child_whose_failure_fails_its_parent_is_named_first(start):
    files = {
        "job.py": "import subprocess\nsubprocess.run(['python', 'child.py'], check=True)",
        "child.py": "\n1 / 0",
    }
    assert "(ZeroDivisionError: division by zero, child.py:2)" in start("job.py", files=files).err


def test_a_child_that_outlives_the_script_still_counts(start, tmp_path):
    source = """
        import multiprocessing, time, asyncmon

        def work():
            for _ in range(5):
                asyncmon.counter("items").inc()
                time.sleep(0.1)

        multiprocessing.get_context("fork").Process(target=work).start()
        time.sleep(0.15)
    """
    start("job.py", files={"job.py": source})
    run = load(tmp_path / "run")
    assert (run.summary("items").sum, codes(run)) == (5, [])


def test_sigterm_reaches_the_program_itself(tmp_path):
    source = "import time; print(flush=True); time.sleep(100)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*RUN, sys.executable, "-c", source], cwd=tmp_path, **pipes) as process:
        process.stdout.readline()
        process.terminate()
        _, stderr = process.communicate(timeout=60)
    assert (process.returncode, stderr.count(": terminated (SIGTERM)")) == (-signal.SIGTERM, 1)


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="it needs torch")
def test_torchruns_ranks_are_the_job_and_a_restart_is_an_attempt(start, tmp_path):
    source = """
        import os, sys, time
        print("torch" in sys.modules, flush=True)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            open(os.environ["RANK"], "w").close()
            while not (os.path.exists("0") and os.path.exists("1")):
                time.sleep(0.01)
            sys.exit(3)
    """
    agent = Path(__file__).parents[1] / "tracking" / "loopback_torchrun.py"
    done = start(
        str(agent), "--nproc-per-node=2", "--max-restarts=1", "job.py", files={"job.py": source}
    )
    run = load(tmp_path / "run")
    assert (done.returncode, done.out.count("False")) == (0, 4), done.err
    assert (run.status, run.attempts, len(run.logs)) == ("ok", 2, 4)
    assert done.err.count("Stored in run.") == 1


def test_a_torch_that_is_too_old_gets_one_plain_line(start):
    files = {"torch.py": "__version__ = '2.6.0+cu124'", "job.py": "import torch; print('ran')"}
    done = start("--quiet", "job.py", files=files)
    assert done.out == "ran\n"
    assert done.err == "asyncmon run times torch from 2.7 on, and this is 2.6.0+cu124\n"


def test_a_shells_probe_fails_no_job_and_its_retry_is_a_new_attempt(start, tmp_path):
    files = {
        "job.sh": 'python -c "import absent"\nuntil python flaky.py; do :; done\npython -c ""',
        "flaky.py": """
            import os, asyncmon
            for step in range(5):
                asyncmon.record_many({"loss": 1}, step=step)
            os.path.exists("tried") or open("tried", "w") / 0
        """,
    }
    start("bash", "job.sh", files=files)
    run = load(tmp_path / "run")
    assert (run.status, run.attempts, run.summary("loss").count) == ("ok", 2, 5)
    start("sh", "-c", 'python -c "import absent"; python -c ""; true')
    assert load(tmp_path / "run").status == "ok"


FLAKY = """
    import os, sys, asyncmon
    os.mkdir(f"try{len(os.listdir())}")
    fate = sys.argv[sum(name.startswith("try") for name in os.listdir())]
    assert fate != "early"
    for step in range(5):
        asyncmon.record_many({"loss": 1}, step=step)
    assert fate == "ok"
"""


@pytest.mark.parametrize(
    ("before", "fates", "attempts"),
    [
        ("", "early ok", 1),
        ("", "early early ok", 1),
        ("", "late early ok", 2),
        ("mkfifo up; python watch.py & cat up", "late ok", 2),
    ],
)
def test_only_a_shells_last_try_counts(start, tmp_path, before, fates, attempts):
    files = {
        "job.sh": f"{before}\nuntil python flaky.py {fates}; do :; done\ntouch done; wait",
        "flaky.py": FLAKY,
        "watch.py": """
            import os, time
            open("up", "w").close()
            while not os.path.exists("done"):
                time.sleep(0.01)
        """,
    }
    start("bash", "job.sh", files=files)
    run = load(tmp_path / "run")
    assert (run.status, run.attempts, run.summary("loss").count) == ("ok", attempts, 5)


@pytest.mark.parametrize(("fate", "status"), [("late", "failed"), ("ok", "ok")])
def test_a_retry_of_a_script_without_steps_leaves_a_training_between_them_alone(
    start, tmp_path, fate, status
):
    files = {"flaky.py": FLAKY, "fetch.py": "import os; os.listdir('fetched')"}
    line = f"python fetch.py; python flaky.py {fate}; mkdir fetched; python fetch.py"
    start("sh", "-c", line, files=files)
    run = load(tmp_path / "run")
    assert (run.status, run.attempts, run.summary("loss").count) == (status, 1, 5)


def test_a_secret_that_only_the_shell_was_given_by_name_is_masked(start, tmp_path):
    files = {"job.sh": 'python -c "raise ValueError(input())" <<< "$2" 2>/dev/null; true'}
    done = start("bash", "job.sh", "--api-key", "hunter2hunter2", files=files)
    assert "ValueError: [redacted]" in done.err
    assert "hunter2" not in "".join(map(Path.read_text, (tmp_path / "run").glob("*.jsonl")))


def test_a_very_long_command_line_and_no_locale_reach_the_program_as_they_are(start, tmp_path):
    source = "import sys; print(len(sys.argv), sys.flags.utf8_mode)"
    shards = [f"data/shard-{number:06}.tar" for number in range(8000)]
    done = start("python", "-c", source, *shards, LANG="", LC_ALL="", LC_CTYPE="")
    assert done.out == "8001 1\n"
    assert "more words" in load(tmp_path / "run").config["command"][-1]


def test_training_before_the_scripts_own_track_stays_and_a_later_failure_is_told(start, tmp_path):
    source = """
        import asyncmon
        asyncmon.record_many({"loss": 1}, step=0)
        with asyncmon.track("own"):
            pass
        1 / 0
    """
    done = start("job.py", files={"job.py": source})
    assert load(tmp_path / "run").summary("loss").count == 1
    assert "But job.py failed" in done.err


def test_pytest_warns_of_no_plugin_that_was_imported_ahead_of_it(start):
    files = {"test_a.py": "import asyncmon.remote\ndef test_a(): assert asyncmon.remote.Outbox"}
    done = start("-m", "pytest", "-q", "-Werror::pytest.PytestAssertRewriteWarning", files=files)
    assert done.returncode == 0, done.out + done.err


def test_another_module_after_a_failed_one_is_no_retry(start, tmp_path):
    files = {"train.py": "import asyncmon; asyncmon.step(0); 1 / 0", "plot.py": ""}
    start("sh", "-c", "python -m train; python -m plot; true", files=files)
    run = load(tmp_path / "run")
    assert (run.status, run.attempts) == ("failed", 1)


POOL = """
    import multiprocessing, sys, time

    def score(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            sum(range(1000))

    if __name__ == "__main__":
        pool = multiprocessing.get_context(sys.argv[1]).Pool(1)
        pool.map(score, [0.8])
        pool.close()
        pool.join()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_line_in_a_pools_worker_is_named(start, tmp_path, method):
    done = start("job.py", method, files={"job.py": POOL, "fractions.py": "raise SystemExit"})
    run = load(tmp_path / "run")
    assert (done.returncode, run.hotspots()[0].file) == (0, str(tmp_path / "job.py"))
    assert sum(spot.seconds for spot in run.hotspots() if spot.function == "score") > 0.6
    assert "in score" in done.err


WORKER = """
    import time

    def score(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            sum(range(1000))
"""


def seconds_in_score(folder):
    return sum(spot.seconds for spot in load(folder).hotspots() if spot.function == "score")


SUBPROCESS = "import subprocess; subprocess.run(['python', 'work/main.py'], check=True)"
IN_WORK = {"work/worker.py": WORKER}


ENDINGS = {
    "it exits": "score(1)",
    "it imports asyncmon later": "score(0.5); import asyncmon; score(0.5)",
    "it forks": "score(0.5); os.fork() and sys.exit(os.wait()[1]); score(0.5)",
    "it clears its environment": "os.environ.clear(); score(1)",
    "its module is huge": "".join(f"def f{n}(): return {'x' * 999!r}, {n}\n" for n in range(3000))
    + "score(1)",
}


@pytest.mark.parametrize("case", ENDINGS)
def test_the_line_in_a_subprocess_is_named(start, tmp_path, case):
    source = f"import os, sys\nfrom worker import score\n{ENDINGS[case]}"
    done = start("job.py", files={"job.py": SUBPROCESS, "work/main.py": source} | IN_WORK)
    assert (done.returncode, "not tracked" in done.err) == (0, False)
    assert seconds_in_score(tmp_path / "run") > 0.7
    assert load(tmp_path / "run").warnings == []


def test_a_subprocess_that_is_killed_has_sent_its_earlier_stacks_with_their_times(start, tmp_path):
    source = (
        "import os, time, worker; worker.score(1); time.sleep(3); worker.score(0.1); os.abort()"
    )
    job = SUBPROCESS.replace(", check=True", "")
    start("job.py", files={"job.py": job, "work/main.py": source} | IN_WORK)
    [child] = [one for one in load(tmp_path / "run")._contents.processes if one.is_helper]
    assert 0.8 < sum(period.totals["cpu"] for period in child.samples.periods) < 1.4
    assert max(period.seconds for period in child.samples.periods) < 3


def test_a_script_that_is_rewritten_between_two_children_shows_each_ones_call(start, tmp_path):
    job = """
        import pathlib, subprocess
        for call in ("sum", "max"):
            pathlib.Path("part.py").write_text(f"{call}(range(8 * 10**7))")
            subprocess.run(["python", "part.py"])
    """
    start("job.py", files={"job.py": job})
    assert {"sum", "max"} <= {hotspot.callee for hotspot in load(tmp_path / "run").hotspots()}


def test_a_long_call_that_ctrl_c_ends_keeps_its_time(start, tmp_path):
    job = """\
        import os, signal, time
        from _asyncmon_hook.cpu_timer import CpuTimer
        time.sleep(0.05)  # for the sampler's first look
        signal.signal(signal.SIGINT, signal.default_int_handler)
        CpuTimer(os.getpid(), signal.SIGINT, os.getpid()).set(time.thread_time_ns() + 10**8)
        sum(range(6 * 10**7))
    """
    start("job.py", files={"job.py": job})
    run = load(tmp_path / "run")
    assert (run.status, run.hotspots()[0].line) == ("cancelled", 6)


def test_a_subprocess_that_has_sent_all_its_samples_still_calls_at_its_exit():
    address = f"\0asyncmon-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX) as parent:
        parent.bind(address)
        parent.listen()
        parent.setblocking(False)
        tally = Tally(mailbox_for(address, b"hello"))
        tally.add(sys._getframe(), 10**9)
        tally.send()
        parent.accept()[0].close()
        tally.send()
        with pytest.raises(BlockingIOError):
            parent.accept()
        tally.send(is_last=True)
        parent.accept()[0].close()


@needs_gil
def test_a_librarys_work_at_exit_is_not_charged_to_the_line_of_ctrl_c(start, tmp_path):
    job = """\
        import atexit, gzip, os
        atexit.register(gzip.compress, os.urandom(100_000) * 400)
        raise KeyboardInterrupt
    """
    start("job.py", files={"job.py": job})
    assert load(tmp_path / "run").hotspots()[0].function == "compress"


@needs_gil
def test_a_long_call_that_sigterm_waits_for_keeps_its_time(start, tmp_path):
    job = """\
        import os, subprocess
        subprocess.Popen(f"sleep 0.2; kill {os.getpid()}", shell=True)
        while True: sum(range(10**8))
    """
    start("job.py", files={"job.py": job})
    run = load(tmp_path / "run")
    assert (run.status, run.bottleneck.code, run.bottleneck.line) == ("terminated", "computing", 3)


@needs_gil
def test_a_subprocess_that_was_typed_has_lines_of_its_own(start, tmp_path):
    job = "import subprocess; subprocess.run(['python', '-c', '\\nsum(range(10**8))'])"
    start("job.py", files={"job.py": job})
    # Not the bottleneck: on a crowded machine, most of the parent's wait is for a core.
    found = next(one for one in load(tmp_path / "run").hotspots() if one.state == "running")
    assert (found.file, found.line) == ("<command-line>", 2)


def test_a_subprocess_sends_one_long_call_and_a_killed_parent_has_logged_it(start, tmp_path):
    source = "import os\ndef score(): sum(range(10**8))\nscore(); os._exit(0)"
    job = f"{SUBPROCESS}; import os, time; time.sleep(3); os.kill(os.getpid(), 9)"
    start("job.py", files={"job.py": job, "work/main.py": source})
    assert seconds_in_score(tmp_path / "run") > 0.3


def test_a_subprocess_whose_handlers_raise_is_still_sampled_and_sees_none_of_ours(start, tmp_path):
    source = """
        import signal, time, traceback
        from worker import score
        def give_up(*args):
            raise TimeoutError
        signal.signal(signal.SIGALRM, give_up)
        for _ in range(2000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)
                while True:
                    pass
            except TimeoutError:
                assert "tally" not in traceback.format_exc()
        score(1)
    """
    done = start("job.py", files={"job.py": SUBPROCESS, "work/main.py": source} | IN_WORK)
    assert done.returncode == 0
    assert 0.7 < seconds_in_score(tmp_path / "run") < 1.4


def test_a_subprocess_that_fails_beside_a_thread_imports_nothing_as_it_exits(start):
    source = """
        import sys, threading
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        class Finder:
            def find_spec(self, name, *args):
                print(name)
        sys.meta_path.insert(0, Finder())
        raise ValueError
    """
    done = start("job.py", files={"job.py": SUBPROCESS, "work/main.py": source})
    assert (done.returncode, "asyncmon" in done.out) == (1, False)


def test_a_subprocess_sends_nothing_to_another_user(start, tmp_path):
    source = """
        import _asyncmon_hook, worker
        _asyncmon_hook._ticker._tally._user += 1
        worker.score(1)
    """
    done = start("job.py", files={"job.py": SUBPROCESS, "work/main.py": source} | IN_WORK)
    assert (done.returncode, seconds_in_score(tmp_path / "run")) == (0, 0)


PRELUDES = {
    "nothing": "",
    "a sandbox": "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**27, 2**27))",
    "mocks": "time.monotonic = time.thread_time_ns = sys.gettrace = None",
    "its own handler": "assert signal.signal(signal.SIGURG, print) == signal.SIG_DFL",
    "a mask": "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())",
    "a wake-up descriptor": "signal.set_wakeup_fd(writing)",
    "an audit hook": "sys.addaudithook(lambda name, args: 'getattr' in name and print(name))",
}


@pytest.mark.parametrize("case", PRELUDES)
def test_a_subprocess_notices_nothing_of_its_samples(start, case):
    source = f"""
        import os, select, signal, sys, time
        from worker import score
        sys.stderr = sys.stdout
        reading, writing = os.pipe2(os.O_NONBLOCK)
        {PRELUDES[case]}
        score(0.4)
        has_come = bool(signal.sigpending() or select.select([reading], [], [], 0)[0])
        print("asyncmon._bus" in sys.modules, has_come, len(os.listdir("/proc/self/task")))
    """
    done = start("job.py", files={"job.py": SUBPROCESS, "work/main.py": source} | IN_WORK)
    assert (done.returncode, done.out) == (0, "False False 1\n")


def test_a_subprocess_dies_of_ctrl_c_as_it_would_without_us(start):
    source = "import worker; worker.score(0.4); raise KeyboardInterrupt"
    job = "import subprocess; print(subprocess.run(['python', 'work/main.py']).returncode)"
    done = start("job.py", files={"job.py": job, "work/main.py": source} | IN_WORK)
    assert int(done.out) == -signal.SIGINT


def test_a_subprocess_in_a_folder_that_is_gone_prints_nothing_of_ours(start):
    source = """
        import os, subprocess, sys
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir("../gone")
        subprocess.run([sys.executable, "-c", "print(1)"], stderr=subprocess.STDOUT)
    """
    assert start("job.py", files={"job.py": source}).out == "1\n"


@pytest.mark.parametrize("end", ["terminate", "kill", "killpg"])
def test_a_worker_that_the_program_kills_has_logged_its_last_stacks(start, tmp_path, end):
    source = """
        import multiprocessing, os, sys, time
        from asyncmon._probes.sampling import recording
        from asyncmon._tracking import kills
        from asyncmon.remote._workers import followers
        from worker import score

        recording._SHORTEST_WINDOW_NS = recording._LONGEST_WINDOW_NS = 10**12
        kills._PATIENCE = 60  # for a loaded machine
        def work():
            os.setpgid(0, 0)
            is_linked.wait()
            score(0.5)
            has_worked.set()
            time.sleep(60)

        context = multiprocessing.get_context("fork")
        is_linked = context.Event()
        has_worked = context.Event()
        child = context.Process(target=work)
        child.start()
        while not followers._followers:
            time.sleep(0.01)
        is_linked.set()
        has_worked.wait()
        child.killpg = lambda: os.killpg(child.pid, 15)
        getattr(child, sys.argv[1])()
        child.join()
        print(child.exitcode)
    """
    done = start("job.py", end, files={"job.py": source, "worker.py": WORKER})
    assert int(done.out) == -(signal.SIGKILL if end == "kill" else signal.SIGTERM)
    assert seconds_in_score(tmp_path / "run") > 0.4
    assert load(tmp_path / "run").warnings == []


def test_a_child_that_another_kills_is_said_to_lack_its_last_stacks(start, tmp_path):
    source = """
        import glob, multiprocessing, signal, subprocess, time
        from worker import score

        def wait_for(count):
            logs = glob.glob("run/*slot*")
            while sum(open(log).read().count("asyncmon.stacks") for log in logs) < count:
                time.sleep(0.05)
                logs = glob.glob("run/*slot*")

        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = multiprocessing.get_context("fork").Process(target=score, args=[60])
        child.start()
        wait_for(1)
        child.terminate()  # which it outlives
        wait_for(5)
        subprocess.run(["sh", "-c", f"kill -9 {child.pid}"])
        child.join()
    """
    start("job.py", files={"job.py": source, "worker.py": WORKER})
    [warning] = load(tmp_path / "run").warnings
    assert warning.startswith("1 child process left no end event")


@needs_gil
def test_a_child_that_only_has_stacks_loses_nothing_when_killed_but_one_that_records_does(
    start, tmp_path
):
    source = """
        import glob, multiprocessing, sys, time
        import asyncmon

        def work(ready):
            while not any("asyncmon.stacks" in open(log).read() for log in glob.glob("run/*slot*")):
                time.sleep(0.05)
            if sys.argv[1] == "records":
                asyncmon.counter("items").inc()
                asyncmon.flush()
            ready.set()
            time.sleep(60)

        ready = multiprocessing.get_context("fork").Event()
        child = multiprocessing.get_context("fork").Process(target=work, args=[ready])
        child.start()
        ready.wait()
        child.kill()
    """
    for mode, lost in (("samples", 0), ("records", 1)):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        start("job.py", mode, files={"job.py": source})
        codes = [finding.code for finding in load(tmp_path / "run").findings]
        assert codes.count("dropped") == lost


@needs_gil
def test_an_installed_package_that_was_started_counts_as_the_users(start, tmp_path):
    (tmp_path / "site-packages").mkdir()
    files = {
        "site-packages/tool/__main__.py": "from tool.work import work\nwork()",
        "site-packages/tool/work.py": "import select\ndef work():\n  select.poll().poll(400)",
    }
    start("-m", "tool", files=files, PYTHONPATH=str(tmp_path / "site-packages"))
    bottleneck = load(tmp_path / "run").bottleneck
    assert (bottleneck.function, bottleneck.line) == ("work", 3)


def test_the_interval_reaches_the_program_and_a_bad_one_is_refused(start, tmp_path):
    start("--sample-interval", "0", "python", "-c", "import time; time.sleep(0.3)")
    assert load(tmp_path / "run").hotspots() == []
    done = start("--sample-interval=-1", "python", "-c", "")
    assert (done.returncode, "--sample-interval" in done.err) == (2, True)


def test_a_plain_fork_that_resets_its_signals_is_still_sampled(start, tmp_path):
    source = """
        import os, signal, sys, time
        def work():
            while time.process_time() < 0.7:
                sum(range(1000))
        if not os.fork():
            signal.set_wakeup_fd(-1)
            work()
            sys.exit()
        os.wait()
    """
    start("job.py", files={"job.py": source})
    assert "work" in [spot.function for spot in load(tmp_path / "run").hotspots()]
