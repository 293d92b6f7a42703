"""Samples that are still on an accelerator, and the memory that they may hold there.

Invariant: an `Unread` is settled by the first thread to read it, and frees its memory once.
"""

import math
from collections import defaultdict
from typing import TYPE_CHECKING

from asyncmon._numpy import Floats, np
from asyncmon._runtime.atomic import AtomicCount
from asyncmon._runtime.warn import warn
from asyncmon._summary.summary import Summary, of_arrays

if TYPE_CHECKING:
    from asyncmon._torch.samples import Held

Readout = float | tuple[float, float] | Summary  # a tuple is a value and its weight

READ_ABOVE = 8 * 2**20  # bytes held, from which each further sample is read without delay
MAX_HELD = 256 * 2**20
_BLOCK = 512  # the least that an allocator sets aside for a tensor

# In blocks.
_reserved = AtomicCount()
_released = AtomicCount()


def held_bytes() -> int:
    return (_reserved.value - _released.value) * _BLOCK


def refusal() -> str | None:
    """Why no sample can be held on a device just now, and what to do about it."""
    from asyncmon._torch.streams import is_capturing

    if is_capturing():
        return "a CUDA or XPU graph is being captured; record its outputs after each replay instead"
    if held_bytes() >= MAX_HELD:
        return (
            f"{MAX_HELD >> 20} MiB are waiting to be read from the device; "
            "reduce tensors before recording them"
        )
    return None


class Unread:
    """Samples on a device. `result` is None until they are read."""

    __slots__ = ("_blocks", "count", "held", "result")

    def __init__(self, held: "Held") -> None:
        self.held: Held | None = held
        self.count = held.count
        self.result: Readout | None = None
        self._blocks = [held.nbytes // _BLOCK + 1]
        _reserved.add(self._blocks[0])

    def settle(self, result: Readout) -> None:
        if self.result is None:
            self.result = result
            self.held = None
        self._release()

    def _release(self) -> None:
        try:  # noqa: SIM105 (`pop` is atomic, so of two readers one gives the blocks back)
            _released.add(self._blocks.pop())
        except IndexError:
            pass

    __del__ = _release


def read(parts: list[Unread]) -> None:
    """Wait for the devices and fetch these samples, with one transfer from each."""
    by_device: dict[object, dict[Unread, Held]] = defaultdict(dict)
    for part in parts:
        if (held := part.held) is not None:
            by_device[held.device][part] = held
    for waiting in by_device.values():  # one at a time, so a broken device spoils no other's
        _read_from_one_device(waiting)


def _read_from_one_device(waiting: dict[Unread, "Held"]) -> None:
    from asyncmon._torch.samples import fetch

    try:
        fetched = fetch(list(waiting.values()))
    except Exception as error:
        warn("samples could not be read from their device, and count as nonfinite", error)
        fetched = [(np.broadcast_to(math.nan, held.count), None) for held in waiting.values()]
    for part, (values, weights) in zip(waiting, fetched, strict=True):
        part.settle(_as_readout(values, weights))


def _as_readout(values: Floats, weights: Floats | None) -> Readout:
    if weights is not None:  # too late to refuse a bad weight, so its sample shows as nonfinite
        is_valid = (weights >= 0) & (weights < math.inf)
        values = np.where(is_valid, values, math.nan)
    if len(values) != 1:
        return of_arrays(values, weights)
    if weights is None:
        return float(values[0])
    return float(values[0]), float(weights[0])
