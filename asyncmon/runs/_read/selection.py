"""Which part of a log the user asked for, and how it is to be kept."""

import functools
import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from typing import Any

from asyncmon._events.matching import Patterns


@dataclass
class Selection:
    globs: list[str] = field(default_factory=list)
    since_ns: float = -math.inf
    until_ns: float = math.inf
    steps: tuple[float, float] | None = None
    by_step: bool = True
    """Whether curves run along the steps where there are any, or always along the time."""
    bands: bool = False
    """Keep the samples of each bin, for quantiles along a curve."""
    keep_windows: bool = False
    """Keep every window, for a table of them."""
    attempt: int | None = None
    """Only this one, as it was logged."""

    def __post_init__(self) -> None:
        self.is_timed = (self.since_ns, self.until_ns) != (-math.inf, math.inf)
        self.is_narrow = self.is_timed or self.steps is not None
        matches = Patterns(self.globs).matches if self.globs else lambda name: True
        self.names: Callable[[str], bool] = functools.lru_cache(2**14)(matches)
        """Whether a name is selected."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, astuple(self)

    def covers(self, time_ns: int, step: int | None) -> bool:
        """Whether it lies in the ranges. Without a time or a step, it lies in no range of them."""
        if self.is_timed and not (time_ns and self.since_ns <= time_ns <= self.until_ns):
            return False
        if self.steps is None:
            return True
        first, last = self.steps
        return step is not None and first <= step <= last
