"""A process's samples of stacks, in memory that does not grow with the log."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from asyncmon._probes.sampling.window import Actor, CodeLine, Maker, StackWindow, State
from asyncmon._sites.stack import Seconds, Stack
from asyncmon.runs._read.incidents import fit_together

MOST_PERIODS = 32
"""Of one process. More windows than that are joined."""
MOST_STACKS = 50_000
"""Different ones in a run. Later ones keep only the user's line, and then no frame."""

_MOST_PERIODS_IN_RUN = 2048
_FEWEST_PERIODS = 3
_LONGEST = 1e12  # seconds; more is damage


@dataclass(eq=False)
class Period:
    """One or more windows in a row. The fields are those of `StackWindow`."""

    end_ns: int
    seconds: float
    step_before: int | None
    step: int | None
    times: Seconds
    totals: Counter[str]  # of the figures that add up
    tasks: int
    compilations: int
    compilations_before: int = 0

    @property
    def start_ns(self) -> float:
        return self.end_ns - self.seconds * 1e9

    @property
    def steps(self) -> int:
        if self.step_before is None or self.step is None:
            return 0
        return max(self.step - self.step_before, 0)

    def share_within(self, start_ns: float, end_ns: float) -> float:
        overlap = min(end_ns, self.end_ns) - max(start_ns, self.start_ns)
        return min(max(overlap / 1e9, 0) / self.seconds, 1)

    def take_in(self, later: "Period") -> None:
        self.end_ns = later.end_ns
        self.seconds += later.seconds
        self.step = later.step
        self.times = added([(self.times, 1), (later.times, 1)])
        self.totals.update(later.totals)
        self.tasks = later.tasks
        self.compilations = later.compilations


@dataclass
class Samples:
    """All that one process has logged of them."""

    periods: list[Period] = field(default_factory=list)
    cores: float = 0.0
    maker: Maker | None = None
    timed_out: Counter[tuple[Any, ...]] = field(default_factory=Counter)
    """By timer, file, line and function."""

    def shorten_to(self, most: int) -> None:
        """Join the shortest neighbours, but never the start-up with the steps."""
        periods = self.periods
        while len(periods) > most:
            pairs = itertools.pairwise(periods)
            lengths = [
                one.seconds + later.seconds
                if (one.step_before is None) == (later.step_before is None)
                else math.inf
                for one, later in pairs
            ]
            index = lengths.index(min(lengths))
            periods[index].take_in(periods.pop(index + 1))


class Stacks:
    """Those of one run."""

    def __init__(self) -> None:
        self.damaged = 0
        """How many events could not be read."""
        self._known: dict[tuple[Any, ...], Stack] = {}
        self._lines: dict[CodeLine, CodeLine] = {}
        self._processes = 0

    @property
    def lines(self) -> Iterable[CodeLine]:
        return self._lines

    def add(self, samples: Samples, data: dict[str, Any], time_ns: int, step: int | None) -> None:
        try:
            window = msgspec.convert(data, StackWindow)
            period = self._period_of(window, time_ns, step)
        except (msgspec.ValidationError, ValueError, LookupError):
            self.damaged += 1
            return
        if samples.periods:
            period.compilations_before = samples.periods[-1].compilations
        else:
            self._processes += 1
        samples.periods.append(period)
        samples.cores = window.cores
        samples.maker = window.maker or samples.maker
        for timed_out in window.timed_out:
            timer, count, *place = msgspec.structs.astuple(timed_out)
            samples.timed_out[timer, *place] += count
        self._shorten(samples)

    def can_take_in(self, later: Self) -> bool:
        return fit_together(self._known, later._known, MOST_STACKS - 1)

    def take_in(self, later: Self, of_processes: Iterable[Samples]) -> None:
        """Add those of other processes, whose samples then have this run's `Stack` objects."""
        self.damaged += later.damaged
        own = {stack: self._stack_of(*key) for key, stack in later._known.items()}
        for samples in of_processes:
            for period in samples.periods:
                period.times = {own[stack]: seconds for stack, seconds in period.times.items()}
            if samples.periods:
                self._processes += 1
                self._shorten(samples)

    def _shorten(self, samples: Samples) -> None:
        room = max(_MOST_PERIODS_IN_RUN // self._processes, _FEWEST_PERIODS)
        samples.shorten_to(min(room, MOST_PERIODS))

    def _period_of(self, window: StackWindow, time_ns: int, step: int | None) -> Period:
        lines = []
        for frame in window.frames:
            lines.append(
                CodeLine(*window.files[frame.file], frame.line, frame.function, frame.source)
            )
        times: Seconds = defaultdict(float)
        for sample in window.samples:
            own = tuple(lines[index] for index in sample.frames)
            key = (sample.state, sample.actor, own, sample.end, sample.is_on_loop, sample.timer)
            times[self._stack_of(*key)] += sample.seconds
        names = ("approximate", "cpu", "ready", "throttled", "backlog")
        totals: Any = Counter({name: getattr(window, name) for name in names})
        figures = [*times.values(), *totals.values(), window.cores, window.tasks]
        figures += [window.compilations, abs(window.step_before or 0) // 10**7]
        figures += [timed_out.count for timed_out in window.timed_out]
        if not (0 < window.seconds < _LONGEST and all(0 <= one < _LONGEST for one in figures)):
            raise ValueError("a time is out of range")
        times = {stack: seconds for stack, seconds in times.items() if seconds}
        return Period(
            time_ns,
            window.seconds,
            window.step_before,
            step,
            times,
            totals,
            window.tasks,
            window.compilations,
        )

    def _stack_of(
        self, state: State, actor: Actor, lines: tuple[CodeLine, ...], *rest: Any
    ) -> Stack:
        if (known := self._known.get((state, actor, lines, *rest))) is not None:
            return known
        if len(self._known) >= 2 * MOST_STACKS:
            lines = ()
        elif len(self._known) >= MOST_STACKS:
            lines = tuple(line for line in lines if line.source is not None)[-1:]
        lines = tuple(self._lines.setdefault(line, line) for line in lines)
        key: Any = (state, actor, lines, *rest)
        return self._known.setdefault(key, Stack(*key))


def added(parts: Iterable[tuple[Seconds, float]]) -> Seconds:
    """The sum of these, each times its factor."""
    total: Seconds = defaultdict(float)
    for times, factor in parts:
        if factor:
            for stack, seconds in times.items():
                total[stack] += seconds * factor
    return dict(total)


def times_in(periods: Iterable[Period]) -> Seconds:
    return added((period.times, 1) for period in periods)


def seconds_in(periods: Iterable[Period]) -> float:
    return sum(period.seconds for period in periods)
