"""Whether one run's steps are slower than another's, and which timer accounts for it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from asyncmon._text.values import counted, duration, format_value
from asyncmon.runs._diagnose.steps import STANDARD_ERRORS, WORK_COUNTERS, StepBins, latest_steps
from asyncmon.runs._reader import Paths, load
from asyncmon.runs._report import display as _display
from asyncmon.runs._report.document import strict
from asyncmon.runs._report.rows import summary_of
from asyncmon.runs._run import Run, stats_of, status_of_training

# Neighbouring steps are alike, but the means of long blocks of them are nearly independent.
_BLOCKS, _FEWEST_BLOCKS = 8, 3
_CLEARLY_MORE = 1.01
_ROUNDING = 1e-6  # by which runs with no noise at all may differ
_OTHER_WORK = 0.02  # less may come from a last, short batch
_STUDENT_99 = {2: 9.925, 3: 5.841, 4: 4.604, 5: 4.032, 6: 3.707, 7: 3.499}  # by degrees of freedom


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two runs side by side. Times are seconds a step, after the warm-up."""

    __module__ = "asyncmon.runs"

    old: Run
    new: Run
    stat: str | None
    """The step's timer, or None if steps are timed by the clock."""
    step_time: tuple[float, float]
    """The old and the new."""
    ratio: float
    """New over old: of a step's time or, with a `throughput`, of the time for the same work."""
    low: float
    high: float
    """`low` and `high` are the ratio's 99% confidence interval."""
    verdict: str
    """It is "slower" or "faster" if the interval leaves out 1, and else "inconclusive"."""
    timers: dict[str, tuple[float, float]]
    """Each timer's old and new self time. The greatest change comes first."""
    cause: str | None
    """The timer that accounts for most of the change, if one does."""
    config: dict[str, tuple[Any, Any]]
    """The settings that differ. Nested keys join with a dot, and a missing one is None."""
    warnings: list[str]
    throughput: dict[str, tuple[float, float]] = field(default_factory=dict)
    """If the runs' steps do different amounts of work: its counter's old and new rate."""

    def to_dict(self) -> dict[str, Any]:
        """Strict JSON data, as `asyncmon compare --json` prints it."""
        sides = {
            side: {
                "name": run.name,
                "status": run.status,
                "findings": list(map(asdict, run.findings)),
            }
            for side, run in (("old", self.old), ("new", self.new))
        }
        pairs = {
            "step_time": list(self.step_time),
            "timers": {name: list(pair) for name, pair in self.timers.items()},
            "throughput": {name: list(pair) for name, pair in self.throughput.items()},
            "config": {key: list(pair) for key, pair in self.config.items()},
        }
        plain: dict[str, Any] = strict(
            {"format": "asyncmon.runs.comparison", "version": 1} | vars(self) | sides | pairs
        )
        return plain

    def __repr__(self) -> str:
        return f"<Comparison {self.new.name!r} over {self.old.name!r}: {self.ratio:.3f}>"

    def __str__(self) -> str:
        return _display.as_text(*self._shown())

    def _repr_html_(self) -> str:
        return _display.as_html(*self._shown())

    def _shown(self) -> tuple[str, list[str], list[_display.Table]]:
        old, new = self.old.name, self.new.name
        old, new = ("OLD", "NEW") if old == new else (old, new)
        verdict = (
            f"{self.verdict} than" if self.verdict != "inconclusive" else "not told apart from"
        )
        before, after = self.step_time
        change = f"{self.ratio - 1:+.1%} (99% interval {self.low - 1:+.1%} to {self.high - 1:+.1%})"
        step = f"step takes {duration(after)} against {duration(before)}"
        headline = f"{new} is {verdict} {old}: a {step}, {change}"
        sentences = []
        for counter, (was, now) in self.throughput.items():
            moved = {"slower": "fell", "faster": "rose"}.get(self.verdict, "went")
            headline = (
                f"{new} is {verdict} {old}: throughput {moved} from "
                f"{format_value(was)} to {format_value(now)} {counter} a second, so the time for "
                f"the same work changed by {change}"
            )
            sentences.append(
                f"A {step}, and has {format_value(now * after)} {counter} against "
                f"{format_value(was * before)}."
            )
        if self.cause is not None:
            was, now = self.timers[self.cause]
            what = f"{self.cause}{' itself' * (self.cause == self.stat)}"
            sentences.append(
                f"{what} accounts for {_signed(now - was)} of the {_signed(after - before)}."
            )
        known = {(each.code, each.stat) for each in self.old.findings}
        sentences += [
            f"Only in {new}, {each}"
            for each in self.new.findings
            if (each.code, each.stat) not in known
        ][:5]
        sentences += [f"Warning: {each}" for each in self.warnings]
        names = format_value(old), format_value(new)
        timers = [["Self time a step", *names, "change"]] + [
            [format_value(name), duration(was), duration(now), _signed(now - was)]
            for name, (was, now) in self.timers.items()
        ]
        config = [["Config", *names]] + [
            [format_value(key), *map(_display.setting, values)]
            for key, values in self.config.items()
        ]
        return headline, sentences, [timers, config]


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
    """
    runs = [side if isinstance(side, Run) else load(side) for side in (old, new)]
    with np.errstate(all="ignore"):
        timed = [latest_steps(stats_of(run)) for run in runs]
        clocked = [latest_steps(stats_of(run), by_clock=True) for run in runs]
        work_by_timer = _other_work(*timed)
        work_by_clock = _other_work(*clocked)
        for steps in timed + clocked:
            steps.drop_warm_up()
            steps.drop_end()
        comparison = _of_step_time(runs, timed, clocked)
    work = work_by_clock if comparison.stat is None else work_by_timer
    return comparison if work is None else _for_the_same_work(comparison, work)


def _of_step_time(runs: list[Run], timed: list[StepBins], clocked: list[StepBins]) -> Comparison:
    if timed[0].timer is None or timed[0].timer != timed[1].timer:
        return _compare(runs, *clocked)
    by_timer = _compare(runs, *timed)
    try:
        by_clock = _compare(runs, *clocked)
    except ValueError:  # step() was called too seldom, or never
        return by_timer
    if not _shows_more(by_clock, by_timer):
        return by_timer
    by_clock.warnings.append(
        f"{by_timer.stat} changed by only {by_timer.ratio - 1:+.1%}, so these figures are by the "
        "clock, and include what runs between the steps."
    )
    return by_clock


def _other_work(before: StepBins, after: StepBins) -> _Work | None:
    """By the first counter that both have, if they differ by more than its noise."""
    for counter in WORK_COUNTERS:
        work = _Work(counter, before.work(counter), after.work(counter))
        if 0 < work.old < math.inf and 0 < work.new < math.inf:
            noise = math.hypot(_work_error(before, counter), _work_error(after, counter))
            change = abs(math.log(work.new / work.old))
            return work if change > max(_OTHER_WORK, STANDARD_ERRORS * noise) else None
    return None


def _work_error(steps: StepBins, counter: str) -> float:
    """The standard error of its mean over the mean, as when sequences vary in length."""
    amounts = summary_of([each for each in steps.stats if each.name == counter])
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


def _compare(runs: Sequence[Run], before: StepBins, after: StepBins) -> Comparison:
    paces = [_paces(run, steps) for run, steps in zip(runs, (before, after), strict=True)]
    error = math.hypot(*map(_relative_error, (before, after), paces))
    timers = _timers(before, after)
    ratio = after.mean / before.mean
    margin = math.exp(_STUDENT_99[min(map(len, paces)) - 1] * error)
    low, high = ratio / margin, ratio * margin
    verdict = _verdict(low, high)
    shares = {n: (b - a) / (after.mean - before.mean or math.inf) for n, (a, b) in timers.items()}
    cause = max(shares, key=shares.__getitem__, default=None)
    if verdict == "inconclusive" or cause is None or shares[cause] < 1 / 3:
        cause = None
    times = before.mean, after.mean
    return Comparison(
        runs[0],
        runs[1],
        after.timer,
        times,
        ratio,
        low,
        high,
        verdict,
        timers,
        cause,
        _differences(runs[0].config, runs[1].config),
        _warnings(runs, before, after),
    )


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = _display.flattened(old), _display.flattened(new)
    pairs = {key: (old.get(key), new.get(key)) for key in old | new}
    return {key: pair for key, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}


def _paces(run: Run, steps: StepBins) -> list[float]:
    name = run.name
    if run.attempts > 1 and steps.stats:
        name = f"attempt {steps.stats[0].process.attempt} of {name}"
    if not (steps.counts.any() and steps.mean > 0):
        raise ValueError(
            f"{name} has no steps to compare: time each with timer('train/step'), or end "
            "each with step()"
        )
    if len(blocks := steps.blocks(_BLOCKS)) < _FEWEST_BLOCKS:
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
    apart, count = paces - paces.mean(), len(paces)
    echo = float(np.nan_to_num(apart[1:] @ apart[:-1] / (apart @ apart)))
    echo = min(echo + (1 + 3 * echo) / count, 0.99)  # a short series understates it
    independent = max(count * (1 - echo) / (1 + echo), 2) if echo > 0 else math.inf
    return float(max(by_blocks, paces.std() / math.sqrt(independent)) / steps.mean)


def _timers(before: StepBins, after: StepBins) -> dict[str, tuple[float, float]]:
    old, new = (
        {name: steps.pace(slice(None), seconds) for name, seconds in steps.parts().items()}
        for steps in (before, after)
    )
    pairs = {name: (old.get(name, 0.0), new.get(name, 0.0)) for name in old | new}
    return dict(sorted(pairs.items(), key=lambda item: -abs(item[1][1] - item[1][0])))


def _warnings(runs: Sequence[Run], before: StepBins, after: StepBins) -> list[str]:
    notes = [f"{run.name}: {note}" for run in runs for note in run.warnings]
    for run in runs:
        if (status := status_of_training(run)) not in ("ok", "unknown"):
            notes.append(f"The status of {run.name} is {status}.")
    for run, steps in zip(runs, (before, after), strict=True):
        last = max((series.process.attempt for series in stats_of(run)), default=0)
        if steps.stats and (attempt := steps.stats[0].process.attempt) < last:
            notes.append(f"Of {run.name}, this is attempt {attempt}: no later one seems to train.")
    if before.processes != after.processes:
        notes.append(f"The runs have {before.processes:,} and {after.processes:,} processes.")
    return notes


def _signed(seconds: float) -> str:
    return f"{'+' * (seconds > 0)}{duration(seconds)}" if abs(seconds) >= 1e-9 else "0"
