"""Exact samples of the main thread as it computes.

A thread that looks at another needs the GIL, and gets it where the other lets go: on a busy event
loop, only between turns. So the CPU timer interrupts the main thread instead. It has two blind
spots of its own, which the looks cover:
- Python handles a signal only after a call, or at the end of a loop. In an operator such as
  `a @ b`, our thread gets an echo of the signal, and sees the line if the GIL is free.
- The timer fires on the kernel's ticks, so work with a period of a few ticks keeps in step with
  it. But where the looks take the GIL by force, time after time, they are exact, and it rests.
"""

import sys
import time
from collections.abc import Callable
from types import FrameType

from _asyncmon_hook.cpu_timer import is_monitored
from asyncmon._probes import stacks
from asyncmon._probes.running_loops import own_loop
from asyncmon._probes.sampling import bytecode, kernel
from asyncmon._probes.sampling.accounts import Account, Spot
from asyncmon._probes.sampling.interrupts import interrupts
from asyncmon._probes.sampling.pace import Pace, Schedule
from asyncmon._probes.sampling.sightings import Look, Sighting
from asyncmon._probes.sampling.traces import DEEPEST, Trace, Traces
from asyncmon._probes.sampling.way import Way
from asyncmon._runtime import clock, signals

LONGEST_TICK_NS = 10_000_000
_SOONEST_NS = 2_000_000  # a moment that has passed when the timer is set would cut a wait
_SOONEST_HERE_NS = 200_000  # on the main thread, whose clock is not read from afar
_DELIVERY_NS = 15_000  # what a signal costs outside its handler
_TRACED_FOR_NS = 30 * 10**9
_STREAK = 8  # forced looks in a row
_REST = 3  # gaps, by which each of those puts the timer off


class MainThread:
    """`timer_here` gives the calling thread's innermost timer."""

    def __init__(
        self, account: Account, pace: Pace, traces: Traces, timer_here: Callable[[], str | None]
    ) -> None:
        self.account = account
        self.way = Way()
        self._pace = pace
        self._traces = traces
        self._timer_here = timer_here
        self._schedule = Schedule(pace, account.cpu_ns)
        self._inside: Spot | None = None  # the call or operator that holds up the signal's handler
        self._streak = 0
        self._traced_until_ns = 0  # a debugger or a profiler would see the handler

    @property
    def is_timed(self) -> bool:
        return bool(interrupts.due_ns)

    @property
    def needs_looks(self) -> bool:
        """Whether it is they that sample it as it computes, or are about to."""
        return not self.is_timed or self._streak > 1

    def start(self) -> None:
        """Set the timer, if this is the main thread. Otherwise a look will."""
        if signals.is_main_thread():
            self._look_for_tracer()
            self._find_loop()
            self._set_timer_here()

    def on_interrupt(self, frame: FrameType | None) -> None:
        """On the main thread, between any two of its instructions."""
        cpu_ns = time.thread_time_ns()
        late_ns = cpu_ns - (interrupts.due_ns or cpu_ns)
        # A sample stands for the moments up to its tick. Those after the last tick in a long call
        # are the next sample's, or that call would get the moments at both its ends.
        was_held_up = late_ns > kernel.TICK_NS + _SOONEST_HERE_NS
        weight = self._schedule.take(cpu_ns - kernel.TICK_NS // 2 if was_held_up else cpu_ns)
        inside = self._inside
        self._inside = None
        if weight:
            self._count(inside or self._spot_at(frame, late_ns), weight)
        self._look_for_tracer()
        self._find_loop()
        interrupts.note_signal()
        self.way.make_if_wanted()
        self._set_timer_here()
        self._pace.spent_ns += time.thread_time_ns() - cpu_ns + _DELIVERY_NS

    def is_held_up(self, cpu_ns: int) -> bool:
        """Whether the timer has run out, and the handler has not yet been called."""
        return 0 < interrupts.due_ns <= cpu_ns

    def take_for_handler(self, spot: Spot, cpu_ns: int) -> None:
        spot = self._spot_of_ctrl_c(spot.trace) or spot
        self._inside = spot
        if weight := self._schedule.take(cpu_ns):
            self._count(spot, weight)

    def note_sighting(self, spot: Spot, seen: Sighting, look: Look) -> bool:
        """Return whether its running is covered, so that the look has nothing to add."""
        cpu_ns = self.account.cpu_ns
        if seen.is_running and not look.was_forced:
            self._note_native_code(spot, cpu_ns)
        if seen.is_fair:
            self._streak = min(self._streak + 1, 2 * _STREAK)
        else:  # a stray one leaves a long streak standing
            self._streak //= 2
        if seen.is_fair and self._streak >= _STREAK:
            self._schedule.take(cpu_ns)
            self._set_timer_for_after(cpu_ns + _REST * self._pace.gap_ns)
            return False
        was_timed = self.is_timed
        self.keep_timed()
        return was_timed

    def keep_timed(self) -> None:
        """After a look: set the timer again, if something has stopped it."""
        if not self.is_timed:
            self._schedule.take(self.account.cpu_ns)
            self._inside = None
            self._set_timer_for_after(self.account.cpu_ns)

    def _count(self, spot: Spot, weight: int) -> None:
        self.account.exact[spot] += weight
        self.account.spot = self.account.spot or spot  # a long call may have let no look in

    def _note_native_code(self, spot: Spot, cpu_ns: int) -> None:
        """A look has found it computing without the GIL."""
        if bytecode.is_operator(spot.trace.instruction):
            interrupts.start_echo()
        if self.is_held_up(cpu_ns - LONGEST_TICK_NS):
            self.take_for_handler(spot, cpu_ns)

    def _find_loop(self) -> None:
        """A look cannot, if uvloop runs with no frame to know it by, or if it sees no frames."""
        if interrupts.loop is None or not stacks.can_look_often():
            interrupts.note_loop(own_loop() or interrupts.loop)

    def _set_timer_here(self) -> None:
        cpu_ns = time.thread_time_ns()
        due_ns = self._schedule.due_ns
        if (wanted_in_ns := self.way.wanted_in_ns()) is not None:
            due_ns = min(due_ns, cpu_ns + wanted_in_ns)
        self._set_timer(max(due_ns, cpu_ns + _SOONEST_HERE_NS))

    def _set_timer_for_after(self, cpu_ns: int) -> None:
        self._set_timer(max(self._schedule.due_ns, cpu_ns + _SOONEST_NS))

    def _set_timer(self, due_ns: int) -> None:
        is_traced = clock.real_ns() < self._traced_until_ns or is_monitored()
        interrupts.set(0 if is_traced else due_ns)

    def _look_for_tracer(self) -> None:
        """Only the main thread can tell, so a signal must try now and then if it has gone."""
        if sys.gettrace() is not None or sys.getprofile() is not None:
            self._traced_until_ns = clock.real_ns() + _TRACED_FOR_NS

    def _spot_at(self, frame: FrameType | None, late_ns: int) -> Spot:
        trace = self._traces.of(stacks.frames_up_from(frame, DEEPEST))
        is_late = late_ns > LONGEST_TICK_NS
        if is_late and (spot := self._spot_of_ctrl_c(trace)):
            return spot
        is_after_operator = is_late and not bytecode.is_call(trace.instruction)
        return Spot(trace, self._timer_here(), "earlier" if is_after_operator else "")

    def _spot_of_ctrl_c(self, now: Trace) -> Spot | None:
        """Where an uncaught one was raised. After a long call, its turn comes before ours."""
        error = getattr(sys, "last_value", None)
        if type(error) is not KeyboardInterrupt or error.__traceback__ is None:
            return None
        if not _has_done_nothing_since_error(now):
            return None
        return Spot(self._traces.of_traceback(error.__traceback__), None)


def _has_done_nothing_since_error(trace: Trace) -> bool:
    """At most a hook is being entered, or Python 3.13 prints the error with `traceback`."""
    frames = trace.shape("running").frames
    if not frames or frames[0].module == "traceback":
        return True
    return trace.depth == 1 and trace.instruction == "RESUME"
