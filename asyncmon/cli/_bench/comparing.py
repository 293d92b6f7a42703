"""`asyncmon compare` for two targets or two saved results."""

import sys
from pathlib import Path

from typer import Exit

from asyncmon import bench
from asyncmon.bench._gate import reason_not_to_judge, reason_to_fail
from asyncmon.cli import _values
from asyncmon.cli._bench.options import RunOptions
from asyncmon.cli._bench.servers import is_url
from asyncmon.cli._bench.session import check_outputs, deliver, measuring
from asyncmon.cli._errors import CommandError
from asyncmon.cli._report.saved import is_saved_result

METRIC_HELP = "time_per_call, time_per_token, mean, p50, p90, p99, ttft, tpot_p99 and so on."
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
        comparison = _of_results(old, new, run, metric, repeats)
    else:
        comparison = _of_targets(old, new, run, metric, repeats)
    deliver(comparison, run)
    if limit is not None:
        reason = reason_to_fail(comparison, limit)
        if reason is None and (doubt := reason_not_to_judge(comparison, limit)):
            raise CommandError(doubt)
        enforce(reason, comparison.high, limit, "use more repeats")


def enforce(reason: str | None, high: float, limit: float, advice: str) -> None:
    """Exit with 1 if there is a `reason` to. Remark on an interval that ends past the limit."""
    if reason:
        print(f"asyncmon: {reason}", file=sys.stderr)
        raise Exit(1)
    if high > 1 + limit:
        remark = f"passed, but the interval does not rule out {limit * 100:g}%; {advice}"
        print(f"asyncmon: {remark}", file=sys.stderr)


def _of_results(
    old: str, new: str, run: RunOptions, metric: str | None, repeats: int | None
) -> bench.Comparison:
    unused = run.given()
    if repeats:
        unused.append("--repeats")
    if unused:
        raise CommandError(f"{unused[0]} has no effect on saved results; drop it")
    check_outputs(run)
    if run.save and run.save.resolve() in (Path(old).resolve(), Path(new).resolve()):
        raise CommandError(f"--save {run.save} would replace what is compared; name another")
    try:
        return bench.compare(_repeats_in(old), _repeats_in(new), metric=metric)
    except ValueError as error:
        raise CommandError(str(error)) from None


def _of_targets(
    old: str, new: str, run: RunOptions, metric: str | None, repeats: int | None
) -> bench.Comparison:
    if run.swept():
        raise CommandError(f"compare takes one value for {run.swept()[0]}, not a list")
    server = is_url(old) or is_url(new)
    options = run.engine_options(REPEAT_SECONDS, server=server, repeated=True)
    with measuring(run, old, new) as [before, after]:
        return bench.compare(before, after, metric=metric, repeats=repeats, **options)


def _is_result(side: str) -> bool:
    return not is_url(side) and (side.endswith(".json") or is_saved_result(side))


def _repeats_in(side: str) -> bench.Repeats:
    if is_url(side):  # It may hold a key, so it is not quoted.
        raise CommandError("a URL is no saved result; compare two results, or two targets")
    if not _is_result(side) and (":" in side or Path(side).exists()):
        raise CommandError(f"{side} is no saved result; compare two results, or two targets")
    result = bench.load(side)
    if not isinstance(result, bench.Repeats):
        raise CommandError(
            f"{side} holds a {result.kind}, and the interval comes from how repeats differ; "
            "save it with: asyncmon bench TARGET --repeats 10 --save FILE"
        )
    return result
