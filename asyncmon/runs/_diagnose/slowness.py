"""Rules on slow steps: waiting for input, and slowing down."""

import math
import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asyncmon._events.names import CPU_WAIT_STAT
from asyncmon._metrics.series.stat_names import is_queue
from asyncmon._numpy import Floats
from asyncmon._summary.buckets import SCALE
from asyncmon._summary.summary import Summary
from asyncmon._text.values import duration
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.lines import with_grown_line, with_input_line
from asyncmon.runs._diagnose.overheads import starved_periods
from asyncmon.runs._diagnose.steps import (
    FEWEST_STEPS,
    SHORTEST_STEP,
    STANDARD_ERRORS,
    WORK_COUNTERS,
    StepBins,
    by_writer,
    steady_steps,
)
from asyncmon.runs._read.curve import COUNT, MAX, STEP, SUM, greatest
from asyncmon.runs._read.groups import grouped, local_first
from asyncmon.runs._read.series import LoggedSeries

_INPUT_SHARE = 0.25
_SLOWDOWN = 1.2
_PAUSES = ("train/eval", "train/checkpoint")
_LARGE_PART = 0.1  # of a step's time
_BUSIER = 0.1  # of a step's time
_FEWEST_STEPS_FOR_A_TREND = 24
_STRETCHES = 16
_FEWEST_AT_AN_END = 3  # stretches, so that one slow one decides nothing


class _InputWait(NamedTuple):
    """Of one process, in seconds a step."""

    share: float
    wait: float
    step: float


def input_bound(run: RunFacts) -> Iterator[Finding]:
    steps = run.steps
    name = re.sub(r"(step|iteration)$", "data", steps.timer or "train/step")
    if name not in steps.times:
        name = "train/data"
    if name not in steps.times or steps.count < FEWEST_STEPS:
        return
    found = (_input_wait(steps, name, own) for own in by_writer(steps.stats))
    waits = list(filter(None, found))
    if not waits:
        return
    usual = sorted(waits)[(len(waits) - 1) // 2]  # one slow rank is a straggler instead
    if not (usual.share >= _INPUT_SHARE and usual.step >= SHORTEST_STEP):
        return
    bursts = _bursts(Summary.merge(series.summary for series in steps.times[name]))
    advice = "Add loader workers or producers, prefetch, or prepare the data beforehand."
    if bursts:
        advice = "Prefetch more, keep workers alive across epochs, or find the slow items."
    times = f"{duration(usual.wait)} of {duration(usual.step)}"
    message = (
        f"{name} takes {usual.share:.0%} of each step ({times}){bursts}"
        f"{_empty_queue(steps.stats)}. {advice}"
    )
    yield with_input_line(Finding("input_bound", message, name), run)


def slowdown(run: RunFacts) -> Iterator[Finding]:
    """The step's timer is less noisy than the clock, but misses what runs between the steps."""
    finding = _slowdown_in(run, run.steps, "Time the parts of a step")
    if finding is None and run.steps.timer is not None:
        by_clock = steady_steps(run.stats, by_clock=True)
        finding = _slowdown_in(run, by_clock, f"Time what runs outside {run.steps.timer}")
    if finding is not None:
        yield finding


RULES: list[Rule] = [input_bound, slowdown]


def _input_wait(steps: StepBins, name: str, own: Sequence[LoggedSeries]) -> _InputWait | None:
    loading = [series for series in own if series.name == name]
    data = steps.table(loading)
    wall, counts = steps.clock(own)
    seconds = wall
    if steps.timer:
        timed = steps.table([series for series in own if series.name == steps.timer])
        counts = timed[COUNT]
        seconds = timed[SUM]
    count = counts.sum()
    if not (data[COUNT].any() and count > 1):
        return None
    waited = data[SUM].sum()
    outlier = greatest(data[MAX]) - waited / data[COUNT].sum()  # one slow batch is no pattern
    wait = (waited - outlier) / count
    step = seconds.sum() / count
    paths = [path for series in loading for path in series.paths]
    is_inside = any(steps.timer in path for path in paths) if paths else wait < step
    if is_inside or steps.timer is None:
        step -= outlier / count
    else:
        clocked = counts[wall > 0]
        if clocked.any():  # what is loaded during a step keeps nobody waiting
            wait = min(wait, wall.sum() / clocked.sum() - step)
        step += wait
    if not step > 0:
        return None
    return _InputWait(min(wait / step, 1.0), wait, step)


def _bursts(samples: Summary) -> str:
    """Says so if most of the time is in a few long waits."""
    buckets = samples.buckets.positive
    if not buckets or samples.quantile(0.5) > samples.mean / 2:
        return ""
    sizes = np.exp2((np.array(list(buckets)) + 0.5) / 2**SCALE)
    weights = np.array(list(buckets.values()))
    is_long = sizes > 2 * samples.mean
    spent = float((sizes * weights)[is_long].sum())
    if spent < samples.sum / 2:
        return ""
    count = weights[is_long].sum()
    return f", mostly in 1 wait of {samples.count / count:.0f}, of about {duration(spent / count)}"


def _empty_queue(stats: Sequence[LoggedSeries]) -> str:
    gauges = [series for series in stats if series.kind == "gauge" and is_queue(series.name)]
    for name, group in grouped(gauges, lambda series: series.name).items():
        held = Summary.merge(series.summary for series in group)
        seconds_empty = held.buckets.zero
        if seconds_empty > held.weight / 2:
            return f", and {name} is empty {seconds_empty / held.weight:.0%} of the time"
    return ""


class _Ends:
    """The first and the last quarter of a run's steps. Each has its quickest stretch first."""

    def __init__(self, steps: StepBins, stretches: list[slice]) -> None:
        quarter = max(len(stretches) // 4, _FEWEST_AT_AN_END)
        self._steps = steps
        self.early = sorted(stretches[:quarter], key=steps.pace)
        self.late = sorted(stretches[-quarter:], key=steps.pace)

    def paces(self, per_bin: Floats | None = None) -> tuple[list[float], list[float]]:
        """How much there is in a step, early and late: by default, of seconds."""
        early = [self._steps.pace(stretch, per_bin) for stretch in self.early]
        late = [self._steps.pace(stretch, per_bin) for stretch in self.late]
        return early, late

    def growth(self, seconds: Floats) -> float:
        early, late = self.paces(seconds)
        return statistics.median(late) - statistics.median(early)


def _slowdown_in(run: RunFacts, steps: StepBins, what_to_time: str) -> Finding | None:
    if not steps.count >= _FEWEST_STEPS_FOR_A_TREND:
        return None
    stretches = steps.blocks(_STRETCHES)
    if len(stretches) < 2 * _FEWEST_AT_AN_END:
        return None
    ends = _Ends(steps, stretches)
    early, late = ends.paces()
    before = statistics.median(early)
    after = statistics.median(late)
    is_large = late[1] > _SLOWDOWN * early[-2]  # leaving out one stretch at each end
    is_clear = after - before > STANDARD_ERRORS * _noise(steps)
    if not (is_large and is_clear) or after < SHORTEST_STEP:
        return None
    if _is_only_pauses(steps, ends):
        return None
    if _work_grew(steps, ends, after / before) or _machine_got_busy(run, steps, ends):
        return None
    grown = {name: ends.growth(seconds) for name, seconds in steps.parts().items()}
    pauses = [name for name in _PAUSES if _only_came_more_often(steps, ends, name, grown)]
    left_out = [name for name in pauses if steps.holds(name)]
    after -= sum(grown[name] for name in left_out)
    for pause in pauses:
        del grown[pause]
    if after <= _SLOWDOWN * before:
        return None
    name = max(grown, key=grown.__getitem__, default=None)
    if name is not None and grown[name] > (after - before) / 3:
        part = f"{name}, outside the timers within it," if name == steps.timer else name
        advice = "Look there for a list, cache or graph that grows, and check for throttling."
        if _all_parts_grew(steps, ends, after / before):
            advice = (
                "The other parts grew alike, so check the machine for throttling or other load."
            )
        explanation = f"{part} grew by {duration(grown[name])} a step. {advice}"
    else:
        name = steps.timer
        explanation = f"{what_to_time}, to see what grows."
    without = f", not counting {' and '.join(left_out)}" if left_out else ""
    message = (
        f"Steps got {after / before - 1:.0%} slower{_between(steps, stretches)}, from "
        f"{duration(before)} to {duration(after)}{without}. {explanation}"
    )
    return with_grown_line(Finding("slowdown", message, name), run, steps.timer, after - before)


def _between(steps: StepBins, stretches: list[slice]) -> str:
    first = greatest(steps.all[STEP, stretches[0]])
    last = greatest(steps.all[STEP, stretches[-1]])
    return f" between steps {first:,.0f} and {last:,.0f}" if first < last else ""


def _noise(steps: StepBins) -> float:
    """The standard error of the difference between the medians of two quarters of the steps."""
    paces = (steps.seconds / steps.counts)[steps.counts > 0]
    # For normal noise, this is its deviation. A trend or a few long pauses hardly change it.
    deviation = 1.05 * float(np.median(np.abs(np.diff(paces))))
    return deviation * math.sqrt(math.pi / (len(paces) / 4))


def _is_only_pauses(steps: StepBins, ends: _Ends) -> bool:
    """Whether pauses that come at a steady rate, such as rollouts, explain the difference.

    Of two spans with equally many steps, one has at most one such pause more than the other.
    """
    late_begins = min(stretch.start for stretch in ends.late)
    late = slice(late_begins, None)
    enough = np.searchsorted(np.cumsum(steps.counts), steps.counts[late].sum()) + 1
    early = slice(min(int(enough), late_begins))
    timers = [series for group in steps.timers.values() for series in group]
    longest = np.fmax(steps.table(timers)[MAX], steps.seconds / steps.counts) * steps.processes
    longest = np.minimum(np.nan_to_num(longest), steps.seconds)

    def pace_without(span: slice, pauses: int) -> float:
        paused = np.sort(longest[span])[-pauses:].sum()
        others = steps.counts[span].sum() - pauses * steps.processes
        return float((steps.seconds[span].sum() - paused) / others)

    return pace_without(late, 2) < math.sqrt(_SLOWDOWN) * pace_without(early, 1)


def _all_parts_grew(steps: StepBins, ends: _Ends, ratio: float) -> bool:
    """Whether there are several large parts, and each grew by at least half of that ratio."""
    parts = [map(statistics.median, ends.paces(seconds)) for seconds in steps.parts().values()]
    large = [(early, late) for early, late in parts if early > _LARGE_PART * steps.mean]
    return len(large) > 1 and all(late / early - 1 > (ratio - 1) / 2 for early, late in large)


def _only_came_more_often(steps: StepBins, ends: _Ends, name: str, grown: dict[str, float]) -> bool:
    """Whether that timer grew only as more of its blocks fell among the late steps."""
    if not grown.get(name, 0) > 0:
        return False
    table = steps.table(steps.timers[name])
    early_seconds, late_seconds = ends.paces(table[SUM])
    early_counts, late_counts = ends.paces(table[COUNT])
    return sum(late_seconds) * sum(early_counts) <= _SLOWDOWN * sum(early_seconds) * sum(
        late_counts
    )


def _machine_got_busy(run: RunFacts, steps: StepBins, ends: _Ends) -> bool:
    """Whether the late steps spent much more of their time ready to run, and without a core."""
    periods = [one for one in run.job.lead.periods if one.steps] if run.job.lead else []
    starved = starved_periods(run.job)
    if len(periods) > 2 and periods[-2] in starved and periods[0] not in starved:
        return True
    waits_for_core = [series for series in local_first(run.stats) if series.name == CPU_WAIT_STAT]
    attempts = {series.process.attempt for series in steps.stats}
    waits = steps.table([one for one in waits_for_core if one.process.attempt in attempts])
    early_waits, late_waits = ends.paces(waits[SUM])
    early, late = ends.paces()
    return sum(late_waits) / sum(late) - sum(early_waits) / sum(early) > _BUSIER


def _work_grew(steps: StepBins, ends: _Ends, ratio: float) -> bool:
    """Whether each step does that much more, as with a batch size that is ramped up."""
    for name in WORK_COUNTERS:
        early, late = ends.paces(steps.sums_of(name))
        before = np.mean(early)
        after = np.mean(late)
        if before > 0 and ratio < _SLOWDOWN * after / before:
            return bool(after > 1.1 * before)
    return False
