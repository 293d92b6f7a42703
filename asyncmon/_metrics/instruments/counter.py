"""A total that only rises."""

from collections.abc import Hashable
from typing import SupportsFloat

from asyncmon._metrics.instruments.handle import Handle, handle_of
from asyncmon._metrics.registry import Registry, look_up
from asyncmon._metrics.series.cell import lock
from asyncmon._metrics.series.counter_cell import CounterCell
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.info import SeriesInfo, check_unit
from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._metrics.series.samples import MAX_LOOSE, sum_of
from asyncmon._runtime.checks import check_name
from asyncmon._runtime.untraced import untraced


class Counter(Handle):
    """Counts tokens, requests or bytes. Get one from `counter(name)`.

    Each window in which it rose reports SUM and RATE, over the time since the window before.
    """

    __module__ = "asyncmon"

    _cell: CounterCell

    def _attach(self, registry: Registry, family: Family, labels: LabelKey) -> None:
        super()._attach(registry, family, labels)
        self.inc = self._cell.inc  # type: ignore[method-assign]  # which saves a call

    @untraced
    def inc(self, n: SupportsFloat = 1) -> None:
        """Add `n`, a number or a one-element tensor. A negative one raises `ValueError`."""
        self._cell.inc(n)

    @property
    def value(self) -> float:
        """The total so far."""
        parts = lock.read(self._cell.all_parts)
        if len(parts) > 2 * MAX_LOOSE:  # or each read would add them all up again
            lock.run(self._cell.seal)
        return sum_of(parts)


def find_counter(registry: Registry, name: str, labels: Labels | None, unit: str | None) -> Counter:
    known: dict[Hashable, Counter] = registry.known_counters
    if unit is None:
        counter = look_up(known, name, labels)
        if counter is not None:
            return counter
    key = label_key(labels)
    wanted = SeriesInfo(check_name(name), kind="counter", unit=check_unit(unit))
    family = registry.family(wanted)
    counter = handle_of(Counter, registry, family, key)
    return registry.remember(known, name, labels, family.cell(key), counter)
