import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from asyncmon.runs import load

PRELUDE = "import asyncio, ctypes, faulthandler, os, signal, sys, threading, time, asyncmon as mon"


class Job:
    """A script that tracks into "run", and goes on while the test looks at it."""

    def __init__(self, folder, source):
        self.folder = folder / "run"
        self.lines = [PRELUDE, *textwrap.dedent(source).splitlines()]
        self._stderr = folder / "stderr"
        (folder / "job.py").write_text("\n".join(self.lines))
        with self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "job.py"],
                cwd=folder,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )

    @property
    def marked(self):
        """The number of its line that ends in "# here"."""
        return next(n for n, text in enumerate(self.lines, 1) if text.endswith("# here"))

    @property
    def stderr(self):
        return self._stderr.read_text()

    @property
    def told(self):
        return [line for line in self.stderr.splitlines() if line.startswith("asyncmon:")]

    def until(self, condition):
        """Return its run, once that meets the condition."""
        deadline = time.monotonic() + 60
        run = None
        while time.monotonic() < deadline:
            with contextlib.suppress(OSError, ValueError):
                run = load(self.folder)
                if condition(run):
                    return run
            time.sleep(0.2)
        pytest.fail(f"it never came to that:\n{run}\n{self.stderr}")

    def ended(self, by=None):
        if by is not None:
            self.process.send_signal(by)
        self.stdout, _ = self.process.communicate(timeout=60)
        return load(self.folder)


@pytest.fixture
def start(tmp_path):
    if sys.platform != "linux":
        pytest.skip("it needs signals, fork and /proc")
    jobs = []

    def start(source):
        folder = tmp_path / str(len(jobs))
        folder.mkdir()
        jobs.append(Job(folder, source))
        return jobs[-1]

    yield start
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.process.pid, signal.SIGKILL)
        job.process.communicate()
