"""`asyncmon run` beside `python` itself."""

import signal
import subprocess
import sys
import textwrap

import pytest

from asyncmon.cli import main
from asyncmon.runs import load

ABOUT = """
import atexit, multiprocessing, sys

def child():
    print("child", __name__, flush=True)

if __name__ == "__main__":
    main = sys.modules["__main__"]
    print(sys.argv, sys.path, sorted(globals()), vars(main) is globals(), "torch" in sys.modules)
    print(__file__, __package__, __spec__ and __spec__.name, type(__loader__), flush=True)
    atexit.register(lambda: print(sys.modules["__main__"] is main))
    if "--spawn" in sys.argv:
        (process := multiprocessing.get_context("spawn").Process(target=child)).start()
        process.join()
    raise ValueError("planted")
"""


@pytest.fixture
def python(tmp_path):
    def run(*args, source=None):
        if source is not None:
            (tmp_path / "job.py").write_text(textwrap.dedent(source))
        command = [sys.executable, *args]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)

    return run


@pytest.fixture
def command(python):
    return lambda *args, **source: python("-m", "asyncmon", "run", *args, **source)


@pytest.mark.parametrize(
    "args",
    [
        ["code/about.py", "--spawn", "--dir", "theirs", "-h", "--", "-m", ""],
        ["-m", "code_.about", "--name=theirs"],
        ["code"],
    ],
)
def test_a_script_cannot_tell_the_command_from_python(python, command, tmp_path, args):
    for path in ("code/about.py", "code_/about.py", "code/__main__.py"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(ABOUT)
    plain, ours = python(*args), command("--dir", "run", *args)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert plain.stderr.endswith("ValueError: planted\n")
    assert ours.stderr.startswith(f"{plain.stderr}\nrun: failed (ValueError: planted, ")
    assert ours.stderr.endswith("Stored in run. For more: asyncmon report run\n")


@pytest.mark.parametrize(
    ("source", "code", "status"),
    [
        ("import sys; sys.exit(3)", 3, "failed"),
        ("def (", 1, "failed"),
        ("import signal; signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "cancelled"),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, "terminated"),
    ],
)
def test_it_ends_as_the_script_does_and_says_so(python, command, source, code, status):
    plain, ours = python("job.py", source=source), command("job.py")
    assert ours.returncode == plain.returncode == code
    assert ours.stderr.startswith(f"{plain.stderr}\njob: {status}")


def test_each_start_is_a_new_run_that_lasts_as_long_as_the_scripts_threads(command, tmp_path):
    source = """
        import threading, asyncmon
        def late():
            threading.main_thread().join()
            asyncmon.record("late", 1)
        threading.Thread(target=late).start()
    """
    for _ in range(2):
        command("job.py", "--hub_token", "s3", "key=s3", "--max_tokens=5", source=source)
    first, second = map(load, (tmp_path / "runs").iterdir())
    assert first.id != second.id
    assert (first.name, first.status, first.summary("late").count) == ("job", "ok", 1)
    hidden = ["--hub_token", "[redacted]", "key=[redacted]"]
    assert first.config == {"command": ["job.py", *hidden, "--max_tokens=5"]}


def test_an_asyncio_program_gets_the_watchdog_and_resources(command, tmp_path):
    source = """
        import asyncio, queue, asyncmon
        reported = queue.SimpleQueue()
        asyncmon.register_event_handler(reported.put, match="asyncmon.loop.blocked")
        async def main():
            reported.get()
        asyncio.run(main())
    """
    assert "job.py:6" in command("--dir=run", "job.py", source=source).stderr
    run = load(tmp_path / "run")
    assert "loop_blocked" in [each.code for each in run.findings]
    assert run.summary("process/memory").count


def test_the_summary_has_the_timers_and_leaves_the_stats_to_the_report(command):
    source = """
        import asyncmon
        with asyncmon.timer("work"):
            asyncmon.record("loss", 1)
    """
    lines = command("job.py", source=source).stderr.splitlines()
    first_words = {line.split()[0] for line in lines if line}
    assert {"Time", "work"} <= first_words
    assert not {"Stats", "loss", "Resources"} & first_words


def test_the_folder_is_shown_from_where_the_command_was_typed(command):
    done = command("--dir", "runs/a", "job.py", source="import os; os.chdir('runs')")
    assert done.stderr.endswith("asyncmon report runs/a\n")


@pytest.mark.parametrize("options", [[], ["--dir", "own"]])
def test_a_script_with_its_own_track_is_logged_once_and_where_it_says(command, tmp_path, options):
    source = """
        import asyncmon
        with asyncmon.track("own"):
            asyncmon.record("loss", 1)
    """
    done = command(*options, "job.py", source=source)
    run = load(tmp_path / "own")
    assert (run.attempts, run.summary("loss").count) == (1, 1)
    assert len(list(tmp_path.rglob("*.jsonl"))) == 1
    assert "Stored in own." in done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "name a script"),
        (["--dir", "a", "-m"], "name a script"),
        (["missing.py"], "there is no file 'missing.py'"),
        (["--nme", "job.py"], "unrecognized arguments: --nme"),
        (["--dir", "job.py", "job.py"], "job.py: it is a file"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(
    tmp_path, monkeypatch, capsys, args, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.py").write_text("raise AssertionError")
    assert main(["run", *args]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
