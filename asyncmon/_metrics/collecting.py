"""Reading a bus's totals: all of them for `collect()`, or those since a tap was opened."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from asyncmon._events.names import DROPPED_EVENT
from asyncmon._metrics.polling import poll_now
from asyncmon._metrics.registry import Registry
from asyncmon._metrics.series.cell import Cell, lock
from asyncmon._metrics.series.gauge_cell import GaugeCell, number_of
from asyncmon._metrics.series.info import Key, SeriesInfo
from asyncmon._metrics.series.samples import Aggregate, Part, count_of, summarise
from asyncmon._metrics.series.totals import CUMULATIVE, Series, Total
from asyncmon._summary.summary import EMPTY, repeated

T = TypeVar("T")
R = TypeVar("R")

LOST_FRAMES = DROPPED_EVENT, "remote.absorb"  # the name and the handler that count them

_CHUNK = 2048


class Tap:
    """Gathers all that is recorded from now on, whatever the windows do, in bounded memory."""

    def __init__(self, registry: Registry) -> None:
        self._windows = registry.windows
        self._final: list[tuple[SeriesInfo, Aggregate]] | None = None  # what it had when it closed
        self._windows.seal()
        _read_each(Total.settle, self._totals())
        lock.run(self._windows.totals.taps.append, self)

    def read(self, *, clear: bool = False) -> list[tuple[SeriesInfo, Aggregate]]:
        """Each series that has samples, open windows included. `clear` starts over."""
        if (final := self._final) is not None:
            if clear:
                self._final = []
            return final
        self._windows.seal()
        totals = self._totals()
        gathered = Total.take if clear else Total.parts
        found = _read_each(lambda total: gathered(total, self), totals)
        pairs = zip(totals, found, strict=True)
        return [(total.info, summarise(parts)) for total, parts in pairs if parts]

    def close(self) -> None:
        """Gather no more. It can still be read."""
        self._final = self.read(clear=True)
        lock.run(self._windows.totals.close_tap, self)

    def _totals(self) -> list[Total]:
        return list(self._windows.totals.by_key.values())


def gauge_values(registry: Registry) -> list[tuple[SeriesInfo, float]]:
    """Each gauge that has a value, with that value. It calls no polled function."""
    cells = [cell for cell in registry.windows.cells if isinstance(cell, GaugeCell)]
    values = map(number_of, _read_each(GaugeCell.value, cells))
    pairs = zip(cells, values, strict=True)
    return [(cell.info, value) for cell, value in pairs if value is not None]


def cumulative(cells: list[Cell]) -> Aggregate:
    """All that these cells' series have recorded."""
    parts: list[Part] = []
    for of_cell in _read_each(Cell.all_parts, cells):
        parts += of_cell
    return summarise(parts)


def count_in(cells: list[Cell]) -> int:
    """`cumulative`'s count, with what is on a device unread. A gauge has none."""
    of_samples = [cell for cell in cells if not isinstance(cell, GaugeCell)]
    return sum(map(count_of, _read_each(Cell.all_parts, of_samples)))


def collect(registry: Registry, *, never_falls: bool = False) -> list[Series]:
    """Every series' totals, and then the losses.

    `never_falls` leaves out the missing frames that may yet come, as an exporter must.
    """
    windows = registry.windows
    poll_now(list(registry.polls.values()))
    windows.seal()
    _read_each(Cell.total, list(windows.cells))  # a series shows before its first sample
    flying = registry.count_in_flight()
    levels = {info.key: value for info, value in gauge_values(registry)}
    hidden = _left_by_labels(registry, flying)
    totals = list(windows.totals.by_key.values())
    recorded = _read_each(lambda total: total.parts(CUMULATIVE), totals)
    found = []
    for total, parts in zip(totals, recorded, strict=True):
        info = total.info
        in_flight = flying.pop(info.key, 0)
        if info.kind == "gauge":
            is_shown = info.key in levels
        else:
            is_shown = bool(parts) or info.key not in hidden
        if is_shown:
            found.append(series_of(info, summarise(parts), total.start_ns, in_flight, levels))
    for (name, labels), count in flying.items():  # their labels are set, and none has ended yet
        family = registry.families.get(name)
        unit = family.info.unit if family else "s"
        info = SeriesInfo(name, labels, "timer", unit)
        found.append(series_of(info, Aggregate(EMPTY), registry.born_ns, count, levels))
    return found + _loss_series(registry, never_falls)


def _loss_series(registry: Registry, never_falls: bool) -> list[Series]:
    counts = registry.router.losses.counts.copy()
    losses = Counter({key: lost.value for key, lost in counts.items()})
    if not never_falls:
        losses[LOST_FRAMES] += registry.frames_awaited
    return [
        Series(name, {"handler": handler}, repeated(1.0, count), registry.born_ns)
        for (name, handler), count in losses.items()
        if count > 0
    ]


def _left_by_labels(registry: Registry, flying: dict[Key, int]) -> set[Key]:
    """The series that blocks begin in, only to get their real labels later."""
    timed = registry.timed_series()
    begun_in = {series.cell.info.key for series in timed if series.has_moved or series.running}
    return begun_in - flying.keys()


def series_of(
    info: SeriesInfo, aggregate: Aggregate, start_ns: int, in_flight: int, levels: dict[Key, float]
) -> Series:
    summary = aggregate.summary
    return Series(
        info.name,
        dict(info.labels),
        summary,
        start_ns,
        info.unit,
        timed=info.kind == "timer",
        in_flight=in_flight,
        kind=info.kind,
        value=summary.sum if info.kind == "counter" else levels.get(info.key),
        errors=dict(aggregate.errors or {}),
        aggregations=info.aggregations,
    )


def _read_each(look: Callable[[T], R], items: list[T]) -> list[R]:
    """`look` at each under the lock, which others can take in between.

    `lock.run_in_chunks` would not do, as it may leave a chunk for the lock's holder to run later.
    """
    found: list[R] = []
    for start in range(0, len(items), _CHUNK):
        chunk = items[start : start + _CHUNK]
        found += lock.read(lambda: list(map(look, chunk)))  # noqa: B023 (it is called at once)
    return found
