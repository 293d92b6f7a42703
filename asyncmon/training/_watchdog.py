"""The watchdog: when it looks for stalls and for a blocked loop."""

from typing import Self

from asyncmon._bus import Bus, resolve_bus
from asyncmon._events.matching import Match, Patterns
from asyncmon._metrics import window
from asyncmon._metrics.registry import Registry
from asyncmon._runtime import clock
from asyncmon._runtime.checks import Duration, check_duration
from asyncmon._runtime.complaints import complain_once
from asyncmon._runtime.lifecycle import at_fork
from asyncmon.training._alerts import gate, is_manual
from asyncmon.training._in_flight import locate
from asyncmon.training._loop_watch import LoopWatch
from asyncmon.training._stalls import StallWatch

_SHORTEST_BEAT_NS = 100_000_000  # which keeps an idle watchdog cheap
_LONGEST_BEAT_NS = 250_000_000

_watching: set["Watchdog"] = set()


def watchdog(
    stall_after: Duration | None = 60.0,
    blocked_after: Duration | None = 0.5,
    *,
    match: Match = "*",
    bus: Bus | None = None,
) -> "Watchdog":
    """Report timed blocks that run too long, and code that holds this thread's event loop.

    Use it with `with` or `async with`. `match` chooses the timers, and None turns a report off.
    """
    return Watchdog(
        resolve_bus(bus)._registry,
        None if stall_after is None else check_duration(stall_after, "stall_after"),
        None if blocked_after is None else check_duration(blocked_after, "blocked_after"),
        Patterns(match),
    )


class Watchdog:
    """It looks from the ticker's thread or, under a manual clock, from the one that advances it."""

    def __init__(
        self, registry: Registry, stall_ns: int | None, blocked_ns: int | None, patterns: Patterns
    ) -> None:
        self._registry, self._blocked_ns = registry, blocked_ns
        self._stalls = None if stall_ns is None else StallWatch(registry, stall_ns, patterns)
        limit = min(stall_ns or 10**18, blocked_ns or 10**18)
        self._beat = min(max(limit // 4, _SHORTEST_BEAT_NS), _LONGEST_BEAT_NS, limit)
        self._due = 0

    def __enter__(self) -> Self:
        if self in _watching:
            raise RuntimeError("this watchdog is watching already; call watchdog() for another")
        self._loop = LoopWatch(self._registry, self._blocked_ns)
        self._registry.watch(self)
        locate(self._registry.in_flight())
        _watching.add(self)
        window.gate.run(self._wait_a_beat)
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self in _watching:  # it is not in a forked child
            _watching.discard(self)
            self._registry.unwatch(self)
            gate.run(self._stop)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *exc_info: object) -> None:
        self.__exit__()

    def _wait_a_beat(self) -> None:
        self._due = clock.now_ns() + (1 if is_manual() else self._beat)  # 1: at every advance
        window.ticker.wake_at(self._due, self)

    def _tick(self, by_caller: bool) -> None:
        if self in _watching and clock.now_ns() >= self._due:
            window.gate.afterwards(gate.run, self._check, self._due, by_caller)
            self._wait_a_beat()

    def _check(self, due: int, by_caller: bool) -> None:
        if self not in _watching:
            return
        try:
            self._loop.check(due, clock.now_ns(), by_caller)
            if self._stalls is not None:
                self._stalls.check(clock.now_ns(), by_caller)
        except Exception as error:  # it reads other threads' state while they change it
            complain_once(Watchdog, f"the watchdog missed a look: {error!r}")

    def _stop(self) -> None:
        self._loop.stop(clock.now_ns())
        if self._stalls is not None:
            self._stalls.stop(clock.now_ns())

    def _shift(self, jump: int) -> None:
        self._loop.shift(jump)
        if self._stalls is not None:
            self._stalls.shift(jump)


def _follow_clock(jump: int) -> None:
    for each in _watching.copy():
        gate.run(each._shift, jump)
        window.gate.run(each._wait_a_beat)


clock.on_jump.append(_follow_clock)
at_fork(after_in_child=_watching.clear)
