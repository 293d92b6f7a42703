"""`asyncmon compare` for two targets or two saved results."""

import sys
from pathlib import Path

from typer import Exit

import asyncmon.bench as engine
from asyncmon.cli import _values
from asyncmon.cli._bench.options import RunOptions
from asyncmon.cli._bench.session import deliver, measuring
from asyncmon.cli._errors import CommandError, check_writable

METRIC_HELP = "time_per_call, mean, p50, p90 or p99."
REPEAT_SECONDS = 0.2  # Many short repeats give the narrowest interval.


def compare_benchmarks(
    old: str,
    new: str,
    run: RunOptions,
    *,
    fail_over: str | None,
    metric: str | None,
    repeats: int | None,
) -> None:
    """Print the comparison, and exit with 1 if NEW fails the gate."""
    limit = None if fail_over is None else _values.percentage("--fail-over", fail_over)
    if _is_result(old) or _is_result(new):
        if unused := run.given() + ["--repeats"] * bool(repeats):
            raise CommandError(f"{unused[0]} has no effect on saved results; drop it")
        check_writable(run.save, "--save")
        if run.save and run.save.resolve() in (Path(old).resolve(), Path(new).resolve()):
            raise CommandError(f"--save {run.save} would replace what is compared; name another")
        try:
            comparison = engine.compare(_repeats_in(old), _repeats_in(new), metric=metric)
        except ValueError as error:
            raise CommandError(str(error)) from None
    else:
        if run.swept():
            raise CommandError(f"compare takes one value for {run.swept()[0]}, not a list")
        options = run.engine_options(REPEAT_SECONDS)
        with measuring(run, old, new) as [before, after]:
            comparison = engine.compare(before, after, metric=metric, repeats=repeats, **options)
    deliver(comparison, run)
    if limit is not None:
        _judge(comparison, limit)


def _is_result(side: str) -> bool:
    try:
        with open(side, "rb") as file:
            return side.endswith(".json") or file.read(1) == b"{"
    except OSError:
        return side.endswith(".json")


def _repeats_in(side: str) -> engine.Repeats:
    if not _is_result(side) and (":" in side or Path(side).exists()):
        raise CommandError(f"{side} is no saved result; compare two results, or two targets")
    result = engine.load(side)
    if not isinstance(result, engine.Repeats):
        raise CommandError(
            f"{side} holds a {result.kind}, and the interval comes from how repeats differ; "
            "save it with: asyncmon bench TARGET --repeats 10 --save FILE"
        )
    return result


def _judge(comparison: engine.Comparison, limit: float) -> None:
    """Noise alone must not fail a build, so the slowdown has to be both large and certain."""
    allowed = f"{limit * 100:g}%"
    if comparison.verdict == "slower" and comparison.ratio > 1 + limit:
        print(f"asyncmon: NEW is over {allowed} slower than OLD", file=sys.stderr)
        raise Exit(1)
    if comparison.high > 1 + limit:
        print(
            f"asyncmon: passed, but the interval does not rule out {allowed}; use more repeats",
            file=sys.stderr,
        )
