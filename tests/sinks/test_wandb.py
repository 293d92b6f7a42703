import functools
import importlib.util
import json
import os
import subprocess
import sys
import textwrap

import pytest

from asyncmon.sinks import WandbSink

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs wandb")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Makes wandb work offline, and gives a function that reads its records of one type."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))

    @functools.cache
    def records():
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", tmp_path / "wandb"]
        output = subprocess.run(command, capture_output=True, check=True).stdout
        return [json.loads(line) for line in output.splitlines()]

    return lambda kind: [record[kind] for record in records() if record["type"] == kind]


@pytest.fixture
def rows_of(run_python, stored):
    """Runs a script that has a `run` with a sink, and gives the rows that wandb stored."""

    def run(source):
        start = """
            import asyncmon as mon, wandb
            from asyncmon.sinks import WandbSink
            mon._events.handle.DRAIN_TIMEOUT = 80
            mon.sinks._curves.wandb_rows._PATIENCE = 80
            off = dict.fromkeys(["x_disable_stats", "x_disable_meta", "x_disable_machine_info"], True)
            run = wandb.init(settings=wandb.Settings(**off))
            handle = mon.register_event_handler(WandbSink(run))
        """  # noqa: E501
        done = run_python(textwrap.dedent(start) + textwrap.dedent(source))
        assert "WandbSink" not in done.stderr
        return [history["item"] for history in stored("history")]

    return run


def curve(rows, name, axis):
    return [(row[axis], row[name]) for row in rows if name in row]


def test_late_steps_labels_histograms_and_the_window_open_at_exit_are_stored(run_python, stored):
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

    rows = [history["item"] for history in stored("history")]
    means = [(key, row["step"], row[key]) for row in rows for key in row if ".mean" in key]
    assert means == [
        ("train.mean/gpu=%2A", 10, 1),
        ('train.mean/gpu=損"\\n', 10, 2),
        ("eval.mean", 8, 3),
        ("last.mean", 69, 4),
    ]
    assert sum(rows[1]["eval.histogram.values"]) == 3
    many = [(row["step"], row["m0"], row["m19"]) for row in rows[2:]]
    assert many == [(step, step, step) for step in range(20, 70)]
    axes = {each["name"]: each.get("step_metric") for each in stored("metric")}
    assert {axes[key] for key, _, _ in means} == {"step"}


def test_the_scripts_rows_keep_their_own_steps_whichever_logs_first(rows_of, stored):
    rows = rows_of("""
        mon.configure(window_size="step")
        for step in range(20):
            mon.record_many({"ours": step, "both": step}, step=step)
            wandb.log({"theirs": step, "both": step}, step=step)
            run.log({"more": step}, step)
        for step in range(20, 40):
            wandb.log({"theirs": step, "both": step, "more": step}, step=step)
            mon.record_many({"ours": step, "both": step}, step=step)
        wandb.finish()
    """)
    for name, axis in [("theirs", "_step"), ("more", "_step"), ("ours", "step"), ("both", "step")]:
        assert curve(rows, name, axis) == [(step, step) for step in range(40)]
    assert "script_step" not in {metric.get("step_metric") for metric in stored("metric")}


def test_a_script_that_counts_epochs_keeps_its_rows_and_its_axis(rows_of, stored):
    rows = rows_of("""
        mon.configure(window_size="step")
        for epoch in range(4):
            for step in range(5 * epoch, 5 * epoch + 5):
                mon.record_many({"ours": step}, step=step)
            wandb.log({"theirs": epoch}, step=epoch, commit=epoch == 1)
        mon.unregister_event_handler(handle)
        wandb.log({"theirs": 4}, step=4)
        wandb.finish()
    """)
    assert curve(rows, "theirs", "script_step") == [(epoch, epoch) for epoch in range(5)]
    assert curve(rows, "ours", "step") == [(step, step) for step in range(20)]
    axes = {metric.get("glob_name"): metric.get("step_metric") for metric in stored("metric")}
    assert axes["*"] == "script_step"


def test_a_sink_that_comes_in_mid_run_finds_the_counter(rows_of):
    rows = rows_of("""
        run.finish()
        run = wandb.init(settings=wandb.Settings(**off))
        wandb.log({"theirs": 50}, step=50)
        mon.register_event_handler(WandbSink(run))
        mon.configure(window_size="step")
        for step in range(5):
            mon.record_many({"ours": step}, step=step)
        wandb.log({"theirs": 51}, step=51)
        wandb.finish()
    """)
    assert [row["theirs"] for row in rows if "theirs" in row] == [50, 51]
    assert curve(rows, "ours", "step") == [(step, step) for step in range(5)]


def test_neither_overwrites_the_others_value_of_the_same_name(rows_of):
    rows = rows_of("""
        mon.configure(window_size="step")
        mon.record_many({"loss": 0}, step=0)
        wandb.log({"loss": 1})
        mon.record_many({"loss": 2}, step=1)
        wandb.log({"loss": 3}, step=1)
        mon.record_many({"loss": 4}, step=2)
        wandb.finish()
    """)
    assert [row["loss"] for row in rows] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("ending", ["mon.step(0); mon.flush(); run.finish()", "with run: pass"])
def test_finishing_the_run_gets_the_open_windows(rows_of, ending):
    rows = rows_of(f"""
        mon.configure(window_size=10**6)
        for value in range(100):
            mon.record("x", value)
        {ending}
        mon.record("afterwards", 1)
    """)
    assert [(row["x.count"], row["x.mean"]) for row in rows] == [(100, 49.5)]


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


def test_a_subclass_can_choose_the_events(bus):
    class Filtered(WandbSink):
        def handle_batch(self, events):
            for event in events:
                if event.stat == "kept":
                    super().__call__(event)

    bus.configure(window_size="step")
    with bus.register_event_handler(Filtered(run := Run())):
        bus.record_many({"kept": 1, "other": 2}, step=0)
    assert run.rows == [{"kept": 1, "step": 0}]
