import json
import math
import re
import subprocess
import sys
import time
import urllib.request

import pytest

import asyncmon as mon
from asyncmon.sinks import TensorboardEventHandler

torch_board = pytest.importorskip("torch.utils.tensorboard")
accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def load(folder):
    return accumulator.EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def points(folder):
    board = load(folder)
    return {tag: [(x.step, x.value) for x in board.Scalars(tag)] for tag in board.Tags()["scalars"]}


@pytest.fixture
def sink(bus, tmp_path):
    with torch_board.SummaryWriter(tmp_path) as writer:
        handler = TensorboardEventHandler(writer)
        with bus.register_event_handler(handler):
            yield handler


def test_torch_and_asyncmon_write_each_key_as_a_scalar_at_the_events_time(run_python, tmp_path):
    done = run_python("""
        import datetime, json, asyncmon, torch.monitor
        from torch.utils.tensorboard import SummaryWriter
        times = {}
        for folder, monitor in ("torch", torch.monitor), ("asyncmon", asyncmon):
            writer, seen = SummaryWriter(folder), []
            handlers = monitor.TensorboardEventHandler(writer), lambda e: seen.append(e.timestamp)
            handles = [monitor.register_event_handler(each) for each in handlers]
            stat = monitor.Stat("s", [monitor.SUM, monitor.COUNT], datetime.timedelta(999), 5)
            for value in range(5): stat.add(value)
            then = datetime.datetime(2020, 1, 2)
            monitor.log_event(monitor.Event(monitor.STAT_EVENT, then, {"own": 1.5}))
            monitor.log_event(monitor.Event("other", then, {"ignored": 1.0}))
            asyncmon.flush(None)
            for each in handles: monitor.unregister_event_handler(each)
            writer.close()
            times[folder] = [each.timestamp() for each in seen[:2]]
        print(json.dumps(times))
    """)
    for folder, expected in json.loads(done.stdout).items():
        values = {tag: [y for _, y in each] for tag, each in points(tmp_path / folder).items()}
        assert values == {"s.sum": [10], "s.count": [5], "own": [1.5]}
        times = [load(tmp_path / folder).Scalars(tag)[0].wall_time for tag in ("s.sum", "own")]
        assert times == pytest.approx(expected, abs=1e-5, rel=0)


def test_points_are_at_the_events_step_even_a_late_one_or_else_a_rising_one(bus, sink, tmp_path):
    stepless = mon.Stat("timed", [mon.SUM], 1000, bus=bus)
    for value in (5, 6):
        stepless.add(value)
        stepless.close_window()
    for name, step in (("train", 10), ("eval", 8)):
        bus.get_stat(name, aggregations=[mon.SUM], window_size="step").add(1)
        bus.step(step, match=name)
    assert bus.flush(None)
    expected = {"timed.sum": [(0, 5), (1, 6)], "train.sum": [(10, 1)], "eval.sum": [(8, 1)]}
    assert points(tmp_path) == expected


def test_labels_ranks_and_merged_windows_are_separate_series(bus, sink, tmp_path):
    labels = [{"a": "1", "b": "2"}, {"a": "1/b=2"}, {"a": "損\n\udc80"}]
    for each in [{}, {"rank": 0}, {"rank": 0, "merged": True}, *({"labels": x} for x in labels)]:
        bus.log_event(
            mon.StatEvent("s", mon.Summary.of([1]), [mon.SUM], start_ns=0, end_ns=1, **each)
        )
    assert bus.flush(None)
    suffixes = ["", "/rank0", "/all_ranks", "/a=1/b=2", "/a=1%2Fb%3D2", r"/a=損\n\udc80"]
    assert points(tmp_path) == {f"s.sum{each}": [(0, 1)] for each in suffixes}


def test_a_window_of_many_samples_is_a_histogram_on_its_step(bus, sink, tmp_path):
    bus.get_stat("s", window_size="step").add_many([-30, 0, 0, 11, 30])
    bus.step(4)
    assert bus.flush(None)
    [point] = load(tmp_path).Histograms("s")
    shape = point.histogram_value
    assert (point.step, shape.min, shape.max, shape.num, shape.sum) == (4, -30, 30, 5, 11)
    assert shape.sum_squares == pytest.approx(1921)
    filled = {round(x): n for x, n in zip(shape.bucket_limit, shape.bucket, strict=True) if n}
    assert filled == {-28: 1, 2: 2, 12: 1, 30: 1}


def test_record_many_gives_one_curve_a_key(bus, sink, tmp_path):
    bus.configure(window_size="step")
    bus.record_many({"lr": 1, "train": {"loss": math.nan}})
    bus.record_many({"lr": 3, "train": {"loss": 5}}, step=0)
    assert bus.flush(None)
    assert points(tmp_path) == {
        "lr": [(0, 2)],
        "train/loss": [(0, 5)],
        "train/loss.nonfinite": [(0, 1)],
    }
    assert not load(tmp_path).Tags()["histograms"]


def test_a_timers_errors_come_back_to_0(bus, sink, tmp_path):
    bus.configure(window_size="step")
    with pytest.raises(KeyError), bus.timer("load"):
        raise KeyError
    bus.step(0)
    with bus.timer("load"):
        pass
    bus.step(1)
    assert bus.flush(None)
    found = points(tmp_path)
    assert found["load.errors"] == [(0, 1), (1, 0)]
    assert all(tag.startswith("load.") for tag in found)
    assert not load(tmp_path).Tags()["histograms"]


def served(folder, last_tag):
    """Each curve's points as a running TensorBoard serves them, once it has `last_tag`."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--load_fast=true"]
    command += ["--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(query):
        with direct.open(f"{url}data/plugin/scalars/{query}") as reply:
            return json.load(reply)

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (urls := re.findall(r"TensorBoard \S+ at (http://127\S+)", said)):
                said += (line := server.stderr.readline())
                if not line and "--load_fast" in said:
                    pytest.skip("TensorBoard's default loader does not run on this platform")
                assert line, said
            [url] = urls
            while last_tag not in (tags := get("tags").get(".", {})):
                time.sleep(0.1)
            return {tag: [tuple(x[1:]) for x in get(f"scalars?run=.&tag={tag}")] for tag in tags}
        finally:
            server.kill()  # its handler of SIGTERM does not always end it


def test_a_running_tensorboard_shows_every_sample_however_steps_repeat(bus, clock, sink, tmp_path):
    for epoch in range(3):
        for _ in range(20):
            bus.record("epochs", epoch)
            clock.advance(10)
        bus.step(epoch)
    for value in (1, 3):  # two processes, of which the second is behind
        for step in range(3):
            summary = mon.Summary.of([value])
            bus.log_event(
                mon.StatEvent("two", summary, [mon.MEAN], start_ns=0, end_ns=1, step=step)
            )
    bus.configure(window_size="step")
    for step in (10, 8):
        bus.record_many({"late": step}, step=step)
    for step, loss in (0, 100), (1, 100), (2, 100), (3, 100), (1, 1), (2, 1):
        bus.record_many({"resumed": loss}, step=step)
    bus.record_many({"end": 0}, step=0)
    assert bus.flush(None)
    curves = served(tmp_path, last_tag="end")
    assert curves["epochs.count"] == [(-1, 20), (0, 20), (1, 20)]
    assert curves["epochs.mean"] == [(-1, 0), (0, 1), (1, 2)]
    assert curves["two.mean"] == [(0, 2), (1, 2), (2, 2)]
    assert curves["late"] == [(8, 8), (10, 10)]
    assert curves["resumed"] == [(0, 100), (1, 1), (2, 1)]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_the_last_windows_of_a_process_and_its_fork_are_written_at_exit(run_python, tmp_path):
    run_python("""
        import multiprocessing, asyncmon as mon
        mon._runtime.lifecycle.EXIT_TIMEOUT = 80
        from torch.utils.tensorboard import SummaryWriter
        mon.register_event_handler(mon.TensorboardEventHandler(SummaryWriter("board")))
        mon.configure(window_size="step")
        mon.record("parent", 1)
        child = multiprocessing.get_context("fork").Process(target=mon.record, args=["child", 2])
        child.start(); child.join()
    """)
    found = points(tmp_path / "board")
    assert (found["parent.sum"], found["child.sum"]) == ([(0, 1)], [(0, 2)])


def test_a_path_is_refused_as_a_writer():
    with pytest.raises(TypeError, match="SummaryWriter, not 'runs'"):
        TensorboardEventHandler("runs")
