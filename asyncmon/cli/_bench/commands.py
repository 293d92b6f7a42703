"""`asyncmon bench`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import asyncmon.bench as engine
from asyncmon.cli import _values
from asyncmon.cli._bench.comparing import REPEAT_SECONDS
from asyncmon.cli._bench.options import RunOptions, output, question, with_run_options
from asyncmon.cli._bench.requirements import parse_requirement, unmet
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
    asked = [f"a list for {flag}" for flag in run.swept()]
    flags = {"--repeats": repeats, "--capacity": capacity, "--profile": profile}
    asked += [flag for flag, value in flags.items() if value]
    if len(asked) > 1:
        raise CommandError(f"{asked[0]} and {asked[1]} do not go together; use one at a time")
    search = _search(run, capacity, quantile, start_rate, tolerance)
    seconds = None if capacity else REPEAT_SECONDS if repeats else _RUN_SECONDS
    options = run.engine_options(seconds, server=is_url(target), repeated=bool(repeats))
    requirements = [parse_requirement(text) for text in require or ()]
    names = {each.name for each in requirements}
    if "capacity" in names and not capacity:
        raise CommandError("--require capacity needs --capacity; add that")
    if "errors" in names:
        options["on_error"] = "count"
    check_writable(profile, "--profile")

    result: engine.ExecutionStats | engine.Sweep | engine.Repeats | engine.Capacity
    with measuring(run, target, name=name) as [benchmark]:
        if capacity:
            result = engine.find_capacity(benchmark, **search, **options)
        elif repeats:
            result = engine.repeat(benchmark, repeats, **options)
        elif run.swept():
            result = engine.sweep(benchmark, **options)
        else:
            result = benchmark.benchmark(profiler_output_path=profile or "", **options)
    deliver(result, run)
    if requirements and (reasons := dict.fromkeys(unmet(requirements, result))):
        print(*(f"asyncmon: {reason}" for reason in reasons), sep="\n", file=sys.stderr)
        raise Exit(1)
    runs = [result] if isinstance(result, engine.ExecutionStats) else result.runs
    all_failed = runs[0].num_errors and not any(each.num_iters for each in runs)
    if all_failed and not (run.count_errors or requirements):  # A URL's errors are always counted.
        raise CommandError(f"no call succeeded: {runs[0].warnings['errors']}")


def _search(
    run: RunOptions, wanted: bool, quantile: float | None, start: float | None, within: str | None
) -> dict[str, Any]:
    tolerance = None if within is None else _values.percentage("--tolerance", within)
    search = {"quantile": quantile, "start_rate": start, "tolerance": tolerance}
    search = {name: value for name, value in search.items() if value is not None}
    if search and not wanted:
        raise CommandError("--quantile, --start-rate and --tolerance guide --capacity; add that")
    if wanted and (run.rate or not (run.latency_limit or run.objective)):
        raise CommandError(
            "--capacity needs --latency-limit, such as 50ms, or an --objective, and takes no --rate"
        )
    return search
