"""A run as the JSON that docs/command-line.md describes."""

import math
import re
from collections.abc import Sequence
from typing import Any

from asyncmon._log.format import typed
from asyncmon._log.text import simplify
from asyncmon._text.values import counted, listed
from asyncmon.runs._diagnose.facts import last_attempt_of
from asyncmon.runs._read.contents import MOST_SERIES, Contents
from asyncmon.runs._read.incidents import MOST, BenchmarkRun, Stall
from asyncmon.runs._read.series import grouped
from asyncmon.runs._report import notes as _notes
from asyncmon.runs._report.display import flattened, setting
from asyncmon.runs._report.rows import Plain, measures, series_rows, step_chart

_CONFIG_EVENT = re.compile(r"([^.]*[./_])?(config|hparams|hyperparameters|args|start)\.")


def document(contents: Contents, group_by: Sequence[str] | None, charts: bool) -> Plain:
    stats, incidents = contents.stats(), contents.incidents
    times = [time for each in stats for time in (each.first_ns, each.last_ns) if time]
    times += _event_times(contents)
    steps = [*contents.steps, *(step for each in stats for step in each.steps)]
    times, steps = ([each for each in values if math.isfinite(each)] for values in (times, steps))
    plain = {
        "logs": contents.logs,
        "count": contents.event_count + sum(each.windows for each in stats),
        "first_ns": min(times, default=None),
        "last_ns": max(times, default=None),
        "first_step": min(steps, default=None),
        "last_step": max(steps, default=None),
        "stats": series_rows(stats, group_by, charts, fields=False),
        "fields": series_rows(contents.fields(), group_by, charts, fields=True),
        "events": contents.events,
        "benchmarks": [_benchmark(each, charts) for each in incidents.benchmarks()],
        "stalls": list(map(_stall, incidents.stalls())),
        "drops": [
            {"handler": handler, "dropped": counts["dropped"], "failed": counts["failed"]}
            for handler, counts in sorted(incidents.losses.items())
        ],
    }
    if charts:
        plain |= {"step_time": step_chart(stats), "marks": _marks(contents)}
    return plain


def _event_times(contents: Contents) -> list[float]:
    """Only windows say how the wall clock was set. So if it was, only the starts are in line."""
    if not any(process.timeline.was_set for process in contents.processes):
        return contents.times
    starts = [process.start_ns for process in _notes.standing(contents)]
    return [start for start in starts if contents.selection.covers(start, None)]


def settings(contents: Contents, config: Plain) -> dict[str, str]:
    """The config as flat text. In a log without one, the numbers of a lone event like `config`."""
    flat = flattened(config)
    for name, series in grouped(contents.fields(), lambda each: each.name).items():
        if _CONFIG_EVENT.match(name) and all(each.windows == 1 for each in series):
            values = {each.last for each in series}
            if len(values) == 1 and math.isfinite(value := values.pop()):
                flat[name] = int(value) if value.is_integer() and abs(value) < 2**53 else value
    return {key: setting(strict(value)) for key, value in flat.items()}


def warnings(contents: Contents) -> list[str]:
    notes = [*contents.notes, *_notes.on_attempts(contents)]
    if missing := sorted(contents.missing_ranks):
        notes.append(f"Merged stats lack some samples of these ranks: {listed(missing)}.")
    if processes := last_attempt_of(contents.processes):
        world_size = max(typed(each.start or {}, "world_size", int) or 0 for each in processes)
        found = {each.rank for each in processes}
        if None not in found and len(found) < world_size:
            notes.append(f"There are logs of only {len(found):,} of {counted(world_size, 'rank')}.")
    notes += _notes.on_repeated_steps(contents.stats())
    for kind, count in contents.left_out.items():
        notes.append(
            f"Only {MOST_SERIES if kind == 'series' else MOST:,} {kind} are kept, which left out "
            f"{counted(count, 'record')}. Choose among them with --match."
        )
    return notes


def _benchmark(run: BenchmarkRun, charts: bool) -> Plain:
    plain = vars(run) | {"latency": measures(run.latency)}
    return plain | {"summary": run.latency.to_dict()} if charts else plain


def _stall(stall: Stall) -> Plain:
    names = ("timer", "file", "line", "count", "unended", "longest", "latest")
    return {name: getattr(stall, name) for name in names}


def _marks(contents: Contents) -> list[Plain]:
    """Where each later attempt began, and where something stalled."""
    marks = []
    standing = _notes.standing(contents)
    for attempt in sorted({process.attempt for process in standing})[1:]:
        own = [process for process in standing if process.attempt == attempt]
        firsts = [trail.first for process in own for trail in process.trails.values()]
        step = min(firsts, default=math.inf)
        time_ns = min(each.start_ns for each in own)
        marks.append({"kind": "attempt", "attempt": attempt, "time_ns": time_ns, "step": step})
    for stall in contents.incidents.stalls():
        kind = "blocked" if stall.timer is None else "stall"
        marks += [{"kind": kind, "time_ns": at, "step": step} for at, step in stall.moments]
    return marks


def strict(value: Any) -> Any:
    """A copy that strict JSON can hold: NaN and the infinities become None."""
    return simplify(value, nonfinite=lambda _: None)
