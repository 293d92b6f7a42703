"""The watchdog: when it looks for stalls and for a blocked loop."""

import os
from typing import Self

from asyncmon._bus import Bus, core_of
from asyncmon._core import Core
from asyncmon._events.matching import Match, Patterns
from asyncmon._probes.alerts import lock
from asyncmon._probes.in_flight import locate
from asyncmon._probes.loop_watch import LoopWatches
from asyncmon._probes.stalls import StallWatch
from asyncmon._runtime import clock
from asyncmon._runtime.checks import Duration, check_duration
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.periodic import Periodic
from asyncmon._runtime.warn import warn_once

_SHORTEST_BEAT_NS = 100_000_000  # which keeps an idle watchdog cheap
_LONGEST_BEAT_NS = 250_000_000

StallLimit = tuple[int | None, list[str]]  # nanoseconds, and the globs of the timers

_watching: dict["Watchdog", tuple[Core, StallLimit]] = {}


def watchdog(
    stall_after: Duration | None = 60.0,
    blocked_after: Duration | None = 0.5,
    *,
    match: Match = "*",
    bus: Bus | None = None,
) -> "Watchdog":
    """Report timed blocks that run too long, and code that holds an event loop.

    Use it with `with` or `async with`. `match` chooses the timers, and None turns a report off.
    """
    return Watchdog(
        core_of(bus),
        None if stall_after is None else check_duration(stall_after, "stall_after"),
        None if blocked_after is None else check_duration(blocked_after, "blocked_after"),
        Patterns(match),
    )


def _beat_for(*limits: int | None) -> int:
    """The nanoseconds between looks: about a quarter of the lowest limit, and never above it."""
    lowest = min(filter(None, limits), default=None)
    if lowest is None:
        return _LONGEST_BEAT_NS
    beat = max(lowest // 4, _SHORTEST_BEAT_NS)
    return min(beat, _LONGEST_BEAT_NS, lowest)


class Watchdog:
    """What `watchdog()` returns.

    It looks from the scheduler's thread, or from the one that advances a manual clock.
    """

    def __init__(
        self, core: Core, stall_ns: int | None, blocked_ns: int | None, patterns: Patterns
    ) -> None:
        self._core = core
        self._blocked_ns = blocked_ns
        self._stall_limit = stall_ns, patterns.globs
        self._stalls = None if stall_ns is None else StallWatch(core, stall_ns, patterns)
        self._beat_ns = _beat_for(stall_ns, blocked_ns)
        self._loop: LoopWatches | None = None
        self._beats = Periodic(self._on_beat, self._next_beat_in, follows_clock=True)
        self._pid: int | None = None  # of the process that entered it

    def __enter__(self) -> Self:
        if self in _watching:
            raise RuntimeError("this watchdog is watching already; call watchdog() for another")
        self._pid = os.getpid()
        self._loop = self._watch_loop()
        self._core.watch_blocks(self, "place")
        locate(self._core.in_flight())
        _watching[self] = self._core, self._stall_limit
        self._beats.restart()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._pid != os.getpid():
            return
        _watching.pop(self, None)
        self._core.unwatch_blocks(self)
        self._beats.stop()
        lock.run(self._stop)
        self._pid = None

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()

    def follow_clock(self, jump: int) -> None:
        lock.run(self._shift, jump)
        self._beats.restart()

    def _watch_loop(self) -> LoopWatches | None:
        return LoopWatches(self._core, self._blocked_ns)

    def _next_beat_in(self) -> float | None:
        if self not in _watching:
            return None
        beat_ns = 1 if clock.is_manual() else self._beat_ns  # 1: at every advance
        return beat_ns / 1e9

    def _on_beat(self) -> None:
        lock.run(self._check, self._beats.due_ns)

    def _check(self, due: int) -> None:
        if self not in _watching:
            return
        try:
            if self._loop is not None:
                self._loop.check(due, clock.now_ns())
            if self._stalls is not None:
                self._stalls.check(clock.now_ns())
        except Exception as error:  # it reads other threads' state while they change it
            warn_once(Watchdog, f"the watchdog missed a look: {error!r}")

    def _stop(self) -> None:
        if self._loop is not None:
            self._loop.stop(clock.now_ns())
        if self._stalls is not None:
            self._stalls.stop()

    def _shift(self, jump: int) -> None:
        if self._loop is not None:
            self._loop.shift(jump)
        if self._stalls is not None:
            self._stalls.shift(jump)


class _ParentsWatchdog(Watchdog):
    """In a worker, it looks for stalls for as long as the worker has no watchdog of its own.

    It watches no loop, as a worker's lag would be mixed into the parent's.
    """

    def _watch_loop(self) -> None:
        return None

    def _check(self, due: int) -> None:
        ours = _watchdogs_of(self._core)
        if all(isinstance(watcher, _ParentsWatchdog) for watcher in ours):
            super()._check(due)
        else:
            self._stop()


def _watchdogs_of(core: Core) -> dict[Watchdog, StallLimit]:
    watching = _watching.copy().items()
    return {watcher: limit for watcher, (watched, limit) in watching if watched == core}


def stall_limits(core: Core) -> list[StallLimit]:
    """The limits of the watchdogs that look for this bus's stalls now, for `watch_like_parent`."""
    return [(stall_ns, globs) for stall_ns, globs in _watchdogs_of(core).values() if stall_ns]


def watch_like_parent(core: Core, limits: list[StallLimit]) -> None:
    """In a worker, look for the stalls that its parent does, until the process ends."""
    for stall_ns, globs in limits:
        _ParentsWatchdog(core, stall_ns, None, Patterns(globs)).__enter__()


def _follow_clock(jump: int) -> None:
    for watcher in _watching.copy():
        watcher.follow_clock(jump)


clock.on_jump.append(_follow_clock)
after_fork(Layer.FEATURES, _watching.clear)
