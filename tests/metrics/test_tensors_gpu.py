"""What the stand-in device shows, on a real GPU. The controls show that each fault is real."""

import threading

import pytest

from asyncmon._bus import core_of
from asyncmon.training import device_timer

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

BUSY = 10**8  # cycles, which take about 50 ms


def record_each_kind(bus, value):
    with device_timer("work", bus=bus):
        bus.record("loss", value, weight=value)
        bus.get_stat("many").add_many(value.expand(3), [1, 0, 1])
        bus.counter("tokens").inc(value)
        bus.gauge("scale").set(value)
        bus.record_many({"train": {"norm": value}})


def assert_each_kind(events, value):
    for name in ("loss", "many", "tokens", "scale", "train/norm"):
        assert events.summary(name).last == value
    assert events.summary("work").count


def test_recording_returns_while_the_device_is_busy(bus, events):
    bus.configure(window_size="step")
    ones = torch.ones(1000, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        record_each_kind(bus, ones.sum())  # the first use of a kernel loads it, which may wait
        torch.cuda._sleep(40 * BUSY)
        record_each_kind(bus, ones[:500].sum())
        bus.step(0)
        assert not stream.query()
    assert bus.flush(60)
    assert_each_kind(events, 500)


def test_a_read_waits_for_no_later_work(bus, events):
    bus.configure(window_size="step")
    value = torch.full((), 2.0, device="cuda")
    for step, cycles in enumerate((1, 100 * BUSY)):  # the first round loads the kernels
        record_each_kind(bus, value)
        torch.cuda._sleep(cycles)
        bus.step(step)
        assert bus.flush(60)
    assert not torch.cuda.current_stream().query()
    assert [each.summary.last for each in events if each.stat == "loss"] == [2, 2]
    torch.cuda.synchronize()


def test_torch_sees_no_synchronisation(bus):
    bus.configure(window_size="step")
    value = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        record_each_kind(bus, value)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_nested_device_timers_share_out_the_devices_time(bus):
    core_of(bus).watch_blocks("test", "nesting")
    tap = core_of(bus).tap()
    with device_timer("step", bus=bus):
        torch.cuda._sleep(BUSY)
        with device_timer("forward", bus=bus):
            torch.cuda._sleep(BUSY)
    paths = {each.path: each for _, found in tap.read() for each in found.paths}
    step, forward = paths["step",], paths["step", "forward"]
    assert min(forward.total, step.self_time) > 0.01  # no GPU runs at 10 GHz
    assert step.self_time + forward.total == pytest.approx(step.total)


@pytest.mark.parametrize("reader", ["window", "scrape"])
def test_a_read_during_a_graph_capture_does_not_ruin_it(bus, events, reader):
    bus.configure(window_size="step")
    value = torch.full((), 2.0, device="cuda")
    record_each_kind(bus, value)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = value * 2
        record_each_kind(bus, doubled)
        if reader == "scrape":
            (thread := threading.Thread(target=bus.collect)).start()
            thread.join()
        bus.step(0)
        assert bus.flush(60)
    graph.replay()
    assert doubled.item() == 4
    assert_each_kind(events, 2)


CAPTURE = """
    import sys, torch, asyncmon as mon
    from asyncmon._torch import streams

    if sys.argv[1] == "control":
        streams._capture_mode_exchange = lambda: None
    mon.configure(window_size="step")
    mon.register_event_handler(lambda event: print(event.summary.sum), match="loss")
    value = torch.ones((), device="cuda")
    for _ in range(2):
        mon.record("loss", value)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        value * 2
        mon.step(0)
        mon.flush(60)
"""


def test_the_first_read_of_a_process_may_fall_in_a_capture(run_python):
    assert run_python(CAPTURE, "as it is").stdout == "2.0\n"
    assert "captur" in run_python(CAPTURE, "control", check=False).stderr


FORK = """
    import os, sys, torch, asyncmon as mon
    from asyncmon._torch import streams
    from asyncmon.training import device_timer

    if sys.argv[1] == "control":
        del streams.Mark.__del__
    mon.configure(window_size="step")
    for epoch in range(2):
        with device_timer("epoch"):
            for batch in torch.utils.data.DataLoader(
                range(4), num_workers=2, multiprocessing_context="fork", timeout=30
            ):
                mon.record("loss", batch.cuda())
                mon.gauge("scale").set(batch.cuda())
    with device_timer("fork"):
        pid = os.fork()
    if pid:
        print(os.waitpid(pid, 0)[1], mon.collect()[1].summary.sum)
"""


def test_forked_children_live_while_samples_are_held(run_python):
    done = run_python(FORK, "as it is")
    assert (done.stdout, "CUDA" in done.stderr) == ("0 12.0\n", False)
    assert "initialization error" in run_python(FORK, "control", check=False).stderr


def test_fsdp2s_gradient_norm_is_recorded(run_python):
    done = run_python("""
        import torch, torch.distributed as dist, asyncmon as mon
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        model = fully_shard(torch.nn.Linear(3, 4, device="cuda"))
        model(torch.ones(1, 3, device="cuda")).sum().backward()
        mon.record("norm", norm := torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
        print(type(norm).__name__, mon.collect()[0].summary.sum)
        dist.destroy_process_group()
    """)
    assert done.stdout.splitlines()[-1] == "DTensor 4.0"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_a_rank_makes_no_context_on_the_first_gpu(run_python):
    done = run_python("""
        import torch, asyncmon as mon
        from asyncmon.training import device_timer

        torch.cuda.set_device(1)
        mon.register_event_handler(lambda event: None)
        with mon.watch_resources(), device_timer("work"):
            mon.record("loss", torch.ones((), device="cuda"))
        mon.flush(60)
        print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
    """)
    assert done.stdout == "[False, True]\n"
