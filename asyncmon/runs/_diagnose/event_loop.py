"""Rules on an event loop: it is saturated, its tasks pile up, or they time out."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator

from asyncmon._sites.places import Place, site_of
from asyncmon._sites.stack import Seconds
from asyncmon._sites.waits import For, wait_of
from asyncmon._text.values import counted, duration
from asyncmon.runs._diagnose.bottleneck import described
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding, at
from asyncmon.runs._lines.following import Cause
from asyncmon.runs._lines.hotspots import hotspots_of
from asyncmon.runs._read.groups import local_first, size_of
from asyncmon.runs._read.series import Process
from asyncmon.runs._read.stacks import Period, seconds_in, times_in

_NEARLY_ALWAYS = 0.85
_SHORTEST = 1.0  # seconds
_FEWEST_READY = 2  # tasks, on average
_NOTABLE = 0.1  # of the loop's time, for a line to be named
_FEWEST_PERIODS = 4
_FEWEST_NEW_TASKS = 100
_TIMED_OUT_SHARE = 0.05
_FEWEST_TIMED_OUT = 5


def loop_saturated(run: RunFacts) -> Iterator[Finding]:
    """For the process in which it lasted longest."""
    found = {process: _saturated_periods(process) for process in run.job.processes}
    process = max(found, key=lambda one: seconds_in(found[one]), default=None)
    if process is None:
        return
    seconds = seconds_in(found[process])
    with_loop = [period for period in process.samples.periods if _on_loop(period.times)]
    stalls = run.contents.incidents.stalls()
    blocked = sum(stall.count * stall.longest for stall in stalls if stall.timer is None)
    if seconds < max(_SHORTEST, seconds_in(with_loop) / 3, 2 * blocked):
        return
    times = times_in(found[process])
    busy = _busy(_on_loop(times))
    lines: dict[Place, float] = defaultdict(float)
    for hotspot in hotspots_of(busy.items()):
        lines[Place(hotspot.file, hotspot.line, hotspot.function)] += hotspot.seconds
    if not lines:
        return
    whole = sum(busy.values())
    first, *others = sorted(lines.items(), key=lambda line: -line[1])[:3]
    named = [first, *(other for other in others if other[1] >= _NOTABLE * whole)]
    shares = ", ".join(f"{time / whole:.0%} at {place}" for place, time in named)
    message = (
        f"For {duration(seconds)} the event loop was busy {min(whole / seconds, 1):.0%} of the "
        f"time, while {counted(round(_ready(times) / seconds), 'task')} waited for a turn: "
        f"{shares}. "
        "Move that work off the loop, or use more processes."
    )
    yield Finding("loop_saturated", message, rank=process.rank, **at(first[0]))


def tasks_growing(run: RunFacts) -> Iterator[Finding]:
    """For the process in which they grew most."""
    found = {process: _rise_of_tasks(process.samples.periods) for process in run.job.processes}
    process = max(found, key=lambda one: found[one][-1].tasks if found[one] else 0, default=None)
    if process is None or not found[process]:
        return
    first, *_, last = found[process]
    rate = (last.tasks - first.tasks) / seconds_in(found[process][1:])
    message = (
        f"Tasks are made faster than they end: from {first.tasks:,} to {last.tasks:,}, by "
        f"{rate:,.0f} a second."
    )
    awaiting = {stack: time for stack, time in last.times.items() if stack.state == "awaiting"}
    place = None
    if awaiting:
        cause = Cause("waiting", max(awaiting, key=awaiting.__getitem__), ())
        place = cause.place if site_of(cause.stack).is_users else None
        message += f" Most wait at {described(cause)}."
    if (maker := process.samples.maker) is not None:
        place = Place(maker.file, maker.line, maker.function)
        message += f" They are made at {place}."
    message += " Wait for room before making another, as with a bounded queue."
    yield Finding("tasks_growing", message, rank=process.rank, **at(place))


def timeouts(run: RunFacts) -> Iterator[Finding]:
    by_timer: dict[str, Counter[Place | None]] = {}
    for process in run.contents.processes:
        for (timer, file, line, function), count in process.samples.timed_out.items():
            place = None if file is None else Place(file, line, function)
            by_timer.setdefault(timer, Counter())[place] += count
    for timer, places in sorted(by_timer.items(), key=lambda item: -item[1].total()):
        count = places.total()
        blocks = max(size_of([one for one in local_first(run.stats) if one.name == timer]), count)
        if count < max(_FEWEST_TIMED_OUT, _TIMED_OUT_SHARE * blocks):
            continue
        [(place, _)] = places.most_common(1)
        where = "" if place is None else f", most of them at {place}"
        message = (
            f"A time-out cancelled {count:,} of {counted(blocks, 'block')} of {timer} "
            f"({count / blocks:.0%}){where}. See why that takes so long, or allow it more time."
        )
        yield Finding("timeouts", message, timer, **at(place))


RULES: list[Rule] = [timeouts, tasks_growing, loop_saturated]


def _on_loop(times: Seconds) -> Seconds:
    return {stack: time for stack, time in times.items() if stack.is_on_loop}


def _busy(times: Seconds) -> Seconds:
    return {
        stack: time
        for stack, time in times.items()
        if wait_of(stack).what is not For.TASKS and stack.end != "import"
    }


def _ready(times: Seconds) -> float:
    return sum(time for stack, time in times.items() if stack.end == "turn")


def _saturated_periods(process: Process) -> list[Period]:
    return list(filter(_is_saturated, process.samples.periods))


def _is_saturated(period: Period) -> bool:
    is_busy = sum(_busy(_on_loop(period.times)).values()) >= _NEARLY_ALWAYS * period.seconds
    return is_busy and _ready(period.times) >= _FEWEST_READY * period.seconds


def _rise_of_tasks(periods: list[Period]) -> list[Period]:
    """Those up to the peak, if the tasks rise right to that. It may be followed by a drain."""
    counts = [period.tasks for period in periods]
    if not any(counts):
        return []
    first = next(index for index, count in enumerate(counts) if count)
    peak = counts.index(max(counts))
    rising = periods[first : peak + 1]
    if len(rising) < _FEWEST_PERIODS or seconds_in(rising) < seconds_in(periods[first:]) / 2:
        return []
    rise = rising[-1].tasks - rising[0].tasks
    rate = rise / seconds_in(rising[1:])
    half = len(rising) // 2
    late_rate = (rising[-1].tasks - rising[half].tasks) / seconds_in(rising[half + 1 :])
    falls = sum(later.tasks < one.tasks for one, later in itertools.pairwise(rising))
    is_large = rise >= max(_FEWEST_NEW_TASKS, rising[0].tasks)
    was_one_burst = rising[half].tasks - rising[0].tasks < rise / 10
    is_steady = late_rate >= rate / 2 and falls <= len(rising) // 5 and not was_one_burst
    return rising if is_large and is_steady else []
