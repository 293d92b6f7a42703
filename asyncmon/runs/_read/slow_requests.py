"""A server's slow requests, by route. No field of their events is taken to have its usual type."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from asyncmon._events.event import Event
from asyncmon._log.format import typed

_MOST_OF_A_ROUTE = 200  # lines, and timers


class SlowLine(NamedTuple):
    file: str
    line: int
    function: str
    callee: str | None
    state: str


@dataclass
class SlowRoute:
    """Only the slowest few of each window are logged, so its times are theirs. In seconds."""

    method: str
    route: str
    count: int = 0
    """With those that were only counted."""
    logged: int = 0
    looks: int = 0
    seconds: float = 0.0
    slow_after: float = math.inf
    lines: dict[SlowLine, float] = field(default_factory=lambda: defaultdict(float))
    timers: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """The self time of each that ran inside them."""
    slowest: dict[str, Any] = field(default_factory=lambda: {"duration": 0.0})
    """Its duration, time, status and context."""

    @staticmethod
    def key(event: Event) -> tuple[str, str]:
        return str(event.data.get("method")), str(event.data.get("route"))

    def add(self, event: Event) -> None:
        data = event.data
        duration = _seconds(data, "duration")
        self.count += 1 + max(typed(data, "others", int) or 0, 0)
        self.logged += 1
        self.looks += max(typed(data, "looks", int) or 0, 0)
        self.seconds += duration
        self.slow_after = min(self.slow_after, _seconds(data, "slow_after") or duration)
        if duration >= self.slowest["duration"]:
            self.slowest = {"duration": duration, "time_ns": event.time_ns}
            self.slowest |= {"status": typed(data, "status", int), "context": event.context}
        for entry in _entries(data, "lines"):
            _add(self.lines, _line_of(entry), _seconds(entry, "seconds"))
        for entry in _entries(data, "timers"):
            for name in (typed(entry, "path", list) or [])[1:][-1:]:
                _add(self.timers, str(name), _seconds(entry, "self_time"))

    def take_in(self, later: Self) -> None:
        self.count += later.count
        self.logged += later.logged
        self.looks += later.looks
        self.seconds += later.seconds
        self.slow_after = min(self.slow_after, later.slow_after)
        if later.slowest["duration"] >= self.slowest["duration"]:
            self.slowest = later.slowest
        for line, seconds in later.lines.items():
            _add(self.lines, line, seconds)
        for timer, seconds in later.timers.items():
            _add(self.timers, timer, seconds)

    def largest_lines(self) -> list[tuple[SlowLine, float]]:
        return sorted(self.lines.items(), key=lambda pair: -pair[1])

    def largest_timers(self) -> list[tuple[str, float]]:
        return sorted(self.timers.items(), key=lambda pair: -pair[1])

    def share_of(self, seconds: float) -> float:
        """Timers that overlap may add up to more than the whole."""
        return min(seconds / self.seconds, 1.0) if self.seconds else 0.0


def _entries(data: dict[str, Any], key: str) -> list[dict[str, Any]]:
    return [entry for entry in typed(data, key, list) or [] if isinstance(entry, dict)]


def _seconds(data: dict[str, Any], key: str) -> float:
    seconds = typed(data, key, float) or 0.0
    return seconds if 0 <= seconds < 1e12 else 0.0


def _line_of(entry: dict[str, Any]) -> SlowLine:
    return SlowLine(
        typed(entry, "file", str) or "",
        typed(entry, "line", int) or 0,
        typed(entry, "function", str) or "",
        typed(entry, "callee", str),
        typed(entry, "state", str) or "awaiting",
    )


def _add(times: dict[Any, float], key: object, seconds: float) -> None:
    if key in times or len(times) < _MOST_OF_A_ROUTE:
        times[key] += seconds
