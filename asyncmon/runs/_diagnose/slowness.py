"""Findings that are inferred: waiting for input, slowing down, and growing in memory.

docs/slow-runs.md gives each rule in words. Change both together.
"""

import math
import re
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from asyncmon._metrics.series.stat_names import is_queue
from asyncmon._summary.summary import Summary, merge
from asyncmon._text.values import duration, format_value
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.steps import WORK_COUNTERS, Steps, steady_steps
from asyncmon.runs._read.curve import COUNT, END, MAX, MIN, START, STEP, SUM, Curve, greatest, least
from asyncmon.runs._read.series import LoggedSeries, Process, grouped, local_first

SHORTEST_STEP = 1e-3  # below it, the clock and the interpreter make most of any difference
FEWEST_STEPS = 8
STANDARD_ERRORS = 4  # by which a difference must exceed the noise

_INPUT_SHARE = 0.25
_SLOWDOWN = 1.2
_FEWEST_STEPS_FOR_A_TREND = 24
_MEMORY = ("process/memory", "gpu/memory")
_MEMORY_SHARE, _MEMORY_BYTES = 0.05, 16 * 2**20


def input_findings(steps: Steps) -> Iterator[Finding]:
    name = re.sub(r"(step|iteration)$", "data", steps.timer or "train/step")
    name = name if name in steps.times else "train/data"
    if name not in steps.times or steps.count < FEWEST_STEPS:
        return
    processes = grouped(steps.stats, lambda each: (each.process, each.rank)).values()
    waits = sorted(filter(None, (_input_wait(steps, name, each) for each in processes)))
    if not waits:
        return
    share, wait, step = waits[(len(waits) - 1) // 2]  # one slow rank is a straggler instead
    if share >= _INPUT_SHARE and step >= SHORTEST_STEP:
        samples = merge([each.summary for each in steps.times[name]])
        advice = "Add loader workers or producers, prefetch, or prepare the data beforehand."
        if bursts := _bursts(samples):
            advice = "Prefetch more, keep workers alive across epochs, or find the slow items."
        message = (
            f"{name} takes {share:.0%} of each step ({duration(wait)} of {duration(step)})"
            f"{bursts}{_empty_queue(steps.stats)}. {advice}"
        )
        yield Finding("input_bound", message, name)


def _input_wait(
    steps: Steps, name: str, own: Sequence[LoggedSeries]
) -> tuple[float, float, float] | None:
    """For one process: the share of a step that it waits for input, that wait, and the step."""
    loading = [each for each in own if each.name == name]
    data, timed = steps.table(loading), steps.table([s for s in own if s.name == steps.timer])
    wall, taken = steps.clock(own)
    counts, seconds = (timed[COUNT], timed[SUM]) if steps.timer else (taken, wall)
    if not (data[COUNT].any() and counts.sum() > 1):
        return None
    # One slow batch is no pattern.
    outlier = greatest(data[MAX]) - data[SUM].sum() / data[COUNT].sum()
    wait = (data[SUM].sum() - outlier) / counts.sum()
    step = seconds.sum() / counts.sum()
    paths = [path for each in loading for path in each.paths]
    is_inside = any(steps.timer in path for path in paths) if paths else wait < step
    if is_inside or steps.timer is None:
        step -= outlier / counts.sum()
    else:
        if counts[wall > 0].any():  # what is loaded during a step keeps nobody waiting
            wait = min(wait, wall.sum() / counts[wall > 0].sum() - step)
        step += wait
    return (min(wait / step, 1.0), wait, step) if step > 0 else None


def _bursts(samples: Summary) -> str:
    """Says so if most of the time is in a few long waits."""
    side, mean = samples._positive, samples.mean
    if side is None or samples.quantile(0.5) > mean / 2:
        return ""
    sizes, weights = np.exp2((np.array(side.indexes) + 0.5) / 64), np.array(side.weights)
    is_long = sizes > 2 * mean
    spent = float((sizes * weights)[is_long].sum())
    if spent < samples.sum / 2:
        return ""
    count = weights[is_long].sum()
    return f", mostly in 1 wait of {samples.count / count:.0f}, of about {duration(spent / count)}"


def _empty_queue(stats: Sequence[LoggedSeries]) -> str:
    gauges = [each for each in stats if each.kind == "gauge" and is_queue(each.name)]
    for name, series in grouped(gauges, lambda each: each.name).items():
        held = merge([each.summary for each in series])
        if held._zero > (weight := held.weight) / 2:
            return f", and {name} is empty {held._zero / weight:.0%} of the time"
    return ""


def slowdown_findings(steps: Steps, stats: Sequence[LoggedSeries]) -> list[Finding]:
    """The step's timer is less noisy than the clock, but misses what runs between the steps."""
    found = list(_slowdown(steps, "Time the parts of a step"))
    if found or steps.timer is None:
        return found
    by_clock = steady_steps(stats, by_clock=True)
    return list(_slowdown(by_clock, f"Time what runs outside {steps.timer}"))


def _slowdown(steps: Steps, what_to_time: str) -> Iterator[Finding]:
    blocks = steps.blocks(16) if steps.count >= _FEWEST_STEPS_FOR_A_TREND else []
    if (quarter := len(blocks) // 4) < 1 or len(blocks) < 6:
        return
    quarter = max(quarter, 3)  # so that one slow block at either end decides nothing
    early, late = (sorted(ends, key=steps.pace) for ends in (blocks[:quarter], blocks[-quarter:]))
    before, after = (statistics.median(map(steps.pace, ends)) for ends in (early, late))
    is_clear = steps.pace(late[1]) > _SLOWDOWN * steps.pace(early[-2])
    is_clear &= after - before > STANDARD_ERRORS * _noise(steps)
    if not is_clear or after < SHORTEST_STEP or _work_grew(steps, early, late, after / before):
        return

    def growth(seconds: np.ndarray) -> float:
        first, last = ([steps.pace(block, seconds) for block in ends] for ends in (early, late))
        return statistics.median(last) - statistics.median(first)

    grown = {name: growth(seconds) for name, seconds in steps.parts().items()}
    name = max(grown, key=grown.__getitem__, default=None)
    cause, advice = "", f"{what_to_time}, to see what grows."
    if name is not None and grown[name] > (after - before) / 3:
        what = f"{name}, outside the timers within it," if name == steps.timer else name
        cause = f" {what} grew by {duration(grown[name])} a step."
        advice = "Look there for a list, cache or graph that grows, and check for throttling."
    else:
        name = steps.timer
    first, last = (greatest(steps.all[STEP, block]) for block in (blocks[0], blocks[-1]))
    span = f" between steps {first:,.0f} and {last:,.0f}" if first < last else ""
    message = (
        f"Steps got {after / before - 1:.0%} slower{span}, from {duration(before)} to "
        f"{duration(after)}.{cause} {advice}"
    )
    yield Finding("slowdown", message, name)


def _noise(steps: Steps) -> float:
    """The standard error of the difference between the medians of two quarters of the steps."""
    paces = (steps.seconds / steps.counts)[steps.counts > 0]
    # For normal noise, this is its deviation. A trend or a few long pauses hardly change it.
    deviation = 1.05 * float(np.median(np.abs(np.diff(paces))))
    return deviation * math.sqrt(math.pi / (len(paces) / 4))


def _work_grew(steps: Steps, early: list[slice], late: list[slice], ratio: float) -> bool:
    """Whether each step does that much more, as with a batch size that is ramped up."""
    for name in WORK_COUNTERS:
        work = steps.table([each for each in steps.stats if each.name == name])[SUM]
        before, after = (np.mean([steps.pace(b, work) for b in ends]) for ends in (early, late))
        if before > 0 and ratio < _SLOWDOWN * after / before:
            return bool(after > 1.1 * before)
    return False


def memory_findings(stats: Sequence[LoggedSeries]) -> Iterator[Finding]:
    for name in _MEMORY:
        series = [each for each in local_first(stats) if each.name == name]
        rising = [(rise, each) for each in series if (rise := _rise(each))]
        if rising:
            (speed, low, high), worst = max(rising, key=lambda pair: pair[0][2] - pair[0][1])
            where = "".join(f" of {key} {value}" for key, value in worst.labels)
            where += "" if worst.rank is None else f" on rank {worst.rank}"
            if worst.process.attempt < max(each.process.attempt for each in stats):
                where += f" in attempt {worst.process.attempt}"
            message = (
                f"{name}{where} keeps rising after the warm-up, from {format_value(low, 'By')} to "
                f"{format_value(high, 'By')}, by {format_value(speed * 60, 'By')} a minute"
                f"{_time_left(worst, speed)}. Look for what each step keeps, such as a list of "
                "tensors that still hold their graph."
            )
            yield Finding("memory_growth", message, name, worst.rank)


def _rise(series: LoggedSeries) -> tuple[float, float, float] | None:
    """Bytes a second, from what and to what, if the floor of its use rises right to the end."""
    table = series.curves.get("time", Curve.join([])).table
    # Imports and the loading of a model also raise the memory, and may take most of a short run.
    is_set_up = table[END] < _first_step_end(series.process)
    table = table[:, (table[COUNT] > 0) & ~is_set_up]
    if table.shape[1] < 5:
        return None
    warm_up_end = least(table[START]) * 0.75 + greatest(table[END]) * 0.25
    table = table[:, max(np.searchsorted(table[END], warm_up_end), 1) :]
    if table.shape[1] < 4:
        return None
    quarters = np.array_split(table, 4, axis=1)
    floors = [least(each[MIN]) for each in quarters]
    times = [each[END, each[MIN].argmin()] / 1e9 for each in quarters]
    rises, total = np.diff(floors), floors[-1] - floors[0]
    speed = total / (times[-1] - times[0])
    is_large = total >= max(_MEMORY_SHARE * floors[0], _MEMORY_BYTES)
    # A cache that fills up rises less and less, and one allocation rises only once.
    is_steady = rises[-1] >= total / 6 and np.sort(rises)[1] >= total / 10 and rises.min() >= 0
    return (speed, floors[0], series.last) if is_large and is_steady else None


def _first_step_end(process: Process) -> float:
    """The end of its first window that has a step, in nanoseconds. NaN if it has no steps."""
    tables = [curve.table for each in process.series.values() for curve in each.curves.values()]
    return least([least(table[END, ~np.isnan(table[STEP])]) for table in tables])


def _time_left(series: LoggedSeries, speed: float) -> str:
    for each in series.process.series.values():
        is_limit = (each.name, each.labels) == (f"{series.name}_limit", series.labels)
        if is_limit and (room := each.last - series.last) > 0:
            limit = format_value(each.last, "By")
            return f", which would reach the limit of {limit} in {duration(room / speed)}"
    return ""
