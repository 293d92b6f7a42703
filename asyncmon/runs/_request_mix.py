"""The time of two servers' average request, for the same mix of requests."""

import math
from collections import defaultdict
from typing import NamedTuple

from asyncmon._summary.summary import Summary
from asyncmon._text.values import counted, listed
from asyncmon.runs._diagnose.facts import RunFacts
from asyncmon.runs._lines.changes import LineChange, request_line_changes
from asyncmon.runs._lines.in_requests import latest_request_timers, times_in_requests
from asyncmon.runs._read.groups import grouped
from asyncmon.runs._read.series import LoggedSeries
from asyncmon.runs._report.rows import summary_of

_SAME_MIX = 0.1  # by which a run's own mean may differ from that of the mix
_MORE_ERRORS = 0.05  # of a route's requests
_CHANCE = 2.5  # standard errors


class Kind(NamedTuple):
    """A request that fails at once must not count as a faster one, so the status is part of it."""

    method: str
    route: str
    status: str

    @property
    def title(self) -> str:
        return f"{self.method} {self.route}"


Requests = dict[Kind, Summary]


class Average(NamedTuple):
    """One run's request, in seconds."""

    by_route: dict[str, float]
    """Each one's part of it."""
    error: float
    """Its standard error, if requests are independent."""

    @property
    def seconds(self) -> float:
        return sum(self.by_route.values())


def requests_of(run: RunFacts) -> Requests:
    timers = [series for series in latest_request_timers(run.stats) if series.summary.count]
    return {kind: summary_of(alike) for kind, alike in grouped(timers, _kind_of).items()}


def average_of(requests: Requests, other: Requests) -> Average:
    """Each kind weighs as much as it does in the run that has fewer of it."""
    counts = {
        kind: min(one.count, other[kind].count) for kind, one in requests.items() if kind in other
    }
    whole = sum(counts.values())
    by_route: dict[str, float] = defaultdict(float)
    errors = []
    for kind, count in counts.items():
        summary = requests[kind]
        by_route[kind.title] += summary.mean * count / whole
        spread = summary.stddev if summary.count > 1 else summary.mean
        errors.append(spread / math.sqrt(summary.count) * count / whole)
    return Average(dict(by_route), math.hypot(*errors))


def count_of(requests: Requests) -> int:
    return sum(summary.count for summary in requests.values())


def is_like_the_mix(requests: Requests, average: Average) -> bool:
    mean = sum(summary.sum for summary in requests.values()) / count_of(requests)
    return math.isclose(mean, average.seconds, rel_tol=_SAME_MIX)


def lines_of(
    old: RunFacts, new: RunFacts, counts: tuple[int, int]
) -> tuple[list[LineChange], list[str]]:
    """Those that differ, and a warning if some are left out. `counts` are their requests."""
    before = times_in_requests(old.stats)
    after = times_in_requests(new.stats)
    if before is None or after is None:
        return [], []
    if before.on_threads is None or after.on_threads is None:
        note = "Lines on a pool's threads are left out, as those also worked in the background."
        return request_line_changes(before.timed, after.timed, counts), [note]
    sides = before.timed + before.on_threads, after.timed + after.on_threads
    return request_line_changes(*sides, counts), []


def route_that_fails_more(old: Requests, new: Requests) -> str | None:
    """By more than chance."""
    later = _failures(new)
    for route, (failed, count) in _failures(old).items():
        if route in later:
            now_failed, now_count = later[route]
            share = (failed + now_failed) / (count + now_count)
            error = math.sqrt(share * (1 - share) * (1 / count + 1 / now_count))
            rise = now_failed / now_count - failed / count
            if now_failed > 1 and rise > max(_MORE_ERRORS, _CHANCE * error):
                return route
    return None


def _failures(requests: Requests) -> dict[str, tuple[int, int]]:
    """For each route, how many have failed of how many."""
    failures = {}
    for route, kinds in grouped(list(requests), lambda kind: kind.title).items():
        failed = sum(requests[kind].count for kind in kinds if kind.status.startswith(("4", "5")))
        failures[route] = failed, sum(requests[kind].count for kind in kinds)
    return failures


def left_out(name: str, requests: Requests, other: Requests) -> list[str]:
    """A warning of the kinds that the other run lacks, if there are any."""
    alone = {kind: summary for kind, summary in requests.items() if kind not in other}
    if not alone:
        return []
    kinds = listed([f"{kind.title} ({kind.status})" for kind in alone])
    return [f"Left out, as only {name} has such: {counted(count_of(alone), 'request')} of {kinds}."]


def _kind_of(series: LoggedSeries) -> Kind:
    labels = dict(series.labels)
    return Kind(*(labels.get(name, "") for name in Kind._fields))
