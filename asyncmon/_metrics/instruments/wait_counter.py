"""A timer that can be asked how it is doing."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from asyncmon._metrics.collecting import cumulative
from asyncmon._metrics.registry import Registry, registry_of
from asyncmon._metrics.timers.flights import flights_of
from asyncmon._metrics.timers.timer import Timer
from asyncmon._runtime.checks import check_name
from asyncmon._runtime.untraced import untraced

if TYPE_CHECKING:
    from asyncmon._bus import Bus


@dataclass(frozen=True)
class WaitStatistics:
    """Times are in seconds. The totals cover the waits that have ended."""

    active_count: int
    total_calls: int
    total_time: float
    max_time: float
    oldest_active_age: float


class WaitCounter:
    """Counts and times waits. It shares its stat with `timer(key)` and other counters of `key`."""

    __module__ = "asyncmon"

    def __init__(self, key: str, *, bus: "Bus | None" = None) -> None:
        self.__setstate__((registry_of(bus), check_name(key, "key")))

    @untraced
    def guard(self) -> Timer:
        """Time one wait, with `with` or `async with`."""
        return Timer(self._series)

    def statistics(self) -> WaitStatistics:
        """Over all the labels that its guards were given."""
        family = self._series.family
        ages: list[float] = []
        for series in self._registry.timed_series():
            if series.family is family:
                ages += [flight.timer.elapsed for flight in flights_of(series)]
        cells = {self._series.cell, *family.cells.values()}
        ended = cumulative(list(cells)).summary
        return WaitStatistics(
            active_count=len(ages),
            total_calls=ended.count,
            total_time=ended.sum,
            max_time=ended.max if ended.count else 0.0,
            oldest_active_age=max(ages, default=0.0),
        )

    def __getstate__(self) -> Any:
        return self._registry, self._series.name

    def __setstate__(self, state: tuple[Registry, str]) -> None:
        self._registry, key = state
        self._series = self._registry.timer_series(key, None)

    def __repr__(self) -> str:
        return f"WaitCounter({self._series.name!r})"
