"""When a comparison of two runs fails a build, for `asyncmon compare --fail-over`."""

from asyncmon._events.names import REQUEST_TIMER
from asyncmon.runs._compare import training_status
from asyncmon.runs._comparison import Comparison
from asyncmon.runs._request_mix import requests_of, route_that_fails_more

_BEYOND_NOISE = 0.1  # by which an uncertain slowdown may exceed the limit, and still pass
_CUT_SHORT = {
    "failed": "failed",
    "unfinished": "was killed",
    "running": "is still running",
    "terminated": "was terminated",
    "cancelled": "was cancelled",
}


def reason_to_fail(comparison: Comparison, limit: float) -> str | None:
    """Why NEW fails, where it may be slower by the share `limit`. None if it passes.

    Ordinary noise must not fail a build. Nor may long pauses pass, by widening the interval.
    """
    status = training_status(comparison.new._facts)
    is_server = comparison.stat == REQUEST_TIMER  # which a signal is the way to stop
    if (ending := _CUT_SHORT.get(status)) and not (is_server and status == "terminated"):
        return f"NEW {ending}, so its speed proves nothing"
    if is_server:
        requests = (requests_of(run._facts) for run in (comparison.old, comparison.new))
        if route := route_that_fails_more(*requests):
            return f"NEW answers more of {route} with an error, so its speed proves nothing"
    allowed = f"{limit * 100:g}%"
    slowdown = comparison.ratio - 1
    if comparison.verdict == "slower" and slowdown > limit:
        if is_server:
            return f"NEW's requests take over {allowed} longer than OLD's"
        if not comparison.has_steps:
            return f"NEW took over {allowed} longer than OLD"
        if comparison.throughput:
            return f"NEW's throughput fell: the same work takes over {allowed} longer than in OLD"
        return f"NEW's steps are over {allowed} slower than OLD's"
    if slowdown > limit + _BEYOND_NOISE:
        units = "requests" if is_server else "steps"
        return (
            f"NEW took {slowdown:.0%} longer than OLD, far over {allowed}, though the {units} are "
            f"too uneven to be sure that it would again; look for pauses, or run more {units}"
        )
    return None
