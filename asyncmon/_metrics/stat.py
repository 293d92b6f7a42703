"""A series of samples, as users hold it."""

import os
import sys
from collections.abc import Iterable
from typing import Any, SupportsFloat

from asyncmon._metrics import tensors
from asyncmon._metrics.aggregation import Aggregation, aggregate, check_aggregations
from asyncmon._metrics.family import Family
from asyncmon._metrics.numbers import as_arrays, as_float, as_weight
from asyncmon._metrics.options import (
    LabelKey,
    Labels,
    Options,
    WindowSize,
    check_unit,
    check_window,
    label_key,
)
from asyncmon._metrics.registry import HasRegistry, Registry, registry_of
from asyncmon._metrics.samples import count_of
from asyncmon._metrics.summary import wrap
from asyncmon._metrics.summary_data import of_arrays
from asyncmon._metrics.timer import Timer
from asyncmon._metrics.window import Window, gate
from asyncmon._runtime import clock
from asyncmon._runtime.checks import check_int, check_name
from asyncmon._runtime.untraced import untraced

UNLIMITED = 2**63 - 1
_FEW = 32  # up to here, adding one by one is quicker than summarising


class Stat(Window):
    """Gathers samples, and logs each window that has some as a `StatEvent`.

    `window_size` is a timedelta, seconds or `"step"`. With `max_samples`, a time window is logged
    at that many samples, and further ones are discarded until its period or step is over.
    """

    __module__ = "asyncmon"
    __slots__ = ("__dict__", "_family", "_flights")

    def __init__(
        self,
        name: str,
        aggregations: Iterable[Aggregation],
        window_size: WindowSize,
        max_samples: int = UNLIMITED,
        *,
        labels: Labels | None = None,
        unit: str | None = None,
        bus: HasRegistry | None = None,
    ) -> None:
        quota = check_int(max_samples, "max_samples", 1)
        options = Options(
            check_aggregations(aggregations),
            check_window(window_size),
            check_unit(unit),
            quota if quota < UNLIMITED else None,
        )
        self._join(Family(registry_of(bus), check_name(name), options, Stat._of), label_key(labels))

    @classmethod
    def _of(cls, family: Family, labels: LabelKey) -> "Stat":
        stat = cls.__new__(cls)
        stat._join(family, labels)
        return stat

    def _join(self, family: Family, labels: LabelKey) -> None:
        Window.__init__(self, family.registry, family.name, labels, family.options)
        self._flights: set[Timer] = set()
        self._family = family
        family.registry.stats.add(self)

    @property
    def name(self) -> str:
        return self._key[0]

    @property
    def labels(self) -> dict[str, str]:
        return dict(self._key[1])

    @property
    def count(self) -> int:
        """The number of samples in the open window."""
        self._catch_up()
        return count_of(gate.read(lambda: self._sealed + self._buffer))

    def get(self) -> dict[Aggregation, float]:
        """Each aggregation's value in the last closed window, or 0.0 before the first."""
        self._catch_up()
        aggregations, unit, last = self._options.reported(), self._options.unit, self._last
        if last is None:
            return dict.fromkeys(aggregations, 0.0)
        return {each: aggregate(each, last[0].summary(), last[1], unit) for each in aggregations}

    @untraced
    def add(self, v: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        """Record a number or a one-element tensor. A tensor on an accelerator is read later."""
        if type(v) is not float or weight is not None:
            self._add_any(v, weight)
        elif len(self._buffer) < self._room:
            self._buffer.append(v)
        else:
            self._put(v)

    @untraced
    def add_many(self, values: Any, weights: Any = None) -> None:
        """Record an iterable, array or tensor of any shape. Boolean `weights` are a mask."""
        if tensors.on_device(values) or tensors.on_device(weights):
            tensors.add_many(self, values, weights)
            return
        samples, shares = as_arrays(values, weights)
        quota = self._options.max_samples
        if quota is None and len(samples) > _FEW:
            gate.run(self._admit, wrap(of_arrays(samples, shares)), True)
            return
        for index, sample in enumerate(samples[:quota].tolist()):
            self.add(sample, None if shares is None else float(shares[index]))

    @untraced
    def time(self) -> Timer:
        """A timer that records into this stat, in seconds."""
        if not self._options.timed:
            self._options.mark_timed(self.name)
        timer = Timer()
        timer._stat = self
        timer._free = True
        timer._labels = timer._place = timer._overlaps = None
        return timer

    @untraced
    def close_window(self) -> None:
        """End the open window now and, if it has samples, log it."""
        gate.run(self._close_now)

    def __del__(self) -> None:
        if not hasattr(self, "_family") or sys.is_finalizing():
            return
        # A forked child deletes other threads' locals before it has forgotten the parent's samples.
        if (self._buffer or self._sealed) and self._registry.pid == os.getpid():
            self.close_window()

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its samples, which the original still reports."""
        is_named = self._registry.families.get(self.name) is self._family
        return _restore, (self._registry, *self._key, vars(self._options).copy(), is_named)

    def __repr__(self) -> str:
        return f"<Stat {self.name!r}{f' {self.labels}' if self._key[1] else ''}>"

    def _add_any(self, value: Any, weight: Any) -> None:
        if type(value) is int and weight is None and -1e308 < value < 1e308:
            self.add(float(value))
        elif tensors.on_device(value) or tensors.on_device(weight):
            tensors.add(self, value, weight)
        elif weight is None:
            self.add(as_float(value))
        else:
            sample, share = as_float(value), as_weight(weight)
            if share is not None:
                self._put((sample, share))

    def _catch_up(self) -> None:
        if 0 <= self._end <= clock.now_ns():
            gate.run(self._tick, True)


def _restore(
    registry: Registry, name: str, labels: LabelKey, declared: dict[str, Any], is_named: bool
) -> Stat:
    options = Options(**declared)
    if not is_named:
        return Stat._of(Family(registry, name, options, Stat._of), labels)
    return find(registry, name, labels, options)


def find(registry: Registry, name: str, labels: LabelKey, declared: Options | None = None) -> Stat:
    """The stat of this name and labels, made if need be."""
    family = registry.family(name, Stat._of)
    if declared is not None and family.name == name:
        family.declare(declared)
    stat = family.series_for(labels)
    if not labels and family.name == name:
        registry.unlabelled[name] = stat
    return stat
