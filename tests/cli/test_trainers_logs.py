"""Logs as other trainers write them, and their files that are no logs."""

import json
from pathlib import Path

import pytest

from tests.runs import planted

STATE = {"epoch": 1.0, "global_step": 2, "log_history": [{"loss": 1.0, "step": 1}]}
TENSORBOARD = b'\x18\0\0\0\0\0\0\0\xa3\x7fK"\t\0\0\0\0\0\0\0A\x1a\rbrain.Event:2\0\0\0\0'


def report_of(cli, rows):
    planted.write(Path("log"), rows)
    return cli("report", "log", "--json").json


@pytest.mark.parametrize("key", ["step", "current_steps", "num_updates", "trainer/global_step"])
@pytest.mark.parametrize("kind", [lambda number: number, str])
def test_steps_and_numbers_are_read_in_quotes_too(cli, key, kind):
    planted.write(
        Path("log"), [{key: kind(n), "loss": kind(1e-5 * n), "zip": "007"} for n in (1, 2)]
    )
    rows = {row["name"]: row["trend"] for row in cli("report", "log", "--json").json["fields"]}
    assert (rows["log.loss"], "log.zip" in rows) == ([[1, 1e-5], [2, 2e-5]], False)


def test_a_named_event_with_no_step_keeps_its_text(cli):
    planted.write(Path("log"), [{"event": "login", "user": "12", "seconds": 3}])
    fields = cli("report", "log", "--json").json["fields"]
    assert [row["name"] for row in fields] == ["login.seconds"]


@pytest.mark.parametrize(
    ("step_of_evaluation", "fall"),
    [
        (lambda epoch: 6250, "from 6,250 to 250"),
        (lambda epoch: epoch, "from 300 to 3"),
        (lambda epoch: 100 * epoch, None),
        (lambda epoch: 100 * epoch - 50, None),  # it is logged late
    ],
)
def test_evaluations_that_count_something_else_are_told_of(cli, step_of_evaluation, fall):
    rows = []
    for epoch in (1, 2, 3):
        rows += [{"iter": 100 * epoch - back, "loss": 1} for back in (50, 0)]
        rows.append({"iter": step_of_evaluation(epoch), "accuracy": 0.5})
    warnings = report_of(cli, rows)["warnings"]
    assert [fall in text and "'accuracy'" in text for text in warnings] == [True] * bool(fall)


def test_a_training_with_no_known_step_is_told_of(cli):
    [warning] = report_of(cli, [{"epoch": 1, "loss": 1, "batch_idx": 5}])["warnings"]
    assert warning.startswith("No row has a step")


@pytest.mark.parametrize("is_folder", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("trainer_state.json", json.dumps(STATE, indent=2).encode(), "Hugging Face Trainer"),
        ("trainer_state.json", json.dumps(STATE).encode(), "Hugging Face Trainer"),
        ("metrics.csv", b"loss,step,val\r\n1.0,1,\r\n", "it is CSV"),
        ("metrics.csv", b"\xef\xbb\xbfloss;step\n1,5;1\n", "it is CSV"),
        ("events.out.tfevents.1.host", TENSORBOARD, "TensorBoard"),
    ],
    ids=["state", "state on one line", "csv", "a spreadsheet's", "tensorboard"],
)
def test_another_format_is_named(cli, name, content, told, is_folder):
    Path("out").mkdir()
    Path("out", name).write_bytes(content)
    assert told in cli("report", "out" if is_folder else f"out/{name}").error


def test_plain_text_is_not_taken_for_csv(cli):
    Path("log").write_text("2026-01-01 10:00:00,123 INFO start\n2026-01-01 10:00:01,456 INFO end\n")
    assert "it is not one JSON object" in cli("report", "log").error
