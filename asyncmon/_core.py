"""What the layers above may ask of a bus, beyond its public methods. Get it from `core_of(bus)`.

Behind it lie the router, the windows, the cells' lock and each thread's backlog. No feature needs
to know their rules, and `lint-imports` keeps features from importing them.
"""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable
from contextvars import Context
from typing import Any

from asyncmon._events import draining, handle
from asyncmon._events.delivery.accounting import DeliveryCounts
from asyncmon._events.delivery.target import Target
from asyncmon._events.event import Event
from asyncmon._events.matching import Patterns
from asyncmon._events.router import Router, routers
from asyncmon._events.secrets import KeyTest
from asyncmon._metrics import collecting
from asyncmon._metrics.checkpoint import Checkpoint
from asyncmon._metrics.increments import Increments
from asyncmon._metrics.instruments.gauge import Gauge
from asyncmon._metrics.instruments.handle import handle_of
from asyncmon._metrics.polling import poll_now
from asyncmon._metrics.registry import Registry, find_registry, registries
from asyncmon._metrics.series.cell import Cell
from asyncmon._metrics.series.family import Family
from asyncmon._metrics.series.info import Key, Length, SeriesInfo
from asyncmon._metrics.series.labels import LabelKey, Labels
from asyncmon._metrics.series.totals import Series
from asyncmon._metrics.timers.blocks import Detail, Owner
from asyncmon._metrics.timers.flights import Flight
from asyncmon._metrics.timers.timed_series import TimedSeries
from asyncmon._runtime import scheduler
from asyncmon._runtime.backlog import local
from asyncmon._runtime.clock import Deadline


class Core:
    """A view of one bus, equal to every other view of it. Each method is safe on any thread."""

    __slots__ = ("_registry", "_router", "_windows", "born_ns", "number", "steps", "token")

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._router = registry.router
        self._windows = registry.windows
        self.steps = registry.router.steps
        self.token = registry.token
        """It names the bus, also in a forked child."""
        self.born_ns = registry.born_ns
        self.number = registry.number
        """Of the buses that this process has made, from 0."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Core) and other._registry is self._registry

    def __hash__(self) -> int:
        return hash(self._registry)

    def __reduce__(self) -> tuple[Any, ...]:
        return Core, (self._registry,)

    @property
    def weak_key(self) -> object:
        """For a `WeakKeyDictionary`. It lasts as long as the bus or any handle of its series."""
        return self._registry

    def weak_ref(self) -> Callable[[], "Core | None"]:
        """A function that gives this core for as long as `weak_key` lasts, and then None."""
        reference = weakref.ref(self._registry)

        def core() -> Core | None:
            registry = reference()
            return None if registry is None else Core(registry)

        return core

    # Logging the library's own events

    def hears(self, name: str) -> bool:
        return self._router.hears(name)

    def own_event(self, name: str, data: dict[str, Any], origin: Context | None = None) -> Event:
        """An event of this moment and step. `data` is plain, and what it quotes gets masked."""
        return self._router.own_event(name, data, origin)

    def publish(self, event: Event) -> None:
        """Log it as it is. Inline handlers run on this thread."""
        self._router.publish(event)

    def publish_later(self, events: list[Event]) -> None:
        """`publish` on a background thread, for a caller that must not wait for handlers."""
        if events:
            job = functools.partial(self.publish_all, events)
            self._router.post(self._router.dispatcher, job, len(events))

    def publish_in_turn(self, make_event: Callable[[], Event]) -> None:
        """From under a `DeferringLock`: make and log it outside the lock, behind earlier ones."""

        def publish() -> None:
            self._router.publish(make_event())

        dispatcher = self._router.dispatcher
        if scheduler.is_current_thread() or dispatcher.is_behind():
            self._router.post(dispatcher, publish)
        else:
            local.backlog.call_later(publish)

    def publish_last(self, event: Event) -> None:
        """`publish_later`, behind the open windows and the losses so far."""
        self.close_windows(in_background=True)
        self._router.device_reader.wait(1)
        self._router.dispatcher.post(self._router.losses.announce)
        self.publish_later([event])

    def count_loss(self, name: str, owner: str, count: int) -> None:
        """`name` is one of `LOSS_EVENTS`."""
        self._router.losses.add(name, owner, count)

    # Secrets

    @property
    def is_secret(self) -> KeyTest | None:
        """The test for the keys that `configure(redact=...)` names."""
        return self._router.is_secret

    @property
    def redacted(self) -> list[str]:
        """Their globs."""
        return self._router.redacted

    def masked(self, data: dict[str, Any], origin: Context | None = None) -> dict[str, Any]:
        """The plain data of one of the library's own reports, with no secret in what it quotes."""
        return self._router.masked(data, origin)

    # Series

    def declare(self, info: SeriesInfo) -> Family:
        """The series of this name, with what `info` declares. `ValueError` on a conflict."""
        return self._registry.family(info)

    def has_stat(self, name: str) -> bool:
        return name in self._registry.families

    def sample_count(self, name: str) -> int:
        """How many that stat has had, with any labels. It waits for no device."""
        family = self._registry.families.get(name)
        return 0 if family is None else collecting.count_in(list(family.cells.values()))

    def gauge(self, family: Family, labels: LabelKey) -> Gauge:
        return handle_of(Gauge, self._registry, family, labels)

    def timer_series(self, name: str, labels: Labels | None) -> TimedSeries:
        return self._registry.timer_series(name, labels)

    # Windows and steps

    @property
    def rank(self) -> int | None:
        """The rank that its windows are logged with."""
        return self._windows.publisher.rank

    @rank.setter
    def rank(self, rank: int | None) -> None:
        self._windows.publisher.rank = rank

    def window_of(self, info: SeriesInfo | None = None) -> Length:
        """The length of this series' windows, or else the default."""
        return self._windows.default_length if info is None else self._windows.length_of(info)

    def set_default_window(self, length: Length) -> None:
        self._windows.set_default_length(length)

    def close_windows(self, *, in_background: bool = False) -> None:
        """Log all windows that are open."""
        self._router.close_windows(in_background)

    def wait_for_closed_windows(self) -> None:
        """Those that other threads have yet to hand on. On a loop, `close_windows` hardly does."""
        self._windows.publisher.wait_for_other_threads(may_block_loop=True)

    def close_window_of(self, cell: Cell) -> None:
        self._windows.close_now(cell)

    def on_next_sample(self, action: Callable[[], object] | None) -> None:
        """Call it once, on the thread that records, when a window next opens. None withdraws it."""
        self._windows.on_next_sample = action

    def begin_start_up(self) -> None:
        """A run begins now, so the blocks that were timed so far do not end its start-up."""
        self._windows.begin_start_up()

    def start_up_from(self, start_ns: int) -> float | None:
        """The seconds until a training's first timed block began. None if there is no training."""
        return self._windows.start_up.seconds_from(start_ns)

    def begin_steps(self) -> None:
        """The first step begins now, so that its windows and rates leave out what came before."""
        self._windows.begin_steps()

    def end_step(self, step: int) -> None:
        """`step()`, on the program's behalf. It does nothing once the program numbers its own."""
        if not self.steps.is_programs:
            self._windows.end_step(step, None)

    def flush(self, deadline: Deadline) -> bool:
        return draining.flush(self._router, deadline)

    # Timed blocks

    def watch_blocks(self, watcher: object, *details: Detail) -> None:
        """Have timers note these details, until `unwatch_blocks`."""
        self._registry.blocks.watch(watcher, *details)

    def unwatch_blocks(self, watcher: object) -> None:
        self._registry.blocks.unwatch(watcher)

    def nests_timers(self) -> bool:
        return self._registry.blocks.are_nested()

    def owner_of_blocks(self, context: Context) -> Owner | None:
        """Of the block that a task's context is in."""
        return self._registry.blocks.owner_in(context)

    def has_timers(self) -> bool:
        """Whether any has begun while the detail "innermost" was watched."""
        return self._registry.blocks.has_linked

    def innermost_timer(self, context: Context | None, thread_id: int = 0) -> str | None:
        """That of a task's context or, with None, of a thread. It needs the detail "innermost"."""
        return self._registry.blocks.innermost(context, thread_id)

    def on_block_error(self, listener: Callable[[str, BaseException], object] | None) -> None:
        """While blocks are watched, call it with the name of each that an exception ends."""
        self._registry.blocks.on_error = listener

    def in_flight(self) -> list[Flight]:
        """This process's, oldest first."""
        return sorted(self._registry.in_flight(), key=lambda flight: flight.start)

    # Reading totals

    def collect_for_export(self) -> list[Series]:
        """`collect()`, less the missing frames that may yet come, so that no count ever falls."""
        return collecting.collect(self._registry, never_falls=True)

    def tap(self) -> collecting.Tap:
        """Gather all that is recorded from now on."""
        return collecting.Tap(self._registry)

    def increments(self) -> Increments:
        """All that is recorded, from the start, with each sample in one `take()`."""
        return Increments(self._registry)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self._registry)

    # Receivers that are no registered handler

    @property
    def targets(self) -> tuple[Target, ...]:
        return self._router.routes.targets

    def new_counts(self, owner: str) -> DeliveryCounts:
        """For a new target. Its drops and failures count as this bus's losses."""
        return DeliveryCounts(owner, self._router.losses)

    def add_target(self, target: Target) -> None:
        self._router.add(target)

    def remove_target(self, target: Target) -> None:
        self._router.remove(target)

    # For `remote`: sending samples to another process, and taking in another's

    @property
    def is_muted(self) -> bool:
        """Whether its windows are not logged, as their samples go to a parent process."""
        return self._windows.publisher.muted

    @is_muted.setter
    def is_muted(self, is_muted: bool) -> None:
        self._windows.publisher.muted = is_muted

    def poll_gauges(self, patterns: Patterns | None = None) -> None:
        """Call the functions of the polled gauges that match, or of all."""
        polls = self._registry.polls.copy()
        poll_now(
            poll for (name, _), poll in polls.items() if not patterns or patterns.matches(name)
        )

    def gauge_values(self) -> list[tuple[SeriesInfo, float]]:
        return collecting.gauge_values(self._registry)

    def count_in_flight(self) -> Counter[Key]:
        """With the blocks of other processes."""
        return self._registry.count_in_flight()

    def settled_series(self) -> list[SeriesInfo]:
        """Less those that timed blocks begin in, only to get their real labels later."""
        timed = self._registry.timed_series()
        unsure = {series.cell for series in timed if series.has_moved or series.running}
        return [cell.info for cell in self._windows.cells if cell not in unsure]

    def cell_like(self, info: SeriesInfo) -> Cell:
        """For another process's series. Raises `ValueError` if its name has another kind here."""
        return self._registry.family_like(info).cell(info.labels)

    def note_remote_blocks(self, source: Hashable, counts: dict[Key, int] | None) -> None:
        """The blocks that another process has in flight. None withdraws them."""
        if counts is None:
            self._registry.remote_in_flight.pop(source, None)
        else:
            self._registry.remote_in_flight[source] = counts

    def note_awaited_frames(self, change: int) -> None:
        """`collect()` counts them as dropped for as long as they are missing."""
        self._registry.frames_awaited += change

    def on_last_windows(self, listener: Callable[[Target | None], None]) -> None:
        """Call it whenever the open windows are closed, with the one target they close for."""

        def tell(in_background: bool, heard_by: Target | None) -> int:
            listener(heard_by)
            return 0

        self._router.on_end.append(tell)

    def log_with_last_windows(self, take: Callable[[], list[Event]]) -> None:
        """Whenever the open windows are closed, log the events that `take` has held back."""
        find_core = self.weak_ref()

        def log(in_background: bool, heard_by: Target | None) -> int:
            events = take()
            if (core := find_core()) is not None:
                (core.publish_later if in_background else core.publish_all)(events)
            return len(events)

        self._router.on_end.append(log)

    def publish_all(self, events: list[Event]) -> None:
        for event in events:
            self._router.publish(event)


def all_cores() -> list[Core]:
    return [Core(registry) for registry in registries]


def core_with_token(token: bytes) -> Core | None:
    """None if that bus is gone."""
    registry = find_registry(token)
    return None if registry is None else Core(registry)


def all_targets() -> list[Target]:
    """Of every bus, also of one that was dropped with its handlers still registered."""
    return [target for router in routers for target in router.routes.targets]


def unregister(target: Target) -> None:
    """Drain it and end it, as leaving its handle does."""
    for router in _routers_of(target):
        handle.unregister(router, target)


def set_patterns(target: Target, patterns: Patterns) -> None:
    target.patterns = patterns
    for router in _routers_of(target):
        router.routes.known.clear()


def _routers_of(target: Target) -> list[Router]:
    return [router for router in routers if target in router.routes.targets]
