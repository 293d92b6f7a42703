"""The process's one sampler: its thread, its subscribers and its windows.

Invariants:
- All of a `_Recording` is used under `_lock`, except for what the signal's handler adds.
- A window holds no frame of the program's, and so keeps none of its objects alive.
"""

import contextlib
import functools
import json
import signal
import time
from collections.abc import Callable, Iterator
from contextvars import Context
from typing import Any, NamedTuple

import msgspec

from asyncmon._core import Core
from asyncmon._events.names import STACKS_EVENT
from asyncmon._probes.sampling import source, surroundings
from asyncmon._probes.sampling.awaiting import Tasks
from asyncmon._probes.sampling.interrupts import SIGNAL, interrupts
from asyncmon._probes.sampling.pace import Pace, Ration, Schedule
from asyncmon._probes.sampling.tables import window_of
from asyncmon._probes.sampling.threads import Look, Threads
from asyncmon._probes.sampling.timers import Timers
from asyncmon._probes.sampling.traces import Traces
from asyncmon._probes.sampling.window import Maker, StackWindow
from asyncmon._runtime import clock, endings, identity, native
from asyncmon._runtime.lifecycle import Layer, after_fork
from asyncmon._runtime.threads import call_between_forks, start_thread
from asyncmon._runtime.warn import warn_once

_SECOND = 10**9
_SHORTEST_WINDOW_NS = _SECOND // 2
_LONGEST_WINDOW_NS = 10 * _SECOND
_WINDOW_GROWTH = 0.25  # of the time so far, so that a short run has several
_WORKERS_GROWTH = 0.05  # a pool ends its workers with a signal, which takes their open windows
_BYTES_A_SECOND = 1200
_BYTES_AHEAD = 100_000
_THINNING = 4
_MANY_TASKS = 50
_POLL = 0.05
_PATIENCE = 2.0  # seconds for a look that is going on


class Subscription(NamedTuple):
    core: Core
    interval_ns: int
    wants: Callable[[StackWindow], bool]


class _Recording:
    """Sampling at one interval, from now until `stop`."""

    def __init__(self, interval_ns: int) -> None:
        now = clock.real_ns()
        self._pace = Pace(interval_ns, now)
        self._schedule = Schedule(self._pace, now)
        self._traces = Traces()
        self._threads = Threads(self._pace, self._traces, _timers)
        self._tasks = Tasks(self._traces, _timers)
        self._cores = surroundings.Cores()
        self._is_stopped = False
        self._has_looked = False
        self._looked_ns = now
        self._cpu_ns = 0  # of its thread, as far as that is counted
        self._ration = Ration(self._pace, now)
        self._has_moved = False  # any thread, since the tasks were looked at
        self._queued = 0  # calls, at that look
        self._backlog_ns = 0
        self._began_ns = now  # the sampling or, since then, the steps
        self._opened_ns = now  # the window
        self._first_step = _step()
        self._closes_ns = now + _SHORTEST_WINDOW_NS
        self._paid_until_ns = now - _BYTES_AHEAD * _SECOND // _BYTES_A_SECOND

    @property
    def interval_ns(self) -> int:
        return self._pace.interval_ns

    def start(self) -> None:
        main = self._threads.main
        interrupts.start(main.on_interrupt)
        main.start()
        if error := start_thread("asyncmon-stacks", self._serve):
            warn_once(_Recording, f"stacks are not sampled: {error}")

    def stop(self) -> None:
        self._is_stopped = True
        interrupts.stop()

    def close_window(self) -> StackWindow | None:
        """None if there has been no look yet, or hardly any time since the last window."""
        now = clock.real_ns()
        if not self._has_looked or now - self._opened_ns < self.interval_ns / 4:
            return None
        step = _step()
        self._threads.catch_up(self._pass_time(now))
        ready_ns = self._cores.take_ready_ns()
        spent = self._tasks.settle()
        guessed_ns = 0.0
        for own, guessed in self._threads.settle(ready_ns):
            spent += own
            guessed_ns += guessed
        window = window_of(spent, (now - self._opened_ns) / 1e9)
        window.first_step = self._first_step
        window.approximate = round(guessed_ns / 1e9, 3)
        window.tasks = self._tasks.count()
        window.maker = self._maker() if window.tasks >= _MANY_TASKS else None
        window.backlog = round(self._backlog_ns / 1e9, 3)
        window.timed_out = _timers.take_timed_out()
        window.compilations = surroundings.compilations()
        self._cores.describe(window, ready_ns)
        self._open_window(now, step, len(_as_json(window)))
        return window

    def _open_window(self, now: int, step: int | None, bytes_written: int) -> None:
        if self._first_step is None and step is not None:
            self._began_ns = now
        self._first_step = step
        self._opened_ns = now
        self._backlog_ns = 0
        self._traces.forget()
        growth = _WORKERS_GROWTH if identity.is_worker() else _WINDOW_GROWTH
        length = int((now - self._began_ns) * growth)
        length = min(max(length, _SHORTEST_WINDOW_NS), _LONGEST_WINDOW_NS)
        self._paid_until_ns += bytes_written * _SECOND // _BYTES_A_SECOND
        self._closes_ns = max(now + length, self._paid_until_ns)

    def _maker(self) -> Maker | None:
        spot = self._tasks.commonest()
        frames = () if spot is None else spot.trace.shape.frames
        if not frames or frames[0].source is None:
            return None
        return source.maker_of(frames[0].file, frames[0].function.rpartition(".")[2])

    def _serve(self) -> None:
        while not self._is_stopped:
            is_echo = _wait(max(self._schedule.due_ns - clock.real_ns(), 0) / 1e9)
            with _lock:
                try:
                    if self._is_stopped:
                        return
                    if is_echo:
                        self._threads.hear_echo()
                    else:
                        self._take_turn()
                except Exception as error:
                    _warn(error)

    def _take_turn(self) -> None:
        self._look()
        self._pace.spent_ns += time.thread_time_ns() - self._cpu_ns
        self._pace.review(self._looked_ns)
        self._look_at_tasks()
        if self._is_window_over():
            call_between_forks(functools.partial(_log_window, in_background=True))
        self._cpu_ns = time.thread_time_ns()

    def _look(self) -> None:
        now = clock.real_ns()
        late = now - self._schedule.due_ns
        self._has_looked = True
        weight = self._schedule.take(now) or self._pace.gap_ns
        if self._threads.look(Look(self._pass_time(now), late, weight)):
            self._has_moved = True
            self._tasks.look_at_mains(list(self._threads.loops.values()))
        if not self._threads.want_looks:
            self._schedule.thin_out(_THINNING)

    def _pass_time(self, now: int) -> int:
        passed = max(now - self._looked_ns, 1)
        self._looked_ns = now
        self._tasks.pass_time(passed)
        self._backlog_ns += self._queued * passed
        return passed

    def _look_at_tasks(self) -> None:
        now = self._looked_ns
        loops = list(self._threads.loops.values())
        have_ended = not loops and self._tasks.count()
        if not (self._has_moved and (now >= self._ration.due_ns or have_ended)):
            return
        self._has_moved = False
        began_ns = time.thread_time_ns()
        self._queued = surroundings.queued_calls()
        if loops or have_ended:
            self._tasks.look(loops)
        self._ration.charge(time.thread_time_ns() - began_ns, now)

    def _is_window_over(self) -> bool:
        """The first step ends one, so that the start-up can be told from the steps."""
        has_begun_steps = self._first_step is None and _step() is not None
        may_write = self._looked_ns >= self._paid_until_ns
        return self._looked_ns >= self._closes_ns or (has_begun_steps and may_write)


_lock = native.RLock()
_timers = Timers()
_subscriptions: dict[object, Subscription] = {}
_recording: _Recording | None = None


def subscribe(owner: object, subscription: Subscription) -> None:
    """Its bus gets the windows from now until `unsubscribe`, each once."""
    with _in_turn():
        _log_window()
        _subscriptions[owner] = subscription
        _follow_subscriptions()


def unsubscribe(owner: object, in_background: bool = False) -> None:
    with _in_turn():
        try:
            if owner in _subscriptions:
                _log_window(in_background)
        finally:
            _subscriptions.pop(owner, None)
            _follow_subscriptions()


def log_window() -> None:
    """Close the open window, and log it."""
    with _in_turn():
        _log_window(in_background=True)


def _follow_subscriptions() -> None:
    global _recording
    subscriptions = list(_subscriptions.values())
    _timers.watch(tuple(dict.fromkeys(one.core for one in subscriptions)))
    interval_ns = min((one.interval_ns for one in subscriptions), default=None)
    if _recording is not None and _recording.interval_ns != interval_ns:
        _recording.stop()
        _recording = None
    if _recording is None and interval_ns is not None:
        _recording = _Recording(interval_ns)
        _recording.start()


def _log_window(in_background: bool = False) -> None:
    # Closing it may take long, as this thread waits for the GIL after each file that it reads.
    ending = clock.wall_ns(), _step()
    try:
        window = None if _recording is None else _recording.close_window()
    except Exception as error:
        _warn(error)
        return
    if window is None:
        return
    for core in {one.core for one in list(_subscriptions.values()) if one.wants(window)}:
        data: dict[str, Any] = json.loads(_as_json(window))
        event = core.own_event(STACKS_EVENT, data, Context())
        event.time_ns, event.step = ending
        if in_background:
            core.publish_later([event])
        else:
            core.publish(event)


def _as_json(window: StackWindow) -> str:
    """Not by msgspec, which refuses a file's name that is no UTF-8."""
    return json.dumps(msgspec.to_builtins(window), separators=(",", ":"))


def _step() -> int | None:
    return _timers.cores[0].steps.latest if _timers.cores else None


def _wait(seconds: float) -> bool:
    """Return whether an echo of the CPU timer has cut it short."""
    if interrupts.has_echo:
        return signal.sigtimedwait([SIGNAL], seconds) is not None
    native.sleep(seconds)
    return False


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    """A thread that a signal has stopped for good may hold the lock."""
    deadline = clock.Deadline(_PATIENCE)
    while not (has_lock := _lock.acquire(timeout=_POLL)):
        if endings.is_sudden() or not deadline.left:
            break
    try:
        yield
    finally:
        if has_lock:
            _lock.release()


def _warn(error: Exception) -> None:
    """It reads other threads' state while they change it, and other libraries' private parts."""
    warn_once(_Recording, f"the sampler of stacks missed a look: {error!r}")


def _reset_in_child() -> None:
    global _lock, _recording
    _lock = native.RLock()
    _recording = None
    _subscriptions.clear()
    _timers.watch(())
    _timers.take_timed_out()


after_fork(Layer.FEATURES, _reset_in_child)
