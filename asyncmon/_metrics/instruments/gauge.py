"""A value that goes up and down, and lasts until it is changed."""

import math
from collections.abc import Callable, Hashable
from typing import SupportsFloat, cast

from asyncmon._metrics.instruments.handle import Handle, handle_of
from asyncmon._metrics.polling import Poll, poll_now
from asyncmon._metrics.registry import Registry, look_up
from asyncmon._metrics.series.cell import lock
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.gauge_cell import GaugeCell, number_of
from asyncmon._metrics.series.info import MergeRule, SeriesInfo, check_merge, check_unit
from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._runtime.callables import is_async
from asyncmon._runtime.checks import brief, check_name
from asyncmon._runtime.untraced import untraced
from asyncmon._summary.numbers import as_float


class Gauge(Handle):
    """A queue's depth, open connections, memory in use. Get one from `gauge(name)`.

    From its first value on, every window reports VALUE, MIN, MAX and a MEAN weighted by time.
    """

    __module__ = "asyncmon"

    _cell: GaugeCell

    def _attach(self, registry: Registry, family: Family, labels: LabelKey) -> None:
        super()._attach(registry, family, labels)
        self._final = 0.0  # the value when it was closed
        # These save a call each.
        self.set = self._cell.set  # type: ignore[method-assign]
        self.inc = self._cell.inc  # type: ignore[method-assign]

    @untraced
    def set(self, value: SupportsFloat) -> None:
        """Give it a number or a one-element tensor. A tensor on an accelerator is read later."""
        self._cell.set(value)

    @untraced
    def inc(self, n: SupportsFloat = 1) -> None:
        """Raise it by `n`, from 0 if it has no value yet."""
        self._cell.inc(n)

    @untraced
    def dec(self, n: SupportsFloat = 1) -> None:
        """Lower it by `n`."""
        amount = n if type(n) is int else as_float(n, "n")
        self._cell.inc(-amount)

    @property
    def value(self) -> float:
        """The value now, or 0.0 before the first. A polled function is called for it.

        It is NaN while that function fails.
        """
        poll = self._registry.polls.get(self._cell.info.key)
        if poll is not None:
            poll_now([poll])
        if self._cell.has_many_changes():  # or each read would replay them all again
            lock.run(self._cell.seal)
        value = number_of(lock.read(self._cell.value))
        if value is not None:
            return value
        return self._final if poll is None else math.nan

    def close(self) -> None:
        """Stop polling, log its open window, and report it no more, unless it is set again."""
        poll = self._registry.polls.pop(self._cell.info.key, None)
        if poll is not None:
            poll.is_active = False
        self._final = self.value
        self._cell.clear()
        self._family.windows.close_now(self._cell)


def find_gauge(
    registry: Registry,
    name: str,
    read: Callable[[], SupportsFloat] | None,
    labels: Labels | None,
    unit: str | None,
    merge: MergeRule | None,
) -> Gauge:
    known: dict[Hashable, Gauge] = registry.known_gauges
    if read is None and unit is None and merge is None:
        gauge = look_up(known, name, labels)
        if gauge is not None:
            return gauge
    if read is not None and (not callable(read) or is_async(read)):
        raise TypeError(
            f"read must be a plain function that returns a number, such as queue.qsize, not "
            f"{brief(read)}; to give the value yourself, call gauge(name).set(value)"
        )
    key = label_key(labels)
    rule = None if merge is None else check_merge(merge)
    wanted = SeriesInfo(check_name(name), kind="gauge", unit=check_unit(unit), merge=rule)
    family = registry.family(wanted)
    cell = cast(GaugeCell, family.cell(key))
    if read is not None:
        if (earlier := registry.polls.get(cell.info.key)) is not None:
            earlier.is_active = False
        registry.polls[cell.info.key] = Poll(cell, read, registry.router.losses)
    gauge = handle_of(Gauge, registry, family, key)
    return registry.remember(known, name, labels, cell, gauge)
