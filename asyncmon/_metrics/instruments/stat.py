"""A series of samples, as users hold it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsFloat

from asyncmon._metrics.instruments.handle import Handle
from asyncmon._metrics.registry import Registry, registry_of
from asyncmon._metrics.series.cell import lock
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.info import SeriesInfo, WindowSize, check_unit, check_window
from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._metrics.series.samples import count_of, summarise
from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime.checks import check_int, check_name
from asyncmon._runtime.untraced import untraced
from asyncmon._summary.aggregation import (
    Aggregation,
    check_aggregations,
    column_names,
    compute_columns,
)

if TYPE_CHECKING:
    from asyncmon._bus import Bus

UNLIMITED = 2**63 - 1


class Stat(Handle):
    """Gathers samples, and logs each window that has some as a `StatEvent`.

    `window_size` is a timedelta, seconds or `"step"`. With `max_samples`, a time window is logged
    at that many samples, and further ones are discarded until its period or step is over.
    """

    __module__ = "asyncmon"

    def __init__(
        self,
        name: str,
        aggregations: Iterable[Aggregation],
        window_size: WindowSize,
        max_samples: int = UNLIMITED,
        *,
        labels: Labels | None = None,
        unit: str | None = None,
        bus: "Bus | None" = None,
    ) -> None:
        quota = check_int(max_samples, "max_samples", 1)
        info = SeriesInfo(
            check_name(name),
            declared_aggregations=check_aggregations(aggregations),
            window_size=check_window(window_size),
            unit=check_unit(unit),
            max_samples=quota if quota < UNLIMITED else None,
        )
        registry = registry_of(bus)
        key = label_key(labels)
        self._attach(registry, registry.own_family(info), key)

    def _attach(self, registry: Registry, family: Family, labels: LabelKey) -> None:
        super()._attach(registry, family, labels)
        self._timed: TimedSeries | None = None
        if type(self).add is _ADD:  # neither overridden nor patched
            self.add = self._cell.add  # type: ignore[method-assign]  # which saves a call

    @property
    def count(self) -> int:
        """The number of samples in the open window."""
        self._family.windows.catch_up(self._cell)
        return count_of(lock.read(self._cell.snapshot))

    def get(self) -> dict[Aggregation, float]:
        """Each aggregation's value in the last closed window, or 0.0 before the first."""
        self._family.windows.catch_up(self._cell)
        info = self._cell.info
        last = self._cell.last
        if last is None:
            return dict.fromkeys(info.aggregations, 0.0)
        names = column_names(info.aggregations)
        summary = summarise(last.parts).summary
        columns = compute_columns(names, summary, last.end - last.start, info.kind, info.unit)
        return dict(zip(info.aggregations, columns.values(), strict=False))

    @untraced
    def add(self, v: SupportsFloat, weight: SupportsFloat | None = None) -> None:
        """Record a number or a one-element tensor. A tensor on an accelerator is read later."""
        self._cell.add(v, weight)

    @untraced
    def add_many(self, values: Any, weights: Any = None) -> None:
        """Record an iterable, array or tensor of any shape. A weight of 0 leaves a sample out."""
        self._cell.add_many(values, weights)

    @untraced
    def time(self) -> Timer:
        """A timer that records into this stat, in seconds."""
        if self._timed is None:
            self._timed = self._registry.timed(self._family, self._cell.info.labels)
        return Timer(self._timed)

    @untraced
    def close_window(self) -> None:
        """End the open window now and, if it has samples, log it."""
        self._family.windows.close_now(self._cell)


_ADD = Stat.add
