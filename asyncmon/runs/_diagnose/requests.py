"""A server's requests: the rule on slow ones, and where all of them spend their time."""

from collections import defaultdict
from collections.abc import Iterator

from asyncmon._events.names import REQUEST_TIMER, UNMATCHED_ROUTE
from asyncmon._sites.places import Place
from asyncmon._text.values import counted, duration
from asyncmon.runs._diagnose.facts import Rule, RunFacts
from asyncmon.runs._diagnose.finding import Finding, at
from asyncmon.runs._lines.hotspots import hotspots_of
from asyncmon.runs._lines.in_requests import (
    latest_request_timers,
    request_timers,
    times_in_requests,
)
from asyncmon.runs._read.groups import size_of
from asyncmon.runs._read.series import LoggedSeries
from asyncmon.runs._read.slow_requests import SlowRoute

_SURE = 0.2  # seconds at a line, which are about ten samples
_NOTABLE = 0.1  # of all requests' time
_MOSTLY = 0.5  # of their time, for a timer to be named
_ENOUGH_LOOKS = 10
_BY_STATE = {
    "awaiting": "waiting at {}.",
    "in thread": "on a thread, at {}.",
    "on loop": "on the event loop, at {}. No other request runs meanwhile: move that to a thread.",
    "queueing": "queueing at {}. See what the requests ahead of them were doing.",
    "held up": "waiting for the event loop, while other code held it at {}.",
}


def slow_requests(run: RunFacts) -> Iterator[Finding]:
    """The routes that only suffer from others come last."""
    routes = run.contents.incidents.slow_routes()
    for route in sorted(routes, key=_is_victim):
        sentences = [_how_many(route, run), *_where(route), *_timer(route), *_unnamed(route)]
        place = next((Place(*line[:3]) for line, _ in route.largest_lines()), None)
        yield Finding("slow_requests", " ".join(sentences), REQUEST_TIMER, **at(place))


RULES: list[Rule] = [slow_requests]


def bottleneck_of(run: RunFacts) -> Finding | None:
    """For a server that is idle most of the time. None if its requests were not timed."""
    timers = latest_request_timers(run.stats)
    seconds = sum(series.summary.sum for series in timers)
    if not seconds:
        return None
    opening = f"The server mostly waits for requests. {_all_requests(timers, seconds)}"
    lines: dict[tuple[Place, str | None, bool], float] = defaultdict(float)
    timed, on_threads = times_in_requests(run.stats) or ([], None)
    for one in hotspots_of(timed + (on_threads or [])):
        place = Place(one.file, one.line, one.function)
        lines[place, one.callee, one.state == "running"] += one.seconds
    largest = max(lines, key=lines.__getitem__, default=None)
    if largest is None or lines[largest] < max(_SURE, _NOTABLE * seconds):
        return Finding("waiting", f"{opening}.", REQUEST_TIMER)
    place, callee, is_running = largest
    code = "computing" if is_running else "waiting"
    share = min(lines[largest] / seconds, 1)
    message = f"{opening}, {share:.0%} of it {code} at {_described(place, callee)}."
    return Finding(code, message, REQUEST_TIMER, **at(place))


def _all_requests(timers: list[LoggedSeries], seconds: float) -> str:
    return f"Its {counted(size_of(timers), 'request')} took {duration(seconds)} in all"


def _described(place: Place, callee: str | None) -> str:
    return f"{place} ({callee})" if callee else str(place)


def _is_victim(route: SlowRoute) -> bool:
    return any(line.state in ("held up", "queueing") for line, _ in route.largest_lines()[:1])


def _how_many(route: SlowRoute, run: RunFacts) -> str:
    labels = {"method": route.method, "route": route.route}
    timers = request_timers(run.stats)
    total = size_of([one for one in timers if labels.items() <= dict(one.labels).items()])
    requests = counted(route.count, "request")
    if total >= max(route.count, 2):
        requests = f"{route.count:,} of {counted(total, 'request')}"
    longest = duration(route.slowest["duration"])
    length = longest if route.count == 1 else f"over {duration(route.slow_after)}, up to {longest}"
    return f"{route.method} {route.route}: {requests} took {length}."


def _where(route: SlowRoute) -> Iterator[str]:
    subject = "It" if route.count == 1 else "They"
    if route.logged < route.count:
        subject = f"The slowest {route.logged:,}"
    if not route.lines:
        yield "No line was seen."
    for line, seconds in route.largest_lines()[:1]:
        how = _BY_STATE.get(line.state, "at {}.").format(_described(Place(*line[:3]), line.callee))
        yield f"{subject} spent {route.share_of(seconds):.0%} of that {how}"
        if route.looks < _ENOUGH_LOOKS:
            yield f"That share is rough, from {counted(route.looks, 'look')}."


def _unnamed(route: SlowRoute) -> Iterator[str]:
    if route.route == UNMATCHED_ROUTE and route.slowest.get("status") != 404:
        yield 'To tell such requests apart, have the app set scope["path_template"].'


def _timer(route: SlowRoute) -> Iterator[str]:
    for name, seconds in route.largest_timers()[:1]:
        if route.share_of(seconds) >= _MOSTLY:
            yield f"The timer {name} has {route.share_of(seconds):.0%} of it."
