"""Copying samples on their device, and fetching them later in one transfer."""

import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from asyncmon._torch.streams import Mark, reading_from, try_mark

Floats = NDArray[np.float64]

_FOLD_EVERY = 256  # intervals


@dataclass(slots=True)
class HeldTensors:
    values: torch.Tensor
    weights: torch.Tensor | None
    device: torch.device
    written: list[Mark]  # when the copies are done, on whichever streams made them

    @property
    def count(self) -> int:
        return self.values.numel()

    @property
    def nbytes(self) -> int:
        if self.weights is None:
            return self.values.nbytes
        return self.values.nbytes + self.weights.nbytes


class Intervals:
    """A sum of intervals, which keeps only those that are yet to be read."""

    def __init__(self) -> None:
        # The sum so far, and the unread ones. One field, so that both change at once.
        self._state: tuple[float, list[HeldInterval]] = 0.0, []

    def add(self, interval: "HeldInterval") -> None:
        seconds, unread = self._state
        unread.append(interval)
        if len(unread) % _FOLD_EVERY == 0:
            self._fold(seconds, unread)

    def read(self) -> float:
        seconds, unread = self._state
        return seconds + sum(interval.read() for interval in unread)

    def _fold(self, seconds: float, intervals: list["HeldInterval"]) -> None:
        """Add those that have been read meanwhile to the sum, and let go of them."""
        known = []
        unread = []
        for interval in intervals:
            length = interval.seconds  # read once, as another thread may set it
            if length is None:
                unread.append(interval)
            else:
                known.append(length)
        self._state = seconds + sum(known), unread


class HeldInterval:
    """The time between two marks: one sample. `inner` has the intervals directly inside it."""

    count = 1
    nbytes = 0

    def __init__(self, start: Mark, end: Mark, inner: Intervals) -> None:
        self.device = start.device
        self._unread: tuple[Mark, Mark, Intervals] | None = start, end, inner
        self.seconds: float | None = None
        self.inner_seconds = 0.0

    def read(self) -> float:
        """Wait for the device. Two threads may, and both find the same."""
        if (unread := self._unread) is not None:
            start, end, inner = unread
            self.inner_seconds = inner.read()
            self.seconds = max(end.seconds_since(start), 0.0)  # they may be on two streams
            self._unread = None
        assert self.seconds is not None
        return self.seconds


class HeldSum:
    """Several intervals on one device, as one sample."""

    count = 1
    nbytes = 0

    def __init__(self, intervals: list[HeldInterval]) -> None:
        self.device = intervals[-1].device
        self._intervals = intervals

    def read(self) -> float:
        return sum(interval.read() for interval in self._intervals)


Held = HeldTensors | HeldInterval | HeldSum


def as_tensor(values: Any) -> torch.Tensor:
    if isinstance(values, list | tuple) and values and isinstance(values[0], torch.Tensor):
        values = torch.stack([_whole(tensor) for tensor in values])
    elif not isinstance(values, torch.Tensor):
        array = np.array(values)
        if array.dtype != bool:
            array = array.astype(np.float64)
        values = torch.from_numpy(array)
    if values.is_complex():
        raise TypeError(f"samples must be real numbers, not {values.dtype}; take abs() or .real")
    return _whole(values)


def _whole(tensor: Any) -> torch.Tensor:
    """Detached. A DTensor must be whole on this rank, since a collective here could deadlock."""
    dtensor: Any = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if isinstance(tensor, dtensor):
        spread = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
        if any(ranks > 1 and not placement.is_replicate() for placement, ranks in spread):
            raise ValueError(
                f"this rank has only a part of a DTensor with placements {tensor.placements}; "
                "record its full_tensor() on every rank, or its to_local() for this rank's part"
            )
        tensor = tensor.to_local()
    detached: torch.Tensor = tensor.detach()
    return detached


def to_numpy(tensor: torch.Tensor) -> NDArray[Any]:
    """Read a tensor at once. Every real dtype fits float64, though numpy lacks some of them."""
    tensor = as_tensor(tensor).cpu()
    if tensor.dtype != torch.bool:
        tensor = tensor.double()
    return tensor.numpy(force=True)


def hold(values: torch.Tensor, weights: torch.Tensor | None) -> HeldTensors:
    """Copy the tensors where they are, since the caller may overwrite them in the next step."""
    values = _copy(values)
    copies = [values]
    if weights is not None:
        weights = _copy(weights)
        copies.append(weights)
    devices = list(dict.fromkeys(copy.device for copy in copies if not copy.is_cpu))
    marks = []
    for device in devices:
        written = try_mark(device, tensors=copies)
        if written is not None:
            marks.append(written)
    first_device = devices[0] if devices else values.device
    return HeldTensors(values, weights, first_device, marks)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).flatten()


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        accelerator = torch.accelerator.current_accelerator()
        if accelerator and torch.accelerator.is_available():
            return accelerator
        return torch.device("cpu")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is unknown; use 'cuda:0' or the like") from error


def fetch(batch: list[Held]) -> list[tuple[Floats, Floats | None]]:
    """Wait for the one device that these are on, and return each one's values and weights."""
    with reading_from(batch[0].device):
        arrays = _copy_to_host([held for held in batch if isinstance(held, HeldTensors)])
        return [_unpack(held, arrays) for held in batch]


def _copy_to_host(batch: list[HeldTensors]) -> dict[int, NDArray[Any]]:
    """The tensors as arrays, by their ids. Those of one device and dtype take one transfer."""
    groups: dict[object, list[torch.Tensor]] = defaultdict(list)
    for held in batch:
        for written in held.written:
            written.wait()
        for tensor in (held.values, held.weights):
            if tensor is not None:
                groups[tensor.device, tensor.dtype].append(tensor)
    arrays: dict[int, NDArray[Any]] = {}
    for tensors in groups.values():
        edges = np.cumsum([tensor.numel() for tensor in tensors])
        pieces = np.split(to_numpy(torch.cat(tensors)), edges[:-1])
        arrays.update(zip(map(id, tensors), pieces, strict=True))
    return arrays


def _unpack(held: Held, arrays: dict[int, NDArray[Any]]) -> tuple[Floats, Floats | None]:
    if not isinstance(held, HeldTensors):
        return np.array([held.read()]), None
    values = arrays[id(held.values)].astype(np.float64, copy=False)
    if held.weights is None:
        return values, None
    weights = arrays[id(held.weights)]
    if weights.dtype == bool:
        return values[weights], None
    return values, weights
