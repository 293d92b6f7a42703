"""What a rule may look at."""

import functools
from collections.abc import Callable, Iterable

from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.steps import StepBins, steady_steps
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.series import LoggedSeries, Process
from asyncmon.runs._read.training import training


class RunFacts:
    """One run, as it was read. What later attempts replace is left out of all of it."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        """All that the logs hold, such as `events`, `fields()` and `incidents`."""
        self.last_attempt = last_attempt_of(contents.processes)
        """Its processes, by rank. Empty without run events."""
        self.last_training = last_attempt_of(training(contents.processes))
        """The same, but passing over attempts that only evaluated."""

    @functools.cached_property
    def stats(self) -> list[LoggedSeries]:
        """A series for each stat, set of labels and process."""
        return self.contents.stats()

    @functools.cached_property
    def steps(self) -> StepBins:
        """The steps after the warm-up, with the timers within them."""
        return steady_steps(self.stats)


Rule = Callable[[RunFacts], Iterable[Finding]]


def last_attempt_of(processes: list[Process]) -> list[Process]:
    tracked = [process for process in processes if process.start is not None]
    last = max((process.attempt for process in tracked), default=0)
    latest = [process for process in tracked if process.attempt == last]
    return sorted(latest, key=lambda process: process.rank or 0)
