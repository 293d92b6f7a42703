"""The GPU gauges, from stand-ins for torch and NVML and, where there is one, from a GPU."""

import sys
from types import SimpleNamespace

import pytest

from asyncmon import watch_resources
from asyncmon._probes.resources import gpus


class Cuda:
    """Two devices, of which the second is in use."""

    has_started = True

    def is_initialized(self):
        return self.has_started

    def device_count(self):
        assert self.has_started, "this would start the driver"
        return 2

    def memory_stats_as_nested_dict(self, index):
        return {
            "allocated_bytes": {"all": {"current": 10 * index}},
            "reserved_bytes": {"all": {"current": 20 * index, "peak": 30 * index}},
        }

    def get_device_properties(self, index):
        return SimpleNamespace(total_memory=80, uuid=f"id{index}")


class Nvml:
    NVMLError = KeyError

    def __init__(self, percents):
        self.nvmlDeviceGetHandleByUUID = percents.__getitem__
        self.nvmlDeviceGetUtilizationRates = lambda percent: SimpleNamespace(gpu=percent)


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(gpus, "_BACKENDS", ("stand_in",))
    monkeypatch.setitem(sys.modules, "torch.stand_in", module := Cuda())
    return module


def gpu_values(bus):
    with watch_resources(bus=bus):
        found = [series for series in bus.collect() if series.name.startswith("gpu/")]
    return {(series.name, series.labels["device"]): series.value for series in found}


@pytest.mark.parametrize(
    ("nvml", "utilization"),
    [(Nvml({"GPU-id0": 5, "GPU-id1": 75}), 0.75), (Nvml({}), None), (None, None)],
    ids=["with NVML", "unknown to NVML", "without NVML"],
)
def test_only_the_devices_in_use_are_reported(bus, cuda, monkeypatch, nvml, utilization):
    monkeypatch.setattr(gpus, "_nvml", lambda: nvml)
    found = gpu_values(bus)
    assert found.pop(("gpu/utilization", "stand_in:1"), None) == utilization
    assert found == {
        ("gpu/memory", "stand_in:1"): 10,
        ("gpu/memory_reserved", "stand_in:1"): 20,
        ("gpu/memory_limit", "stand_in:1"): 80,
    }


def test_a_device_that_has_not_started_is_left_alone(bus, cuda, caplog):
    cuda.has_started = False
    assert (gpu_values(bus), caplog.text) == ({}, "")


def test_on_a_gpu_it_starts_nothing_and_then_sees_the_work(run_python):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no GPU")
    pytest.importorskip("pynvml")
    done = run_python("""
        import sys, time, torch, asyncmon as mon

        def values():
            return {series.name: series.value for series in mon.collect()}

        with mon.watch_resources(0.02):
            assert not torch.cuda.is_initialized() and "gpu/memory" not in values()
            held = torch.ones(2**28, device="cuda")
            with torch.cuda.graph(torch.cuda.CUDAGraph()):  # which a reading must not ruin
                held += 1
                with mon.watch_resources():
                    pass
            while values().get("gpu/utilization", 0) < 0.5:
                torch.cuda._sleep(10**8)
                torch.cuda.synchronize()
            found = values()
        assert 2**30 <= found["gpu/memory"] <= found["gpu/memory_reserved"] < 2**31
        assert found["gpu/memory_limit"] == torch.cuda.mem_get_info()[1]
    """)
    assert "asyncmon" not in done.stderr
    assert "watch_resources" not in done.stderr
