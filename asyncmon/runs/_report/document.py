"""A run as the JSON that docs/reference/command-line.md describes."""

import math
import re
from collections.abc import Sequence
from typing import Any

from asyncmon._log.text import simplify
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.groups import grouped
from asyncmon.runs._read.incidents import BenchmarkRun, Stall
from asyncmon.runs._read.stacks import seconds_in
from asyncmon.runs._report import requests
from asyncmon.runs._report.config import config_text, flattened
from asyncmon.runs._report.notes import standing
from asyncmon.runs._report.rows import Plain, measures, series_rows
from asyncmon.runs._report.step_chart import step_chart

_CONFIG_EVENT = re.compile(r"([^.]*[./_])?(config|hparams|hyperparameters|args|start)\.")


def document(contents: Contents, group_by: Sequence[str] | None, charts: bool) -> Plain:
    """The keys that tell what the logs hold. `Run.to_dict` adds those on the run itself."""
    stats = contents.stats()
    incidents = contents.incidents
    times = _times(contents)
    steps = _steps(contents)
    plain = {
        "logs": contents.logs,
        "count": contents.event_count + sum(series.windows for series in stats),
        "first_ns": min(times, default=None),
        "last_ns": max(times, default=None),
        "first_step": min(steps, default=None),
        "last_step": max(steps, default=None),
        "stats": series_rows(stats, group_by, charts, fields=False),
        "fields": series_rows(contents.fields(), group_by, charts, fields=True),
        "events": contents.events,
        "benchmarks": [_benchmark(run, charts) for run in incidents.benchmarks()],
        "stalls": [_stall(stall) for stall in incidents.stalls()],
        "slow_requests": list(map(requests.document, incidents.slow_routes())),
        "drops": [
            {"handler": handler, "dropped": counts["dropped"], "failed": counts["failed"]}
            for handler, counts in sorted(incidents.losses.items())
        ],
    }
    if charts:
        plain["step_time"] = step_chart(stats)
        plain["marks"] = _marks(contents)
    return plain


def _times(contents: Contents) -> list[float]:
    """The first and last times of each series, and of the events."""
    times: list[float] = []
    for series in contents.stats():
        times += filter(None, (series.first_ns, series.last_ns))
    times += _event_times(contents)
    for process in standing(contents):
        is_cut_off = process.end is None and process.start is not None and not process.is_child
        if is_cut_off and process.samples.periods and not contents.selection.is_narrow:
            sampled = seconds_in(process.samples.periods)
            times.append(process.start_ns + round(sampled * 1e9))
    return list(filter(math.isfinite, times))


def _event_times(contents: Contents) -> list[float]:
    if not any(process.timeline.was_set for process in contents.processes):
        return contents.times
    # Only windows say how the wall clock was set, so of the events only the starts are in line.
    starts = [process.start_ns for process in standing(contents) if not process.only_stacks]
    return [start for start in starts if contents.selection.covers(start, None)]


def _steps(contents: Contents) -> list[float]:
    """The first and last steps of the events, and of each series."""
    steps = list(contents.steps)
    stats = contents.stats()
    in_step = [series for series in stats if not series.has_own_steps]
    has_steps = any(math.isfinite(series.steps[0]) for series in in_step)
    for series in in_step if has_steps else stats:
        steps += series.steps
    return list(filter(math.isfinite, steps))


def settings(contents: Contents, config: Plain) -> dict[str, str]:
    """The config as flat text. In a log without one, the numbers of a lone event like `config`."""
    flat = flattened(config)
    for name, group in grouped(contents.fields(), lambda series: series.name).items():
        if not _CONFIG_EVENT.match(name) or any(series.windows != 1 for series in group):
            continue
        value, *others = {series.last for series in group}
        if math.isfinite(value) and not others:
            is_whole = value.is_integer() and abs(value) < 2**53
            flat[name] = int(value) if is_whole else value
    return {key: config_text(strict(value)) for key, value in flat.items()}


def _benchmark(run: BenchmarkRun, charts: bool) -> Plain:
    plain = vars(run) | {"latency": measures(run.latency)}
    if charts:
        plain["summary"] = run.latency.to_dict()
    return plain


def _stall(stall: Stall) -> Plain:
    names = ("timer", "file", "line", "count", "unended", "longest", "latest")
    return {name: getattr(stall, name) for name in names}


def _marks(contents: Contents) -> list[Plain]:
    """Where each later attempt began, and where something stalled."""
    marks = []
    processes = standing(contents)
    attempts = sorted({process.attempt for process in processes})
    for attempt in attempts[1:]:
        own = [process for process in processes if process.attempt == attempt]
        firsts = [trail.first for process in own for trail in process.trails.values()]
        step = min(firsts, default=math.inf)
        time_ns = min(process.start_ns for process in own)
        marks.append({"kind": "attempt", "attempt": attempt, "time_ns": time_ns, "step": step})
    for stall in contents.incidents.stalls():
        kind = "blocked" if stall.timer is None else "stall"
        marks += [{"kind": kind, "time_ns": at, "step": step} for at, step in stall.moments]
    return marks


def strict(value: Any) -> Any:
    """A copy that strict JSON can hold: NaN and the infinities become None."""
    return simplify(value, nonfinite=lambda _: None)
