"""The sampler's thread, and the windows that it fills."""

import signal
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType

from asyncmon._probes.sampling import source, surroundings
from asyncmon._probes.sampling.awaiting import Tasks
from asyncmon._probes.sampling.host_signals import SIGNAL
from asyncmon._probes.sampling.interrupts import interrupts
from asyncmon._probes.sampling.pace import Pace, Ration, Schedule
from asyncmon._probes.sampling.sightings import Look
from asyncmon._probes.sampling.tables import times_of, window_of
from asyncmon._probes.sampling.threads import Threads
from asyncmon._probes.sampling.timers import Timers
from asyncmon._probes.sampling.traces import Traces
from asyncmon._probes.sampling.window import Maker, StackWindow, as_json
from asyncmon._runtime import clock, gate, identity, native, suspensions
from asyncmon._runtime.threads import call_in_passing, start_thread
from asyncmon._runtime.warn import warn_once

_SECOND = 10**9
_FIRST_WINDOW_NS = 150_000_000  # after which a child hears from its parent
_SHORTEST_WINDOW_NS = _SECOND // 2
_LONGEST_WINDOW_NS = 10 * _SECOND
_WINDOW_GROWTH = 0.25  # of the time so far, so that a short run has several
_WORKERS_GROWTH = 0.05  # a signal to the whole job takes their open windows
_BYTES_A_SECOND = 1200
_BYTES_AHEAD = 100_000
_THINNING = 4
_THINNING_OF_PAUSES = 16  # each shifts work that goes by the clock, and so where later samples land
_MANY_TASKS = 50


class Recording:
    """Sampling at one interval, from `start` until `stop`.

    Use it under `lock`. Its thread calls `on_window_over` under that too.
    """

    def __init__(
        self,
        interval_ns: int,
        timers: Timers,
        lock: AbstractContextManager[object],
        on_window_over: Callable[[], None],
    ) -> None:
        self._timers = timers
        self._lock = lock
        self._on_window_over = on_window_over
        now = clock.real_ns()
        self._pace = Pace(interval_ns, now)
        self._schedule = Schedule(self._pace, now)
        self._traces = Traces()
        self._threads = Threads(self._pace, self._traces, timers)
        self._tasks = Tasks(self._traces, timers)
        self._cores = surroundings.Cores()
        self._is_stopped = False
        self._has_thread = False
        self._has_looked = False
        self._looked_ns = now
        self._cpu_ns = 0  # of its thread, as far as that is counted
        self._ration = Ration(self._pace, now)
        self._has_moved = False  # any thread, since the tasks were looked at
        self._queued = 0  # calls, at that look
        self._backlog_ns = 0
        self._began_ns = now  # the sampling or, since then, the steps
        self._opened_ns = now  # the window
        self._step_before = self._timers.step()
        self._closes_ns = now + _FIRST_WINDOW_NS
        self._paid_until_ns = now - _BYTES_AHEAD * _SECOND // _BYTES_A_SECOND

    @property
    def interval_ns(self) -> int:
        return self._pace.interval_ns

    def start(self) -> None:
        interrupts.start(self._on_interrupt)
        interrupts.on_stop = self.start_looking  # a look sets the timer again
        interrupts.on_restart = self._threads.main.start
        self._threads.main.start()
        if not self._threads.main.is_timed:
            self.start_looking()

    def start_looking(self) -> None:
        if self._has_thread:
            return
        self._has_thread = True
        if error := start_thread("asyncmon-stacks", self._serve):
            warn_once(Recording, f"stacks are not sampled: {error}")

    def stop(self) -> None:
        self._is_stopped = True
        interrupts.stop()

    def _on_interrupt(self, frame: FrameType | None) -> None:
        self._threads.main.on_interrupt(frame)
        self.start_looking()

    def close_window(self) -> StackWindow | None:
        """None if there has been no sample yet, or hardly any time since the last window."""
        now = clock.real_ns()
        has_samples = self._has_looked or now - self._opened_ns > _FIRST_WINDOW_NS
        is_brief = now - self._opened_ns < self.interval_ns / 4
        # The last window may have closed between a long call's end and its sample.
        has_kept_time = self._threads.main.account.can_place(self.interval_ns)
        if not has_samples or (is_brief and not has_kept_time):
            return None
        self._closes_ns = now + _LONGEST_WINDOW_NS  # should this fail
        step = self._timers.step()
        self._threads.catch_up(self._pass_time(now))
        ready_ns = self._cores.take_ready_ns()
        spent = self._tasks.settle()
        guessed_ns = 0.0
        for own, guessed in self._threads.settle(ready_ns):
            spent += own
            guessed_ns += guessed
        window = window_of(times_of(spent), (now - self._opened_ns) / 1e9)
        window.step_before = self._step_before
        window.approximate = round(guessed_ns / 1e9, 3)
        window.tasks = self._tasks.count()
        window.maker = self._maker() if window.tasks >= _MANY_TASKS else None
        window.backlog = round(self._backlog_ns / 1e9, 3)
        window.timed_out = self._timers.take_timed_out()
        window.compilations = surroundings.compilations()
        self._cores.describe(window, ready_ns)
        self._open_window(now, step, len(as_json(window)))
        return window

    def _open_window(self, now: int, step: int | None, bytes_written: int) -> None:
        if self._step_before is None and step is not None:
            self._began_ns = now
        self._step_before = step
        self._opened_ns = now
        self._backlog_ns = 0
        self._traces.forget()
        growth = _WORKERS_GROWTH if identity.is_worker() else _WINDOW_GROWTH
        length = window_length_ns(now - self._began_ns, growth)
        self._paid_until_ns += bytes_written * _SECOND // _BYTES_A_SECOND
        self._closes_ns = max(now + length, self._paid_until_ns)

    def _maker(self) -> Maker | None:
        spot = self._tasks.commonest()
        frames = () if spot is None else spot.trace.shape("awaiting").frames
        if not frames or frames[0].source is None:
            return None
        return source.maker_of(frames[0].file, frames[0].function)

    def _serve(self) -> None:
        while not self._is_stopped:
            self._threads.main.way.look_due_ns = self._schedule.due_ns
            sleep = suspensions.Sleep(self._schedule.due_ns)
            is_echo = _wait(max(self._schedule.due_ns - clock.real_ns(), 0) / 1e9)
            suspended_ns = sleep.suspended_ns()
            with self._lock:
                try:
                    if self._is_stopped:
                        return
                    if suspended_ns:
                        self._leave_out(suspended_ns)
                    if is_echo:
                        call_in_passing(self._threads.sample_if_held_up)
                    else:
                        self._take_turn()
                except Exception as error:
                    warn_of(error)

    def _leave_out(self, suspended_ns: int) -> None:
        """No line is to blame for that time. A window that closed since then has counted it."""
        resumed_ns = self._schedule.due_ns + suspended_ns
        self._schedule.due_ns = resumed_ns  # or the next look would stand for all of it
        uncounted_ns = min(suspended_ns, resumed_ns - self._looked_ns)
        if uncounted_ns > 0:
            self._looked_ns += uncounted_ns
            self._opened_ns += uncounted_ns

    def _take_turn(self) -> None:
        # Looks open files. A longer pause for them would shift work that goes by the clock.
        call_in_passing(self._look)
        self._pace.spent_ns += time.thread_time_ns() - self._cpu_ns
        self._pace.review(self._looked_ns)
        call_in_passing(self._look_at_tasks)
        if self._is_window_over():
            gate.call_through(self._on_window_over)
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
            is_pausing = self._threads.main.way.is_needed
            self._schedule.thin_out(_THINNING_OF_PAUSES if is_pausing else _THINNING)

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
        has_begun_steps = self._step_before is None and self._timers.step() is not None
        may_write = self._looked_ns >= self._paid_until_ns
        return self._looked_ns >= self._closes_ns or (has_begun_steps and may_write)


def window_length_ns(age_ns: int, growth: float = _WINDOW_GROWTH) -> int:
    return min(max(int(age_ns * growth), _SHORTEST_WINDOW_NS), _LONGEST_WINDOW_NS)


def _wait(seconds: float) -> bool:
    """Return whether an echo of the CPU timer has cut it short."""
    if interrupts.has_echo:
        return signal.sigtimedwait([SIGNAL], seconds) is not None
    native.sleep(seconds)
    return False


def warn_of(error: Exception) -> None:
    """It reads other threads' state while they change it, and other libraries' private parts."""
    warn_once(Recording, f"the sampler of stacks missed a look: {error!r}")
