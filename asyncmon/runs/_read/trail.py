"""Where in a run's steps a series was logged, whatever is selected of it or replaced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from asyncmon._log.windows import WindowLine

MOST_PASSES = 10
"""Later ones are pooled, so that steps which start over at each epoch take bounded memory."""
_LATER_PASSES = f"{MOST_PASSES + 1}+"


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
    """The first two steps of its first pass. Each is infinite until it has been seen."""
    last: float = -math.inf
    """Its greatest step."""
    points: int = 0
    """In how many steps it was logged, as far as its windows tell."""
    restarts: int = 0
    """How often its steps have started over."""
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
        """Start over where `densest` did, which what is logged once in a fold cannot show."""
        restarts = densest.restarts - window.restarts
        is_at_the_same_step = 0 <= step - densest.latest <= 1
        if restarts > self.restarts and is_at_the_same_step:
            self.restarts = restarts
            self.latest = -math.inf

    def follow(self, window: WindowLine, step: int) -> int:
        """Take note of a window, and return the last step that it is known to hold work of."""
        previous = self.latest
        self.latest = step
        is_one_step = window.first_step is None
        if is_one_step and step > previous >= self.second and not self.restarts:
            # Nearly every window just goes on with the first pass, so this is the rest in short.
            self.points += 1
            if step > self.last:
                self.last = step
            return step

        begins = step if window.first_step is None else window.first_step
        holds_no_steps_end = begins > step and not window.restarts
        if holds_no_steps_end:
            self.passes = (self.restarts, self.restarts)
            # What is logged at each step belongs to the next. A final evaluation belongs to none.
            is_logged_at_each_step = step == previous
            return begins if is_logged_at_each_step else step

        starts_over = begins <= self.first and begins < previous
        if starts_over:
            self.restarts += 1
        if self.second == math.inf and not self.restarts:
            self._note_first_steps(begins, step)
        if self.restarts or window.restarts:
            self.passes = (self.restarts, self.restarts + window.restarts)
            self.restarts += window.restarts
        if step > self.last:
            self.last = step
        if window.sample is None:  # several samples, so perhaps one in each of its steps
            self.points += max(step - begins, 0)
        self.points += 1
        return step

    def follow_event(self, step: int) -> None:
        if step > self.last:
            if self.second == math.inf:
                self._note_first_steps(step, step)
            self.last = step
            self.points += 1

    def pass_name(self) -> str:
        """Of its latest window: "2", or "1-2" if that holds samples of both."""
        names = []
        for restarts in self.passes:
            number = self.earlier_passes + restarts + 1
            name = str(number) if number <= MOST_PASSES else _LATER_PASSES
            if name not in names:
                names.append(name)
        return "-".join(names)

    def _note_first_steps(self, begins: int, step: int) -> None:
        """Set `first` and `second` from a window that holds the steps from `begins` to `step`."""
        self.first = min(self.first, begins)
        if step > self.first:
            self.second = begins if begins > self.first else begins + 1


def joined(trails: Sequence[Trail]) -> Trail:
    """One trail for a name, over its labels and an attempt's processes."""
    stats = [trail for trail in trails if not trail.is_event]
    example = (stats or trails)[0]
    early_steps = {trail.first for trail in trails} | {trail.second for trail in trails}
    first = min(early_steps)
    kept_restarts, kept_until = max((trail.kept_restarts, trail.kept_until) for trail in trails)
    return Trail(
        name=example.name,
        kind=example.kind,
        first=first,
        second=min(early_steps - {first}, default=math.inf),
        last=max(trail.last for trail in trails),
        points=max(trail.points for trail in trails),
        restarts=max(trail.restarts for trail in trails),
        kept_restarts=kept_restarts,
        kept_until=kept_until,
    )
