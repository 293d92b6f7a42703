"""Noticing that an event loop does not answer, and who holds it."""

import threading
from collections.abc import Hashable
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
from asyncmon._probes.running_loops import (
    innermost_driver,
    is_driver,
    loop_in,
    own_loop,
    running_task,
)
from asyncmon._probes.tasks import context_of
from asyncmon._runtime import clock
from asyncmon._runtime.loops import Loop, task_name
from asyncmon._runtime.native import get_ident
from asyncmon._runtime.suspensions import ran_ns
from asyncmon._runtime.threads import is_ours, thread_name
from asyncmon._summary.aggregation import Aggregation

_LAG_AGGREGATIONS = tuple(Aggregation[name] for name in ("COUNT", "MEAN", "MAX", "P50", "P99"))
_THREADS_A_BEAT = 100  # with more, it searches them less often
_REAL_CHANCE = 0.5  # seconds that a loop gets to answer, when another thread moves a manual clock


@dataclass(eq=False)
class _Ping:
    """A callback that the loop was asked to run, and has yet to."""

    since: int
    answered: threading.Event = field(default_factory=threading.Event)
    alert: Alert | None = None
    holder: Hashable = None  # the callback that the loop was running at the last look
    held_since: int = 0


class LoopWatches:
    """Watches the loops of all threads, and records the lag of that of the thread that made it."""

    def __init__(self, core: Core, limit: int | None) -> None:
        self._core = core
        self._limit = limit
        self._own_id = threading.main_thread().ident or 0 if is_ours() else get_ident()
        self._watches = {self._own_id: LoopWatch(core, limit, self._own_id, records_lag=True)}
        self._places: dict[int, tuple[int, int]] = {}  # of the threads, at the last search
        self._beats = 0  # since then

    def check(self, due: int, now: int) -> None:
        self._beats += 1
        is_due = self._beats > len(self._places) // _THREADS_A_BEAT
        if is_due and self._limit and not clock.is_manual():
            self._beats = 0
            self._find_loops()
        for thread_id, watch in list(self._watches.items()):
            watch.check(due, now)
            if thread_id != self._own_id and not watch.has_loop():
                self._watches.pop(thread_id).stop(now)

    def shift(self, jump: int) -> None:
        for watch in self._watches.values():
            watch.shift(jump)

    def stop(self, now: int) -> None:
        for watch in self._watches.values():
            watch.stop(now)

    def _find_loops(self) -> None:
        before = self._places
        self._places = {}
        for thread_id, frame in stacks.innermost_frames().items():
            if thread_id in self._watches or is_ours(thread_id):
                continue
            self._places[thread_id] = id(frame.f_code), frame.f_lasti
            has_moved = self._places[thread_id] != before.get(thread_id)
            if has_moved and any(map(is_driver, stacks.frames_up_from(frame))):
                self._watches[thread_id] = LoopWatch(self._core, self._limit, thread_id, False)


class LoopWatch:
    """Pings whichever loop runs on one thread. Use it under the alerts' lock.

    A loop is blocked if one callback holds it. Many short ones in a row only make it lag.
    """

    def __init__(self, core: Core, limit: int | None, thread_id: int, records_lag: bool) -> None:
        self._core = core
        self._limit = limit  # in nanoseconds; None measures the lag and reports no block
        self._thread_id = thread_id
        self._records_lag = records_lag
        self._subject = core, self._thread_id  # of its alerts
        self._loop = own_loop() if thread_id == get_ident() else None
        self._ping: _Ping | None = None
        self._pulse: LoopPulse | None = None
        self._is_stopped = False
        lag = core.declare(SeriesInfo(LAG_STAT, unit="s"))
        if lag.info.declared_aggregations is None:
            lag.declare(SeriesInfo(LAG_STAT, declared_aggregations=_LAG_AGGREGATIONS))
        self._lag = lag.cell(())
        if self._loop is not None:
            self._follow_turns(self._loop)

    def has_loop(self) -> bool:
        return self._loop is not None

    def check(self, due: int, now: int) -> None:
        """Send a ping unless one is out, and report the loop's holder if the answer is late."""
        if get_ident() == self._thread_id:
            return  # the loop's own code moves a manual clock: that stands for time spent waiting
        # trio answers every ping that it accepted, and refuses them once it ends.
        if self._loop is not None and self._loop.is_paused():
            self._settle(now)
            self._loop = None
        if self._loop is None:
            self._loop = loop_in(stacks.thread_frames(self._thread_id), self._thread_id)
            due = now
        loop = self._loop
        if loop is None:
            return
        ping = self._ping or self._new_ping(due, now)
        # Look before sending, which lets go of the GIL.
        if ping is self._ping and self._limit is not None and not clock.is_manual():
            self._follow_holder(ping, loop, due)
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
            self._ping.held_since += jump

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
        since = min(since, now)
        assert self._loop is not None
        is_wanted = self._limit is not None and stacks.can_look_often()
        holder = _callback_of(self._loop) if is_wanted else None
        return _Ping(since, holder=holder, held_since=since)

    def _follow_holder(self, ping: _Ping, loop: Loop, due: int) -> None:
        holder = _callback_of(loop)
        if holder == ping.holder:
            return
        if ping.alert is not None:
            ping.alert.end(ran_ns(ping.held_since, due) / 1e9)
            ping.alert = None
        if ping.holder is not None:  # else the loop was idle, and this one began with the ping
            ping.held_since = due
        ping.holder = holder

    def _must_report(self, ping: _Ping, now: int) -> bool:
        if self._limit is None or ran_ns(ping.held_since, now) < self._limit:
            return False
        return ping.alert is None and not Alert.is_open(self._subject)

    def _report(self, ping: _Ping, holder: "_Holder", now: int) -> None:
        if clock.is_manual() and ping.answered.wait(_REAL_CHANCE):
            return
        ping.alert = Alert(self._core, BLOCKED_EVENT, self._subject, holder.context)
        age = ran_ns(ping.held_since, now) / 1e9
        ping.alert.begin(lambda: {"age": age} | holder.fields())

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
        if self._records_lag:
            self._lag.add(max(ran_ns(ping.since, now), 0) / 1e9)

    def _settle(self, now: int) -> None:
        """Stop waiting for the ping, and end its alert."""
        ping = self._ping
        self._ping = None
        if ping is not None and ping.alert is not None:
            ping.alert.end(ran_ns(ping.held_since, now) / 1e9)


class _Holder:
    """The code that a loop is running right now. `stack` is empty if it waits for work."""

    def __init__(self, loop: Loop) -> None:
        driver, frames = _driver_and_called(loop)
        self.stack = stacks.snapshot(frames)
        if self.stack and self.stack[0].is_poller:
            self.stack = []
        task = running_task(loop, driver)
        self.context: Context | None = None if task is None else context_of(task)
        self._facts = {
            "thread": thread_name(loop.thread_id),
            "task": None if task is None else task_name(task),
        }

    def fields(self) -> dict[str, Any]:
        return self._facts | stacks.describe(self.stack)


def _driver_and_called(loop: Loop) -> tuple[FrameType | None, list[FrameType]]:
    """The frame in which it goes round, and those within that. Without one, all its thread's."""
    frames = stacks.thread_frames(loop.thread_id)
    driver = innermost_driver(frames)
    if driver is not None:
        frames = frames[frames.index(driver) + 1 :]
    return driver, frames


def _callback_of(loop: Loop) -> Hashable:
    """Equal for as long as the loop runs one callback. None if it runs none."""
    driver, called = _driver_and_called(loop)
    for frame in called:
        if not stacks.snapshot([frame])[0].is_machinery:
            return id(running_task(loop, driver)), hash(frame), id(frame.f_code)
    return None
