import importlib.util
import json
import os
import subprocess
import sys

import pytest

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
        ("last.mean", 0, 4),
    ]
    assert sum(rows[2]["eval.histogram.values"]) == 3
    metrics = [each["metric"] for each in records if each["type"] == "metric"]
    axes = {each["name"]: each.get("step_metric") for each in metrics}
    assert {axes[key] for key, _, _ in means} == {"step"}
