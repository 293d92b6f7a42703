"""Find the accelerators that a model uses, and wait for them."""

from collections.abc import Callable, Iterable

import torch


def active_device() -> torch.device | None:
    """This thread's accelerator, or None if the process has not used one. Starts none."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    module = torch.get_device_module(device)
    # MPS has no lazy start-up to ask about, so it is in use if it holds a tensor.
    if device.type == "mps" and not (module.is_available() and module.current_allocated_memory()):
        return None
    is_started = getattr(module, "is_initialized", None) or torch.accelerator.is_available
    if not is_started():
        return None
    return torch.device(device.type, torch.accelerator.current_device_index())


def device_wait(tensors: Iterable[torch.Tensor]) -> Callable[[], None] | None:
    """A function that returns once the tensors' accelerators are idle; None if none is in use.

    With no tensor on an accelerator it waits for the current one, since a model may move its
    inputs there itself.
    """
    current = active_device()
    if current is None:
        return None
    used = {tensor.device for tensor in tensors if tensor.device.type == current.type}
    devices = used or {current}

    def wait() -> None:
        for device in devices:
            torch.accelerator.synchronize(device)

    return wait


def device_name() -> str | None:
    device = active_device()
    if device is None:
        return None
    name = getattr(torch.get_device_module(device), "get_device_name", None)
    return str(name(device)) if name else device.type
