"""A counter's state: a cell whose samples are its increments."""

import math
from typing import SupportsFloat

from asyncmon._metrics.series import tensors
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.samples import OnDevice, Part
from asyncmon._metrics.series.unread import Readout
from asyncmon._runtime.untraced import untraced
from asyncmon._summary.numbers import as_float


class CounterCell(Cell):
    __slots__ = ()

    @untraced
    def inc(self, n: SupportsFloat = 1) -> None:
        if type(n) is int and n >= 0 and n < 1_000_000_000 and len(self._buffer) < self._room:
            self._buffer.append(n + 0.0)  # quicker than `float`, and so small a number fits
        elif type(n) is float and 0.0 <= n < math.inf:
            self.add(n)
        elif type(n) is not int and tensors.on_device(n):
            held = tensors.hold_one(n, None, self.has_device_room)
            if held is not None:
                self.merge(OnDevice(held, _unless_negative))
        else:
            amount = as_float(n, "an increment")
            if not 0 <= amount < math.inf:
                raise ValueError(
                    f"counter {self._info.name!r} rises by finite amounts of 0 or more, not "
                    f"{amount}; use a gauge for what can fall"
                )
            self.add(amount)

    def _reaches_back(self, end: int) -> bool:
        return True


def _unless_negative(amount: Readout) -> Part:
    """It is too late to refuse an amount that was on a device, so a bad one shows as nonfinite."""
    if isinstance(amount, float) and amount >= 0:
        return amount
    return math.nan
