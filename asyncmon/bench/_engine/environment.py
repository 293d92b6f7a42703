"""The machine and the software that a run's numbers belong to."""

import math
import platform
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from asyncmon._probes.resources.limits import cpu_limit
from asyncmon._runtime.native import has_gil
from asyncmon.bench._callers.workload import torch_loaded

MACHINE = ("cpu", "cores", "accelerator")
"""The keys that describe the hardware."""


def environment() -> dict[str, Any]:
    facts = {
        "cpu": _cpu(),
        "cores": _cores(),
        "accelerator": None,
        "platform": f"{platform.system()} {platform.release()} {platform.machine()}",
        "python": platform.python_version(),
        "gil": has_gil(),
        "asyncmon": _own_version(),
        "numpy": np.__version__,
        "torch": None,
        "intra_op_threads": None,
        "inter_op_threads": None,
        "grad_enabled": None,
    }
    if torch_loaded():
        import torch

        from asyncmon._torch.devices import device_name

        facts |= {
            "accelerator": device_name(),
            "torch": str(torch.__version__),
            "intra_op_threads": torch.get_num_threads(),
            "inter_op_threads": torch.get_num_interop_threads(),
            "grad_enabled": torch.is_grad_enabled() and not torch.is_inference_mode_enabled(),
        }
    return facts


@cache
def _cpu() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cores() -> int:
    """The cores that this process may use, which in a container is not all that it sees."""
    return math.ceil(cpu_limit())


@cache
def _own_version() -> str | None:
    try:
        return metadata.version("asyncmon")
    except metadata.PackageNotFoundError:
        return None
