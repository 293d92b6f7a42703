"""Noticing that an event loop does not answer, and who holds it."""

import asyncio
import threading
from contextvars import Context
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from asyncmon._core import Core
from asyncmon._events.names import BLOCKED_EVENT, LAG_STAT
from asyncmon._metrics.series.info import SeriesInfo
from asyncmon._probes import stacks
from asyncmon._probes.alerts import Alert, lock
from asyncmon._probes.pulse import LoopPulse
from asyncmon._probes.tasks import context_of
from asyncmon._runtime import clock
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.loops import Loop, Task, current_loop, task_name
from asyncmon._runtime.native import get_ident
from asyncmon._runtime.threads import thread_name
from asyncmon._summary.aggregation import Aggregation

_LAG_AGGREGATIONS = tuple(Aggregation[name] for name in ("COUNT", "MEAN", "MAX", "P50", "P99"))
_REAL_CHANCE = 0.5  # seconds that a loop gets to answer, when another thread moves a manual clock
_POLLERS = ("selectors", "asyncio.windows_events", "trio._core._io_")  # where idle loops wait

# A child that was forked inside a loop has that loop on its stack, where it never runs again.
_parents_drivers: set[FrameType] = set()


@dataclass(eq=False)
class _Ping:
    """A callback that the loop was asked to run, and has yet to."""

    since: int
    answered: threading.Event = field(default_factory=threading.Event)
    alert: Alert | None = None


class LoopWatch:
    """Pings whichever loop runs on the thread that made it. Use it under the alerts' lock."""

    def __init__(self, core: Core, limit: int | None) -> None:
        self._core = core
        self._limit = limit  # in nanoseconds; None measures the lag and reports no block
        self._thread_id = get_ident()
        self._subject = core, self._thread_id  # of its alerts
        self._loop = None if _parents_drivers else current_loop()
        self._ping: _Ping | None = None
        self._pulse: LoopPulse | None = None
        self._is_stopped = False
        lag = core.declare(SeriesInfo(LAG_STAT, unit="s"))
        if lag.info.declared_aggregations is None:
            lag.declare(SeriesInfo(LAG_STAT, declared_aggregations=_LAG_AGGREGATIONS))
        self._lag = lag.cell(())
        if self._loop is not None:
            self._follow_turns(self._loop)

    def check(self, due: int, now: int) -> None:
        """Send a ping unless one is out, and report the loop's holder if the answer is late."""
        if get_ident() == self._thread_id:
            return  # the loop's own code moves a manual clock: that stands for time spent waiting
        # trio answers every ping that it accepted, and refuses them once it ends.
        if self._loop is not None and self._loop.is_paused():
            self._settle(now)
            self._loop = None
        if self._loop is None:
            self._loop = _loop_on(self._thread_id)
            due = now
        loop = self._loop
        if loop is None:
            return
        ping = self._ping or self._new_ping(due, now)
        # Look before sending, which lets go of the GIL.
        holder = _Holder(loop) if self._must_report(ping, now) else None
        if self._ping is None:
            self._ping = ping
            if not loop.call_soon(lambda: self._answer(ping, loop)):
                self._loop = None
                self._ping = None
                return
        if holder is not None and holder.stack:
            self._report(ping, holder, now)

    def shift(self, jump: int) -> None:
        """Follow a jump of the clock."""
        if self._ping is not None:
            self._ping.since += jump

    def stop(self, now: int) -> None:
        self._is_stopped = True
        if self._ping is not None and not clock.is_manual():  # the loop may never get to answer it
            self._record_lag(self._ping, now)
        self._settle(now)

    def _new_ping(self, due: int, now: int) -> _Ping:
        # A call that holds the GIL also keeps this thread from sending the ping on time, so the
        # wait counts from when it was due. Such a call is caught just as it returns.
        since = due
        # But this thread may also be late because the loop turns so fast.
        if self._pulse is not None and not clock.is_manual():
            since = max(since, self._pulse.last_ns)
        return _Ping(min(since, now))

    def _must_report(self, ping: _Ping, now: int) -> bool:
        if self._limit is None or now - ping.since < self._limit:
            return False
        return ping.alert is None and not Alert.is_open(self._subject)

    def _report(self, ping: _Ping, holder: "_Holder", now: int) -> None:
        if clock.is_manual() and ping.answered.wait(_REAL_CHANCE):
            return
        ping.alert = Alert(self._core, BLOCKED_EVENT, self._subject, holder.context)
        ping.alert.begin(lambda: {"age": (now - ping.since) / 1e9} | holder.fields())

    def _follow_turns(self, loop: Loop) -> None:
        """On the loop's thread."""
        if self._pulse is None or self._pulse.loop != loop:
            self._pulse = LoopPulse(loop, is_wanted=lambda: not self._is_stopped)
        self._pulse.follow()

    def _answer(self, ping: _Ping, loop: Loop) -> None:
        """On the loop's thread."""
        ping.answered.set()
        self._follow_turns(loop)
        lock.run(self._answered, ping, clock.now_ns())

    def _answered(self, ping: _Ping, now: int) -> None:
        if ping is not self._ping:
            return
        if ping.alert or not clock.is_manual():
            self._record_lag(ping, now)
        self._settle(now)

    def _record_lag(self, ping: _Ping, now: int) -> None:
        self._lag.add(max(now - ping.since, 0) / 1e9)

    def _settle(self, now: int) -> None:
        """Stop waiting for the ping, and end its alert."""
        ping = self._ping
        self._ping = None
        if ping is not None and ping.alert is not None:
            ping.alert.end((now - ping.since) / 1e9)


class _Holder:
    """The code that a loop is running right now. `stack` is empty if it waits for work."""

    def __init__(self, loop: Loop) -> None:
        frames = stacks.thread_frames(loop.thread_id)
        driver = next(filter(_is_driver, reversed(frames)), None)
        if driver is not None:
            frames = frames[frames.index(driver) + 1 :]
        self.stack = stacks.snapshot(frames)
        if self.stack and self.stack[0].module.startswith(_POLLERS):
            self.stack = []
        task = _running_task(loop, driver)
        self.context: Context | None = None if task is None else context_of(task)
        self._facts = {
            "thread": thread_name(loop.thread_id),
            "task": None if task is None else task_name(task),
        }

    def fields(self) -> dict[str, Any]:
        return self._facts | stacks.describe(self.stack)


def _is_driver(frame: FrameType) -> bool:
    return stacks.drives_loop(frame) and frame not in _parents_drivers


def _running_task(loop: Loop, driver: FrameType | None) -> Task | None:
    if isinstance(loop.native, asyncio.AbstractEventLoop):
        return asyncio.current_task(loop.native)
    if driver is None:
        return None
    task = driver.f_locals.get("task")  # the one that trio's driver stepped last
    coroutine = getattr(task, "coro", None)
    return task if getattr(coroutine, "cr_running", False) else None


def _loop_on(thread_id: int) -> Loop | None:
    """The loop that another thread runs. Neither library tells, but that thread's stack does."""
    for frame in filter(_is_driver, stacks.thread_frames(thread_id)):
        variables = frame.f_locals
        trio_queue = getattr(variables.get("runner"), "entry_queue", None)
        if trio_queue is not None:
            return Loop(trio_queue, trio_queue.run_sync_soon, thread_id)
        loop_or_runner = variables.get("self")
        native = getattr(loop_or_runner, "_loop", loop_or_runner)
        if isinstance(native, asyncio.AbstractEventLoop) and native.is_running():
            return Loop(native, native.call_soon_threadsafe, thread_id)
    return None


def _reset_in_child() -> None:
    _parents_drivers.update(filter(_is_driver, stacks.thread_frames(get_ident())))


after_fork(Layer.FEATURES, _reset_in_child)
