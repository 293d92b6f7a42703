"""A program may delete its own run's folder, whatever is being written just then."""

import shutil
import sys
import threading

import pytest

import asyncmon as mon
from asyncmon._runtime import clearing
from asyncmon._tracking import session
from asyncmon.runs import load

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="open files must be deletable")


def track(folder):
    return mon.track(folder, sample_interval=None, resource_interval=None)


@pytest.mark.parametrize("writer", ["log", "state"])
def test_no_file_comes_back_into_a_folder_that_is_half_deleted(tmp_path, monkeypatch, writer):
    waiting = threading.Event()

    class Endless:
        def __init__(self, seconds):
            waiting.set()
            self.left = seconds

    monkeypatch.setattr(clearing, "Deadline", Endless)
    folder = tmp_path / "run"
    with track(folder):
        assert mon.flush()
        for file in folder.iterdir():
            file.unlink()
        if writer == "log":
            mon.emit("amid")
        assert waiting.wait(60)
        folder.rmdir()
        mon.emit("after")
    run = load(folder)
    assert (run.status, run.warnings) == ("ok", [])
    assert (b'"amid"' in next(folder.glob("*.jsonl")).read_bytes()) == (writer == "log")


def test_a_log_that_is_deleted_amid_a_write_comes_back_with_its_start_event(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    with track(folder):
        file = session.current()._log._file
        append = file.append
        with monkeypatch.context() as patch:
            patch.setattr(file, "append", lambda lines: shutil.rmtree(folder) or append(lines))
            mon.emit("amid")
            assert mon.flush()
    run = load(folder)
    assert (run.status, run.warnings) == ("ok", [])
