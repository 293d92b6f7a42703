"""`asyncmon compare`, for two runs or two benchmarks."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from asyncmon import runs
from asyncmon.cli import _values
from asyncmon.cli._bench.comparing import METRIC_HELP, compare_benchmarks
from asyncmon.cli._bench.options import RunOptions, question, with_run_options
from asyncmon.cli._errors import CommandError
from asyncmon.cli._report.saved import is_saved_result
from asyncmon.runs._run import status_of_training

_LOG_SUFFIXES = {".jsonl", ".ndjson", ".log"}
_BEYOND_NOISE = 0.1  # by which an uncertain slowdown may exceed the limit, and still pass
_CUT_SHORT = {
    "failed": "failed",
    "unfinished": "was killed or is still running",
    "terminated": "was terminated",
    "cancelled": "was cancelled",
}


@with_run_options
def compare(
    old: Annotated[
        str, Argument(metavar="OLD", help="A run, a target, or a result of bench --repeats.")
    ],
    new: Annotated[str, Argument(metavar="NEW", help="Another of the same kind.")],
    run: RunOptions,
    fail_over: Annotated[
        str | None, question("Exit with 1 if NEW is this much slower, such as 5%.", "PERCENT")
    ] = None,
    metric: Annotated[str | None, question(METRIC_HELP, "NAME")] = None,
    repeats: Annotated[int | None, question("Runs of each target (30).", "N", min=2)] = None,
) -> None:
    """Tell whether NEW is slower than OLD, with a 99% confidence interval."""
    if not (_is_run(old) or _is_run(new)):
        compare_benchmarks(old, new, run, fail_over=fail_over, metric=metric, repeats=repeats)
        return
    for side, other in ((old, new), (new, old)):
        if not _is_run(side) and (is_saved_result(side) or ":" in side):
            raise CommandError(f"{other} is a run and {side} a benchmark; compare two of one kind")
    own = {"--metric": metric, "--repeats": repeats, "--save": run.save}
    if unused := run.given() + [flag for flag, value in own.items() if value]:
        raise CommandError(f"{unused[0]} is for benchmarks, and has no effect on runs; drop it")
    if run.html:
        raise CommandError(f"for a page of two runs, use: asyncmon report {old} {new} --html FILE")
    limit = None if fail_over is None else _values.percentage("--fail-over", fail_over)
    try:
        comparison = runs.compare(old, new)
    except ValueError as error:
        raise CommandError(str(error)) from None
    print(json.dumps(comparison.to_dict(), allow_nan=False) if run.json else comparison)
    if limit is not None:
        _judge(comparison, limit)


def _is_run(side: str) -> bool:
    path = Path(side)
    try:
        if not path.is_file():
            return path.is_dir() or (":" not in path.name and path.suffix in _LOG_SUFFIXES)
        with path.open("rb") as file:
            is_own_log = b'{"asyncmon"' in file.read(20)
    except (OSError, ValueError):  # as for a URL, which is too long for a file's name
        return False
    return not is_saved_result(path) and (is_own_log or bool(_LOG_SUFFIXES & {*path.suffixes}))


def _judge(comparison: runs.Comparison, limit: float) -> None:
    if reason := _reason_to_fail(comparison, limit):
        print(f"asyncmon: {reason}", file=sys.stderr)
        raise Exit(1)
    if comparison.high > 1 + limit:
        remark = f"passed, but the interval does not rule out {limit * 100:g}%; run more steps"
        print(f"asyncmon: {remark}", file=sys.stderr)


def _reason_to_fail(comparison: runs.Comparison, limit: float) -> str | None:
    """Ordinary noise must not fail a build. Nor may long pauses pass, by widening the interval."""
    if ending := _CUT_SHORT.get(status_of_training(comparison.new)):
        return f"NEW {ending}, so its speed proves nothing"
    allowed = f"{limit * 100:g}%"
    slowdown = comparison.ratio - 1
    if comparison.verdict == "slower" and slowdown > limit:
        if comparison.throughput:
            return f"NEW's throughput fell: the same work takes over {allowed} longer than in OLD"
        return f"NEW's steps are over {allowed} slower than OLD's"
    if slowdown > limit + _BEYOND_NOISE:
        return (
            f"NEW took {slowdown:.0%} longer than OLD, far over {allowed}, though the steps are "
            "too uneven to be sure that it would again; look for pauses, or run more steps"
        )
    return None
