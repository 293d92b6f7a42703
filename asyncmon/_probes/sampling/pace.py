"""When samples are due: at random, and no more often than their cost allows."""

import random

USUAL_INTERVAL_NS = 20_000_000

_SHARE = 0.0025  # of a core, at the usual interval. Tasks and the windows' ends come on top.
_RATION = 0.001
_FIRST_RATION = 0.04  # so that a short run has enough looks
_HALVED_BY_NS = 10_000_000  # of CPU time
_ENOUGH = 300  # gaps in the age. Samples that are thinned out so are as good as 600 even ones.
_SHARE_FOR_ENOUGH = 0.02
_REVIEW_NS = 250_000_000
_LONGEST_STRETCH = 250
_STEEPEST = 1.5  # by which one review lengthens the gap


class Pace:
    """The mean time between samples. It is the interval, unless that would cost too much.

    A sample weighs as much as its gap, so a few long gaps would drown out all the samples before
    them. Therefore a young recording may spend more, to keep its gap a small part of its age.
    """

    def __init__(self, interval_ns: int, now_ns: int) -> None:
        self.interval_ns = interval_ns
        self.gap_ns = interval_ns
        self._began_ns = now_ns
        self.spent_ns = 0
        """CPU time since the last review. Whoever samples adds to it."""
        self._reviewed_ns = now_ns

    @property
    def generosity(self) -> float:
        """Who asks for a shorter interval pays for it."""
        return max(USUAL_INTERVAL_NS / self.interval_ns, 1)

    def review(self, now_ns: int) -> None:
        passed_ns = now_ns - self._reviewed_ns
        if passed_ns < _REVIEW_NS:
            return
        self._reviewed_ns = now_ns
        share = self.spent_ns / passed_ns / self.generosity
        self.spent_ns = 0
        precise_ns = (now_ns - self._began_ns) / _ENOUGH
        precise_ns = max(precise_ns, self._gap_for(share / _SHARE_FOR_ENOUGH))
        gap_ns = min(self._gap_for(share / _SHARE), precise_ns)
        self.gap_ns = int(min(max(gap_ns, self.interval_ns), self.interval_ns * _LONGEST_STRETCH))

    def _gap_for(self, excess: float) -> float:
        """Costs are noisy, and hold whatever a collection that began in our code took."""
        return float(self.gap_ns * min(max(excess, 0.1) ** 0.5, _STEEPEST))


class Schedule:
    """Moments on some clock, whose distances vary, so that no periodic work keeps in step.

    They do not depend on when samples are really taken. So a sample that a long call has held up
    stands for just the moments that fell into that call.
    """

    def __init__(self, pace: Pace, now_ns: int) -> None:
        self._pace = pace
        self._random = random.Random().random  # the program's own numbers stay as they are
        self._skipped_ns = 0
        self.due_ns = now_ns + int(pace.gap_ns * self._random())

    def thin_out(self, factor: int) -> None:
        """Put the next moment off, so that it stands for so many."""
        self._skipped_ns = (factor - 1) * self._pace.gap_ns
        self.due_ns += self._skipped_ns

    def take(self, now_ns: int) -> int:
        """Pass the moments up to now, and return the nanoseconds that they stand for."""
        gap_ns = self._pace.gap_ns
        skipped_ns = self._skipped_ns
        self._skipped_ns = 0
        count = max((now_ns - self.due_ns) // gap_ns - 2, 0)
        self.due_ns += count * gap_ns
        while self.due_ns <= now_ns:
            self.due_ns += int(gap_ns * (0.5 + self._random()))
            count += 1
        return count * gap_ns + skipped_ns


class Ration:
    """When work may next be done whose cost grows with the program, as a look at its tasks does."""

    def __init__(self, pace: Pace, now_ns: int) -> None:
        self.due_ns = now_ns
        self._pace = pace
        self._spent_ns = 0
        self._last_cost_ns = 1_000_000

    def charge(self, cost_ns: int, now_ns: int) -> None:
        usual_ns = min(cost_ns, 2 * self._last_cost_ns)  # a collection may have fallen into one
        self._last_cost_ns = cost_ns
        self._spent_ns += usual_ns
        share = max(_FIRST_RATION * 0.5 ** (self._spent_ns / _HALVED_BY_NS), _RATION)
        self.due_ns = now_ns + int(usual_ns / (share * self._pace.generosity))
