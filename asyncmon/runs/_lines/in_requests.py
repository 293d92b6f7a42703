"""The samples that are of a server's requests, and not of its work in the background."""

from collections.abc import Sequence
from typing import NamedTuple

from asyncmon._events.names import REQUEST_TIMER
from asyncmon._sites.places import site_of
from asyncmon._sites.stack import Stack
from asyncmon._sites.waits import For, wait_of
from asyncmon.runs._lines.hotspots import times_of
from asyncmon.runs._read.groups import local_first
from asyncmon.runs._read.series import LoggedSeries

_SLACK = 1.5  # for the noise of samples

Times = list[tuple[Stack, float]]


class InRequests(NamedTuple):
    timed: Times
    on_threads: Times | None
    """None if the pools did other work too, which cannot be told from that of requests."""


def request_timers(stats: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    return [series for series in local_first(stats) if series.name == REQUEST_TIMER]


def latest_request_timers(stats: Sequence[LoggedSeries]) -> list[LoggedSeries]:
    """Those of the latest attempt that has any."""
    timers = request_timers(stats)
    latest = max((series.process.attempt for series in timers), default=0)
    return [series for series in timers if series.process.attempt == latest]


def times_in_requests(stats: Sequence[LoggedSeries]) -> InRequests | None:
    """At the user's lines, in that attempt. None if it has no samples."""
    processes = dict.fromkeys(series.process for series in latest_request_timers(stats))
    times = list(times_of(processes))
    if not times:
        return None
    inside = {series.name for series in stats if any(REQUEST_TIMER in one for one in series.paths)}
    inside.add(REQUEST_TIMER)
    timed = [pair for pair in times if pair[0].timer in inside]
    # A `def` route runs on a pool's thread, whose samples have no timer. So may other work.
    workers = _at_work([pair for pair in times if pair[0].actor == "worker" and not pair[0].timer])
    waited = sum(seconds for stack, seconds in timed if wait_of(stack).what is For.POOL)
    are_requests = sum(seconds for _, seconds in workers) <= _SLACK * waited
    return InRequests(_at_work(timed), workers if are_requests else None)


def _at_work(times: Times) -> Times:
    return [
        (stack, seconds)
        for stack, seconds in times
        if site_of(stack).is_users and wait_of(stack).what not in (For.OTHERS, For.POOL)
    ]
