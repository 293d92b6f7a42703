"""Findings on what the log itself reports: stalls, errors, NaN and lost events."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from asyncmon._log.format import typed
from asyncmon._metrics.collecting import LOST_FRAMES
from asyncmon._text.values import counted, duration, listed
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._read.contents import Contents
from asyncmon.runs._read.incidents import Stall
from asyncmon.runs._read.series import LoggedSeries, grouped, local_first, size_of

# These end a loop or a program, and are no fault of the block that they pass through.
_NOT_ERRORS = (
    "StopIteration",
    "StopAsyncIteration",
    "GeneratorExit",
    "SystemExit",
    "KeyboardInterrupt",
)


def stall_findings(stalls: Sequence[Stall]) -> Iterator[Finding]:
    for stall in stalls:
        rank, step = stall.latest["rank"], stall.latest["step"]
        where = f" at {PurePath(stall.file).name}:{stall.line}" if stall.file else ""
        where += "" if rank is None else f" on rank {rank}"
        if step is not None:
            where += f", {'the last time ' * (stall.count > 1)}after step {step:,}"
        length = f"{'over' if stall.unended else 'up to' if stall.count > 1 else ''} "
        length = f"for {length.lstrip()}{duration(stall.longest)}"
        times = "once" if stall.count == 1 else counted(stall.count, "time")
        fate = f" {stall.unended:,} never ended." if stall.unended else ""
        if stall.unended and stall.count == 1:
            fate = " It never ended."
        if stall.timer is None:
            message = (
                f"The event loop was blocked {times}, {length},{where or ' somewhere'}.{fate} No "
                "task runs meanwhile: move that call to a thread, as with asyncio.to_thread."
            )
            yield Finding("loop_blocked", message, rank=rank)
        else:
            message = (
                f"{stall.timer} stalled {times}, {length},{where or ' somewhere'}.{fate} See in "
                "the stall's stack what it waited for, and give that a time-out."
            )
            yield Finding("stall", message, stall.timer, rank)


def error_findings(stats: Sequence[LoggedSeries]) -> list[Finding]:
    found = []
    for name, series in grouped(local_first(stats), lambda each: each.name).items():
        by_series = {each: _errors(each) for each in series}
        if not (errors := sum(by_series.values(), Counter[str]())):
            continue
        kinds = listed(f"{count:,} {kind}" for kind, count in errors.most_common())
        total, blocks = errors.total(), max(size_of(series), 1)
        ranks = {each.rank for each in series if by_series[each]}
        rank = ranks.pop() if len(ranks) == 1 else None
        message = (
            f"{name} raised in {total:,} of {counted(blocks, 'block')} ({total / blocks:.1%})"
            f"{'' if rank is None else f' on rank {rank}'}: {kinds}. "
            "Log the exception where it is caught, to see its cause."
        )
        found.append((-total, name, Finding("errors", message, name, rank)))
    return [finding for *_, finding in sorted(found)]


def _errors(series: LoggedSeries) -> Counter[str]:
    """Without the one that ended its process, which the run's ending tells."""
    errors = Counter({kind: n for kind, n in series.errors.items() if kind not in _NOT_ERRORS})
    if series.trail.replaced:  # and with its last window, that error
        return errors
    fatal = typed(series.process.end or {}, "error", str) or ""
    return errors - Counter([fatal.partition(":")[0].rpartition(".")[2]])


def nonfinite_findings(contents: Contents) -> list[Finding]:
    """The earliest comes first, as it probably caused the others."""
    # A field that is never finite is a setting, such as `max_norm=inf`.
    fields = [each for each in contents.fields() if each.summary.count]
    found = []
    for name, series in grouped(local_first(contents.stats() + fields), lambda s: s.name).items():
        if not (hit := [(each.first_nonfinite, each) for each in series if each.first_nonfinite]):
            continue
        (time_ns, step), first = min(hit, key=lambda pair: (pair[0][1] or 0, pair[0][0]))
        count = sum(each.summary.nonfinite for each in series)
        where = "" if step is None else f" at step {step:,}"
        where += "" if first.rank is None else f" on rank {first.rank}"
        message = (
            f"{name} was NaN or infinite in {count:,} of {counted(size_of(series), 'sample')}"
            f"{where and f', first{where}'}. Check the inputs there, then the learning rate, "
            "gradient clipping and float16's range."
        )
        found.append((step or 0, time_ns, name, Finding("nonfinite", message, name, first.rank)))
    return [finding for *_, finding in sorted(found)]


def loss_findings(contents: Contents) -> Iterator[Finding]:
    for handler, counts in sorted(contents.incidents.losses.items()):
        if handler == LOST_FRAMES[1]:
            yield Finding(
                "dropped",
                f"{counted(counts['dropped'], 'frame')} of another process's samples never reached "
                "absorb, so the stats lack them. Deliver all that Outbox.take returns.",
            )
            continue
        lost = [f"dropped {counted(counts['dropped'], 'event')}"] * (counts["dropped"] > 0)
        lost += [f"failed on {counted(counts['failed'], 'event')}"] * (counts["failed"] > 0)
        advice = "See its error on the asyncmon logger."
        if counts["dropped"] > 0:
            advice = "Raise its capacity, or give it fewer events with match=."
        if lost:
            message = f"The handler {handler} {listed(lost)}, so its output has gaps. {advice}"
            yield Finding("dropped", message)
