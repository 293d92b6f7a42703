"""One bus's stats."""

import functools
import os
from collections import Counter
from typing import TYPE_CHECKING, Any, Protocol

from asyncmon._events.event import Event
from asyncmon._events.matching import SPAN_EVENT, STEP_EVENT, Patterns
from asyncmon._events.router import Router
from asyncmon._metrics.family import Family, MakeStat
from asyncmon._metrics.options import Length, Options
from asyncmon._metrics.summary import wrap
from asyncmon._metrics.summary_data import repeated
from asyncmon._metrics.totals import OVERFLOW_NAME, Key, Series, Total, Totals
from asyncmon._metrics.window import Window, gate, ticker
from asyncmon._runtime import clock
from asyncmon._runtime.checks import brief
from asyncmon._runtime.complaints import complain
from asyncmon._runtime.lifecycle import Roster, at_fork

if TYPE_CHECKING:
    from asyncmon._metrics.stat import Stat
    from asyncmon._metrics.timer import Timer

MAX_NAMES = 20_000

registries: Roster["Registry"] = Roster()


class Registry:
    def __init__(self) -> None:
        self.router = Router(self.close_windows)
        self.stats: Roster[Stat] = Roster()
        self.stepped: Roster[Window] = Roster()
        self.families: dict[str, Family] = {}  # of the stats that are found by name
        self.unlabelled: dict[str, Stat] = {}  # a short cut to the commonest of those
        self.window_size: Length = 10 * 10**9
        self.totals = [Totals()]  # the first is `collect()`'s, and the others are taps
        self.rank: int | None = None
        self.muted = False  # windows are not logged, as their samples go to a parent process
        self.watched = False  # timers note where they run
        self.logs_spans = False
        self._watchers: set[object] = set()
        self.pid = os.getpid()
        self._token = os.urandom(16)
        self._born_ns = clock.wall_ns()
        self.router.on_change.append(self._update_watched)
        registries.add(self)

    def family(self, name: str, make: MakeStat) -> Family:
        if (family := self.families.get(name)) is not None:
            return family
        if len(self.families) >= MAX_NAMES:
            if (family := self.families.get(OVERFLOW_NAME)) is not None:
                return family
            complain(
                f"there are {MAX_NAMES} stat names, so {brief(name)} and later ones are recorded "
                f"as {OVERFLOW_NAME!r}; keep ids and other unbounded values out of names",
            )
            name = OVERFLOW_NAME
        return self.families.setdefault(name, Family(self, name, Options(), make))

    def set_window_size(self, length: Length) -> None:
        if length != self.window_size:
            self.window_size = length
            for family in list(self.families.values()):
                if family.options.window_size is None:
                    family.rearm()

    def end_step(self, step: int, patterns: Patterns | None) -> None:
        if patterns is None:
            self.router.step = step
        if self.stepped or self.router.routes[STEP_EVENT]:
            gate.run(self._end_step, step, patterns)

    def _end_step(self, step: int, patterns: Patterns | None) -> None:
        now = clock.now_ns()
        for window in self.stepped:
            if patterns is None or patterns.matches(window._key[0]):
                window._quota = window._options.max_samples
                window._close(now, True, step)
        router = self.router
        if router.hears(STEP_EVENT):
            match = None if patterns is None else patterns.globs
            event = router.own_event(STEP_EVENT, {"step": step, "match": match})
            gate.afterwards(self._after_windows, event)

    def _after_windows(self, event: Event) -> None:
        if self.router.reader.is_behind():
            self.router.reader.post(functools.partial(self.router.publish, event))
        else:
            self.router.publish(event)

    def close_windows(self, by_caller: bool = True) -> None:
        for stat in self.stats:
            if stat._buffer or stat._sealed:
                gate.run(stat._close_now, by_caller)

    def open_tap(self) -> Totals:
        """Start gathering all that is recorded from now on, whatever the windows do."""
        self.seal()
        tap = Totals()
        gate.run(self.totals.append, tap)
        return tap

    def close_tap(self, tap: Totals) -> None:
        self.seal()
        gate.run(lambda: setattr(self, "totals", [x for x in self.totals if x is not tap]))

    def read_tap(self, tap: Totals, *, clear: bool = False) -> dict[Key, Total]:
        """A copy of what the tap has, open windows included. `Total.series` summarises one."""

        def look() -> dict[Key, Total]:
            found = {key: total.copy() for key, total in tap.copy().items()}
            if clear:
                tap.clear()
            return found

        self.seal()
        return gate.read(look)

    def seal(self) -> None:
        """Bring the totals up to date."""
        for stat in self.stats:
            if stat._buffer:
                gate.run(stat._seal)

    def collect(self) -> list[Series]:
        cumulative = self.totals[0]
        for stat in self.stats:
            if stat._key not in cumulative:
                gate.run(cumulative.entry, stat._key, stat._options)
        flying = Counter(timer._stat._key for timer in self.in_flight())
        found = [total.series(key, flying[key]) for key, total in self.read_tap(cumulative).items()]
        for (name, handler), tally in self.router.losses.counts.copy().items():
            if count := tally.value:
                found.append(
                    Series(name, {"handler": handler}, wrap(repeated(1.0, count)), self._born_ns)
                )
        return found

    def in_flight(self) -> list["Timer"]:
        return [timer for stat in self.stats if stat._flights for timer in stat._flights.copy()]

    def watch(self, watcher: object) -> None:
        """Have timers note their thread, task and context, until `unwatch`."""
        self._watchers.add(watcher)
        self._update_watched()

    def unwatch(self, watcher: object) -> None:
        self._watchers.discard(watcher)
        self._update_watched()

    def _update_watched(self) -> None:
        self.logs_spans = self.router.hears(SPAN_EVENT)
        self.watched = bool(self._watchers) or self.logs_spans

    def forget_samples(self) -> None:
        """Drop every sample, closed or not, and log none of them."""
        self.stepped = Roster()
        for stat in self.stats:
            gate.run(stat._reset)
        gate.run(self.totals[0].clear)

    def __reduce__(self) -> tuple[Any, ...]:
        return _find_registry, (self._token,)


default = Registry()


def _find_registry(token: bytes) -> Registry:
    """The same bus in this process or a fork of it, and the default bus in any other."""
    return next((each for each in registries if each._token == token), default)


class HasRegistry(Protocol):
    """A `Bus`, which this layer cannot name."""

    _registry: Registry


def registry_of(bus: HasRegistry | None) -> Registry:
    registry = default if bus is None else getattr(bus, "_registry", None)
    if not isinstance(registry, Registry) or isinstance(bus, Window):
        raise TypeError(f"bus must be a Bus, or None for the default one, not {brief(bus)}")
    return registry


def _follow_clock(jump: int) -> None:
    ticker.clock_changed()
    for registry in registries:
        for timer in registry.in_flight():
            timer._start += jump
        for stat in registry.stats:
            gate.run(stat._rearm, jump)


def _after_fork() -> None:
    gate.reset()
    ticker.reset()
    for registry in registries:
        del registry.totals[1:]
        registry.pid = os.getpid()
        registry._watchers.clear()
        registry._update_watched()
        registry.forget_samples()
        for timer in registry.in_flight():
            timer._cancel()


clock.on_jump.append(_follow_clock)
at_fork(after_in_child=_after_fork)
