"""When a comparison of two benchmarks fails a build, for `asyncmon compare --fail-over`."""

from asyncmon.bench._results import Comparison


def reason_to_fail(comparison: Comparison, limit: float) -> str | None:
    """Why NEW fails, where it may be slower by the share `limit`. None if it passes.

    Noise alone must not fail a build, so the slowdown has to be both large and certain.
    """
    if "more_errors" in comparison.warnings:
        return "NEW fails more of its calls than OLD"
    # If a side was short of cores, the ratio is partly the machine's. The interval allows for that.
    ratio = comparison.low if "cpu_starved" in comparison.warnings else comparison.ratio
    if comparison.verdict == "slower" and ratio > 1 + limit:
        return f"NEW is over {limit * 100:g}% slower than OLD"
    return None


def reason_not_to_judge(comparison: Comparison, limit: float) -> str | None:
    """Why NEW, which has not failed, cannot be said to pass either."""
    if "cpu_starved" in comparison.warnings and comparison.ratio > 1 + limit:
        return (
            f"NEW is {comparison.ratio - 1:.0%} slower, but the benchmark was short of cores, so "
            "that may not be its doing; measure again on a quieter machine"
        )
    if "unknown_tpot" in comparison.warnings and comparison.metric.startswith("tpot"):
        return "some calls have no TPOT, so it cannot be compared; use another --metric"
    return None
