"""`asyncmon compare`, for two runs or two benchmarks."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

from asyncmon import runs
from asyncmon.cli import _values
from asyncmon.cli._bench.comparing import METRIC_HELP, compare_benchmarks, enforce
from asyncmon.cli._bench.options import RunOptions, question, with_run_options
from asyncmon.cli._errors import CommandError
from asyncmon.cli._report.saved import is_saved_result
from asyncmon.runs._gate import reason_to_fail
from asyncmon.runs._reader import CommandsReader, only_run

_LOG_SUFFIXES = {".jsonl", ".ndjson", ".log"}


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
    unused = run.given() + [flag for flag, value in own.items() if value]
    if unused:
        raise CommandError(f"{unused[0]} is for benchmarks, and has no effect on runs; drop it")
    if run.html:
        raise CommandError(f"for a page of two runs, use: asyncmon report {old} {new} --html FILE")
    limit = None if fail_over is None else _values.percentage("--fail-over", fail_over)
    try:
        comparison = runs.compare(_load(old), _load(new))
    except ValueError as error:
        raise CommandError(str(error)) from None
    if run.json:
        print(json.dumps(comparison.to_dict(), allow_nan=False))
    else:
        print(comparison)
    if limit is not None:
        enforce(reason_to_fail(comparison, limit), comparison.high, limit, "run more steps")


def _load(path: str) -> runs.Run:
    with CommandsReader(path) as reader:
        return only_run(reader)


def _is_run(side: str) -> bool:
    """Whether an argument names a run's folder or a log, which need not exist."""
    path = Path(side)
    try:
        if path.is_dir():
            return True
        if not path.is_file():
            return ":" not in path.name and path.suffix in _LOG_SUFFIXES
        with path.open("rb") as file:
            is_own_log = b'{"asyncmon"' in file.read(20)
    except (OSError, ValueError):  # as for a URL, which is too long for a file's name
        return False
    if is_saved_result(path):
        return False
    return is_own_log or any(suffix in _LOG_SUFFIXES for suffix in path.suffixes)
