import importlib.util
import json
import os
import subprocess
import sys

import pytest

from asyncmon.sinks import WandbSink

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")


def test_late_steps_labels_histograms_and_the_window_open_at_exit_are_stored(
    run_python, tmp_path, monkeypatch
):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    run_python("""
        import asyncmon as mon, wandb
        mon._runtime.lifecycle.EXIT_TIMEOUT = 80
        from asyncmon.sinks import WandbSink
        quiet = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
        mon.register_event_handler(WandbSink(wandb.init(settings=quiet)))
        mon.configure(window_size="step")
        mon.record("train", 1, labels={"gpu": "*"})
        mon.record("train", 2, labels={"gpu": '損"\\n'})
        mon.step(10, match="train")
        mon.get_stat("eval").add_many([1, 2, 6])
        mon.step(8, match="eval")
        for step in range(20, 70):
            mon.record_many({f"m{number}": step for number in range(20)}, step=step)
        mon.flush(None)
        mon.record("last", 4)
    """)  # noqa: E501

    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", tmp_path / "wandb"]
    stored = subprocess.run(command, capture_output=True, check=True).stdout
    records = [json.loads(line) for line in stored.splitlines()]
    rows = [each["history"]["item"] for each in records if each["type"] == "history"]
    means = [(key, row["step"], row[key]) for row in rows for key in row if ".mean" in key]
    assert means == [
        ("train.mean/gpu=%2A", 10, 1),
        ('train.mean/gpu=損"\\n', 10, 2),
        ("eval.mean", 8, 3),
        ("last.mean", 69, 4),
    ]
    assert sum(rows[1]["eval.histogram.values"]) == 3
    many = [(row["step"], row["m0"], row["m19"]) for row in rows[2:-1]]
    assert many == [(step, step, step) for step in range(20, 70)]
    metrics = [each["metric"] for each in records if each["type"] == "metric"]
    axes = {each["name"]: each.get("step_metric") for each in metrics}
    assert {axes[key] for key, _, _ in means} == {"step"}


class Run:
    def __init__(self):
        self.rows = []
        self.log = self.rows.append

    def define_metric(self, name, step_metric):
        assert name != step_metric


def test_each_kind_has_its_columns_and_scalars_have_one(bus, clock):
    bus.configure(window_size="step")
    with bus.register_event_handler(WandbSink(run := Run(), scalars="plain/*")):
        for prefix in ("", "plain/"):
            bus.counter(f"{prefix}tokens").inc(10)
            bus.gauge(f"{prefix}queue").set(3)
        with pytest.raises(KeyError), bus.timer("plain/load"):  # noqa: PT012
            clock.advance(2)
            raise KeyError
        bus.record_many({"lr": 0.5, "step": 99}, step=1)
    assert run.rows == [
        {"tokens.sum": 10, "tokens.rate": 5, "plain/tokens": 5, "plain/queue": 3}
        | {f"queue.{column}": 3 for column in ("value", "min", "max", "mean")}
        | {"plain/load": 2, "plain/load.errors": 1, "lr": 0.5, "step.value": 99, "step": 1}
    ]


def test_a_second_window_at_one_step_overwrites_nothing(bus, events):
    for value in (1, 2):
        bus.record_many({"a": value, "b": value})
        for name in "ab":
            bus.get_stat(name).close_window()
    windows = list(events)
    for window in windows:
        window.step = 3
    WandbSink(run := Run()).handle_batch(windows)
    assert run.rows == [{"a": 1, "b": 1, "step": 3}, {"a": 2, "b": 2, "step": 3}]


def test_a_subclass_still_sees_each_event(bus):
    class Filtered(WandbSink):
        def __call__(self, event):
            if event.stat == "kept":
                super().__call__(event)

    bus.configure(window_size="step")
    with bus.register_event_handler(Filtered(run := Run())):
        bus.record_many({"kept": 1, "other": 2}, step=0)
    assert run.rows == [{"kept": 1, "step": 0}]
