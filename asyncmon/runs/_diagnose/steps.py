"""A run's steps and the timers within them, on common bins, with and without the warm-up."""

import itertools
from collections.abc import Sequence

import numpy as np

from asyncmon._events.names import OWN_PREFIX
from asyncmon._metrics.series.stat_names import is_training_step
from asyncmon._numpy import Floats
from asyncmon.runs._read.curve import COUNT, END, ROWS, SELF_TIME, STEP, SUM, Axis, Curve
from asyncmon.runs._read.groups import grouped, local_first
from asyncmon.runs._read.series import LoggedSeries
from asyncmon.runs._read.training import training

WORK_COUNTERS = ("train/tokens", "train/samples")
SHORTEST_STEP = 1e-3  # below it, the clock and the interpreter make most of any difference
FEWEST_STEPS = 8
STANDARD_ERRORS = 4  # by which a difference must exceed the noise

_WARM_UP_SHARE = 0.1
_LONGEST_WARM_UP = 1 / 3
_WARM_UP_STEPS = 3
_STILL_WARMING = 1.25  # times the later steps
_ENOUGH_BINS = 6  # to do without one
_ENOUGH_STEPS = 30  # for an attempt to stand for the run


class StepBins:
    """Arrays with an item for each bin. `seconds` and `counts` are summed over the processes.

    A step's time is that of the step timer or, without one, the clock's from step to step.
    """

    def __init__(self, stats: Sequence[LoggedSeries], by_clock: bool = False) -> None:
        stats = list(filter(_is_programs, local_first(stats)))
        # A helper's steps are its parent's, roughly, and a script's scalars may count anything.
        in_step = [one for one in stats if not (one.has_own_steps or one.process.is_helper)]
        stats = in_step or stats
        has_steps = any("step" in series.curves for series in stats)
        self.axis: Axis = "step" if has_steps else "time"
        self.stats = [series for series in stats if self.axis in series.curves]
        times = [series for series in self.stats if series.is_time]
        self.times: dict[str, list[LoggedSeries]] = grouped(times, lambda series: series.name)
        """The stats in seconds, whether they came from a timer or from `record`."""
        self.timer = None if by_clock else _step_timer(self.times)
        self.timers = {
            name: group
            for name, group in self.times.items()
            if group[0].kind == "timer" or name == self.timer
        }
        whole = Curve.join(series.curves[self.axis] for series in self.stats)
        self._width = whole.width
        self._keys = whole.keys
        self.all = whole.table
        if self.timer is None:
            self.seconds, self.counts = self.clock(self.stats)
            self.processes = len(by_writer(self.stats))
        else:
            table = self.table(self.times[self.timer])
            self.seconds = table[SUM]
            self.counts = table[COUNT]
            self.processes = len(by_writer(self.times[self.timer]))

    def table(self, group: Sequence[LoggedSeries]) -> Floats:
        """The rows of a curve of all these series."""
        curves = [series.curves[self.axis] for series in group if self.axis in series.curves]
        if not curves:
            return Curve(np.empty((ROWS, 0))).on(self._keys)
        return Curve.join(curves, self._width).on(self._keys)

    def sums_of(self, name: str) -> Floats:
        """What all series of this name add up to in each bin."""
        sums: Floats = self.table([series for series in self.stats if series.name == name])[SUM]
        return sums

    def clock(self, group: Sequence[LoggedSeries]) -> tuple[Floats, Floats]:
        """The wall time from each bin's last step back to the bin before, and the steps in it."""
        seconds = np.zeros(len(self._keys))
        counts = np.zeros(len(self._keys))
        for own in by_writer(group):
            densest = max(own, key=lambda series: series.trail.points or series.windows)
            passes = [series for series in own if series.trail is densest.trail]
            for one_pass in passes:
                table = self.table([one_pass])
                [used] = np.nonzero(~np.isnan(table[STEP]))
                elapsed = np.diff(table[END, used]) / 1e9
                taken = np.diff(table[STEP, used])
                seconds[used[1:]] += np.where(elapsed > 0, elapsed, 0)
                counts[used[1:]] += np.where(elapsed > 0, taken, 0)
        return seconds, counts

    def parts(self) -> dict[str, Floats]:
        """Each timer's self time within the steps. If no nesting is known, each timer's time."""
        is_nested = any(series.paths for series in self.times.get(self.timer or "", ()))
        parts = {}
        for name, group in self.timers.items():
            is_part = self.holds(name) if is_nested else name != self.timer
            if is_part:
                parts[name] = self.table(group)[SELF_TIME]
        return parts

    def holds(self, name: str) -> bool:
        """Whether that timer's time is known to be a part of `seconds`."""
        paths = [path for series in self.times[name] for path in series.paths]
        return self.timer is None or any(self.timer in path for path in paths)

    def work(self, counter: str) -> float:
        """What all processes add to a counter in a step. Ask before any bins are dropped."""
        sums = self.sums_of(counter)
        [raised] = np.nonzero(sums)
        if len(raised) < 2:
            return float(sums.sum() / np.float64(self.count))
        # It may be raised only now and then, so count from one time to another.
        between = slice(raised[0] + 1, raised[-1] + 1)
        return float(sums[between].sum() / self.counts[between].sum() * self.processes)

    def drop_warm_up(self) -> None:
        """Leave out the first tenth, and up to a third while the steps are slower than later."""
        progress = self.counts if self.counts.any() else self.all[COUNT]
        done = np.cumsum(progress)
        total = progress.sum()
        least = max(_WARM_UP_SHARE * total, _WARM_UP_STEPS * self.processes)
        first = int(np.searchsorted(done, least)) + 1
        if first >= len(done) or done[first - 1] > total * 2 / 3:
            return  # too few windows to tell the warm-up from the rest
        if self.counts.any():
            pace = self.seconds / self.counts
            usual = np.median(pace[(done > total / 2) & (self.counts > 0)])
            while done[first] <= _LONGEST_WARM_UP * total and pace[first] > _STILL_WARMING * usual:
                first += 1
        self._keep(slice(first, None))

    def drop_end(self) -> None:
        """The last windows may hold half a step, or a long wait for a rank that has died."""
        if len(self._keys) > _ENOUGH_BINS:
            self._keep(slice(-1))

    def _keep(self, bins: slice) -> None:
        self._keys = self._keys[bins]
        self.all = self.all[:, bins]
        self.seconds = self.seconds[bins]
        self.counts = self.counts[bins]

    @property
    def count(self) -> float:
        """The steps of one process."""
        return float(self.counts.sum()) / max(self.processes, 1)

    @property
    def mean(self) -> float:
        """Seconds a step; NaN without steps."""
        return float(self.seconds.sum() / self.counts.sum())

    def blocks(self, count: int) -> list[slice]:
        """Up to `count` runs of bins, each with about as many steps as the others."""
        [used] = np.nonzero(self.counts)
        middles = (np.cumsum(self.counts) - self.counts / 2)[used] / self.counts.sum()
        numbers = np.floor(middles * count)  # of the run that each bin falls into
        firsts = used[np.diff(numbers, prepend=-1) != 0].tolist()
        return [slice(*edges) for edges in itertools.pairwise([*firsts, None])]

    def pace(self, block: slice, seconds: Floats | None = None) -> float:
        """Seconds a step in some bins: of the whole step, or of a part."""
        spent = self.seconds if seconds is None else seconds
        return float(spent[block].sum() / self.counts[block].sum())


def steady_steps(stats: Sequence[LoggedSeries], by_clock: bool = False) -> StepBins:
    """After the warm-up of the latest attempt that is long enough, or else of the longest."""
    attempts = grouped(_of_training(stats), lambda series: series.process.attempt)
    seen = []
    for attempt in sorted(attempts, reverse=True):
        steps = StepBins(attempts[attempt], by_clock)
        seen.append(steps)
        if steps.count >= _ENOUGH_STEPS:
            break
    steps = max(seen, key=lambda steps: steps.count) if seen else StepBins([])
    steps.drop_warm_up()
    steps.drop_end()
    return steps


def latest_steps(stats: Sequence[LoggedSeries], by_clock: bool = False) -> StepBins:
    """All those of the latest attempt that trained, however short. An evaluation is passed over."""
    stats = _of_training(stats)
    usual = steady_steps(stats)
    names = {usual.timer} if usual.timer else {series.name for series in usual.stats}
    alike = [series for series in stats if series.name in names and usual.axis in series.curves]
    latest = max((series.process.attempt for series in alike), default=0)
    return StepBins([series for series in stats if series.process.attempt == latest], by_clock)


def by_writer(stats: Sequence[LoggedSeries]) -> list[list[LoggedSeries]]:
    """Those of each process. A log without run events may hold several ranks."""
    return list(grouped(stats, lambda series: (series.process, series.rank)).values())


def _is_programs(series: LoggedSeries) -> bool:
    return not (series.is_resource or series.name.startswith(OWN_PREFIX))


def _of_training(stats: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    processes = set(training(list({series.process for series in stats})))
    return [series for series in stats if series.process in processes]


def _step_timer(times: dict[str, list[LoggedSeries]]) -> str | None:
    if "train/step" in times:
        return "train/step"
    names = filter(is_training_step, times)
    seconds = {name: sum(series.summary.sum for series in times[name]) for name in names}
    return max(seconds, key=seconds.__getitem__, default=None)
