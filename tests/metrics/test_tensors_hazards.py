"""Recording does not crash or slow a job through forks, other GPUs, MPS, graphs or DTensors."""

import os
import threading
from contextlib import suppress

import pytest

from asyncmon.training import device_timer

torch = pytest.importorskip("torch")

from tests.metrics.stand_in_device import ABORTED, StandIn  # noqa: E402

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def gpu(monkeypatch, bus):
    bus.configure(window_size="step")
    return StandIn(monkeypatch)


def record_each_kind(bus, gpu):
    with device_timer("work", gpu.device, bus=bus):
        gpu.work(0.5)
        bus.record("loss", gpu(torch.tensor(2.0)))
        bus.counter("tokens").inc(gpu(torch.tensor(3)))
        bus.gauge("scale").set(gpu(torch.tensor(4.0)))


def last_values(events):
    return {name: events.summary(name).last for name in ("work", "loss", "tokens", "scale")}


EACH_KIND = {"work": 0.5, "loss": 2, "tokens": 3, "scale": 4}


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


@needs_fork
def test_the_stand_in_has_the_faults_of_a_real_device(gpu):
    event = torch.Event(gpu.device, enable_timing=False)
    event.record(None)
    if not (pid := os.fork()):
        del event
        os._exit(0)
    assert exit_code(pid) == ABORTED
    in_a_thread(event.query)
    assert gpu.contexts == {0, 1}
    with pytest.raises(RuntimeError, match="invalidated"), gpu.graph(), suppress(RuntimeError):
        event.query()


@needs_fork
def test_a_forked_child_destroys_none_of_the_parents_events(bus, events, gpu):
    record_each_kind(bus, gpu)
    with device_timer("data", bus=bus):
        pid = os.fork()
    if not pid:
        os._exit(sum(each.summary.count for each in bus.collect()))
    assert exit_code(pid) == 0
    bus.step(0)
    assert bus.flush(60)
    assert last_values(events) == EACH_KIND


def test_no_thread_makes_a_context_on_another_gpu(bus, events, gpu):
    in_a_thread(lambda: record_each_kind(bus, gpu))
    bus.step(0)
    assert bus.flush(60)
    record_each_kind(bus, gpu)
    in_a_thread(bus.collect)  # as a scrape does
    assert last_values(events) == EACH_KIND
    assert (gpu.contexts, gpu.live_events) == ({1}, 0)


def test_reading_leaves_the_callers_device_stream_and_capture_mode_as_they_were(bus, gpu):
    record_each_kind(bus, gpu)
    gpu.thread.device = 0
    bus.collect()
    assert (gpu.thread.device, gpu.thread.stream, gpu.thread.mode) == (0, None, 0)
    assert gpu.contexts == {1}


def test_a_read_polls_for_its_own_samples_and_waits_for_no_later_work(bus, events, gpu):
    gpu.reachable.clear()
    record_each_kind(bus, gpu)
    gpu.has_later_work = True
    bus.step(0)
    assert gpu.is_polled.wait(60)
    assert gpu.reads == []
    gpu.reachable.set()
    assert bus.flush(60)
    assert last_values(events) == EACH_KIND


def test_mps_is_used_by_the_recording_thread_alone(bus, events, monkeypatch, clock):
    mps = StandIn(monkeypatch, "mps")
    monkeypatch.setattr(torch.mps, "synchronize", lambda: clock.advance(mps.seconds))
    bus.configure(window_size="step")
    record_each_kind(bus, mps)
    bus.get_stat("many").add_many(mps(torch.ones(3)), mps(torch.tensor([True, False, True])))
    bus.step(0)
    assert bus.flush(60)
    assert (last_values(events), events.summary("many").count) == (EACH_KIND, 2)
    assert (set(mps.reads), mps.waits) == ({threading.get_ident()}, [])


def test_a_window_that_closes_during_a_graph_capture_does_not_ruin_it(bus, events, gpu):
    record_each_kind(bus, gpu)
    with gpu.graph():
        bus.step(0)
        assert bus.flush(60)
    assert last_values(events) == EACH_KIND


def test_what_is_recorded_inside_a_capture_is_dropped_and_counted(bus, gpu, caplog):
    with gpu.graph():
        record_each_kind(bus, gpu)
    counts = {each.name: each.summary.count for each in bus.collect() if each.summary.count}
    assert counts == {"asyncmon.dropped": 4}
    assert "after each replay" in caplog.text


def test_a_dtensor_is_recorded_only_if_this_rank_has_all_of_it(bus, events, caplog):
    from torch import distributed
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        both = DeviceMesh("cpu", [[0, 1]])

        def spread(*placements):
            return DTensor.from_local(torch.tensor([3.0]), both, placements)

        bus.record("norm", spread(Replicate(), Replicate()), weight=spread(Shard(0), Replicate()))
        bus.get_stat("norm").add_many([spread(Partial(), Replicate())])  # partial over one rank
        part = spread(Replicate(), Partial())
        for record in (
            lambda: bus.record("norm", part),
            lambda: bus.record("norm", 1.0, weight=part),
            lambda: bus.record_many({"norm": part}),
            lambda: bus.get_stat("norm").add_many(spread(Replicate(), Shard(0))),
            lambda: bus.counter("tokens").inc(part),
            lambda: bus.gauge("scale").set(part),
            lambda: bus.gauge("scale").inc(part),
            lambda: bus.gauge("scale").dec(part),
        ):
            with pytest.raises(ValueError, match="full_tensor"):
                record()
        bus.gauge("scale").inc(spread(Replicate(), Replicate()))
        assert bus.gauge("scale").value == 3
        summary = bus.collect()[0].summary
        assert (summary.count, summary.sum, summary.nonfinite) == (2, 12, 0)
        bus.emit("clipped", whole=spread(Replicate(), Replicate()), part=part)
        assert (events[-1].data["whole"], type(events[-1].data["part"])) == (3, str)
        assert "full_tensor" in caplog.text
    finally:
        distributed.destroy_process_group()
