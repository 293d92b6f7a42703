"""Whether one run's steps are slower than another's, and which timer and lines account for it."""

import math
import statistics
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from asyncmon._events.names import REQUEST_TIMER
from asyncmon._log.format import typed
from asyncmon._text.values import counted
from asyncmon.runs import _request_mix as request_mix
from asyncmon.runs._comparison import Comparison
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._diagnose.fates import last_time_ns, status_of
from asyncmon.runs._diagnose.steps import STANDARD_ERRORS, WORK_COUNTERS, StepBins, latest_steps
from asyncmon.runs._lines.changes import LineChange, line_changes, lines_of_run, lines_of_step
from asyncmon.runs._reader import Paths, load
from asyncmon.runs._report.config import flattened
from asyncmon.runs._report.rows import summary_of
from asyncmon.runs._run import Run

# Neighbouring steps are alike, but the means of long blocks of them are nearly independent.
_BLOCKS = 8
_FEWEST_BLOCKS = 3
_LEAST_CAUSE = 1 / 3  # of the change, for a timer to account for it
_CLEARLY_MORE = 1.01
_ROUNDING = 1e-6  # by which runs with no noise at all may differ
_OTHER_WORK = 0.02  # less may come from a last, short batch
_ONE_RUNS_NOISE = 0.1
_START_UPS_NOISE = 0.05  # seconds
_STUDENT_99 = {2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499}  # by degrees of freedom


class _ComparedRun(NamedTuple):
    """One of the two runs, with its steps by its timer or by the clock."""

    run: Run
    steps: StepBins


class _Work(NamedTuple):
    """What a step of each run adds to a counter."""

    counter: str
    old: float
    new: float


def compare(old: Run | Paths, new: Run | Paths) -> Comparison:
    """Compare the step time of two runs, given as `Run`s or as what `load` takes.

    It takes each run's latest attempt. If a step's `train/tokens` or `train/samples` differ, it
    compares the time for the same work.

    The interval covers the noise within each run, also where neighbouring steps are alike. It
    cannot cover a difference between machines. Raises `ValueError` if a run has too few steps.
    Two runs without any are compared by their requests or, if neither has any, by their whole time.
    """
    runs = [run if isinstance(run, Run) else load(run) for run in (old, new)]
    with np.errstate(all="ignore"):
        timed = [_ComparedRun(run, latest_steps(run._facts.stats)) for run in runs]
        clocked = [_ComparedRun(run, latest_steps(run._facts.stats, by_clock=True)) for run in runs]
        if not any(side.steps.counts.any() for side in timed + clocked):
            return _of_requests(*timed) or _of_whole_runs(*timed)
        work_by_timer = _other_work(*timed)
        work_by_clock = _other_work(*clocked)
        for side in timed + clocked:
            side.steps.drop_warm_up()
            side.steps.drop_end()
        comparison = _of_step_time(timed, clocked)
    comparison = _with_lines(comparison)
    work = work_by_clock if comparison.stat is None else work_by_timer
    if work is None:
        return comparison
    return _for_the_same_work(comparison, work)


def training_status(facts: RunFacts) -> str:
    """The run's status, except that a later evaluation does not make it good."""
    return status_of(facts.last_training + facts.last_attempt)


def _with_lines(comparison: Comparison) -> Comparison:
    timer = comparison.stat
    runs = comparison.old, comparison.new
    sides = [
        lines_of_step(run._facts.job, seconds, timer)
        for run, seconds in zip(runs, comparison.step_time, strict=True)
    ]
    lines = line_changes(*sides)
    doubts = [
        f"The lines of {run.name} also hold work that was not seen to lie inside {timer} or "
        "outside it, so their seconds are rough."
        for run, side in zip(runs, sides, strict=True)
        if lines and side.has_more_than_steps
    ]
    return replace(comparison, lines=lines, warnings=comparison.warnings + doubts)


def _of_requests(old: _ComparedRun, new: _ComparedRun) -> Comparison | None:
    """A server's whole time says only for how long it was left up."""
    earlier = request_mix.requests_of(old.run._facts)
    later = request_mix.requests_of(new.run._facts)
    if not (earlier or later):
        return None
    before = request_mix.average_of(earlier, later)
    after = request_mix.average_of(later, earlier)
    if not (before.seconds > 0 and after.seconds > 0):
        raise ValueError(
            f"{old.run.name} and {new.run.name} have no requests of the same route and status to "
            "compare: send both servers the same requests"
        )
    change = after.seconds - before.seconds
    noise = STANDARD_ERRORS * math.hypot(before.error, after.error)
    is_clear = abs(change) > max(_ONE_RUNS_NOISE * min(before.seconds, after.seconds), noise)
    routes = _paired(before.by_route, after.by_route)
    lines: list[LineChange] = []
    notes: list[str] = []
    if request_mix.is_like_the_mix(earlier, before) and request_mix.is_like_the_mix(later, after):
        counts = request_mix.count_of(earlier), request_mix.count_of(later)
        lines, notes = request_mix.lines_of(old.run._facts, new.run._facts, counts)
    return replace(
        _without_interval(old, new, (before.seconds, after.seconds), is_clear),
        stat=REQUEST_TIMER,
        timers=routes,
        cause=_cause(routes, change) if is_clear else None,
        warnings=[
            *_warnings(old, new, usual=("terminated",)),
            *request_mix.left_out(old.run.name, earlier, later),
            *request_mix.left_out(new.run.name, later, earlier),
            *notes,
        ],
        lines=lines,
    )


def _of_whole_runs(old: _ComparedRun, new: _ComparedRun) -> Comparison:
    before = _duration_of(old.run)
    after = _duration_of(new.run)
    is_clear = abs(after - before) > max(_ONE_RUNS_NOISE * min(before, after), _START_UPS_NOISE)
    timers = _paired(_total_self_times(old.run), _total_self_times(new.run))
    # Then their seconds are not the run's.
    overlap = any(was > before or now > after for was, now in timers.values())
    old_lines = lines_of_run(old.run._facts.job, before)
    new_lines = lines_of_run(new.run._facts.job, after)
    return replace(
        _without_interval(old, new, (before, after), is_clear),
        timers=timers,
        cause=_cause(timers, after - before) if is_clear and not overlap else None,
        lines=line_changes(old_lines, new_lines),
    )


def _without_interval(
    old: _ComparedRun, new: _ComparedRun, times: tuple[float, float], is_clear: bool
) -> Comparison:
    ratio = times[1] / times[0]
    return Comparison(
        old=old.run,
        new=new.run,
        stat=None,
        step_time=times,
        ratio=ratio,
        low=math.nan,
        high=math.nan,
        verdict=_verdict(ratio, ratio) if is_clear else "inconclusive",
        timers={},
        cause=None,
        config=_differences(old.run.config, new.run.config),
        warnings=_warnings(old, new),
        has_steps=False,
    )


def _duration_of(run: Run) -> float:
    """That of its last attempt, from the first start to the last end."""
    processes = run._facts.last_attempt
    first_ns = min((process.start_ns for process in processes), default=0)
    spans = []
    for process in processes:
        seconds = typed(process.end or {}, "duration", float)
        if seconds is None:
            seconds = (last_time_ns(process) - process.start_ns) / 1e9
        spans.append((process.start_ns - first_ns) / 1e9 + seconds)
    if not max(spans, default=0) > 0:
        raise ValueError(
            f"{run.name} has no steps to compare, and track did not write it: time each step with "
            "timer('train/step'), or end each with step()"
        )
    return max(spans)


def _total_self_times(run: Run) -> dict[str, float]:
    times: dict[str, float] = {}
    for timing in run.breakdown():
        times[timing.path[-1]] = times.get(timing.path[-1], 0.0) + timing.self_time
    return times


def _of_step_time(timed: list[_ComparedRun], clocked: list[_ComparedRun]) -> Comparison:
    """Compare by the step's timer, unless the runs share none or the clock shows more."""
    old_timer, new_timer = (side.steps.timer for side in timed)
    if old_timer is None or old_timer != new_timer:
        return _compare(*clocked)
    by_timer = _compare(*timed)
    try:
        by_clock = _compare(*clocked)
    except ValueError:  # step() was called too seldom, or never
        return by_timer
    if not _shows_more(by_clock, by_timer):
        return by_timer
    by_clock.warnings.append(
        f"{by_timer.stat} changed by only {by_timer.ratio - 1:+.1%}, so these figures are by the "
        "clock, and include what runs between the steps."
    )
    return by_clock


def _other_work(old: _ComparedRun, new: _ComparedRun) -> _Work | None:
    """The work by the first counter that both have, if it differs by more than its noise."""
    for counter in WORK_COUNTERS:
        work = _Work(counter, old.steps.work(counter), new.steps.work(counter))
        if 0 < work.old < math.inf and 0 < work.new < math.inf:
            noise = math.hypot(_work_error(old.steps, counter), _work_error(new.steps, counter))
            change = abs(math.log(work.new / work.old))
            return work if change > max(_OTHER_WORK, STANDARD_ERRORS * noise) else None
    return None


def _work_error(steps: StepBins, counter: str) -> float:
    """The standard error of its mean over the mean, as when sequences vary in length."""
    amounts = summary_of([series for series in steps.stats if series.name == counter])
    return float(np.divide(amounts.stddev, amounts.mean) / math.sqrt(amounts.count))


def _for_the_same_work(of_steps: Comparison, work: _Work) -> Comparison:
    scale = work.old / work.new
    low = of_steps.low * scale
    high = of_steps.high * scale
    verdict = _verdict(low, high)
    before, after = of_steps.step_time
    return replace(
        of_steps,
        ratio=of_steps.ratio * scale,
        low=low,
        high=high,
        verdict=verdict,
        cause=of_steps.cause if verdict == of_steps.verdict else None,
        throughput={work.counter: (work.old / before, work.new / after)},
    )


def _verdict(low: float, high: float) -> str:
    if low > 1 + _ROUNDING:
        return "slower"
    if high < 1 - _ROUNDING:
        return "faster"
    return "inconclusive"


def _shows_more(by_clock: Comparison, by_timer: Comparison) -> bool:
    """Whether the time between the steps changed too. That must not hide slower steps."""
    if by_clock.low > max(by_timer.ratio, 1) * _CLEARLY_MORE:
        return True
    return by_timer.verdict != "slower" and by_clock.high * _CLEARLY_MORE < min(by_timer.ratio, 1)


def _compare(old: _ComparedRun, new: _ComparedRun) -> Comparison:
    margin = _margin(old, new)
    ratio = new.steps.mean / old.steps.mean
    low = ratio / margin
    high = ratio * margin
    verdict = _verdict(low, high)
    timers = _paired(_self_times(old.steps), _self_times(new.steps))
    cause = None
    if verdict != "inconclusive":
        cause = _cause(timers, new.steps.mean - old.steps.mean)
    return Comparison(
        old=old.run,
        new=new.run,
        stat=new.steps.timer,
        step_time=(old.steps.mean, new.steps.mean),
        ratio=ratio,
        low=low,
        high=high,
        verdict=verdict,
        timers=timers,
        cause=cause,
        config=_differences(old.run.config, new.run.config),
        warnings=_warnings(old, new),
    )


def _margin(old: _ComparedRun, new: _ComparedRun) -> float:
    """The factor by which the ratio of their step times may be off, with 99% confidence."""
    old_paces = _paces(old)
    new_paces = _paces(new)
    error = math.hypot(_relative_error(old.steps, old_paces), _relative_error(new.steps, new_paces))
    degrees_of_freedom = min(len(old_paces), len(new_paces)) - 1
    return math.exp(_STUDENT_99[degrees_of_freedom] * error)


def _cause(timers: dict[str, tuple[float, float]], change: float) -> str | None:
    """The timer that accounts for most of the change in a step's seconds, if one does."""
    if not timers or not change:
        return None
    shares = {name: (now - was) / change for name, (was, now) in timers.items()}
    cause = max(shares, key=shares.__getitem__)
    return None if shares[cause] < _LEAST_CAUSE else cause


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    old = flattened(old)
    new = flattened(new)
    pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    return {key: (was, now) for key, (was, now) in pairs.items() if repr(was) != repr(now)}


def _paces(side: _ComparedRun) -> list[float]:
    """The seconds a step in each block of steps. Raises `ValueError` if there are too few."""
    run, steps = side
    name = run.name
    if run.attempts > 1 and steps.stats:
        name = f"attempt {steps.stats[0].process.attempt} of {name}"
    if not (steps.counts.any() and steps.mean > 0):
        raise ValueError(
            f"{name} has no steps to compare: time each with timer('train/step'), or end "
            "each with step()"
        )
    blocks = steps.blocks(_BLOCKS)
    if len(blocks) < _FEWEST_BLOCKS:
        raise ValueError(
            f"{name} has {counted(len(blocks), 'window')} of steps after its warm-up, and an "
            f"interval needs {_FEWEST_BLOCKS}: run it for longer, or with window_size='step'"
        )
    return [steps.pace(block) for block in blocks]


def _relative_error(steps: StepBins, blocks: list[float]) -> float:
    """The mean's standard error over the mean, as the greater of two estimates.

    One takes the blocks for independent. That is too bold where steps stay alike for longer than
    a block, so the other takes each bin to echo the one before it, as in an AR(1) process.
    """
    by_blocks = statistics.stdev(blocks) / len(blocks) ** 0.5
    paces = (steps.seconds / steps.counts)[steps.counts > 0]
    count = len(paces)
    apart = paces - paces.mean()
    echo = float(np.nan_to_num(apart[1:] @ apart[:-1] / (apart @ apart)))
    echo = min(echo + (1 + 3 * echo) / count, 0.99)  # a short series understates it
    by_echo = 0.0
    if echo > 0:
        independent = max(count * (1 - echo) / (1 + echo), 2)
        by_echo = paces.std() / math.sqrt(independent)
    return float(max(by_blocks, by_echo) / steps.mean)


def _paired(old: dict[str, float], new: dict[str, float]) -> dict[str, tuple[float, float]]:
    """Each timer's old and new self time a step, the greatest change first."""
    pairs = {name: (old.get(name, 0.0), new.get(name, 0.0)) for name in old | new}
    changes = {name: abs(now - was) for name, (was, now) in pairs.items()}
    return {name: pairs[name] for name in sorted(pairs, key=lambda name: -changes[name])}


def _self_times(steps: StepBins) -> dict[str, float]:
    return {name: steps.pace(slice(None), seconds) for name, seconds in steps.parts().items()}


def _warnings(old: _ComparedRun, new: _ComparedRun, usual: tuple[str, ...] = ()) -> list[str]:
    notes = []
    for run, _ in (old, new):
        notes += [f"{run.name}: {note}" for note in run.warnings]
    for run, _ in (old, new):
        status = training_status(run._facts)
        if status not in ("ok", "unknown", *usual):
            notes.append(f"The status of {run.name} is {status}.")
    for run, steps in (old, new):
        last = max((series.process.attempt for series in run._facts.stats), default=0)
        attempt = steps.stats[0].process.attempt if steps.stats else last
        if attempt < last:
            notes.append(f"Of {run.name}, this is attempt {attempt}: no later one seems to train.")
    if old.steps.processes != new.steps.processes:
        notes.append(
            f"The runs have {old.steps.processes:,} and {new.steps.processes:,} processes."
        )
    return notes
