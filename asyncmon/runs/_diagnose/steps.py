"""A run's steps and the timers within them, on common bins, with and without the warm-up."""

from collections.abc import Sequence

import numpy as np

from asyncmon._metrics.series.stat_names import is_training_step
from asyncmon._summary.numbers import Floats
from asyncmon.runs._read.curve import COUNT, END, ROWS, SELF_TIME, STEP, SUM, Axis, Curve
from asyncmon.runs._read.series import LoggedSeries, grouped, local_first, training

WORK_COUNTERS = ("train/tokens", "train/samples")

_WARM_UP_SHARE, _LONGEST_WARM_UP = 0.1, 1 / 3
_WARM_UP_STEPS = 3
_STILL_WARMING = 1.25  # times the later steps
_ENOUGH_BINS = 6  # to do without one
_ENOUGH_STEPS = 30  # for an attempt to stand for the run


class Steps:
    """Arrays with an item for each bin. `seconds` and `counts` are summed over the processes.

    A step's time is that of the step timer or, without one, the clock's from step to step.
    """

    def __init__(self, stats: Sequence[LoggedSeries], by_clock: bool = False) -> None:
        stats = [each for each in local_first(stats) if not each.is_resource]
        stats = [each for each in stats if not each.name.startswith("asyncmon.")]
        self.axis: Axis = "step" if any("step" in each.curves for each in stats) else "time"
        self.stats = [each for each in stats if self.axis in each.curves]
        times = [each for each in self.stats if each.is_time]
        self.times: dict[str, list[LoggedSeries]] = grouped(times, lambda each: each.name)
        """The stats in seconds, whether they came from a timer or from `record`."""
        self.timer = None if by_clock else _step_timer(self.times)
        self.timers = {
            name: series
            for name, series in self.times.items()
            if series[0].kind == "timer" or name == self.timer
        }
        whole = Curve.join(each.curves[self.axis] for each in self.stats)
        self._width, self._keys = whole.width, whole.keys
        self.all = whole.table
        self.processes = len({(each.process, each.rank) for each in self.stats})
        if self.timer is None:
            self.seconds, self.counts = self.clock(self.stats)
        else:
            table = self.table(self.times[self.timer])
            self.seconds, self.counts = table[SUM], table[COUNT]
            self.processes = len({(s.process, s.rank) for s in self.times[self.timer]})

    def table(self, series: Sequence[LoggedSeries]) -> Floats:
        """The rows of a curve of all these series."""
        curves = [each.curves[self.axis] for each in series if self.axis in each.curves]
        return Curve.join(curves, self._width).on(self._keys) if curves else self._empty()

    def clock(self, series: Sequence[LoggedSeries]) -> tuple[Floats, Floats]:
        """The wall time from each bin's last step back to the bin before, and the steps in it."""
        seconds, counts = np.zeros((2, len(self._keys)))
        for own in grouped(series, lambda each: (each.process, each.rank)).values():
            densest = max(own, key=lambda each: each.trail.points or each.windows)
            for one_pass in (each for each in own if each.trail is densest.trail):
                table = self.table([one_pass])
                [used] = np.nonzero(~np.isnan(table[STEP]))
                elapsed, taken = np.diff(table[END, used]) / 1e9, np.diff(table[STEP, used])
                seconds[used[1:]] += np.where(elapsed > 0, elapsed, 0)
                counts[used[1:]] += np.where(elapsed > 0, taken, 0)
        return seconds, counts

    def parts(self) -> dict[str, Floats]:
        """Each timer's self time within the steps. If no nesting is known, each timer's time."""
        parts = {}
        is_nested = any(each.paths for each in self.times.get(self.timer or "", ()))
        for name, series in self.timers.items():
            is_inside = any(self.timer in path for each in series for path in each.paths)
            if is_inside if is_nested else name != self.timer:
                parts[name] = self.table(series)[SELF_TIME]
        return parts

    def work(self, counter: str) -> float:
        """What all processes add to a counter in a step. Ask before any bins are dropped."""
        sums = self.table([each for each in self.stats if each.name == counter])[SUM]
        [raised] = np.nonzero(sums)
        if len(raised) < 2:
            return float(sums.sum() / np.float64(self.count))
        # It may be raised only now and then, so count from one time to another.
        between = slice(raised[0] + 1, raised[-1] + 1)
        return float(sums[between].sum() / self.counts[between].sum() * self.processes)

    def drop_warm_up(self) -> None:
        """Leave out the first tenth, and up to a third while the steps are slower than later."""
        progress = self.counts if self.counts.any() else self.all[COUNT]
        done, total = np.cumsum(progress), progress.sum()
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
        self._keys, self.all = self._keys[bins], self.all[:, bins]
        self.seconds, self.counts = self.seconds[bins], self.counts[bins]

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
        firsts = used[np.flatnonzero(np.diff(np.floor(middles * count), prepend=-1))].tolist()
        return [slice(*edges) for edges in zip(firsts, [*firsts[1:], None], strict=False)]

    def pace(self, block: slice, seconds: Floats | None = None) -> float:
        """Seconds a step in some bins: of the whole step, or of a part."""
        spent = self.seconds if seconds is None else seconds
        return float(spent[block].sum() / self.counts[block].sum())

    def _empty(self) -> Floats:
        return Curve(np.empty((ROWS, 0))).on(self._keys)


def steady_steps(stats: Sequence[LoggedSeries], by_clock: bool = False) -> Steps:
    """After the warm-up of the latest attempt that is long enough, or else of the longest."""
    attempts = grouped(_of_training(stats), lambda each: each.process.attempt)
    seen = []
    for attempt in sorted(attempts, reverse=True):
        seen.append(steps := Steps(attempts[attempt], by_clock))
        if steps.count >= _ENOUGH_STEPS:
            break
    steps = max(seen, key=lambda each: each.count) if seen else Steps([])
    steps.drop_warm_up()
    steps.drop_end()
    return steps


def latest_steps(stats: Sequence[LoggedSeries], by_clock: bool = False) -> Steps:
    """All those of the latest attempt that trained, however short. An evaluation is passed over."""
    stats = _of_training(stats)
    usual = steady_steps(stats)
    names = {usual.timer} if usual.timer else {each.name for each in usual.stats}
    alike = [each for each in stats if each.name in names and usual.axis in each.curves]
    latest = max((each.process.attempt for each in alike), default=0)
    return Steps([each for each in stats if each.process.attempt == latest], by_clock)


def _of_training(stats: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    processes = set(training(list({series.process for series in stats})))
    return [series for series in stats if series.process in processes]


def _step_timer(times: dict[str, list[LoggedSeries]]) -> str | None:
    if "train/step" in times:
        return "train/step"
    names = filter(is_training_step, times)
    return max(names, key=lambda name: sum(s.summary.sum for s in times[name]), default=None)
