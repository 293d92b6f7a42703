"""Tensors as samples. A stand-in device proves that nothing is read; a GPU repeats the checks."""

import threading

import numpy as np
import pytest

from asyncmon import COUNT, SUM, Stat, Summary
from asyncmon._metrics.series import unread
from asyncmon.testing import capture

torch = pytest.importorskip("torch")

from tests.metrics.stand_in_device import StandIn  # noqa: E402

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def remote(monkeypatch):
    yield (device := StandIn(monkeypatch))
    device.reachable.set()


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=needs_gpu)])
def place(request):
    if request.param == "stand-in":
        return request.getfixturevalue("remote")
    return lambda tensor: tensor.to(request.param)


def closed(bus, events, step=0):
    bus.step(step)
    assert bus.flush(60)
    return events[-1].summary


@pytest.fixture
def stat(bus):
    return Stat("x", [SUM, COUNT], "step", bus=bus)


def test_the_stand_in_sees_reads(remote):
    assert remote(torch.tensor(2.0)).item() == remote(torch.tensor(2.0)).cpu() == 2
    assert remote.reads == [threading.get_ident()] * 2


@pytest.mark.parametrize(
    "dtype",
    ["float16", "bfloat16", "float8_e4m3fn", "float32", "float64", "int64", "uint8", "bool"],
)
def test_every_real_dtype_gives_what_numpy_gives_in_float64(bus, events, stat, place, dtype):
    values = (torch.arange(3000) % 200 * 1.1).to(getattr(torch, dtype)).reshape(30, 100)
    stat.add_many(place(values))
    stat.add(place(values[1, 1]))
    exact = np.append(values.double().numpy(), values[1, 1].double().item())
    summary = closed(bus, events)
    assert (summary.count, summary.last, summary.max) == (3001, exact[-1], exact.max())
    assert (summary.sum, summary.stddev) == pytest.approx((exact.sum(), exact.std()), rel=1e-13)


def test_weights_and_masks_apply(bus, events, stat, place):
    losses = torch.tensor([[1.0, 2.0], [3.0, float("nan")]])
    stat.add_many(place(losses), place(torch.tensor([[True, True], [True, False]])))
    stat.add_many(place(losses[0]), [0.5, 2])
    stat.add(4.0, weight=place(torch.tensor([3])))
    stat.add(place(torch.tensor([5.0])), weight=0.1)
    stat.add_many([place(torch.tensor(6.0)), place(torch.tensor(7.0))])
    expected = Summary.of([1, 2, 3, 1, 2, 4, 5, 6, 7], [1, 1, 1, 0.5, 2, 3, 0.1, 1, 1])
    summary = closed(bus, events)
    assert (summary.count, summary.nonfinite, summary.last) == (9, 0, 7)
    assert (summary.sum, summary.weight) == pytest.approx(
        (expected.sum, expected.weight), rel=1e-15
    )


def test_a_tensor_is_copied_before_its_owner_overwrites_it(bus, events, stat, place):
    running = place(torch.zeros(()))
    for _ in range(3):
        stat.add(running.add_(1))
    assert closed(bus, events).sum == 6


def test_bad_tensors_are_refused_at_the_call(stat, place):
    with pytest.raises(TypeError, match="use add_many"):
        stat.add(place(torch.ones(2)))
    with pytest.raises(TypeError, match="real number"):
        stat.add_many(place(torch.ones(2, dtype=torch.complex64)))
    with pytest.raises(ValueError, match="do not fit"):
        stat.add_many(place(torch.ones(2)), place(torch.ones(3)))
    with pytest.raises(ValueError, match="0 or more"):
        stat.add(place(torch.ones(1)), weight=-1)
    assert stat.count == 0


def test_recording_reads_nothing_and_windows_follow_in_order(bus, events, stat, remote):
    remote.reachable.clear()  # the device is busy
    for step in range(3):
        for _ in range(100):
            stat.add(remote(torch.tensor(float(step))))
        assert stat.count == 100
        bus.step(step)
    stat.add(7.0)
    bus.step(3)
    assert (bus.flush(0.01), events) == (False, [])
    remote.reachable.set()
    assert bus.flush(60)
    assert [(each.step, each.summary.sum) for each in events] == [
        (0, 0),
        (1, 100),
        (2, 200),
        (3, 7),
    ]
    assert len(remote.reads) == 3  # one transfer for each window
    assert threading.get_ident() not in remote.reads


def test_a_time_window_keeps_its_own_samples_and_get_waits_for_them(bus, remote, clock):
    stat = Stat("x", [SUM], 10, bus=bus)
    stat.add(remote(torch.tensor(1.0)))
    clock.advance(10)
    stat.add(remote(torch.tensor(2.0)))
    assert (stat.get(), bus.collect()[0].summary.sum) == ({SUM: 1}, 3)


def test_unregistering_waits_for_a_window_that_is_still_on_the_device(bus, stat, remote):
    remote.reachable.clear()
    with capture(bus=bus) as events:
        stat.add(remote(torch.tensor(1.0)))
        bus.step(0)
        threading.Timer(0.02, remote.reachable.set).start()
    events.assert_logged("x")


def test_max_samples_holds_on_a_device(bus, events, remote):
    stat = Stat("x", [SUM], "step", max_samples=2, bus=bus)
    stat.add_many(remote(torch.tensor([1.0, 2.0, 4.0])))
    assert closed(bus, events).sum == 3


def test_memory_on_a_stuck_device_is_bounded(bus, events, stat, remote, monkeypatch):
    monkeypatch.setattr(unread, "READ_ABOVE", 2**15)
    monkeypatch.setattr(unread, "MAX_HELD", 2**20)
    remote.reachable.clear()
    for _ in range(100):
        stat.add_many(remote(torch.ones(10_000)))
    assert 2**20 <= unread.held_bytes() < 2**20 + 41_000
    remote.reachable.set()
    assert bus.flush(60)
    assert unread.held_bytes() == 0  # though the window is still open
    counts = {each.name: each.summary.count for each in bus.collect()}
    assert counts["x"] + counts["asyncmon.dropped"] == 1_000_000


def test_samples_that_cannot_be_read_show_as_nonfinite(bus, events, stat, caplog):
    stat.add_many(torch.ones(3, device="meta"))
    stat.add(1.0)
    summary = closed(bus, events)
    assert (summary.count, summary.nonfinite) == (1, 3)
    assert "could not be read" in caplog.text


def test_counters_gauges_and_dicts_take_tensors(bus, events, place, clock):
    bus.configure(window_size="step")
    tokens, scale = bus.counter("tokens"), bus.gauge("scale")
    for level, seconds in ((8.0, 3), (4.0, 1)):
        tokens.inc(place(torch.tensor(10)))
        scale.set(place(torch.tensor([level])))
        clock.advance(seconds)
    tokens.inc(1)
    bus.record_many({"train": {"loss": place(torch.tensor(0.5))}, "lr": 0.1}, step=0)
    scale.inc(1)
    clock.advance(2)
    closed(bus, events, 1)
    events.assert_logged("tokens", step=0, **{"tokens.sum": 21})
    events.assert_logged("train/loss", step=0, **{"train/loss.mean": 0.5})
    events.assert_logged("scale", step=0, **{"scale.mean": 7, "scale.value": 4, "scale.max": 8})
    events.assert_logged("scale", step=1, **{"scale.mean": 5, "scale.value": 5})
    assert (tokens.value, scale.value) == (21, 5)
    values = {each.name: each.value for each in bus.collect()}
    assert (values["tokens"], values["scale"]) == (21, 5)


def test_counters_gauges_and_dicts_never_wait_for_the_device(bus, events, remote):
    bus.configure(window_size="step")
    remote.reachable.clear()
    for step in range(3):
        for level in range(300):  # past the number at which each is summarised in bulk
            bus.counter("tokens").inc(remote(torch.tensor(2)))
            bus.gauge("scale").set(remote(torch.tensor(level)))
        bus.record_many({"loss": remote(torch.tensor(0.5))}, step=step)
    remote.reachable.set()
    assert bus.flush(60)
    assert threading.get_ident() not in remote.reads + remote.waits
    assert (events.summary("tokens").sum, events.summary("loss").sum) == (1800, 1.5)
    assert (events.summary("scale").min, events.summary("scale").last) == (0, 299)


def test_a_negative_increment_on_a_device_does_not_lower_a_counter(bus, remote):
    for amount in (3, -2):
        bus.counter("tokens").inc(remote(torch.tensor(amount)))
    [series] = bus.collect()
    assert (series.value, series.summary.nonfinite) == (3, 1)


def test_a_device_that_cannot_be_read_spoils_no_others_samples(bus, events, stat, remote):
    stat.add_many(torch.ones(3, device="meta"))
    stat.add(remote(torch.tensor(2.0)))
    summary = closed(bus, events)
    assert (summary.sum, summary.nonfinite) == (2, 3)


def test_under_torch_compile_values_are_right_and_nothing_recompiles(bus, events, stat, recwarn):
    compiled = []

    def backend(graph, inputs):
        compiled.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_method")
        return graph

    @bus.timer("decorated")
    def inner(values):
        return values.sin()

    @torch.compile(backend=backend)
    def train(batch):
        doubled = batch.mul(2)
        bus.record("loss", doubled.sum())
        stat.add(1.5)
        stat.add_many(doubled)
        bus.emit("peak", value=doubled.max())
        result = inner(doubled).cos()
        with bus.timer("block"):  # the compiler cannot resume inside a `with`: the rest is eager
            return result + 1

    bus.configure(window_size="step")
    for step in range(12):
        train(torch.full((100,), float(step)))
        bus.step(step)
        events.assert_logged("loss", step=step, **{"loss.sum": step * 200})
        events.assert_logged("x", step=step, **{"x.sum": step * 200 + 1.5})
        events.assert_logged("peak", value=step * 2)
    assert events.summary("decorated").count == events.summary("block").count == 12
    assert compiled == ["mul", "sum", "max", "sin", "cos"]
    assert [each for each in recwarn if "asyncmon" in str(each.message)] == []
