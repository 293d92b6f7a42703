"""One bus's series, found by name."""

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec.structs import replace

from asyncmon._events.names import SPAN_EVENT
from asyncmon._events.router import Router
from asyncmon._metrics.polling import Poll
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.family import Address, Family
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


class Registry:
    """It is in no reference cycle until a handle is asked for, so a dropped bus goes at once."""

    def __init__(self) -> None:
        self.router = router = Router()
        self.windows = Windows(router)
        self.blocks = blocks = Blocks()
        self.token = os.urandom(16)
        self.born_ns = clock.wall_ns()
        self.families: dict[str, Family] = {}
        self.polls: dict[Key, Poll] = {}
        self.remote_in_flight: dict[Hashable, dict[Key, int]] = {}  # by the process that told
        self.frames_awaited = 0  # of actors: later ones have come, and these still may
        # Short cuts, which `look_up` reads.
        self.known_cells: dict[Hashable, Cell] = {}
        self.known_timers: dict[Hashable, TimedSeries] = {}
        self.known_counters: dict[Hashable, Any] = {}
        self.known_gauges: dict[Hashable, Any] = {}
        self._handles: dict[tuple[type, Cell], Any] = {}
        self._kinds: dict[str, Kind] = {}  # also of `Stat` objects, whose totals outlive them
        self._own_families: OrderedWeakSet[Family] = OrderedWeakSet()
        self._timed: OrderedWeakSet[TimedSeries] = OrderedWeakSet()
        router.on_change.append(lambda: _follow_span_handlers(router, blocks))
        weakref.finalize(self, router.release_threads).atexit = False
        registries.add(self)

    def family(self, wanted: SeriesInfo) -> Family:
        """The family that is found by this name, with what `wanted` declares."""
        name = wanted.name
        if name not in self.families and len(self.families) >= MAX_NAMES:
            warn_once(
                (Registry, self.token),
                f"there are {MAX_NAMES} stat names, so {brief(name)} and later ones are recorded "
                f"as {overflow_name(wanted.kind)!r}; keep ids and other unbounded values out of "
                "names",
            )
            wanted = SeriesInfo(name := overflow_name(wanted.kind), kind=wanted.kind)
        if (family := self.families.get(name)) is None:
            family = self.families.setdefault(name, self._new_family(wanted, is_named=True))
        family.declare(wanted)
        return family

    def own_family(self, info: SeriesInfo) -> Family:
        """A family for one `Stat` object."""
        self._own_families.add(family := self._new_family(info, is_named=False))
        return family

    def family_like(self, info: SeriesInfo) -> Family:
        """For another process's series: the family of that name, or else a `Stat` object's.

        Where options conflict, those of this process hold. Where kinds do, it raises `ValueError`.
        """
        family = self.families.get(info.name)
        if family is None and info.name in self._kinds:
            kin = [each for each in self._own_families if each.info.name == info.name]
            family = max(kin, key=lambda each: info.labels in each.cells, default=None)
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
        series = self.timed(self.family(SeriesInfo(check_name(name), kind="timer")), key)
        return self.remember(self.known_timers, name, labels, series.cell, series)

    def timed(self, family: Family, labels: LabelKey) -> TimedSeries:
        def make() -> TimedSeries:
            self._timed.add(series := TimedSeries(family, labels, self.blocks, self.router))
            return series

        return self.handle(TimedSeries, family.cell(labels), make) if family.is_named else make()

    def handle(self, kind: type[T], cell: Cell, make: Callable[[], T]) -> T:
        """The one object of this type for a cell that is found by name."""
        found: T = self._handles.get((kind, cell)) or self._handles.setdefault((kind, cell), make())
        return found

    def remember(self, known: dict[Hashable, T], name: str, labels: Any, cell: Cell, found: T) -> T:
        """Note a short cut, unless the series overflowed, as those would have no end."""
        if cell.info.name != name:
            return found
        if labels is None:
            known[name] = found
        elif (
            _STABLE_TYPES.issuperset(map(type, labels.values()))
            and cell.info.labels == label_key(labels)
            and len(known) < 2 * MAX_SERIES
        ):
            is_text = set(map(type, labels.values())) <= {str}
            known[(name, *labels.items()) if is_text else _typed_key(name, labels)] = found
        return found

    def timed_series(self) -> list[TimedSeries]:
        return list(self._timed)

    def in_flight(self) -> list[Flight]:
        return [flight for series in self._timed if series.running for flight in flights_of(series)]

    def count_in_flight(self) -> Counter[Key]:
        """By each block's labels as they are now, with those of other processes."""
        counts = Counter((flight.name, flight.labels) for flight in self.in_flight())
        for theirs in list(self.remote_in_flight.values()):
            counts.update(theirs)
        return counts

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the names, their options and their series back as they are now."""
        families = {each: (each.info, set(each.cells)) for each in list(self.families.values())}
        kinds, polls, length = self._kinds.copy(), self.polls.copy(), self.windows.default_length

        def restore() -> None:
            for poll in set(self.polls.values()) - set(polls.values()):
                poll.is_active = False
            self._kinds, self.polls = kinds, polls
            self.windows.set_default_length(length)
            # A handle that is held elsewhere keeps working, on its own.
            self.families = {family.info.name: family for family in families}
            for family, (info, labels) in families.items():
                family.cells = {key: cell for key, cell in family.cells.items() if key in labels}
                family.describe(info)
            kept = {cell for family in families for cell in family.cells.values()}
            self._handles = {key: each for key, each in self._handles.items() if key[1] in kept}
            for known in (
                self.known_cells,
                self.known_timers,
                self.known_counters,
                self.known_gauges,
            ):
                known.clear()

        return restore

    def _new_family(self, info: SeriesInfo, is_named: bool) -> Family:
        check_kinds(info.name, self._kinds.get(info.name, info.kind), info.kind)
        if len(self._kinds) < MAX_SERIES:
            self._kinds.setdefault(info.name, info.kind)
        if info.kind == "timer":
            info = replace(info, kind="samples").declaring(info)
        return Family(info, self.windows, self.token, is_named, _restore)

    def __reduce__(self) -> tuple[Any, ...]:
        return registry_with, (self.token,)


def _typed_key(name: str, labels: Any) -> Hashable:
    """With the values' types, since 1, 1.0 and True are equal but are different labels."""
    return (name, *labels.items(), *map(type, labels.values()))


def look_up(known: dict[Hashable, T], name: str, labels: Labels | None) -> T | None:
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


def registry_with(token: bytes) -> Registry:
    """The same bus in this process or a fork of it, and the default bus in any other."""
    return next((each for each in registries if each.token == token), default)


def family_at(address: Address) -> tuple[Registry, Family]:
    registry = registry_with(address.bus_token)
    find = registry.family if address.is_named else registry.own_family
    return registry, find(address.info)


def _restore(address: Address, labels: LabelKey, kind: type) -> Cell | TimedSeries:
    registry, family = family_at(address)
    return registry.timed(family, labels) if kind is TimedSeries else family.cell(labels)


def registry_of(bus: "Bus | None") -> Registry:
    registry = default if bus is None else getattr(bus, "_registry", None)
    if not isinstance(registry, Registry) or not (bus is None or hasattr(bus, "emit")):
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
