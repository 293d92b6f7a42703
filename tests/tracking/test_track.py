"""`track` in one process."""

import argparse
import dataclasses
import enum
import json
import os
import signal
import threading
from pathlib import Path

import anyio
import pytest

import asyncmon as mon
from asyncmon._runtime.signals import get_c_handler
from asyncmon.runs import load


def lines(folder):
    [log] = folder.glob("*.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]


def train(steps, loss=1.0):
    for step in steps:
        with mon.timer("tracked/step"), mon.timer("tracked/data"):
            pass
        mon.record_many({"tracked/loss": loss}, step=step)


def test_the_log_opens_with_who_ran_and_closes_with_how_it_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_SETTING", "from the environment")
    with mon.track(tmp_path / "a", config={"lr": 0.1}, window_size="step") as tracking:
        train(range(3))
        mon.record("tracked/late", 1)  # no step closes its window
    start, *_, end = lines(tmp_path / "a")
    assert start["event"] == "asyncmon.run.start"
    assert (start["name"], start["attempt"], start["pid"]) == ("a", 1, os.getpid())
    assert (start["rank"], start["world_size"], start["config"]) == (None, None, {"lr": 0.1})
    assert {"python", "numpy"} <= start["versions"].keys()
    assert (end["event"], end["status"], end["step"]) == ("asyncmon.run.end", "ok", 2)
    assert start["run_id"] == end["run_id"] == tracking.run_id
    assert "from the environment" not in str(lines(tmp_path / "a"))
    run = load(tmp_path / "a")
    assert (run.summary("tracked/loss").count, run.summary("tracked/late").count) == (3, 1)
    assert ("tracked/step", "tracked/data") in [each.path for each in run.breakdown()]
    assert run.summary("process/memory").count


def test_samples_and_steps_from_before_the_block_are_no_part_of_the_run(tmp_path):
    mon.step(999)
    mon.record("tracked/loss", 100.0)
    mon.counter("tracked/items").inc(50)
    with mon.track(tmp_path):
        mon.record("tracked/loss", 1.0)
        mon.counter("tracked/items").inc(2)
    run = load(tmp_path)
    assert (run.summary("tracked/loss").sum, run.summary("tracked/items").sum) == (1, 2)
    assert {each.get("step") for each in lines(tmp_path)} == {None}


@pytest.mark.anyio
async def test_the_async_form_runs_async_handlers_to_the_end_event(tmp_path):
    seen = []

    async def handler(event):
        seen.append(event.name)

    with mon.register_event_handler(handler, match="asyncmon.run.*"):
        async with mon.track(tmp_path):
            train(range(2))
        assert seen == ["asyncmon.run.start", "asyncmon.run.end"]
    assert load(tmp_path).summary("tracked/loss").count == 2


@pytest.mark.anyio
async def test_a_cancelled_block_is_logged_as_cancelled(tmp_path):
    with anyio.CancelScope() as scope:
        async with mon.track(tmp_path):
            train(range(2))
            scope.cancel()
            await anyio.sleep_forever()
    run = load(tmp_path)
    assert (run.status, run.summary("tracked/loss").count) == ("cancelled", 2)


def test_a_failure_names_the_users_line_and_not_a_librarys(tmp_path):
    with pytest.raises(json.JSONDecodeError) as caught, mon.track(tmp_path):
        json.loads("{")
    end = lines(tmp_path)[-1]
    assert (end["status"], end["file"], end["line"]) == ("failed", __file__, caught.tb.tb_lineno)
    assert end["error"] == f"JSONDecodeError: {caught.value}"
    assert "raw_decode" in end["traceback"]


@pytest.mark.parametrize(
    ("error", "status", "text"),
    [
        (SystemExit(0), "ok", None),
        (SystemExit(3), "failed", "SystemExit: 3"),
        (KeyboardInterrupt(), "cancelled", None),
        (BaseExceptionGroup("", [KeyboardInterrupt()]), "cancelled", None),
        (BaseExceptionGroup("", [KeyboardInterrupt(), OSError("x")]), "failed", "OSError: x"),
    ],
)
def test_each_way_of_leaving_has_its_status(tmp_path, error, status, text):
    with pytest.raises(type(error)), mon.track(tmp_path):
        raise error
    end = lines(tmp_path)[-1]
    assert (end["status"], end.get("error")) == (status, text)


def test_a_folder_with_a_run_resumes_it_and_repeated_steps_count_once(tmp_path):
    with mon.track(tmp_path, window_size="step") as first:
        train(range(6), loss=100)
    with mon.track(tmp_path, window_size="step") as second:
        train(range(4, 8), loss=1)
    assert (second.run_id, second.attempt) == (first.run_id, 2)
    run = load(tmp_path)
    assert (run.attempts, run.summary("tracked/loss").sum) == (2, 404)


def test_a_config_may_nest_dataclasses_namespaces_and_odd_values(tmp_path):
    @dataclasses.dataclass
    class Optimizer:
        betas: tuple = (0.9, 0.99)
        kind: enum.Enum = enum.Enum("Kind", {"ADAM": "adam"}).ADAM

    config = argparse.Namespace(optimizer=Optimizer(), data=Path("/d"), by={1: {2}}, make=len)
    with mon.track(tmp_path, config=config):
        pass
    assert load(tmp_path).config == {
        "optimizer": {"betas": [0.9, 0.99], "kind": "adam"},
        "data": "/d",
        "by": {"1": [2]},
        "make": "<built-in function len>",
    }


def test_a_config_of_another_type_or_without_end_is_refused(tmp_path):
    with pytest.raises(TypeError, match="config must be a dict"):
        mon.track(tmp_path, config="lr=3")
    circle = {}
    circle["a"] = circle["b"] = circle
    with pytest.raises(ValueError, match="holds itself"):
        mon.track(tmp_path, config=circle)


def test_redact_covers_the_config_and_spares_the_runs_id(tmp_path):
    tracking = mon.track(tmp_path, config={"hub": argparse.Namespace(TOKEN="s3cret"), "lr": 1})
    mon.configure(redact=["token", "*_id"])
    try:
        with tracking:
            pass
    finally:
        mon.configure(redact=[])
    run = load(tmp_path)
    assert (run.config, run.id) == ({"hub": {"TOKEN": "[redacted]"}, "lr": 1}, tracking.run_id)


def test_a_folder_that_cannot_be_written_fails_at_entry_with_the_cause(tmp_path):
    (tmp_path / "file").touch()
    for folder, cause in (("file", "it is a file"), ("file/a", "Not a directory")):
        with pytest.raises(OSError, match=f"{folder}: {cause}"), mon.track(tmp_path / folder):
            pytest.fail("it was entered")
    with mon.track(tmp_path / "good") as tracking:
        assert tracking.attempt == 1


def test_a_track_inside_another_is_refused_and_the_outer_goes_on(tmp_path):
    with mon.track(tmp_path / "a"):
        with pytest.raises(RuntimeError, match=r"tracks .*a already"), mon.track(tmp_path / "b"):
            pass
        train(range(1))
    assert load(tmp_path / "a").summary("tracked/loss").count == 1


def test_leaving_puts_back_the_signal_handler_and_the_window_size(tmp_path):
    before = get_c_handler(signal.SIGTERM)  # the signal module never shows ours
    with mon.track(tmp_path, window_size="step"):
        assert get_c_handler(signal.SIGTERM) != before
    assert get_c_handler(signal.SIGTERM) == before
    seen = []
    with mon.register_event_handler(seen.append, match="tracked/after"):
        mon.record("tracked/after", 1)
        mon.step(0)
    assert not seen


def test_it_works_on_any_thread_and_with_every_part_off(tmp_path):
    def work():
        off = dict.fromkeys(["stall_after", "blocked_after", "resource_interval", "rank_timeout"])
        with mon.track(tmp_path, nest_timers=False, **off):
            train(range(1))

    (thread := threading.Thread(target=work)).start()
    thread.join()
    run = load(tmp_path)
    assert {each.path for each in run.breakdown()} == {("tracked/step",), ("tracked/data",)}
    assert not [line for line in lines(tmp_path) if line.get("stat") == "process/memory"]
