"""What this process uses of its GPUs, from torch's allocator and from NVML.

Invariant: nothing here imports torch, starts a device or makes a context on one. The allocator's
figures are kept on the host, and NVML asks the driver.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

_BACKENDS = ("cuda", "xpu")  # ROCm is "cuda" too


def read_gpus() -> dict[str, dict[str, float]]:
    """The gauges' values, by device and name."""
    return {name: _gauges_of(stats, properties) for name, stats, properties in _used_devices()}


def read_allocators() -> dict[str, dict[str, int]]:
    """By device, the bytes that explain an out-of-memory error."""
    found = {}
    with contextlib.suppress(Exception):  # the device may be in any state by now
        for name, stats, properties in _used_devices():
            found[name] = {
                "allocated": stats["allocated_bytes"]["all"]["current"],
                "peak": stats["allocated_bytes"]["all"]["peak"],
                "reserved": stats["reserved_bytes"]["all"]["current"],
                "total": properties.total_memory,
            }
    return found


def _used_devices() -> Iterator[tuple[str, Any, Any]]:
    """Those on which torch has held memory, each with its allocator's stats and its properties."""
    for backend in _BACKENDS:
        module: Any = sys.modules.get(f"torch.{backend}")  # another thread may be importing it
        if not hasattr(module, "memory_stats_as_nested_dict") or not module.is_initialized():
            continue
        for index in range(module.device_count()):
            stats = module.memory_stats_as_nested_dict(index)
            if stats and stats["reserved_bytes"]["all"]["peak"]:
                yield f"{backend}:{index}", stats, module.get_device_properties(index)


def _gauges_of(stats: Any, properties: Any) -> dict[str, float]:
    values = {
        "gpu/memory": stats["allocated_bytes"]["all"]["current"],
        "gpu/memory_reserved": stats["reserved_bytes"]["all"]["current"],
        "gpu/memory_limit": properties.total_memory,
    }
    nvml = _nvml()
    if nvml is not None:
        with contextlib.suppress(nvml.NVMLError):  # another maker's GPU, or a MIG slice
            # By UUID, since NVML numbers the devices without regard to CUDA_VISIBLE_DEVICES.
            handle = _handle(nvml, f"GPU-{properties.uuid}")
            values["gpu/utilization"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    return values


@functools.cache
def _handle(nvml: Any, uuid: str) -> object:
    return nvml.nvmlDeviceGetHandleByUUID(uuid)


@functools.cache
def _nvml() -> Any:
    """NVML's module, ready for use. None without the package or a driver."""
    try:
        nvml = importlib.import_module("pynvml")
    except ImportError:
        return None
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return None
    return nvml
