"""Where in a run's steps a series was logged, whatever is selected of it or replaced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from asyncmon._log.windows import WindowLine

MOST_PASSES = 10
"""Later ones are pooled, so that steps which start over at each epoch take bounded memory."""


@dataclass(slots=True, eq=False)
class Trail:
    """Of one series, or one name of events, in one process. A pass ends where steps start over."""

    name: str
    kind: str = "samples"
    """That of its stat, or "event"."""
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
    """In how many steps it was logged, as far as its windows tell."""
    restarts: int = 0
    passes: tuple[int, int] = (0, 0)
    """The restarts before its latest window's first sample, and before the last."""
    kept_before: float = math.inf
    """No earlier step of it is replaced."""
    replaced: int = 0
    """How many of the selected windows a later attempt replaced."""
    kept_until: float = -math.inf
    """The step of its last window that stands."""
    kept_restarts: int = 0
    """The restarts before that window's end."""
    latest: float = -math.inf
    """The step of its latest window."""

    @property
    def is_event(self) -> bool:
        return self.kind == "event"

    def keep_up_with(self, densest: "Trail", window: WindowLine, step: int) -> None:
        """What is logged once in a fold, say, does not show by itself that steps start over."""
        restarts = densest.restarts - window.restarts
        if restarts > self.restarts and 0 <= step - densest.latest <= 1:
            self.restarts = restarts
            self.latest = -math.inf

    def follow(self, window: WindowLine, step: int) -> int:
        """Return the last step that the window is known to hold work of."""
        latest = self.latest
        self.latest = step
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
        if window.sample is None:
            self.points += max(step - begins, 0)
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
    whole = Trail(trails[0].name, min(trails, key=lambda trail: trail.is_event).kind)
    early = sorted({step for trail in trails for step in (trail.first, trail.second)} | {math.inf})
    whole.first = early[0]
    whole.second = early[min(1, len(early) - 1)]
    whole.last = max(trail.last for trail in trails)
    whole.points = max(trail.points for trail in trails)
    whole.restarts = max(trail.restarts for trail in trails)
    whole.kept_restarts, whole.kept_until = max((t.kept_restarts, t.kept_until) for t in trails)
    return whole
