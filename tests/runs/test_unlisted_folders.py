"""A folder that can be entered and not listed is never taken for an empty one."""

import errno
import os
import shutil
from pathlib import Path

import pytest

import asyncmon as mon
from asyncmon.cli import main
from asyncmon.runs import load
from asyncmon.sinks import JsonlSink, read_events

SAMPLE = Path(__file__).parents[1] / "samples" / "run-v2"
UNLISTED = "rotated files may be left out, as its folder cannot be listed (Permission denied)"


@pytest.fixture(autouse=True)
def closed(tmp_path, monkeypatch):
    """A run with three parts. Modes would not keep root from listing it."""
    folder = shutil.copytree(SAMPLE, tmp_path / "runs" / "closed")
    listdir = os.listdir

    def refusing(path="."):
        if not isinstance(path, int) and Path(path).absolute() == folder:
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return listdir(path)

    monkeypatch.setattr(os, "listdir", refusing)
    monkeypatch.chdir(tmp_path)
    return folder


def log_in(folder):
    [log] = SAMPLE.glob("*.jsonl")
    return folder / log.name


@pytest.mark.parametrize("paths", [["runs/closed"], ["runs"], [SAMPLE, "runs/closed"]])
def test_load_names_the_cause(paths):
    with pytest.raises(PermissionError, match=r"Permission denied: 'runs.+closed'"):
        load(paths)


@pytest.mark.parametrize("arguments", [[], ["runs/closed"], ["runs/closed", "--follow"]])
def test_the_command_names_the_cause(arguments, capsys):
    pytest.importorskip("typer")
    assert main(["report", *arguments]) == 2
    assert f"asyncmon: {Path('runs/closed')}: Permission denied" in capsys.readouterr().err


def test_a_run_beside_it_is_read_with_a_word_on_it(capsys):
    pytest.importorskip("typer")
    shutil.copytree(SAMPLE, "runs/open")
    [warning] = load("runs").warnings
    assert warning == f"Left out {Path('runs/closed')}, which cannot be listed (Permission denied)."
    assert main(["report"]) == 0
    assert f"may be in {Path('runs/closed')}: Permission denied" in capsys.readouterr().err


def test_a_log_in_it_is_read_with_its_parts(closed, caplog):
    run = load(log_in(closed))
    assert (run.status, run.summary("loss").count) == ("ok", 40)
    assert UNLISTED in run.warnings[0]
    assert len(list(read_events(log_in(closed)))) == len(list(read_events(log_in(SAMPLE))))
    assert UNLISTED in caplog.text


def test_a_sink_in_it_overwrites_no_part(closed, caplog):
    sink = JsonlSink(closed / "a.jsonl", max_bytes=100)
    for number in range(5):
        sink.handle_batch([mon.Event("e", data={"number": number})])
    sink.close()
    assert "grows until it can be rotated" in caplog.text
    events = read_events(closed / "a.jsonl", rotated=True)
    assert [event.data["number"] for event in events] == list(range(5))
