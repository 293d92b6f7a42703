import json
import os
import sys
from typing import NamedTuple

import pytest

import asyncmon as mon
from asyncmon.cli import main
from asyncmon.sinks import JsonlSink

START_NS = 1_767_225_600 * 10**9


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The one line of a failure."""
        assert (self.code, self.out) == (2, "")
        [line] = self.err.splitlines()
        assert line.startswith("asyncmon: ")
        return line


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Run the command in this process, in `tmp_path`, and forget what it imports from there."""
    for name in ("typer", "rich", "msgspec"):
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    for name in ("COLUMNS", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*args):
        capfd.readouterr()
        return Done(main(list(map(str, args))), *capfd.readouterr())

    yield run
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(os.fspath(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def window():
    """Make the event of a window that closed `second` seconds into 2026."""

    def make(stat, values, step=None, *, second=None, weights=None, **more):
        end_ns = START_NS + ((step or 0) if second is None else second) * 10**9
        summary = mon.Summary.of(values, weights)
        return mon.StatEvent(
            stat, summary, [mon.MEAN], start_ns=end_ns - 10**9, end_ns=end_ns, step=step, **more
        )

    return make


@pytest.fixture
def write(tmp_path):
    """Append events to a log, as `JsonlSink` does."""

    def append(events, name="run.jsonl", **options):
        sink = JsonlSink(tmp_path / name, **options)
        sink.handle_batch(list(events))
        sink.close()
        return tmp_path / name

    return append
