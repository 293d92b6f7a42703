import textwrap

import pytest

from asyncmon.runs import load

PRELUDE = """
import hashlib, multiprocessing, os, signal, subprocess, sys, threading, time
import asyncmon as mon

def train(loss=1):
    for step in range(5):
        mon.record_many({"loss": loss}, step=step)
    mon.record("loss", loss)

def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture
def run_script(run_python):
    """Run source that may call `train()`, which records 6 losses, and `sigterm()`."""
    return lambda source, *args: run_python(PRELUDE + textwrap.dedent(source), *args, check=False)


@pytest.fixture
def run_job(run_script, tmp_path):
    """The same, for a script that tracks into "run": it gives the process and that run."""
    return lambda source: (run_script(source), load(tmp_path / "run"))
