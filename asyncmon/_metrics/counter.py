"""A total that only rises."""

import math
from collections.abc import Hashable
from typing import SupportsFloat

from asyncmon._metrics import tensors
from asyncmon._metrics.collecting import cumulative
from asyncmon._metrics.handle import Handle, handle_of
from asyncmon._metrics.labels import Labels, label_key
from asyncmon._metrics.numbers import as_float
from asyncmon._metrics.registry import Registry, look_up
from asyncmon._metrics.samples import OnDevice, Part
from asyncmon._metrics.series_info import SeriesInfo, check_unit
from asyncmon._metrics.summary import wrap
from asyncmon._metrics.unread import Result
from asyncmon._runtime.checks import check_name
from asyncmon._runtime.untraced import untraced


class Counter(Handle):
    """Counts tokens, requests or bytes. Get one from `counter(name)`.

    Each window in which it rose reports SUM and RATE, over the time since the window before.
    """

    __module__ = "asyncmon"

    @untraced
    def inc(self, n: SupportsFloat = 1) -> None:
        """Add `n`, a number or a one-element tensor. A negative one raises `ValueError`."""
        if type(n) is int and 0 <= n < 2**62:
            self._cell.add(n + 0.0)
        elif type(n) is float and 0.0 <= n < math.inf:
            self._cell.add(n)
        elif tensors.on_device(n):
            for held in tensors.hold_one(n, None, self._cell.has_device_room):
                self._cell.merge(OnDevice(held, _unless_negative))
        elif 0 <= (amount := as_float(n, "an increment")) < math.inf:
            self._cell.add(amount)
        else:
            raise ValueError(
                f"counter {self.name!r} rises by finite amounts of 0 or more, not {amount}; "
                "use a gauge for what can fall"
            )

    @property
    def value(self) -> float:
        """The total so far."""
        return wrap(cumulative([self._cell]).summary).sum


def find_counter(registry: Registry, name: str, labels: Labels | None, unit: str | None) -> Counter:
    known: dict[Hashable, Counter] = registry.known_counters
    if unit is None and (counter := look_up(known, name, labels)) is not None:
        return counter
    key = label_key(labels)
    family = registry.family(SeriesInfo(check_name(name), kind="counter", unit=check_unit(unit)))
    counter = handle_of(Counter, registry, family, key)
    return registry.remember(known, name, labels, family.cell(key), counter)


def _unless_negative(amount: Result) -> Part:
    """It is too late to refuse an amount that was on a device, so a bad one shows as nonfinite."""
    return amount if isinstance(amount, float) and amount >= 0 else math.nan
