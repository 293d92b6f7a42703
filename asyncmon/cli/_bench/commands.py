"""`asyncmon bench`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

from asyncmon.bench import ExecutionStats, find_capacity, repeat, sweep
from asyncmon.cli import _values
from asyncmon.cli._bench.comparing import REPEAT_SECONDS
from asyncmon.cli._bench.options import RunOptions, output, question, with_run_options
from asyncmon.cli._bench.requirements import BenchResult, Requirement, parse_requirement, unmet
from asyncmon.cli._bench.servers import is_url
from asyncmon.cli._bench.session import deliver, measuring
from asyncmon.cli._errors import CommandError, check_writable

_RUN_SECONDS = 3.0


@with_run_options
def bench(
    target: Annotated[
        str,
        Argument(metavar="TARGET", help="module:name, file.py:name, a model file or a URL."),
    ],
    run: RunOptions,
    repeats: Annotated[
        int | None, question("Run this many times, to --save for compare.", "N", min=2)
    ] = None,
    capacity: Annotated[
        bool, question("Find the highest rate within the objectives.", None, "--capacity")
    ] = False,
    quantile: Annotated[
        float | None, question("The quantile to keep in the limit (0.99).", "Q")
    ] = None,
    start_rate: Annotated[float | None, question("Where the search begins.", "R")] = None,
    tolerance: Annotated[str | None, question("How close it gets (5%).", "PERCENT")] = None,
    require: Annotated[
        list[str] | None, question("Exit with 1 unless this holds: 'p99<50ms'.", "LIMIT")
    ] = None,
    profile: Annotated[Path | None, output("Write a Chrome trace of the calls.", "FILE")] = None,
    name: Annotated[str | None, output("What to call the model.", "TEXT")] = None,
) -> None:
    """Measure a model or a server, sweep a setting, or find its capacity."""
    _check_one_question(run, {"--repeats": repeats, "--capacity": capacity, "--profile": profile})
    search = _search_options(run, capacity, quantile, start_rate, tolerance)
    if capacity:
        seconds = None
    elif repeats:
        seconds = REPEAT_SECONDS
    else:
        seconds = _RUN_SECONDS
    options = run.engine_options(seconds, server=is_url(target), repeated=bool(repeats))
    requirements = [parse_requirement(text) for text in require or ()]
    names = {requirement.name for requirement in requirements}
    if "capacity" in names and not capacity:
        raise CommandError("--require capacity needs --capacity; add that")
    if "errors" in names:
        options["on_error"] = "count"
    check_writable(profile, "--profile")

    result: BenchResult
    with measuring(run, target, name=name) as [benchmark]:
        if capacity:
            result = find_capacity(benchmark, **search, **options)
        elif repeats:
            result = repeat(benchmark, repeats, **options)
        elif run.swept():
            result = sweep(benchmark, **options)
        else:
            result = benchmark.benchmark(profiler_output_path=profile or "", **options)
    deliver(result, run)
    if requirements:
        _exit_if_unmet(requirements, result)
    elif not run.count_errors:
        _check_some_succeeded(result)


def _check_one_question(run: RunOptions, flags: dict[str, object]) -> None:
    asked = [f"a list for {flag}" for flag in run.swept()]
    asked += [flag for flag, value in flags.items() if value]
    if len(asked) > 1:
        raise CommandError(f"{asked[0]} and {asked[1]} do not go together; use one at a time")


def _exit_if_unmet(requirements: list[Requirement], result: BenchResult) -> None:
    failures = dict.fromkeys(unmet(requirements, result))  # Several runs may give the same one.
    for failure in failures:
        print(f"asyncmon: {failure.reason}", file=sys.stderr)
    if failures:
        raise Exit(1 if any(failure.is_certain for failure in failures) else 2)


def _check_some_succeeded(result: BenchResult) -> None:
    """Raise if all calls failed. A URL's errors are counted unasked, so none has ended the run."""
    runs = [result] if isinstance(result, ExecutionStats) else result.runs
    if runs[0].num_errors and not any(run.num_iters for run in runs):
        raise CommandError(f"no call succeeded: {runs[0].warnings['errors']}")


def _search_options(
    run: RunOptions,
    wanted: bool,
    quantile: float | None,
    start_rate: float | None,
    tolerance: str | None,
) -> dict[str, Any]:
    """The keywords that only `find_capacity` takes. It is `wanted` if --capacity was given."""
    search = {}
    if quantile is not None:
        search["quantile"] = quantile
    if start_rate is not None:
        search["start_rate"] = start_rate
    if tolerance is not None:
        search["tolerance"] = _values.percentage("--tolerance", tolerance)
    if search and not wanted:
        raise CommandError("--quantile, --start-rate and --tolerance guide --capacity; add that")
    has_limit = run.latency_limit or run.objective
    if wanted and (run.rate or not has_limit):
        raise CommandError(
            "--capacity needs --latency-limit, such as 50ms, or an --objective, and takes no --rate"
        )
    return search
