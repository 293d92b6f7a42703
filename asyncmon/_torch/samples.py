"""Copying samples on their device, and fetching them later in one transfer."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float64]


@dataclass(slots=True)
class HeldTensors:
    values: torch.Tensor
    weights: torch.Tensor | None
    written: torch.Event | None  # when the copies are done, on whichever stream made them

    @property
    def count(self) -> int:
        return self.values.numel()

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.weights is None else self.weights.nbytes)


@dataclass(slots=True)
class HeldInterval:
    """The time between two device events: one sample."""

    start: torch.Event
    end: torch.Event
    count: int = 1
    nbytes: int = 0


Held = HeldTensors | HeldInterval


def as_tensor(values: Any) -> torch.Tensor:
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack([each.detach() for each in values])
    elif not isinstance(values, torch.Tensor):
        array = np.array(values)
        values = torch.from_numpy(array if array.dtype == bool else array.astype(np.float64))
    if values.is_complex():
        raise TypeError(f"samples must be real numbers, not {values.dtype}; take abs() or .real")
    tensor: torch.Tensor = values.detach()
    return tensor


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Read a tensor at once. Every real dtype fits float64, though numpy lacks some of them."""
    tensor = as_tensor(tensor).cpu()
    return (tensor if tensor.dtype == torch.bool else tensor.double()).numpy(force=True)


def hold(values: torch.Tensor, weights: torch.Tensor | None) -> HeldTensors:
    """Copy the tensors where they are, since the caller may overwrite them in the next step."""
    values = values.flatten().clone()
    weights = None if weights is None else weights.flatten().clone()
    device = values.device if weights is None or not values.is_cpu else weights.device
    return HeldTensors(values, weights, mark(device))


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        accelerator = torch.accelerator.current_accelerator()
        return (
            accelerator if accelerator and torch.accelerator.is_available() else torch.device("cpu")
        )
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is unknown; use 'cuda:0' or the like") from error


def mark(device: torch.device, *, timed: bool = False) -> torch.Event | None:
    """An event at the end of the device's current stream, or None for a device without streams."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or accelerator.type != device.type:
        return None
    with contextlib.suppress(RuntimeError):
        event = torch.Event(device, enable_timing=timed)
        event.record(torch.accelerator.current_stream(device))
        return event
    return None


def fetch(batch: list[Held]) -> list[tuple[Floats, Floats | None]]:
    """Wait for the devices, and return each one's values and weights."""
    groups: dict[object, list[torch.Tensor]] = defaultdict(list)
    for held in batch:
        if isinstance(held, HeldTensors):
            if held.written is not None:
                held.written.synchronize()
            for tensor in (held.values, held.weights):
                if tensor is not None:
                    groups[tensor.device, tensor.dtype].append(tensor)
    arrays: dict[int, NDArray[Any]] = {}
    for tensors in groups.values():
        edges = np.cumsum([tensor.numel() for tensor in tensors])
        pieces = np.split(to_numpy(torch.cat(tensors)), edges[:-1])
        arrays.update(zip(map(id, tensors), pieces, strict=True))
    return [_unpack(held, arrays) for held in batch]


def _unpack(held: Held, arrays: dict[int, NDArray[Any]]) -> tuple[Floats, Floats | None]:
    if isinstance(held, HeldInterval):
        held.end.synchronize()
        return np.array([held.start.elapsed_time(held.end) / 1000]), None
    values = arrays[id(held.values)].astype(np.float64, copy=False)
    weights = None if held.weights is None else arrays[id(held.weights)]
    if weights is not None and weights.dtype == bool:
        return values[weights], None
    return values, weights
