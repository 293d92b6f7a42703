"""A server's slow requests in its report: by route, with their lines and their timers."""

from asyncmon._sites.places import Place
from asyncmon._text.sections import TextTable
from asyncmon._text.values import NOTHING, duration
from asyncmon.runs._read.slow_requests import SlowRoute
from asyncmon.runs._report.rows import Plain

_MOST_PARTS = 3  # lines of a route, and as many timers
_SMALLEST = 0.05  # of its slow requests' time


def document(route: SlowRoute) -> Plain:
    names = ("method", "route", "count", "logged", "seconds", "slow_after", "slowest")
    plain = {name: getattr(route, name) for name in names}
    plain["lines"] = [line._asdict() | {"seconds": time} for line, time in route.largest_lines()]
    plain["timers"] = [{"timer": name, "self_time": time} for name, time in route.largest_timers()]
    return plain


def table(report: Plain, title: str) -> TextTable:
    rows = [row for route in report["slow_requests"] for row in _rows_of(route)]
    columns = ["in", "state", "share", "count", "longest"]
    return TextTable(title, columns, rows, words=["in", "state"], spare=["longest", "in"])


def _rows_of(route: Plain) -> list[list[str]]:
    whole = route["seconds"] or 1.0
    lines = [
        (Place(one["file"], one["line"], one["function"]), one["callee"], one["state"], time)
        for one in route["lines"][:_MOST_PARTS]
        if (time := one["seconds"])
    ]
    unseen = route["seconds"] - sum(one["seconds"] for one in route["lines"])
    parts = [*lines, ("(not seen)", None, NOTHING, unseen)]
    for timer in route["timers"][:_MOST_PARTS]:
        parts.append((timer["timer"], None, "timer", timer["self_time"]))
    longest = duration(route["slowest"]["duration"])
    rows = [[f"{route['method']} {route['route']}", "", "", "", f"{route['count']:,}", longest]]
    for name, callee, state, seconds in parts:
        if seconds >= _SMALLEST * whole:
            rows.append([f"  {name}", callee or NOTHING, state, f"{seconds / whole:.0%}", "", ""])
    return rows
