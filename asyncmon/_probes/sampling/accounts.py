"""Each thread's time in a window, and the stacks that it is shared out among.

The clocks say how long a thread ran and waited. The samples only say where, so a bias in when they
are taken cannot move time from one state to the other.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from asyncmon._probes.sampling.sightings import Look, Sighting
from asyncmon._probes.sampling.traces import Trace
from asyncmon._probes.sampling.window import Actor, End, State

_NOTICEABLE = 0.1  # of a window; a thread that ran for less is not worth a caveat
_PREEMPTED = 3  # times as long as it is kept waiting after sleeps, since sleepers go first


class Spot(NamedTuple):
    """Where a thread or a task was."""

    trace: Trace
    timer: str | None
    end: End = ""


class Spent(NamedTuple):
    state: State
    actor: Actor
    spot: Spot
    nanoseconds: float


class Account:
    """One thread's. All times are nanoseconds, and the counters hold weights."""

    def __init__(self, native_id: int | None, cpu_ns: int, is_main: bool) -> None:
        self.native_id = native_id
        self.is_main = is_main
        self.cpu_ns = cpu_ns  # at the last look
        self.spot: Spot | None = None  # likewise
        self.has_moved_unseen = True  # so that `spot` is out of date
        self.exact: Counter[Spot] = Counter()  # samples of it running, which have no bias
        self._guessed: Counter[Spot] = Counter()  # those that may have
        self._blocked: Counter[Spot] = Counter()
        self._unsure: Counter[Spot] = Counter()  # it may have waited there, or only for the GIL
        self._still: Counter[Spot] = Counter()  # the time between looks in which it never ran
        self._ran = 0
        self._rest = 0  # the other time between looks

    def stood_still(self, passed: int) -> None:
        assert self.spot is not None
        self._still[self.spot] += passed

    def moved(self, ran: int, passed: int) -> None:
        self._ran += ran
        self._rest += passed - ran

    def note_waiting(self, spot: Spot, seen: Sighting, look: Look, is_contended: bool) -> None:
        """As evidence of where it waits. `is_contended` if other threads are at work too."""
        if seen.is_running and look.was_forced and is_contended:
            self._blocked[spot._replace(end="gil")] += look.weight
        elif seen.is_running or seen.held_us_up:
            self._unsure[spot] += look.weight
        else:
            self._blocked[spot] += look.weight

    def note_running(self, spot: Spot, seen: Sighting, look: Look) -> None:
        """As evidence of where it runs."""
        if seen.is_fair or (seen.is_running and look.is_prompt):
            self.exact[spot] += look.weight
        elif seen.is_running:
            self._guessed[spot] += look.weight
        elif seen.held_us_up:
            self._guessed[spot._replace(end="earlier")] += look.weight

    def can_place(self, ran: int) -> bool:
        """Whether it holds at least so much running time, and a sample that says where."""
        return self._ran >= ran and bool(self.exact)

    def settle(self, ready: float, is_timed: bool) -> tuple[list[Spent], float]:
        """Share out its time, and begin anew. Also return how much of it rests on guesses.

        `ready` is its time without a core. If it `is_timed`, an exact
        sample is sure to come, and time is kept for that.
        """
        if self.spot is None:
            return [], 0.0
        actor = self._actor()
        ready = self._preempted(ready)
        running = self._ran + ready
        exact, self.exact = self.exact, Counter()  # first, as the signal's handler adds to it
        weights = exact + self._guessed
        if not weights and not is_timed:
            weights[self.spot._replace(end="earlier")] = 1
        spent = list(_shared("running", actor, running, weights))
        waits = self._blocked or self._unsure or Counter([self.spot])
        spent += _shared("waiting", actor, self._rest - ready, waits)
        spent += _shared("waiting", actor, self._still.total(), self._still)

        guessed = 0.0
        if weights:
            if running > _NOTICEABLE * (self._ran + self._rest + self._still.total()):
                guessed = running * (1 - exact.total() / weights.total())
            self._ran = 0
        self._rest = 0
        for counter in (self._guessed, self._blocked, self._unsure, self._still):
            counter.clear()
        return spent, guessed

    def _preempted(self, ready: float) -> float:
        """The part that counts as running. A thread also waits for a core after each sleep."""
        ready = min(ready, max(self._rest, 0))
        blocked = self._rest - ready + self._still.total()
        computing = _PREEMPTED * self._ran
        return ready * computing / (computing + blocked) if computing else 0

    def _actor(self) -> Actor:
        assert self.spot is not None
        if self.is_main:
            return "main thread"
        if self.spot.trace.is_pools:
            return "worker"
        return "thread" if self._ran else "idle"


def _shared(state: State, actor: Actor, total: float, weights: Counter[Spot]) -> Iterator[Spent]:
    whole = weights.total()
    if total > 0 and whole:
        for spot, weight in weights.items():
            yield Spent(state, actor, spot, total * weight / whole)
