"""Noticing that an event loop does not answer, and who holds it."""

import asyncio
import contextvars
import threading
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from asyncmon._core import Core
from asyncmon._events.names import BLOCKED_EVENT, LAG_STAT
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._probes import stacks
from asyncmon._probes.alerts import Alert, lock
from asyncmon._probes.in_flight import context_of
from asyncmon._probes.turns import Turns
from asyncmon._runtime import clock
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop, Task, current_loop, task_name
from asyncmon._runtime.native import get_ident
from asyncmon._runtime.threads import thread_name
from asyncmon._summary.aggregation import Aggregation

_LAG_AGGREGATIONS = tuple(Aggregation[name] for name in ("COUNT", "MEAN", "MAX", "P50", "P99"))
_REAL_CHANCE = 0.5  # seconds that a loop gets to answer, when another thread moves a manual clock

# The functions, by module, that run a loop. Whatever lies beyond the last of them holds it.
_DRIVERS = {
    ("asyncio.runners", "run"),
    ("asyncio.base_events", "run_forever"),
    ("asyncio.base_events", "_run_once"),
    ("trio._core._run", "run"),
    ("trio._core._run", "unrolled_run"),
}
_POLLERS = ("selectors", "asyncio.windows_events", "trio._core._io_")

# A child that was forked inside a loop has that loop on its stack, where it never runs again.
_parents_drivers: set[FrameType] = set()


@dataclass(eq=False)
class _Ping:
    since: int
    answered: threading.Event = field(default_factory=threading.Event)
    alert: Alert | None = None


class LoopWatch:
    """Pings whichever loop runs on the thread that made it. Use it under the alerts' lock."""

    def __init__(self, core: Core, limit: int | None) -> None:
        self._core, self._limit = core, limit
        self._thread_id = get_ident()
        self._loop = None if _parents_drivers else current_loop()
        self._ping: _Ping | None = None
        self._turns: Turns | None = None
        self._is_stopped = False
        lag = core.declare(SeriesInfo(LAG_STAT, unit="s"))
        if lag.info.declared_aggregations is None:
            lag.declare(SeriesInfo(LAG_STAT, declared_aggregations=_LAG_AGGREGATIONS))
        self._lag = lag.cell(())
        if self._loop is not None:
            self._follow_turns(self._loop)

    def check(self, due: int, now: int) -> None:
        if get_ident() == self._thread_id:
            return  # the loop's own code moves a manual clock: that stands for time spent waiting
        # trio answers every ping that it accepted, and refuses them once it ends.
        if self._loop is not None and self._loop.is_paused():
            self._settle(now)
            self._loop = None
        if self._loop is None:
            self._loop, due = _loop_on(self._thread_id), now
        if (loop := self._loop) is None:
            return
        # A call that holds the GIL also keeps this thread from sending the ping on time, so the
        # wait counts from when it was due. Such a call is caught just as it returns.
        # But this thread may also be late because the loop turns so fast.
        turned_at = 0 if self._turns is None or clock.is_manual() else self._turns.last_ns
        ping = self._ping or _Ping(min(max(due, turned_at), now))
        is_late = self._limit is not None and now - ping.since >= self._limit
        must_look = is_late and ping.alert is None and not Alert.is_open(self._subject())
        holder = _Holder(loop) if must_look else None  # first, as sending lets go of the GIL
        if self._ping is None:
            self._ping = ping
            if not loop.call_soon(lambda: self._answer(ping, loop)):
                self._loop = self._ping = None
                return
        if holder and holder.stack and not (clock.is_manual() and ping.answered.wait(_REAL_CHANCE)):
            ping.alert = Alert(self._core, BLOCKED_EVENT, self._subject(), holder.context)
            ping.alert.begin(lambda: {"age": (now - ping.since) / 1e9} | holder.fields())

    def shift(self, jump: int) -> None:
        if self._ping is not None:
            self._ping.since += jump

    def stop(self, now: int) -> None:
        self._is_stopped = True
        if self._ping is not None and not clock.is_manual():  # the loop may never get to answer it
            self._lag.add(max(now - self._ping.since, 0) / 1e9)
        self._settle(now)

    def _subject(self) -> tuple[Core, int]:
        return self._core, self._thread_id

    def _follow_turns(self, loop: Loop) -> None:
        """On the loop's thread."""
        if self._turns is None or self._turns.loop != loop:
            self._turns = Turns(loop, is_wanted=lambda: not self._is_stopped)
        self._turns.follow()

    def _answer(self, ping: _Ping, loop: Loop) -> None:
        """On the loop's thread."""
        ping.answered.set()
        self._follow_turns(loop)
        lock.run(self._answered, ping, clock.now_ns())

    def _answered(self, ping: _Ping, now: int) -> None:
        if ping is self._ping:
            if ping.alert or not clock.is_manual():
                self._lag.add(max(now - ping.since, 0) / 1e9)
            self._settle(now)

    def _settle(self, now: int) -> None:
        ping, self._ping = self._ping, None
        if ping is not None and ping.alert is not None:
            ping.alert.end((now - ping.since) / 1e9)


class _Holder:
    """The code that a loop is running right now. `stack` is empty if it waits for work."""

    def __init__(self, loop: Loop) -> None:
        frames = stacks.thread_frames(loop.thread_id)
        drivers = [index for index, frame in enumerate(frames) if _is_driver(frame)]
        stack = stacks.snapshot(frames[drivers[-1] + 1 :] if drivers else frames)
        self.stack = [] if stack and stack[0].module.startswith(_POLLERS) else stack
        task = _running_task(loop, frames[drivers[-1]] if drivers else None)
        self.context: contextvars.Context | None = task and context_of(task)
        self._facts = {"thread": thread_name(loop.thread_id), "task": task and task_name(task)}

    def fields(self) -> dict[str, Any]:
        return self._facts | stacks.describe(self.stack)


def _is_driver(frame: FrameType) -> bool:
    function = frame.f_globals.get("__name__"), frame.f_code.co_name
    return function in _DRIVERS and frame not in _parents_drivers


def _running_task(loop: Loop, driver: FrameType | None) -> Task | None:
    if isinstance(loop.native, asyncio.AbstractEventLoop):
        return asyncio.current_task(loop.native)
    task = driver and driver.f_locals.get("task")
    return task if getattr(getattr(task, "coro", None), "cr_running", False) else None


def _loop_on(thread_id: int) -> Loop | None:
    """Neither library tells which loop another thread runs, but that thread's stack does."""
    for frame in filter(_is_driver, stacks.thread_frames(thread_id)):
        names = frame.f_locals
        if (entry := getattr(names.get("runner"), "entry_queue", None)) is not None:  # trio's
            return Loop(entry, entry.run_sync_soon, thread_id)
        native = getattr(names.get("self"), "_loop", names.get("self"))
        if isinstance(native, asyncio.AbstractEventLoop) and native.is_running():
            return Loop(native, native.call_soon_threadsafe, thread_id)
    return None


def _reset_in_child() -> None:
    _parents_drivers.update(filter(_is_driver, stacks.thread_frames(get_ident())))


after_fork(Layer.FEATURES, _reset_in_child)
