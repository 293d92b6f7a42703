"""A run's warnings: sentences on what its figures lack, leave out or blend."""

import itertools
import math
from collections.abc import Iterator, Sequence

from asyncmon._log.foreign import NAMELESS
from asyncmon._log.format import typed
from asyncmon._state.format import SAME_MOMENT
from asyncmon._text.values import counted, duration, file_and_line, listed
from asyncmon.runs._diagnose.facts import last_attempt_of, repeats
from asyncmon.runs._diagnose.fates import status_of
from asyncmon.runs._lines.in_requests import request_timers
from asyncmon.runs._read.attempts import Trails, leaders_of
from asyncmon.runs._read.catalog import MOST_SERIES
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.groups import grouped, local_first
from asyncmon.runs._read.incidents import MOST
from asyncmon.runs._read.series import PASS, LoggedSeries, Process
from asyncmon.runs._read.trail import MOST_PASSES
from asyncmon.runs._read.training import trails_of

_OTHER_SERVERS = ("daphne", "granian", "hypercorn")
_UNEVEN = 3  # times the usual distance between logged steps, which is no gap yet


def warnings_of(contents: Contents) -> list[str]:
    stats = contents.stats()
    blended = [*_gone_back(stats), *_overlapping(stats)]
    return [
        *contents.notes,
        *_begun_again(contents),
        *_tried_again(contents),
        *_missing_steps(contents),
        *_without_steps(contents),
        *_steps_of_rows(contents),
        *_missing_ranks(contents),
        *_children(contents),
        *_unseen_steps(contents),
        *_unseen_requests(contents, stats),
        *_last_window(contents, stats),
        *_loop_in_doubt(contents),
        *_several_trainings(stats),
        *_started_over(stats),
        *blended[:1],
        *_left_out(contents),
        *_damaged_stacks(contents),
        *_cut_stacks(contents),
    ]


def standing(contents: Contents) -> list[Process]:
    """The processes whose attempts are not replaced wholly."""
    return [
        process
        for process in contents.processes
        if process.cut is None or process.cut.wholly_by is None
    ]


def most_passes(stats: Sequence[LoggedSeries]) -> int:
    trails = [series.trail for series in stats]
    return max((trail.earlier_passes + trail.restarts + 1 for trail in trails), default=1)


def _damaged_stacks(contents: Contents) -> Iterator[str]:
    if count := contents.stacks.damaged:
        yield f"Skipped {counted(count, 'damaged window')} of stacks."


def _cut_stacks(contents: Contents) -> Iterator[str]:
    """While a parent has no end event, its children may still be running."""
    processes = standing(contents)
    unended = {one.attempt for one in processes if one.end is None and not one.is_child}
    count = 0
    for process in processes:
        count += process.cut_stacks
        is_cut = process.only_stacks and process.end is None and not process.is_running
        count += is_cut and process.attempt not in unended
    if count:
        yield (
            f"{counted(count, 'child process')} left no end event, so the last seconds there "
            "are missing from the lines."
        )


def _begun_again(contents: Contents) -> Iterator[str]:
    replaced: dict[int, list[int]] = {}
    for attempt, cut in sorted(contents.cuts.items()):
        if cut.wholly_by is not None:
            replaced.setdefault(cut.wholly_by, []).append(attempt)
    for later, attempts in replaced.items():
        step = contents.cuts[attempts[-1]].step
        yield (
            f"Attempt {later} began again at step {step:,}, so it replaces all of "
            f"{_attempts(attempts)}. --attempt {attempts[-1]}, or attempt={attempts[-1]} in "
            "load, shows what was replaced."
        )


def _tried_again(contents: Contents) -> Iterator[str]:
    processes = standing(contents)
    retries = [process for process in processes if "repeats" in (process.start or {})]
    for retry, tried in itertools.product(retries, processes):
        has_steps = any(trail.points for trail in tried.trails.values())
        is_same_attempt = tried.attempt == retry.attempt
        if is_same_attempt and has_steps and repeats(retry.start or {}, tried.start or {}):
            yield (
                "A training was started again beside another that was going on, so the steps of "
                "both its tries count. Give each training an asyncmon run of its own."
            )
            return


def _missing_steps(contents: Contents) -> Iterator[str]:
    """The gap between an attempt's last window that stands, and the step where it is resumed."""
    trails = trails_of(contents.processes)
    killed = {process.attempt for process in contents.processes if process.end is None}
    for attempt, cut in sorted(contents.cuts.items()):
        leaders = [trails[attempt][name] for name in leaders_of(trails.get(attempt, {}))]
        if cut.wholly_by is not None or cut.step == math.inf or not leaders:
            continue
        leader = max(leaders, key=lambda trail: (trail.kept_restarts, trail.kept_until))
        is_whole = leader.kept_until == leader.last and attempt not in killed
        if is_whole or leader.is_event:
            continue
        resumed_at = int(cut.step)
        first = int(max(leader.kept_until + 1, leader.first))
        if leader.kept_restarts < cut.restarts:
            steps = f"the steps of its last pass before {resumed_at:,}, and some earlier ones"
        elif resumed_at - first > _UNEVEN * _passed_over(contents, trails, leader.name):
            steps = f"{counted(resumed_at - first, 'step')}, from {first:,} to {resumed_at - 1:,}"
        else:
            continue
        yield (
            f"Left out of attempt {attempt}: {steps}, as their window was never logged, or also "
            f"holds steps that were replaced, from {resumed_at:,} on."
        )


def _passed_over(contents: Contents, trails: dict[int, Trails], name: str) -> float:
    """How many steps lie between two at which a name is logged."""
    named = [by_name[name] for by_name in trails.values() if name in by_name]
    strides = [trail.second - trail.first for trail in named if trail.second < math.inf]
    for series in contents.stats():
        if series.name == name and series.summary.count:  # a window of time hides the stride
            strides.append((series.steps[1] - series.trail.first + 1) / series.summary.count)
    return max([1, *strides]) - 1


def _steps_of_rows(contents: Contents) -> Iterator[str]:
    """For a trainer's own log."""
    for process in contents.processes:
        counts = process.step_counts
        if counts.are_mixed and (fall := counts.last_fall):
            yield (
                f"The steps of {process.log} fall {counted(counts.falls, 'time')} between rows "
                f"with {fall.field!r} and rows without, as from {fall.before:,} to {fall.after:,}. "
                "So they count different things, such as epochs or batches, and the trends mix "
                "those. Give all rows the training's step, under 'step'."
            )
    is_training = any(series.name == f"{NAMELESS}.loss" for series in contents.fields())
    if is_training and not math.isfinite(contents.steps[0]):
        yield "No row has a step, so the trends go by time or by line. Give the rows a 'step'."


def _without_steps(contents: Contents) -> Iterator[str]:
    """Attempts that are added up, as nothing tells work done again from work that goes on."""
    processes = standing(contents)
    if len({process.attempt for process in processes}) < 2:
        return
    attempts_with: dict[str, list[int]] = {}  # by the name of a stat
    for attempt, trails in sorted(trails_of(processes).items()):
        if any(trail.points for trail in trails.values()):
            continue
        for name, trail in trails.items():
            if not trail.is_event:
                attempts_with.setdefault(name, []).append(attempt)
    sharing = [attempts for attempts in attempts_with.values() if len(attempts) > 1]
    alike = sorted({attempt for attempts in sharing for attempt in attempts})
    if alike:
        yield (
            f"The figures add up {_attempts(alike)}, which have no steps to tell whether one "
            f"repeats another. --attempt {alike[-1]}, or attempt={alike[-1]} in load, shows one."
        )


def _missing_ranks(contents: Contents) -> Iterator[str]:
    if missing := sorted(contents.missing_ranks):
        yield f"Merged stats lack some samples of these ranks: {listed(missing)}."
    processes = last_attempt_of(contents.processes)
    sizes = [typed(process.start or {}, "world_size", int) or 0 for process in processes]
    world_size = max(sizes, default=0)
    found = {process.rank for process in processes}
    if None not in found and len(found) < world_size:
        yield f"There are logs of only {len(found):,} of {counted(world_size, 'rank')}."


def _children(contents: Contents) -> Iterator[str]:
    ends = [process.end or {} for process in last_attempt_of(contents.processes)]
    if earlier := sum(typed(end, "earlier_children", int) or 0 for end in ends):
        yield (
            f"The run has nothing of {counted(earlier, 'child process')} that began before it. "
            "To include a pool, start it inside track."
        )
    for process in standing(contents):
        if process.is_helper and any(trail.replaced for trail in process.trails.values()):
            yield (
                f"The stats of attempt {process.attempt}'s child processes are cut at the last "
                "window before the resume, so they may lack some earlier samples."
            )
            return


def _unseen_steps(contents: Contents) -> Iterator[str]:
    processes = last_attempt_of(contents.processes)
    unseen = {process.unseen for process in processes}
    if "graph" in unseen:
        yield (
            "An optimizer's step was captured in a graph, and no steps were seen from then on. "
            "Time the loop with asyncmon.timer('train/step')."
        )
    elif "threads" in unseen:
        yield "Several threads trained at once, and only some of their steps were seen."
    elif "all" in unseen and all(process.end_step is None for process in processes):
        yield (
            "torch was at work, but no steps were seen, so its time is in no row. If this job "
            "trains, time its loop with asyncmon.timer('train/step')."
        )


def _unseen_requests(contents: Contents, stats: Sequence[LoggedSeries]) -> Iterator[str]:
    starts = [process.start or {} for process in last_attempt_of(contents.processes)]
    server = next((one["script"] for one in starts if one.get("script") in _OTHER_SERVERS), None)
    if server and not request_timers(stats):
        yield f"No request was timed. Under {server}, that takes AsyncmonMiddleware in the app."


def _last_window(contents: Contents, stats: Sequence[LoggedSeries]) -> Iterator[str]:
    last = last_attempt_of(contents.processes)
    if status_of(last) not in ("unfinished", "crashed"):
        return
    if request_timers(stats):
        yield "The requests of the last window before the death are missing from the counts."
    elif (seconds := max(map(_unlogged_seconds, last), default=0)) > SAME_MOMENT:
        yield (
            f"What was recorded in the last {duration(seconds)} before the death may be missing, "
            "as its window was still open."
        )


def _unlogged_seconds(process: Process) -> float:
    """From the last window of a dead process that called `track`, until it was last seen."""
    is_tracked = process.start is not None and not (process.start.get("launch") or process.is_child)
    if not is_tracked or process.end is not None or process.presence is None:
        return 0.0
    windows = [series.last_ns for series in process.series.values() if not series.is_resource]
    return (process.presence.state.time_ns - max([process.start_ns, *windows])) / 1e9


def _loop_in_doubt(contents: Contents) -> Iterator[str]:
    if status_of(last_attempt_of(contents.processes)) not in ("running", "unfinished"):
        return
    for stall in contents.incidents.doubtful_stalls()[-1:]:
        place = f", at {file_and_line(stall.file, stall.line)}" if stall.file else ""
        yield (
            f"The training loop made no call for over {duration(stall.longest)}{place}. "
            "It may be over, or stuck there."
        )


def _several_trainings(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    """Processes of one command that each numbered the same steps, one after another."""
    steps = [series for series in local_first(stats) if series.name == "train/step"]
    launched = [series for series in steps if (series.process.start or {}).get("launch")]
    for alike in grouped(launched, lambda series: (series.process.attempt, series.rank)).values():
        processes = sorted({series.process for series in alike}, key=lambda one: one.start_ns)
        if len(processes) > 1 and 0 < processes[0].end_ns < processes[-1].start_ns:
            yield (
                f"{counted(len(processes), 'process')} trained, one after another, and the figures "
                "cover them all. To tell them apart, start each with an asyncmon run of its own."
            )
            return


def _started_over(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    split = [series for series in stats if series.pass_name is not None]
    if not split:
        return
    passes = most_passes(split)
    names = listed(sorted({series.name for series in split}))
    note = (
        f"The steps of {names} start over, as with folds, which makes {passes:,} passes. "
        f"All count, and the label '{PASS}' tells them apart"
    )
    if passes > MOST_PASSES:
        note += f", up to the {MOST_PASSES}th: use --group-by {PASS}"
    if any("-" in (series.pass_name or "") for series in split):
        note += ". Some windows of time hold several passes, which window_size='step' avoids"
    yield f"{note}."


def _gone_back(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    """Steps that go back in one process, where nothing tells an abandoned one from a late one."""
    for series in stats:
        if not series.went_back or series.pass_name is not None or not series.trail.is_followed:
            continue
        if series.process.start is None:
            advice = "Use asyncmon.track to count only the later"
        else:
            advice = "Enter track anew after a rollback to count only the later"
        later, earlier = series.went_back
        yield (
            f"In {series.process.log}, {series.name} goes back from step {later:,} "
            f"to {earlier:,}, as after a resume, and repeated steps are blended. "
            f"{advice}, or choose a part with --since."
        )


def _overlapping(stats: Sequence[LoggedSeries]) -> Iterator[str]:
    untracked = [series for series in stats if series.process.start is None]
    for alike in grouped(untracked, _identity).values():
        first, *others = sorted(alike, key=lambda series: series.steps)
        if others and others[0].steps[0] < first.steps[1]:
            yield (
                f"{first.process.log} and {others[0].process.log} have {first.name} at the same "
                "steps, and no run id or rank tells them apart, so they are blended. If they are "
                "two runs, use asyncmon compare."
            )


def _identity(series: LoggedSeries) -> object:
    return series.name, series.labels, series.rank, series.merged


def _left_out(contents: Contents) -> Iterator[str]:
    for kind, count in contents.left_out.items():
        most = MOST_SERIES if kind == "series" else MOST
        yield (
            f"Only {most:,} {kind} are kept, which left out {counted(count, 'record')}. "
            "Choose among them with --match."
        )


def _attempts(numbers: list[int]) -> str:
    noun = "attempts" if len(numbers) > 1 else "attempt"
    return f"{noun} {listed(numbers)}"
