"""The plain loop on a stand-in GPU: its times are the device's, and it never waits for that."""

import threading

import pytest

from asyncmon._bus import core_of
from asyncmon.runs import load
from asyncmon.sinks import JsonlSink

torch = pytest.importorskip("torch")

from asyncmon._torch.streams import is_capturing  # noqa: E402 (they need torch)
from asyncmon.integrations import _step_log  # noqa: E402
from asyncmon.integrations._torch_loop import laps, turns  # noqa: E402
from asyncmon.integrations._torch_loop.batches import Use  # noqa: E402
from asyncmon.integrations._torch_loop.loop import PlainLoop  # noqa: E402
from tests.metrics.stand_in_device import StandIn  # noqa: E402


@pytest.fixture
def on_private_bus(bus, monkeypatch):
    """The loop would leave its stats' options, and the stand-in's events, on the default bus."""
    for module in (_step_log, turns):
        monkeypatch.setattr(module, "_core", core_of(bus))
    for module in (_step_log, laps):
        monkeypatch.setattr(module, "default_bus", bus)
    core_of(bus).watch_blocks("test", "nesting")
    return bus


def test_phases_and_what_lies_between_are_the_devices_and_another_thread_reads_them(
    tmp_path, monkeypatch, on_private_bus
):
    gpu = StandIn(monkeypatch)
    with on_private_bus.register_event_handler(JsonlSink(tmp_path / "log.jsonl")):
        loop = PlainLoop()
        loop.stopwatch.use_device(gpu.device)
        for step in range(60):
            loop.fetch_begins(dataset=1)
            loop.fetch_ends(gpu, 1, torch.ones(3))
            loop.forward_begins(Use.WITH_GRADIENTS)
            gpu.work(2)
            loop.call_ends(None)
            gpu.work(1)
            loop.backward_begins(gpu(torch.tensor(torch.nan if step == 55 else 1.0)))
            gpu.work(4)
            loop.call_ends(None)
            loop.optimizer_begins()
            gpu.work(8)
            loop.call_ends(None, update_by=7)
        loop.close(is_cut_short=False)
        assert on_private_bus.flush(60)
    assert gpu.waits
    assert threading.get_ident() not in gpu.waits + gpu.reads

    run = load(tmp_path)
    rows = {row.path[-1]: (row.total / 60, row.self_time / 60) for row in run.breakdown()}
    phases = {"train/forward": (2, 2), "train/backward": (4, 4), "train/optimizer": (8, 8)}
    phases["train/data"] = (0, 0)
    assert rows == {"train/step": (15, 1), **phases}
    assert "1 of 60 samples, first at step 55" in run.findings[0].message


def test_the_capture_of_an_xpu_graph_is_seen(monkeypatch):
    assert not is_capturing()
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "is_current_stream_capturing", lambda: True, raising=False)
    assert is_capturing()
