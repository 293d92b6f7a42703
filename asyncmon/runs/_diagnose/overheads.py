"""Rules on time that goes to the collector, to the compiler, or to waiting for a core."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from asyncmon._sites.places import Place
from asyncmon._sites.stack import Stack
from asyncmon._text.values import counted, duration, format_value
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding, at
from asyncmon.runs._lines.causes import blame_of, by_line
from asyncmon.runs._lines.hotspots import hotspots_of
from asyncmon.runs._lines.profile import Job, during
from asyncmon.runs._read.groups import local_first
from asyncmon.runs._read.stacks import Period, seconds_in, times_in

_GC_TIME = "process/gc_time"
_MUCH = 0.25  # of the time
_SHORTEST = 0.5  # seconds
_USUAL_COMPILATIONS = 4  # as for a first shape, any shape, a last short batch and an evaluation
_STARVED = 0.8  # seconds without a core, for each second with one
_SHORTEST_STARVATION = 2.0  # seconds
_ALL_CORES = 0.75


def gc(run: RunFacts) -> Iterator[Finding]:
    lead = run.job.lead
    if lead is None:
        return
    process = lead.process
    own = [one for one in local_first(run.stats) if one.process is process and one.name == _GC_TIME]
    collecting = sum(series.summary.sum for series in own)
    periods = process.samples.periods
    times = times_in(periods)
    wall = seconds_in(periods)
    importing = sum(seconds for stack, seconds in times.items() if stack.end == "import")
    if collecting < max(_MUCH * wall, _SHORTEST, importing):
        return
    place = _largest_line(periods, lambda stack: stack.state == "running" and stack.end != "import")
    where = "" if place is None else f" Most of the computing, which sets it off, is at {place}."
    message = (
        f"The garbage collector takes {min(collecting / wall, 1):.0%} of the time "
        f"({duration(collecting)}).{where} Make fewer objects, call gc.freeze() once the lasting "
        "ones exist, or raise gc.set_threshold."
    )
    yield Finding("gc", message, _GC_TIME, process.rank, **at(place))


def recompiling(run: RunFacts) -> Iterator[Finding]:
    lead = run.job.lead
    if lead is None:
        return
    periods = lead.process.samples.periods
    count = max(period.compilations for period in periods)
    later = [period for period in periods if period.compilations_before >= 2]
    compiling = sum(
        seconds
        for stack, seconds in times_in(later).items()
        if stack.end == "compile" and stack.actor == "main thread"
    )
    wall = seconds_in(later)
    if count <= _USUAL_COMPILATIONS or compiling < max(_MUCH * wall, _SHORTEST):
        return
    place = _largest_line(later, lambda stack: stack.end == "compile")
    message = (
        f"torch.compile has compiled one function {counted(count, 'time')}, and takes "
        f"{min(compiling / wall, 1):.0%} of the time after its warm-up ({duration(compiling)}), at "
        f"{place}. TORCH_LOGS=recompiles says which input keeps changing."
    )
    yield Finding("recompiling", message, rank=lead.process.rank, **at(place))


def cpu_starved(run: RunFacts) -> Iterator[Finding]:
    lead = run.job.lead
    if lead is None:
        return
    starved = starved_periods(run.job)
    seconds = seconds_in(starved)
    if seconds < max(_SHORTEST_STARVATION, _MUCH * seconds_in(lead.periods)):
        return
    totals: Any = Counter()
    for period in starved:
        totals.update(_on_host(run.job, period))
    used = totals["cpu"] / seconds
    wanted = max(totals["ready"], totals["throttled"]) / seconds
    cores = lead.process.samples.cores
    if totals["throttled"] > _MUCH * seconds:
        reason = (
            f"It is throttled: its container's quota is {format_value(cores)} cores. Raise that, "
            "or use fewer threads."
        )
    elif used >= _ALL_CORES * cores:
        reason = (
            f"It has too many threads or processes for its {format_value(cores)} cores. Use fewer, "
            "as with OMP_NUM_THREADS or a pool's size."
        )
    else:
        reason = (
            f"It shares the machine: other programs take much of its {format_value(cores)} cores."
        )
    computing = [one for one in by_line(blame_of(lead.scenes)) if one.cause.code == "computing"]
    place = computing[0].cause.place if computing else None
    where = "" if place is None else f" It computes most at {place}."
    message = (
        f"For {duration(seconds)}, {wanted:.1f} threads on average were ready and got no core, "
        f"while {used:.1f} ran.{where} {reason}"
    )
    yield Finding("cpu_starved", message, rank=lead.process.rank, **at(place))


RULES: list[Rule] = [gc, recompiling, cpu_starved]


def starved_periods(job: Job) -> list[Period]:
    """The lead's, after its warm-up, in which the processes on its host were short of cores."""
    starved = []
    for period in job.lead.periods if job.lead else ():
        totals = _on_host(job, period)
        wanted = max(totals["ready"], totals["throttled"])
        if wanted >= max(_STARVED * totals["cpu"], 0.4 * period.seconds):
            starved.append(period)
    return starved


def _on_host(job: Job, period: Period) -> Any:
    assert job.lead is not None
    host = (job.lead.process.start or {}).get("host")
    neighbours = [process for process in job.processes if (process.start or {}).get("host") == host]
    totals: Any = Counter(throttled=period.totals["throttled"])  # they share a cgroup
    for other, share in during(period, neighbours):
        totals["cpu"] += other.totals["cpu"] * share
        totals["ready"] += other.totals["ready"] * share
    return totals


def _largest_line(periods: list[Period], test: Callable[[Stack], bool]) -> Place | None:
    times = times_in(periods)
    hotspots = hotspots_of(item for item in times.items() if test(item[0]))
    return next((Place(one.file, one.line, one.function) for one in hotspots), None)
