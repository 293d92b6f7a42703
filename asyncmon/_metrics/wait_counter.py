"""A timer that can be asked how it is doing."""

from dataclasses import dataclass

from asyncmon._metrics.registry import HasRegistry, registry_of
from asyncmon._metrics.samples import summarise
from asyncmon._metrics.stat import find
from asyncmon._metrics.timer import Timer
from asyncmon._metrics.window import gate
from asyncmon._runtime.checks import check_name
from asyncmon._runtime.untraced import untraced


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

    def __init__(self, key: str, *, bus: HasRegistry | None = None) -> None:
        self._stat = find(registry_of(bus), check_name(key, "key"), ())
        self._stat._options.mark_timed(key)

    @untraced
    def guard(self) -> Timer:
        """Time one wait, with `with` or `async with`."""
        timer = Timer()  # as in `Stat.time`; calling that would make it dearer than torch's guard
        timer._stat = self._stat
        timer._free = True
        timer._labels = timer._place = timer._overlaps = None
        return timer

    def statistics(self) -> WaitStatistics:
        """Over all the labels that its guards were given."""
        series = {self._stat, *self._stat._family.series.values()}
        totals = self._stat._registry.totals[0]
        ages = [timer.elapsed for stat in series for timer in stat._flights.copy()]
        for stat in series:
            gate.run(stat._seal)
        found = [total for stat in series if (total := totals.get(stat._key))]
        ended = summarise(gate.read(lambda: [part for total in found for part in total.parts]))
        longest = ended.max if ended.count else 0.0
        return WaitStatistics(len(ages), ended.count, ended.sum, longest, max(ages, default=0.0))

    def __repr__(self) -> str:
        return f"WaitCounter({self._stat.name!r})"
