"""Where in a run's steps a series was logged, whatever is selected of it or replaced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from asyncmon._log.windows import Window

MOST_PASSES = 10
"""Later ones are pooled, so that steps which start over at each epoch take bounded memory."""


@dataclass(slots=True, eq=False)
class Trail:
    """Of one series, or one name of events, in one process. A pass ends where steps start over."""

    name: str
    is_event: bool = False
    is_followed: bool = True
    """False for what asyncmon logs by itself, which says nothing of the program's steps."""
    earlier_passes: int = 0
    """Those that the attempts before had finished."""
    first: float = math.inf
    second: float = math.inf
    """The first two steps of its first pass."""
    last: float = -math.inf
    """The greatest."""
    points: int = 0
    """How many windows, or steps with events."""
    restarts: int = 0
    passes: tuple[int, int] = (0, 0)
    """The restarts before its latest window's first sample, and before the last."""
    kept_before: float = math.inf
    """No earlier step of it is replaced."""
    replaced: int = 0
    """How many of the selected windows a later attempt replaced."""
    _latest: float = -math.inf

    def follow(self, window: Window, step: int) -> int:
        """Return the last step that the window is known to hold work of."""
        latest = self._latest
        self._latest = step
        if window.first_step is None and step > latest >= self.second and not self.restarts:
            self.points += 1  # nearly every window, so in short
            if step > self.last:
                self.last = step
            return step
        begins = step if window.first_step is None else window.first_step
        if begins > step and not window.restarts:  # no step ended in it
            self.passes = self.restarts, self.restarts
            # What is logged at each step belongs to the next. A final evaluation belongs to none.
            return begins if step == latest else step
        if begins <= self.first and begins < latest:
            self.restarts += 1
        if self.second == math.inf and not self.restarts:
            self._begin(begins, step)
        if self.restarts or window.restarts:
            self.passes = self.restarts, self.restarts + window.restarts
            self.restarts += window.restarts
        if step > self.last:
            self.last = step
        self.points += 1
        return step

    def follow_event(self, step: int) -> None:
        if step > self.last:
            if self.second == math.inf:
                self._begin(step, step)
            self.last = step
            self.points += 1

    def pass_name(self) -> str:
        """Of its latest window: "2", or "1-2" if that holds samples of both."""
        numbers = [self.earlier_passes + restarts + 1 for restarts in self.passes]
        names = [str(n) if n <= MOST_PASSES else f"{MOST_PASSES + 1}+" for n in numbers]
        return "-".join(dict.fromkeys(names))

    def _begin(self, begins: int, step: int) -> None:
        self.first = min(self.first, begins)
        if step > self.first:
            self.second = begins if begins > self.first else begins + 1


def joined(trails: Sequence[Trail]) -> Trail:
    """One name's, over its labels and an attempt's processes."""
    whole = Trail(trails[0].name, all(trail.is_event for trail in trails))
    early = sorted({step for trail in trails for step in (trail.first, trail.second)} | {math.inf})
    whole.first = early[0]
    whole.second = early[min(1, len(early) - 1)]
    whole.last = max(trail.last for trail in trails)
    whole.points = max(trail.points for trail in trails)
    whole.restarts = max(trail.restarts for trail in trails)
    return whole
