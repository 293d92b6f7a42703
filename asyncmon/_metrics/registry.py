"""One bus's series, found by name."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from asyncmon._events.names import SPAN_EVENT
from asyncmon._events.router import Router
from asyncmon._metrics.polling import Poll
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.family import Family, FamilyAddress
from asyncmon._metrics.series.info import Key, SeriesInfo, check_kinds
from asyncmon._metrics.series.labels import LabelKey, Labels, label_key
from asyncmon._metrics.series.totals import MAX_SERIES, overflow_name
from asyncmon._metrics.series.windows import Windows
from asyncmon._metrics.timers.blocks import Blocks
from asyncmon._metrics.timers.flights import Flight, flights_of, follow_clock
from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._runtime import clock
from asyncmon._runtime.atomic import OrderedWeakSet
from asyncmon._runtime.checks import brief, check_name
from asyncmon._runtime.finalizers import Finalizer
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.warn import warn_once
from asyncmon._summary.aggregation import Kind

if TYPE_CHECKING:
    from asyncmon._bus import Bus

T = TypeVar("T")

MAX_NAMES = 20_000
BAD_KEY = (AttributeError, TypeError)  # from arguments that need checking or converting
_STABLE_TYPES = frozenset({str, int, bool})  # equal values of one of these have equal text

registries: OrderedWeakSet["Registry"] = OrderedWeakSet()
_numbers = itertools.count()


class Registry:
    """Finds or makes a series by its name and labels, and holds the parts of a bus together.

    It is in no reference cycle until a handle is asked for, so a dropped bus goes at once.
    """

    def __init__(self) -> None:
        router = Router()
        blocks = Blocks()
        self.router = router
        self.windows = Windows(router)
        self.blocks = blocks
        self.token = os.urandom(16)  # names the bus in pickles and in other processes
        self.number = next(_numbers)
        self.born_ns = clock.wall_ns()
        self.families: dict[str, Family] = {}
        self.kinds: dict[str, Kind] = {}  # also of `Stat` objects, whose totals outlive them
        self.polls: dict[Key, Poll] = {}
        self.remote_in_flight: dict[Hashable, dict[Key, int]] = {}  # by the process that told
        self.frames_awaited = 0  # of actors: later ones have come, and these still may
        # Short cuts, which `look_up` reads.
        self.known_cells: dict[Hashable, Cell] = {}
        self.known_timers: dict[Hashable, TimedSeries] = {}
        self.known_counters: dict[Hashable, Any] = {}
        self.known_gauges: dict[Hashable, Any] = {}
        self._handles: dict[tuple[type, Cell], Any] = {}
        self._own_families: OrderedWeakSet[Family] = OrderedWeakSet()
        self._timed: OrderedWeakSet[TimedSeries] = OrderedWeakSet()
        router.on_change.append(lambda: _follow_span_handlers(router, blocks))
        Finalizer(self, router.release_threads)
        registries.add(self)

    def family(self, wanted: SeriesInfo) -> Family:
        """The family that is found by this name, with what `wanted` declares."""
        if wanted.name not in self.families and len(self.families) >= MAX_NAMES:
            overflow = overflow_name(wanted.kind)
            warn_once(
                (Registry, self.token),
                f"there are {MAX_NAMES} stat names, so {brief(wanted.name)} and later ones are "
                f"recorded as {overflow!r}; keep ids and other unbounded values out of names",
            )
            wanted = SeriesInfo(overflow, kind=wanted.kind)
        family = self.families.get(wanted.name)
        if family is None:
            family = self.families.setdefault(wanted.name, self._new_family(wanted, is_named=True))
        family.declare(wanted)
        return family

    def own_family(self, info: SeriesInfo) -> Family:
        """A family for one `Stat` object."""
        family = self._new_family(info, is_named=False)
        self._own_families.add(family)
        return family

    def family_like(self, info: SeriesInfo) -> Family:
        """For another process's series: the family of that name, or else a `Stat` object's.

        Where options conflict, those of this process hold. Where kinds do, it raises `ValueError`.
        """
        family = self.families.get(info.name)
        if family is None and info.name in self.kinds:
            namesakes = [own for own in self._own_families if own.info.name == info.name]
            # One that has these labels, if any has.
            family = max(namesakes, key=lambda own: info.labels in own.cells, default=None)
        if family is None:
            return self.family(replace(info, max_samples=None))
        check_kinds(info.name, family.info.kind, info.kind)
        with contextlib.suppress(ValueError):
            family.declare(info)
        return family

    def cell(self, name: str, labels: Labels | None, scalar: bool = False) -> Cell:
        """Where `record` puts its samples."""
        if (cell := look_up(self.known_cells, name, labels)) is not None:
            return cell
        key = label_key(labels)
        cell = self.family(SeriesInfo(check_name(name), scalar=scalar)).cell(key)
        return self.remember(self.known_cells, name, labels, cell, cell)

    def timer_series(self, name: str, labels: Labels | None) -> TimedSeries:
        if (series := look_up(self.known_timers, name, labels)) is not None:
            return series
        key = label_key(labels)
        family = self.family(SeriesInfo(check_name(name), kind="timer"))
        series = self.timed(family, key)
        return self.remember(self.known_timers, name, labels, series.cell, series)

    def timed(self, family: Family, labels: LabelKey) -> TimedSeries:
        """What this series' timers share. There is one for each series that is found by name."""

        def make() -> TimedSeries:
            series = TimedSeries(family, labels, self.blocks, self.router)
            self._timed.add(series)
            return series

        if not family.is_named:
            return make()
        return self.handle(TimedSeries, family.cell(labels), make)

    def handle(self, kind: type[T], cell: Cell, make: Callable[[], T]) -> T:
        """The one object of this type for a cell that is found by name."""
        key = (kind, cell)
        found: T = self._handles.get(key) or self._handles.setdefault(key, make())
        return found

    def remember(self, known: dict[Hashable, T], name: str, labels: Any, cell: Cell, found: T) -> T:
        """Note a short cut, unless the series overflowed, as those would have no end."""
        if cell.info.name != name:
            return found
        if labels is None:
            known[name] = found
            return found
        types = set(map(type, labels.values()))
        if (
            types <= _STABLE_TYPES
            and cell.info.labels == label_key(labels)
            and len(known) < 2 * MAX_SERIES
        ):
            key = (name, *labels.items()) if types <= {str} else _typed_key(name, labels)
            known[key] = found
        return found

    def forget_dropped_series(self) -> None:
        """After series were taken out of `families`: find none of them by a short cut or handle."""
        kept: set[Cell] = set()
        for family in list(self.families.values()):
            kept.update(family.cells.values())
        self._handles = {
            (kind, cell): handle for (kind, cell), handle in self._handles.items() if cell in kept
        }
        self.known_cells.clear()
        self.known_timers.clear()
        self.known_counters.clear()
        self.known_gauges.clear()

    def timed_series(self) -> list[TimedSeries]:
        return list(self._timed)

    def in_flight(self) -> list[Flight]:
        flights: list[Flight] = []
        for series in self._timed:
            if series.running:
                flights += flights_of(series)
        return flights

    def count_in_flight(self) -> Counter[Key]:
        """By each block's labels as they are now, with those of other processes."""
        counts = Counter((flight.name, flight.labels) for flight in self.in_flight())
        for theirs in list(self.remote_in_flight.values()):
            counts.update(theirs)
        return counts

    def _new_family(self, info: SeriesInfo, is_named: bool) -> Family:
        check_kinds(info.name, self.kinds.get(info.name, info.kind), info.kind)
        if len(self.kinds) < MAX_SERIES:
            self.kinds.setdefault(info.name, info.kind)
        if info.kind == "timer":  # becoming one checks its unit, and fills that in
            info = replace(info, kind="samples").declaring(info)
        return Family(info, self.windows, self.token, is_named, _restore)

    def __reduce__(self) -> tuple[Any, ...]:
        return registry_with, (self.token,)


def _typed_key(name: str, labels: Any) -> Hashable:
    """With the values' types, since 1, 1.0 and True are equal but are different labels."""
    return (name, *labels.items(), *map(type, labels.values()))


def look_up(known: dict[Hashable, T], name: str, labels: Labels | None) -> T | None:
    """What `Registry.remember` has noted for these arguments, which need not be valid."""
    try:
        if labels is None:
            return known.get(name)
        return known.get((name, *labels.items())) or known.get(_typed_key(name, labels))
    except BAD_KEY:
        return None


def _follow_span_handlers(router: Router, blocks: Blocks) -> None:
    if router.hears(SPAN_EVENT):
        blocks.watch(SPAN_EVENT, "place", "nesting", "spans")
    else:
        blocks.unwatch(SPAN_EVENT)


default = Registry()


def find_registry(token: bytes) -> Registry | None:
    for registry in registries:
        if registry.token == token:
            return registry
    return None


def registry_with(token: bytes) -> Registry:
    """The same bus in this process or a fork of it, and the default bus in any other."""
    return find_registry(token) or default


def family_at(address: FamilyAddress) -> tuple[Registry, Family]:
    registry = registry_with(address.bus_token)
    if address.is_named:
        return registry, registry.family(address.info)
    return registry, registry.own_family(address.info)


def _restore(address: FamilyAddress, labels: LabelKey, kind: type) -> Cell | TimedSeries:
    registry, family = family_at(address)
    if kind is TimedSeries:
        return registry.timed(family, labels)
    return family.cell(labels)


def registry_of(bus: "Bus | None") -> Registry:
    if bus is None:
        return default
    registry = getattr(bus, "_registry", None)
    if not isinstance(registry, Registry) or not hasattr(bus, "emit"):  # a `Stat` has one too
        raise TypeError(f"bus must be a Bus, or None for the default one, not {brief(bus)}")
    return registry


def _follow_clock(jump: int) -> None:
    for registry in registries:
        for series in registry.timed_series():
            follow_clock(series, jump)


def _reset_in_child() -> None:
    for registry in registries:
        registry.remote_in_flight.clear()
        registry.frames_awaited = 0
        registry.blocks.unwatch_all()
        _follow_span_handlers(registry.router, registry.blocks)
        for flight in registry.in_flight():
            flight.timer.cancel()


clock.on_jump.append(_follow_clock)
after_fork(Layer.METRICS, _reset_in_child)
