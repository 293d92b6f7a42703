"""What limits a run, healthy or not, in a sentence."""

from collections.abc import Iterator

from asyncmon._sites.places import OPERATORS, rivals_of, site_of
from asyncmon._sites.roles import is_idle_server
from asyncmon._sites.stack import Seconds, Stack
from asyncmon._sites.waits import For, wait_of
from asyncmon._text.values import counted
from asyncmon.runs._diagnose import requests
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._diagnose.finding import Finding, at
from asyncmon.runs._lines.causes import Culprit, blame_across_ranks, main_culprit
from asyncmon.runs._lines.following import Blame, Cause
from asyncmon.runs._lines.profile import Profile, waits_for_ranks
from asyncmon.runs._lines.stages import rival_of
from asyncmon.runs._read.groups import local_first
from asyncmon.runs._read.stacks import added, seconds_in, times_in

SHORTEST = 0.2
"""Seconds after its imports that a run needs for a bottleneck."""

_ONE_LINE = 0.8  # of all the computing; with less, the sentence gives both shares
_APPROXIMATE = 0.25  # of all the computing
_ROUGH = (
    0.2  # of the CPU time. A thread that gets its core back at a tick keeps step with the timer.
)
_ONE_LOOP = 1.1  # times the run's time
_UNSEEN = 0.5  # cores
_SYNCS = {"item", "cpu", "tolist", "numpy", "synchronize"}
_WAITS_FOR = {For.ITEM: "to fill a queue", For.ROOM: "to drain a queue"}
_WORKERS = {For.LOADER: "the loader's workers", For.POOL: "a pool's workers"}


def bottleneck_of(run: RunFacts) -> Finding | None:
    lead = run.job.lead
    if lead is None or lead.seconds < SHORTEST:
        return None
    blame, late = blame_across_ranks(run.job)
    culprit = main_culprit(blame)
    if culprit is None:
        return None
    cause = culprit.cause
    if is_idle_server(cause.stack) and (of_requests := requests.bottleneck_of(run)):
        return of_requests
    is_late_ranks = late is not None and bool(cause.via) and waits_for_ranks(cause.via[0])
    profile = late if late is not None and is_late_ranks else lead
    rank = profile.process.rank if is_late_ranks else None
    code = cause.code
    share = _share(culprit.seconds, lead)
    if code == "computing" and _waits_for_device(run, cause.stack):
        code = "waiting"
        sentences = [f"The job waits for the GPU {share}, at {described(cause)}."]
    elif code == "computing":
        sentences = [_computing(culprit, blame, lead), *_caveats(cause, profile)]
    elif code == "queueing":
        sentences = _queueing(cause, share, profile)
    else:
        sentences = [*_waiting(cause, share, profile), _unseen_threads(profile)]
    doubts = _other_stage(cause, profile), _other_child(run, cause, profile)
    sentences[1:1] = _way_there(cause, rank), *doubts
    message = " ".join(filter(None, sentences))
    return Finding(code, message, cause.stack.timer, rank, **at(cause.place))


def described(cause: Cause) -> str:
    """Such as "train.py:31 in decode (json.loads)"."""
    callee = site_of(cause.stack).callee
    place = cause.place or "a place that was not seen"
    return f"{place} ({callee})" if callee else str(place)


def doing(cause: Cause) -> str:
    """Such as "computing at train.py:31 in decode"."""
    return f"{cause.code} at {described(cause)}"


def _share(seconds: float, lead: Profile) -> str:
    return f"{min(seconds / lead.seconds, 1):.0%} of the time"


def _computing(culprit: Culprit, blame: Blame, lead: Profile) -> str:
    computing = sum(seconds for cause, seconds in blame.items() if cause.code == "computing")
    where = described(culprit.cause)
    if culprit.seconds >= _ONE_LINE * computing:
        return f"{where} computes {_share(culprit.seconds, lead)}."
    most = f"{culprit.seconds / lead.seconds:.0%}"
    return f"The job computes {_share(computing, lead)}. The largest line, with {most}, is {where}."


def _waiting(cause: Cause, share: str, profile: Profile) -> list[str]:
    stack = cause.stack
    sentence = f"The job waits {share} at {described(cause)}"
    if stack.is_on_loop and stack.end != "loop":
        sentence += ", and blocks the event loop meanwhile"
    if wait_of(stack).what in (For.LOADER, For.CHILD, For.POOL):
        return [f"{sentence}.", "What the workers or children did in that time was not seen."]
    if stack.state == "awaiting":
        crowd = _crowd(stack, profile)
        return [f"{sentence}, in {crowd} at a time.", _idle_loop(profile)]
    return [f"{sentence}."]


def _unseen_threads(profile: Profile) -> str:
    times = times_in(profile.periods)
    seen = sum(seconds for stack, seconds in times.items() if stack.state == "running")
    cores = (profile.total("cpu") - seen) / profile.seconds
    if cores < _UNSEEN:
        return ""
    return f"Threads that were too brief to be seen, or run no Python, used {cores:.1f} cores."


def _queueing(cause: Cause, share: str, profile: Profile) -> list[str]:
    assert cause.limit is not None
    crowd = _crowd(cause.stack, profile)
    if wait_of(cause.stack).what is not For.LIMIT:
        calls = profile.total("backlog")
        periods = [period for period in profile.periods if period.totals["backlog"]]
        crowd = counted(max(round(calls / seconds_in(periods)), 1), "call")
    verb = "queues" if crowd.startswith("1 ") else "queue"
    sentences = [f"{crowd} {verb} for {cause.limit.limit} at {cause.place}, {share}."]
    if cause.holder is not None:
        holder = Cause("waiting", cause.holder, (*cause.via, cause.stack))
        if holder.place != cause.place:
            sentences.append(f"Those that have their turn wait at {described(holder)}.")
    if cause.stack.state == "awaiting":
        sentences.append(_idle_loop(profile))
    return [*sentences, cause.limit.advice]


def _crowd(stack: Stack, profile: Profile) -> str:
    """How many are at that line on average, while any is."""
    seconds = 0.0
    wall = 0.0
    for scene in profile.scenes:
        times = added([(scene.own, 1), (scene.helpers, 1)])
        if there := _seconds_like(stack, times):
            seconds += there
            wall += min(there, scene.period.seconds)
    noun = "task" if stack.state == "awaiting" else "thread"
    return counted(max(round(seconds / wall), 1), noun)


def _seconds_like(stack: Stack, times: Seconds) -> float:
    kind = site_of(stack).line, wait_of(stack)
    return sum(time for one, time in times.items() if (site_of(one).line, wait_of(one)) == kind)


def _idle_loop(profile: Profile) -> str:
    on_loop = {stack: seconds for stack, seconds in profile.own.items() if stack.is_on_loop}
    idle = sum(seconds for stack, seconds in on_loop.items() if wait_of(stack).what is For.TASKS)
    whole = sum(on_loop.values())
    is_one_loop = whole <= _ONE_LOOP * profile.seconds
    return f"The loop is idle {idle / whole:.0%} of the time." if idle and is_one_loop else ""


def _way_there(cause: Cause, rank: int | None) -> str:
    """The last wait on the way that is worth a sentence."""
    if rank is not None:
        wait = site_of(cause.via[0]).place
        return f"That is on rank {rank}, which the others wait for at {wait}."
    for stack in reversed(cause.via):
        what = wait_of(stack).what
        site = site_of(stack)
        if not site.is_users or site.place == cause.place:
            continue
        if what in _WORKERS:
            return f"That is in {_WORKERS[what]}, which {site.place} waits for."
        if what is For.CHILD:
            return f"That is in a child process, which {site.place} waits for."
        if what is For.LIMIT and cause.code != "queueing":
            return f"It holds {wait_of(stack).limit}, which {site.place} waits for."
        if what in _WAITS_FOR:
            return f"{site.place} waits for it {_WAITS_FOR[what]}."
    return ""


def _other_stage(cause: Cause, profile: Profile) -> str:
    rival = rival_of((*cause.via, cause.stack), profile.own, profile.seconds)
    if rival is None:
        return ""
    return f"The queue may also wait for {site_of(rival).place}, whose stage is as busy."


def _other_child(run: RunFacts, cause: Cause, profile: Profile) -> str:
    """The samples do not say which child a wait is for, and not all children are sampled."""
    if not cause.via or wait_of(cause.via[-1]).what is not For.CHILD:
        return ""
    own = [series for series in local_first(run.stats) if series.process is profile.process]
    counts = [series.summary.max for series in own if series.name == "process/children"]
    is_subprocess = not any("multiprocessing" in line.module for line in cause.via[-1].lines)
    if not is_subprocess or max(counts, default=0) < 2:
        return ""
    return "The job had several children at once, so that wait may be for another."


def _caveats(cause: Cause, profile: Profile) -> Iterator[str]:
    """What else there is to know of a line that computes."""
    running = sum(seconds for stack, seconds in profile.own.items() if stack.state == "running")
    if profile.total("approximate") > _APPROXIMATE * running:
        yield "That line is approximate, as its thread could not be interrupted."
    elif profile.total("ready") > _ROUGH * profile.total("cpu"):
        yield "The shares are rough, as the job often had to wait for a core."
    rivals = rivals_of(site_of(cause.stack))
    if rivals and cause.stack.end in OPERATORS:  # its callee lists them
        yield "Python cannot be interrupted between those lines, so it may be any of them."
    elif rivals:
        yield f"Python cannot be interrupted before it, so that time may belong to {rivals}."
    waiting = sum(seconds for stack, seconds in profile.own.items() if stack.end == "gil")
    if count := round(waiting / profile.seconds):
        yield f"The GIL keeps {counted(count, 'more thread')} waiting, on average."


def _waits_for_device(run: RunFacts, stack: Stack) -> bool:
    """CUDA spins while it waits, so that looks like computing."""
    has_gpu = any(series.name.startswith("gpu/") for series in run.stats)
    return has_gpu and site_of(stack).verb in _SYNCS
