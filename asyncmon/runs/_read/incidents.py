"""Benchmarks, stalls, slow requests and losses, from the events that asyncmon logs about them.

A program may log anything under these names, so no field is taken to have its usual type.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, Self

from asyncmon._events.event import Event
from asyncmon._events.names import (
    BENCH_FINISH,
    BENCH_START,
    BLOCKED_EVENT,
    LOSS_EVENTS,
    OWN_PREFIX,
    SLOW_REQUEST,
    TRAINING_STALLED,
    WATCHDOG_EVENTS,
)
from asyncmon._log.format import typed
from asyncmon._summary.summary import Summary
from asyncmon.runs._read.slow_requests import SlowRoute

MOST = 2000
"""Of each kind of thing with a name. What comes after that is only counted."""
_MOST_MARKS = 20


@dataclass(frozen=True)
class BenchmarkRun:
    """A benchmark run, as its latest event describes it."""

    name: str
    time_ns: int
    status: str
    error: str | None
    callers: int | None
    offered_rate: float | None
    throughput: float | None
    latency: Summary
    overloaded: bool
    warnings: dict[str, str]
    question: str | None
    sweep_id: str | None
    parameter: str | None
    value: float | str | None

    @staticmethod
    def of(event: Event) -> "BenchmarkRun":
        data = event.data
        latency = Summary()
        with contextlib.suppress(ValueError):
            latency = Summary.from_dict(data.get("latency", {}))
        callers = typed(data, "num_calling_threads", int)
        if callers is not None and not 0 < callers < 2**63:
            callers = None
        warnings = typed(data, "warnings", dict) or {}
        value: float | str | None = typed(data, "value", float)
        if value is None:
            value = typed(data, "value", str)
        return BenchmarkRun(
            name=typed(data, "name", str) or typed(data, "name_", str) or "",
            time_ns=event.time_ns,
            status=typed(data, "status", str) or "unfinished",
            error=typed(data, "error", str),
            callers=callers,
            offered_rate=typed(data, "offered_rate", float),
            throughput=typed(data, "throughput", float),
            latency=latency,
            overloaded=data.get("overloaded") is True,
            warnings={code: str(text) for code, text in warnings.items()},
            question=typed(data, "question", str),
            sweep_id=typed(data, "sweep_id", str),
            parameter=typed(data, "parameter", str),
            value=value,
        )


@dataclass
class Stall:
    """All the stalls of one timer at one line. Without a timer, the event loop was blocked."""

    timer: str | None
    file: str | None
    line: int | None
    began: int = 0
    ended: int = 0
    longest: float = 0.0
    """Seconds. For a stall that has not ended, its age when it was reported."""
    latest: dict[str, Any] = field(default_factory=dict)
    """The time, step, rank, task, thread, labels, context and stack of the latest one."""
    moments: list[tuple[int, int | None]] = field(default_factory=list)
    """The times and steps at which the first few were reported."""
    tentative: set[int | None] = field(default_factory=set)
    """The ids of those among them that may lie outside a plain loop's steps."""

    @staticmethod
    def key(event: Event) -> tuple[str | None, str | None, int | None]:
        """The timer, the file and the line."""
        timer = None
        if not event.name.startswith(BLOCKED_EVENT):
            timer = str(event.data.get("timer"))
        return timer, typed(event.data, "file", str), typed(event.data, "line", int)

    @property
    def count(self) -> int:
        return max(self.began, self.ended)  # a filter may leave an end without its beginning

    @property
    def unended(self) -> int:
        return self.count - self.ended

    def add(self, event: Event, rank: int | None) -> None:
        """Add a beginning or an end. `rank` is that of the process that logged it."""
        if event.name.endswith(".end"):
            self.ended += 1
            seconds = typed(event.data, "duration", float)
            is_latest = not self.latest
        else:
            self.began += 1
            seconds = typed(event.data, "age", float)
            is_latest = not self.latest or event.time_ns >= self.latest["time_ns"]
            if len(self.moments) < _MOST_MARKS:
                self.moments.append((event.time_ns, event.step))
                if event.data.get("is_tentative"):
                    self.tentative.add(typed(event.data, "id", int))
        self.longest = max(self.longest, seconds or 0)
        if is_latest:
            self.latest = _details_of(event, rank)

    def take_in(self, later: Self) -> None:
        if later.began and later.latest["time_ns"] >= self.latest["time_ns"]:
            self.latest = later.latest
        self.began += later.began
        self.ended += later.ended
        self.longest = max(self.longest, later.longest)
        self.moments = (self.moments + later.moments)[:_MOST_MARKS]
        self.tentative |= later.tentative


def _details_of(stall: Event, rank: int | None) -> dict[str, Any]:
    data = stall.data
    own_rank = typed(data, "rank", int)
    return {
        "time_ns": stall.time_ns,
        "step": stall.step,
        "rank": rank if own_rank is None else own_rank,
        "task": typed(data, "task", str),
        "thread": typed(data, "thread", str),
        "labels": typed(data, "labels", dict) or {},
        "context": stall.context,
        # `StructlogSink` renames it, as structlog has a `stack` of its own.
        "stack": typed(data, "stack", str) or typed(data, "stack_", str) or "",
    }


class Incidents:
    """Those of one run. What finds no room is counted in `left_out`."""

    def __init__(self, left_out: Counter[str]) -> None:
        self._left_out = left_out
        self._benchmarks: dict[str, BenchmarkRun] = {}
        self._stalls: dict[Hashable, Stall] = {}
        self._slow_routes: dict[Hashable, SlowRoute] = {}
        self._confirmed: set[int] = set()  # the ids of tentative stalls that did lie in a step
        self.losses: dict[str, Counter[str]] = {}
        """By handler, how many events were "dropped" and how many "failed"."""

    def benchmarks(self) -> list[BenchmarkRun]:
        return sorted(self._benchmarks.values(), key=lambda run: run.time_ns)

    def stalls(self) -> list[Stall]:
        """Those that never ended come first, and then the longest."""
        real = filter(self._is_real, self._stalls.values())
        return sorted(real, key=lambda stall: (not stall.unended, -stall.longest))

    def doubtful_stalls(self) -> list[Stall]:
        """Those of a plain loop that have not ended, and may lie outside its steps."""
        return [one for one in self._stalls.values() if one.unended and not self._is_real(one)]

    def slow_routes(self) -> list[SlowRoute]:
        """That whose slow requests took longest in all comes first."""
        return sorted(self._slow_routes.values(), key=lambda route: -route.seconds)

    def awaits(self, end: Event) -> bool:
        """Whether a stall has begun that this event would end."""
        stall = self._stalls.get(Stall.key(end))
        return stall is not None and stall.unended > 0

    def add(self, event: Event, rank: int | None) -> None:
        if event.name in (BENCH_START, BENCH_FINISH):
            self._add_benchmark(event)
        elif event.name in WATCHDOG_EVENTS:
            self._add_stall(event, rank)
        elif event.name == SLOW_REQUEST:
            self._add_slow_request(event)
        elif event.name in LOSS_EVENTS:
            self._add_loss(event)
        elif event.name == TRAINING_STALLED:
            ids = typed(event.data, "ids", list) or []
            self._confirmed.update(number for number in ids[:MOST] if type(number) is int)

    def can_take_in(self, later: Self) -> bool:
        """Whether no cap is reached, and no benchmark has events in both."""
        return (
            self._benchmarks.keys().isdisjoint(later._benchmarks)
            and fit_together(self._benchmarks, later._benchmarks)
            and fit_together(self._stalls, later._stalls)
            and fit_together(self._slow_routes, later._slow_routes)
            and fit_together(self.losses, later.losses)
        )

    def take_in(self, later: Self) -> None:
        """Add those of the next log, which are used up."""
        self._benchmarks |= later._benchmarks
        for key, stall in later._stalls.items():
            if self._stalls.setdefault(key, stall) is not stall:
                self._stalls[key].take_in(stall)
        for key, route in later._slow_routes.items():
            if self._slow_routes.setdefault(key, route) is not route:
                self._slow_routes[key].take_in(route)
        for handler, counts in later.losses.items():
            self.losses.setdefault(handler, Counter()).update(counts)
        self._confirmed |= later._confirmed

    def _is_real(self, stall: Stall) -> bool:
        is_certain = len(stall.tentative) < stall.count
        return is_certain or not self._confirmed.isdisjoint(stall.tentative)

    def _add_benchmark(self, event: Event) -> None:
        run_id = typed(event.data, "run_id", str)
        if not run_id:
            return
        is_news = event.name == BENCH_FINISH or run_id not in self._benchmarks
        if is_news and has_room(self._benchmarks, run_id, "benchmarks", self._left_out):
            self._benchmarks[run_id] = BenchmarkRun.of(event)

    def _add_stall(self, event: Event, rank: int | None) -> None:
        key = Stall.key(event)
        if has_room(self._stalls, key, "places of stalls", self._left_out):
            stall = self._stalls.setdefault(key, Stall(*key))
            stall.add(event, rank)

    def _add_slow_request(self, event: Event) -> None:
        key = SlowRoute.key(event)
        if has_room(self._slow_routes, key, "routes with slow requests", self._left_out):
            self._slow_routes.setdefault(key, SlowRoute(*key)).add(event)

    def _add_loss(self, event: Event) -> None:
        handler = str(event.data.get("handler"))
        if has_room(self.losses, handler, "handlers", self._left_out):
            counts = self.losses.setdefault(handler, Counter())
            kind = event.name.removeprefix(OWN_PREFIX)
            counts[kind] += typed(event.data, "count", int) or 0


def fit_together(held: Collection[Hashable], more: Collection[Hashable], most: int = MOST) -> bool:
    return len(held) + sum(key not in held for key in more) <= most


def has_room(held: Collection[Hashable], key: Hashable, kind: str, left_out: Counter[str]) -> bool:
    """Whether `key` is in `held` or may be added. If not, that is counted under `kind`."""
    if key in held or len(held) < MOST:
        return True
    left_out[kind] += 1
    return False
