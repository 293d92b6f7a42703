"""Timing the turns of one thread's loops.

That thread measures its own turns, and clears `_turn` only once it has passed a long one on. The
sampler's thread writes `_sightings` alone, and marks them with the start of their turn, so a late
sample is never taken for the next turn's.
"""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import NamedTuple

from asyncmon._runtime import native
from asyncmon._runtime.clock import Deadline, real_ns
from asyncmon._runtime.loops import Task
from asyncmon._runtime.patching import Function
from asyncmon.testing._guards.allowance import allowances_for
from asyncmon.testing._guards.pauses import Collections, Pauses
from asyncmon.testing._guards.samples import Sample, Seen
from asyncmon.testing._guards.turns import Turn, context_in, work_of
from asyncmon.testing._guards.usage import own_time, usage_at_end, usage_at_start

_POLL = 0.0005  # seconds


class LongTurn(NamedTuple):
    work: Task | Function
    thread_id: int
    held: int  # nanoseconds
    length: int  # nanoseconds by the wall clock, less the pauses
    seen: Seen
    seen_on_time: Seen  # a late look does not show where the time before it went
    has_ended: bool


@dataclass
class _Sightings:
    began: int  # the turn's start
    last: int  # when it was last seen
    seen: Seen = field(default_factory=Counter)
    seen_on_time: Seen = field(default_factory=Counter)


class TurnTimer:
    """Gives `on_long_turn` each turn of the calling thread whose own code outlasts the limit."""

    def __init__(
        self,
        limit_ns: int,
        tests_thread: int,
        collections: Collections,
        on_long_turn: Callable[[LongTurn], None],
    ) -> None:
        self._limit = limit_ns
        self._tests_thread = tests_thread
        self._on_long_turn = on_long_turn
        self._thread_id = get_ident()
        self._turn: Turn | None = None  # the one that is running
        self._work: Task | Function | None = None  # of that turn
        self._began = 0  # when the latest turn did
        self._sightings: _Sightings | None = None
        # Reading the usage costs several turns' worth, so short turns share one reading.
        self._usage_expires = 0
        self._pauses = Pauses(collections)

    @property
    def has_timed(self) -> bool:
        return self._began > 0

    @property
    def turn(self) -> Turn | None:
        return self._turn

    def begin_turn(self, turn: Turn) -> None:
        if self._turn is not None:
            self.end_turn()
        now = real_ns()
        if now >= self._usage_expires:
            self._read_usage(now - self._limit // 10)
            now = real_ns()
        self._began = now
        self._work = work_of(turn)
        self._turn = turn

    def end_turn(self) -> None:
        turn = self._turn
        if turn is None:
            return
        try:
            if self._pauses.is_open:  # by an allowance that awaits
                self._pauses.close_all()
                self._judge()
            elif real_ns() - self._began > self._limit and not self._is_allowed(turn):
                self._judge()
        finally:
            self._turn = None
            self._work = None

    def pause(self) -> None:
        if self._turn is not None:
            self._pauses.open()

    def resume(self) -> None:
        if self._pauses.is_open:
            self._pauses.close()
        elif self._turn is not None:  # the pause began in an earlier turn, so start this one anew
            turn = self._turn
            self._turn = None
            self._read_usage(real_ns())
            self._began = real_ns()
            self._turn = turn

    def finish(self, deadline: Deadline) -> None:
        """Judge the turn that is running. Another thread's may have answered, and then blocked."""
        if get_ident() == self._thread_id:
            self.end_turn()
            return
        began = self._began
        while (turn := self._turn) is not None and self._began == began:
            if self._pauses.is_open or self._is_allowed(turn):
                return
            if not deadline.left:
                self._judge_unended(began)
                return
            native.sleep(_POLL)

    def sample(self) -> float:
        """Note where a long turn is, and return the seconds until the next look.

        It runs on the sampler's thread, and disturbs no turn that is shorter than half the limit.
        """
        began = self._began
        now = real_ns()
        if self._turn is None:
            return self._limit / 2e9
        due = began + self._limit // 2
        if now < due:
            return (due - now) / 1e9
        sample = Sample.of_thread(self._thread_id)
        if self._began == began and self._turn is not None:
            sightings = self._sightings
            if sightings is None or sightings.began != began:
                sightings = _Sightings(began, due - self._limit // 4)
                self._sightings = sightings
            time = self._pauses.unpaused(sightings.last, now)
            if time > 0:
                sightings.seen[sample] += time
                if time <= self._limit / 2 + sys.getswitchinterval() * 1e9:
                    sightings.seen_on_time[sample] += time
            sightings.last = now
        return self._limit / 4e9

    def _read_usage(self, since: int) -> None:
        self._pauses.forget()
        self._usage = usage_at_start(since)
        self._usage_expires = self._usage.wall + self._limit // 10

    def _is_allowed(self, turn: Turn) -> bool:
        allowances = allowances_for(context_in(turn), self._tests_thread)
        return any(allowance.covers(self._thread_id, self._began) for allowance in allowances)

    def _judge(self) -> None:
        """Pass on a turn that was long by the clock, if its own code is to blame for that."""
        seen = self._seen()
        usage = usage_at_end()
        paused = self._pauses.total(self._usage.wall, usage.wall)
        by_clock = usage.wall - self._began  # the first reading may be older than the turn
        held = min(own_time(self._usage, usage, paused), by_clock)
        length = min(usage.wall - self._usage.wall - paused.wall, by_clock)
        if held > self._limit:
            turn = LongTurn(self._work, self._thread_id, held, length, *seen, has_ended=True)
            self._on_long_turn(turn)

    def _judge_unended(self, began: int) -> None:
        """By the clock, as only its own thread can read its usage."""
        held = real_ns() - max(began, self._pauses.last_end)
        turn = LongTurn(self._work, self._thread_id, held, held, *self._seen(), has_ended=False)
        if held > self._limit and self._turn is not None and self._began == began:
            self._on_long_turn(turn)

    def _seen(self) -> tuple[Seen, Seen]:
        """By all looks, and by those that came on time."""
        sightings = self._sightings
        if sightings is None or sightings.began != self._began:
            return Counter(), Counter()
        on_time = _copy(sightings.seen_on_time)  # first, so that the other has all of it
        return _copy(sightings.seen), on_time


def _copy(seen: Seen) -> Seen:
    return Counter(dict(list(seen.items())))  # a late sample may still come
