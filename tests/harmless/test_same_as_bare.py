"""A program behaves the same with asyncmon as without it. Each is a row in `programs.py`."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from typing import NamedTuple

import pytest

from asyncmon.runs import load
from tests.harmless.programs import PROGRAMS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs signals, fork and /proc")

IMPORTS = (
    "import asyncio, contextlib, multiprocessing, os, signal, subprocess, sys, threading, time"
)
NO_BLOCK = "contextlib.nullcontext()"
TRACK = f"__import__('asyncmon').track('../run') if __name__ == '__main__' else {NO_BLOCK}"
COMMAND = ["-m", "asyncmon", "run", "--quiet", "--dir", "../run"]

# The block that the program runs in, and what stands between `python` and the script.
WAYS = {"bare": (NO_BLOCK, []), "track": (TRACK, []), "command": (NO_BLOCK, COMMAND)}


class Seen(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str
    files: dict[str, bytes]


@contextlib.contextmanager
def started(program, way, folder):
    """Each way has the same lines at the same numbers, so tracebacks are equal too."""
    block, launcher = WAYS[way]
    body = textwrap.indent(textwrap.dedent(program.source), "    ")
    (folder / "cwd").mkdir(parents=True)
    (folder / "script.py").write_text(f"{program.first}\n{IMPORTS}\nwith {block}:{body}")
    with subprocess.Popen(
        [sys.executable, *launcher, str(folder / "script.py")],
        cwd=folder / "cwd",
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def watch(process, folder):
    stdout, stderr = process.communicate(timeout=90)
    files = {path.name: path.read_bytes() for path in (folder / "cwd").iterdir()}
    return Seen(process.returncode, stdout, stderr.replace(str(folder), ""), files)


@pytest.mark.parametrize("name", PROGRAMS)
def test_output_exit_code_and_files_are_those_of_the_bare_program(name, tmp_path):
    program = PROGRAMS[name]
    if program.needs:
        pytest.importorskip(program.needs)
    with contextlib.ExitStack() as stack:
        running = {way: stack.enter_context(started(program, way, tmp_path / way)) for way in WAYS}
        seen = {way: watch(process, tmp_path / way) for way, process in running.items()}

    bare = seen.pop("bare")
    assert (bare.exit_code, bare.stdout.strip()) == (program.exit_code, program.prints), bare.stderr
    assert seen == {"track": bare, "command": bare}
    statuses = {way: load(tmp_path / way / "run").status for way in seen}
    assert statuses == {"track": program.status, "command": program.status}
