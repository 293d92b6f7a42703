"""Rules on what went wrong inside the program: blocks that never ended, NaN, and errors."""

from collections import Counter
from collections.abc import Iterator, Sequence

from asyncmon._log.format import typed
from asyncmon._text.values import counted, listed
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding
from asyncmon.runs._diagnose.stalls import stall_finding
from asyncmon.runs._read.groups import grouped, local_first, size_of
from asyncmon.runs._read.series import LoggedSeries

# Older logs count these as errors. They end a loop or a program, and are no fault of the block.
_NOT_ERRORS = (
    "StopIteration",
    "StopAsyncIteration",
    "GeneratorExit",
    "SystemExit",
    "KeyboardInterrupt",
)


def unended_stalls(run: RunFacts) -> Iterator[Finding]:
    for stall in run.contents.incidents.stalls():
        if stall.unended:
            yield stall_finding(stall)


def nonfinite_values(run: RunFacts) -> list[Finding]:
    """The earliest comes first, as it probably caused the others."""
    # A field that is never finite is a setting, such as `max_norm=inf`.
    fields = [field for field in run.contents.fields() if field.summary.count]
    found: dict[tuple[int, float, str], Finding] = {}
    for name, group in _by_name(run.stats + fields).items():
        earliest = _first_nonfinite(group)
        if earliest is None:
            continue
        step, time_ns, rank = earliest
        count = sum(series.summary.nonfinite for series in group)
        place = ""
        if step is not None:
            place += f" at step {step:,}"
        if rank is not None:
            place += f" on rank {rank}"
        first = f", first{place}" if place else ""
        message = (
            f"{name} was NaN or infinite in {count:,} of {counted(size_of(group), 'sample')}"
            f"{first}. Check the inputs there, then the learning rate, gradient clipping and "
            "float16's range."
        )
        found[step or 0, time_ns, name] = Finding("nonfinite", message, name, rank)
    return [found[order] for order in sorted(found)]


def errors_in_blocks(run: RunFacts) -> list[Finding]:
    """The timer with the most comes first."""
    found: dict[tuple[int, str], Finding] = {}
    for name, group in _by_name(run.stats).items():
        errors: Counter[str] = Counter()
        ranks = set()
        for series in group:
            if own := _errors_of(series):
                errors += own
                ranks.add(series.rank)
        if not errors:
            continue
        kinds = listed(f"{count:,} {kind}" for kind, count in errors.most_common())
        total = errors.total()
        blocks = max(size_of(group), 1)
        rank = ranks.pop() if len(ranks) == 1 else None
        place = "" if rank is None else f" on rank {rank}"
        message = (
            f"{name} raised in {total:,} of {counted(blocks, 'block')} ({total / blocks:.1%})"
            f"{place}: {kinds}. Log the exception where it is caught, to see its cause."
        )
        found[-total, name] = Finding("errors", message, name, rank)
    return [found[order] for order in sorted(found)]


RULES: list[Rule] = [unended_stalls, nonfinite_values, errors_in_blocks]


def _by_name(stats: Sequence[LoggedSeries]) -> dict[str, list[LoggedSeries]]:
    return grouped(local_first(stats), lambda series: series.name)


def _first_nonfinite(group: Sequence[LoggedSeries]) -> tuple[int | None, float, int | None] | None:
    """Its step, time and rank."""
    found = []
    for series in group:
        if series.first_nonfinite is not None:
            time_ns, step = series.first_nonfinite
            found.append((step, time_ns, series.rank))
    return min(found, key=lambda first: (first[0] or 0, first[1]), default=None)


def _errors_of(series: LoggedSeries) -> Counter[str]:
    """Without the one that ended its process, which the run's ending tells."""
    errors = Counter(series.errors)
    for kind in _NOT_ERRORS:
        del errors[kind]
    if series.trail.replaced:  # and with its last window, that error
        return errors
    fatal = typed(series.process.end or {}, "error", str) or ""
    qualified_name = fatal.partition(":")[0]
    return errors - Counter([qualified_name.rpartition(".")[2]])
